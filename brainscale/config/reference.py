"""The descriptions of all keys, as JSON Schemas and as docs/reference.md."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from brainscale.config.compute import Compute
from brainscale.config.job import Finetune, Job, Pretrain, Split, Stage
from brainscale.config.loading import Section
from brainscale.config.model import BrainMambaConfig, FSTMambaConfig, ModelConfig, PaperConfig
from brainscale.config.profile import (
    PROFILES,
    Allocation,
    KubeRayProfile,
    Profile,
    RayProfile,
    SlurmProfile,
    Toleration,
)
from brainscale.config.spec import Clean, Graph, Source, Spec, UnitsSpec, Windows
from brainscale.config.tune import Range, Tune

# JSON Schemas of the files that users write, for their editors.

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


# Prints docs/reference.md, from the models' docstrings. `make reference` saves it.

# A section lists only its own keys, so the sections that it inherits from are here too.
SECTIONS: dict[type[Section], str] = {
    Spec: "## Spec",
    Source: "### `source`",
    UnitsSpec: "### `units`",
    Clean: "### `clean`",
    Windows: "### `windows`",
    Graph: "### `graph`",
    Job: "## Job",
    Split: "### `split`",
    ModelConfig: "### Every model",
    BrainMambaConfig: "### The default model",
    PaperConfig: "### The paper model",
    Compute: "### `compute`",
    Stage: "### Every stage",
    Pretrain: "### `pretrain`",
    Finetune: "### Heads",
    FSTMambaConfig: "### `fst`",
    Tune: "### `tune`",
    Range: "### Ranges",
    Profile: "## Profile",
    RayProfile: "### Ray",
    Allocation: "### Nodes",
    SlurmProfile: "### Slurm",
    KubeRayProfile: "### Kubernetes",
    Toleration: "### `tolerations`",
}
_INTRODUCTION = """\
<!-- Made by `make reference` from the docstrings in brainscale/config/. Edit those. -->

# Reference

Every key of a [spec](#spec), a [job](#job) and a cluster [profile](#profile). An unknown key is an error.

`dotted.key=value` on the command line overrides a file. `${oc.env:NAME}` is an environment variable, and
`\\${` is a plain `${`. Locations are paths or fsspec URLs, and start at the working directory unless a
section says otherwise. `brainscale init` writes JSON Schemas with the same text, for completion in editors.
"""


def _written(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_written, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    parts = [part for part in get_args(annotation) if part is not type(None)]
    return _choices(parts[0]) if len(parts) == 1 else []


def _row(name: str, field: FieldInfo) -> str:
    if field.is_required():
        default = "required"
    elif field.default_factory or field.default is None or isinstance(field.default, Section):
        default = ""
    else:
        default = f"`{_written(field.default)}`"
    meaning = " ".join(str(field.description).split())
    if choices := _choices(field.annotation):
        meaning += f" Values: {', '.join(f'`{_written(choice)}`' for choice in choices)}."
    return f"| `{name}` | {default} | {meaning} |"


def _section(model: type[Section], heading: str) -> Iterator[str]:
    yield from (heading, "", inspect.cleandoc(model.__doc__ or ""))
    if inherited := [SECTIONS[base].lstrip("# ") for base in model.__mro__[1:] if base in SECTIONS]:
        links = (f"[{title}](#{title.lower().replace(' ', '-')})" for title in inherited)
        yield f"The keys under {' and '.join(links)} apply too."
    yield from ("", "| key | default | meaning |", "|---|---|---|")
    own = inspect.get_annotations(model)
    yield from (_row(name, field) for name, field in model.model_fields.items() if name in own)
    if presets := getattr(model, "presets", None):
        yield from ("", "| preset | sets |", "|---|---|")
        for name, values in presets.items():
            yield f"| `{name}` | {', '.join(f'`{key}: {_written(each)}`' for key, each in values.items())} |"


def reference() -> str:
    sections = ("\n".join(_section(model, heading)) + "\n" for model, heading in SECTIONS.items())
    return "\n".join([_INTRODUCTION, *sections])


if __name__ == "__main__":
    print(reference(), end="")
