"""JSON Schemas of the files that users write, for their editors."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from brainscale.config.job import Job
from brainscale.config.profile import PROFILES
from brainscale.config.spec import Spec

Schema = dict[str, Any]

MARK = "Written by brainscale init, which replaces it."
_DIALECT = "http://json-schema.org/draft-07/schema#"  # the newest that all YAML editors read
_INTERPOLATION = r"\$\{"
_NUMBER = rf"{_INTERPOLATION}|^[-+]?[0-9_.]+([eE][-+]?[0-9]+)?$"


class _AsWritten(GenerateJsonSchema):
    """Describes a value before the loader converts it. An editor sees `test: 0` as a number, for one."""

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def int_schema(self, schema: Any) -> Schema:
        return super().int_schema(schema) | {"type": ["integer", "string"], "pattern": _NUMBER}

    def float_schema(self, schema: Any) -> Schema:
        return super().float_schema(schema) | {"type": ["number", "string"], "pattern": _NUMBER}

    def bool_schema(self, schema: Any) -> Schema:
        return {"type": ["boolean", "string"], "pattern": f"{_INTERPOLATION}|^(yes|no|on|off)$"}

    def literal_schema(self, schema: Any) -> Schema:
        return {"anyOf": [{"enum": schema["expected"]}, {"type": "string", "pattern": _INTERPOLATION}]}

    def tuple_schema(self, schema: Any) -> Schema:
        described = super().tuple_schema(schema)
        if items := described.pop("prefixItems", None):
            described["items"] = items
        return described

    def function_before_schema(self, schema: Any) -> Schema:
        """Such a validator takes one item for a list, text such as `24h` for a number, or a word for text."""
        inner, kind = super().function_before_schema(schema), schema["schema"]["type"]
        if kind == "list":
            return {"anyOf": [inner["items"], inner]}
        if kind in ("int", "float"):
            return {key: value for key, value in inner.items() if key != "pattern"}
        if kind == "literal":
            return {"anyOf": [*inner["anyOf"], self.bool_schema(schema)]}
        return inner | {"type": ["string", "number", "boolean"]} if kind == "str" else inner

    def default_schema(self, schema: Any) -> Schema:
        """An editor would paste in a section's whole default."""
        described = super().default_schema(schema)
        return {key: value for key, value in described.items() if key != "default" or type(value) is not dict}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _profile() -> Schema:
    _, schema = models_json_schema(
        [(model, "validation") for model in PROFILES.values()], schema_generator=_AsWritten
    )
    cases = []
    for scheduler, model in PROFILES.items():
        keys = schema["$defs"][model.__name__]["properties"]
        for name, field in model.model_fields.items():
            if not field.is_required():  # a list whose entries are all commented out is null
                notes = {key: keys[name].pop(key) for key in ("description", "default") if key in keys[name]}
                keys[name] = {"anyOf": [keys[name], {"type": "null"}], **notes}
        condition = {"properties": {"scheduler": {"const": scheduler}}, "required": ["scheduler"]}
        cases.append({"if": condition, "then": {"$ref": f"#/$defs/{model.__name__}"}})
    choice = {"type": "object", "properties": {"scheduler": keys["scheduler"]}, "required": ["scheduler"]}
    return schema | choice | {"title": "Profile", "allOf": cases}


def json_schemas() -> dict[str, Schema]:
    """Those of `spec`, `job` and `profile`."""
    schemas = {
        "spec": Spec.model_json_schema(schema_generator=_AsWritten),
        "job": Job.model_json_schema(schema_generator=_AsWritten),
        "profile": _profile(),
    }
    return {kind: {"$schema": _DIALECT, "$comment": MARK} | schema for kind, schema in schemas.items()}
