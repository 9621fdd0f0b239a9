"""From a YAML file and its overrides to a typed object, with mistakes explained."""

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Annotated, Any, TypeVar

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError, model_validator

from brainscale.errors import UserError
from brainscale.runtime import storage

# How far aliases and interpolations would expand a YAML file, found without expanding them.

# How many values aliases, or interpolations, may add to those that are written out.
MOST_ADDED = 10_000
# Interpolations such as ${oc.select:...}, whose target is known only once they are resolved.
_MOST_COMPUTED = 6
_CHARACTERS_PER_VALUE = 100
_REFERENCE = re.compile(r"\$\{\s*(\.*)([^${}:]+?)\s*\}")
_COMPUTED = re.compile(r"\$\{(?!\s*oc\.env:|[^${}:]+\})")

Path = tuple[str, ...]


def _weight(scalar: Any) -> int:
    return 1 + len(str(scalar)) // _CHARACTERS_PER_VALUE


def _too_large(origin: str, what: str) -> UserError:
    return UserError(
        f"{origin}: its {what} add more than {MOST_ADDED:,} values, which is the limit. "
        "Write the values out, or nest them less."
    )


def check_aliases(root: yaml.Node, origin: str) -> None:
    """An alias of a node within itself raises RecursionError."""
    written = 0

    @cache
    def size(node: yaml.Node) -> int:
        nonlocal written
        if isinstance(node, yaml.ScalarNode):
            written += _weight(node.value)
            return _weight(node.value)
        written += 1
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [child for pair in node.value for child in pair] if is_mapping else node.value
        return 1 + sum(size(child) for child in children)

    if size(root) > written + MOST_ADDED:
        raise _too_large(origin, "aliases (*name)")


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else {}


def _nodes(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, value
    for key, child in _children(value).items():
        yield from _nodes(child, (*path, key))


def check_interpolations(values: dict[str, Any], origin: str) -> None:
    """An interpolation that leads back to itself raises RecursionError."""
    nodes = dict(_nodes(values))

    def target(path: Path, dots: str, key: str) -> Path:
        """Where a key leads, or the interpolation that it passes through on its way."""
        found = path[: -len(dots)] if dots else ()
        for part in re.findall(r"[^.\[\]]+", key):
            if isinstance(nodes[found], list) and re.fullmatch(r"-?\d+", part):
                part = str(int(part) % max(len(nodes[found]), 1))
            if (*found, part) not in nodes:
                return found if isinstance(nodes[found], str) else (*found, part)
            found = (*found, part)
        return found

    @cache
    def size(path: Path) -> int:
        value = nodes.get(path)
        if children := _children(value):
            return 1 + sum(size((*path, key)) for key in children)
        references = _REFERENCE.findall(str(value))
        return _weight(value) + sum(size(target(path, dots, key)) for dots, key in references)

    written = sum(1 if _children(value) else _weight(value) for value in nodes.values())
    if size(()) > written + MOST_ADDED:
        raise _too_large(origin, "interpolations (${name})")
    computed = sum(len(_COMPUTED.findall(value)) for value in nodes.values() if isinstance(value, str))
    if computed > _MOST_COMPUTED:
        raise UserError(
            f"{origin} has {computed} interpolations that are neither ${{a.key}} nor ${{oc.env:NAME}}, and "
            f"the limit is {_MOST_COMPUTED}. Write the values out."
        )


# From a YAML file and its overrides to a typed object, with mistakes explained.

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]

_MOST_BYTES = 2**21
_ENDLESS = "refers to itself, or is nested too deeply. Write the values out."


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key).lower(), cls.model_fields, n=1)
                remedy = (
                    f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(cls.model_fields)}."
                )
                raise _UnknownKey(key, remedy)
        return values


class _UnknownKey(ValueError):
    pass


class _Loader(yaml.SafeLoader):
    """Leaves scalars for the schema to convert: YAML 1.1 reads subject 010 as 8, and NO as false."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key.value} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag, _pattern in {"null": "~|null|", "bool": "true|false", "merge": "<<"}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?i)^({_pattern})$"), None)


def _check_spaces(text: str, origin: str) -> None:
    """Text that is copied from a web page has no-break spaces, which YAML takes for letters."""
    for number, line in enumerate(text.splitlines(), 1):
        if re.match(r" *(-|[\w.-]+:)? *\xa0", line):
            raise UserError(f"{origin}, line {number} has a no-break space. Type an ordinary space there.")


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        loader = _Loader(text)
        _check_spaces(loader.buffer, origin)
        if (root := loader.get_single_node()) is None:
            return None
        check_aliases(root, origin)
        return loader.construct_document(root)
    except RecursionError:
        raise UserError(f"{origin} {_ENDLESS}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{origin}{line}: {error.problem}. Correct the YAML: indent with spaces, and quote values "
            "that start with *, { or another symbol."
        ) from error
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not readable text. Save it as UTF-8.") from error


def read_yaml(url: str) -> dict[str, Any]:
    if storage.exists(url) and storage.info(url)["size"] > _MOST_BYTES:
        raise UserError(
            f"{url} has more than {_MOST_BYTES:,} bytes, the limit for YAML. Name a spec or a job."
        )
    values = _parse(storage.read_input(url), url)
    if not isinstance(values, dict):
        raise UserError(f"{url} holds no `key: value` lines. Name a dataset spec or a job.")
    if "provenance" in values:  # a run's own job.yaml, which may be a stranger's
        unescaped(values, url)
    return values


def resolve(values: dict[str, Any], overrides: Sequence[str], origin: str) -> dict[str, Any]:
    """Applies `dotted.key=value` overrides, then interpolations such as `${oc.env:NAME}`."""
    try:
        config = OmegaConf.create(values)
        for override in overrides:
            key, equals, text = override.partition("=")
            if not equals or not key:
                raise UserError(f"Cannot read the override {override}. Write it as dotted.key=value.")
            try:
                OmegaConf.update(config, key, _parse(text, f"The override {key}"), merge=False)
            except (LookupError, TypeError, ValueError) as error:
                raise UserError(f"{origin} has no place for the override {key}. Check the key.") from error
        check_interpolations(OmegaConf.to_container(config), origin)  # type: ignore[arg-type]
        return OmegaConf.to_container(config, resolve=True)  # type: ignore[return-value]
    except RecursionError:
        raise UserError(f"{origin} {_ENDLESS}") from None
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        if variable := re.search(r"Environment variable '(.*?)' not found", cause):
            cause = f"the environment variable {variable[1]} is not set. Set it, or write the value here."
            if variable[1] == "BRAINSCALE_DATA":
                cause += " `brainscale fetch NAME` downloads the public data sets into that folder."
        raise UserError(f"{origin}: {error.full_key}: {cause}") from error


def escaped(value: Any) -> Any:
    """Settings in a form that `resolve` gives back as they are."""
    return _with_text(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def unescaped(value: Any, origin: str) -> Any:
    """Undoes `escaped`. Nothing is resolved, or a stranger's run could ask for the user's variables."""

    def literal(match: re.Match[str]) -> str:
        backslashes = len(match[1])
        if backslashes % 2 == 0:
            raise UserError(
                f"{origin} holds an interpolation, which brainscale never writes there: {match.string!r}. "
                "Write the value out, or make a job of your own from a copy without `provenance`."
            )
        return "\\" * (backslashes // 2) + "${"

    try:
        return _with_text(value, lambda text: re.sub(r"(\\*)\$\{", literal, text))
    except RecursionError:
        raise UserError(f"{origin} {_ENDLESS}") from None


S = TypeVar("S", bound=Section)


def validate(schema: type[S], values: dict[str, Any], origin: str) -> S:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        # Pydantic adds the names of a union's members to the path.
        path = [str(part) for part in first["loc"] if not re.search(r"[\[(]|^constrained-", str(part))]
        cause = first.get("ctx", {}).get("error")
        if isinstance(cause, _UnknownKey):
            problem = f"unknown key {'.'.join([*path, str(cause.args[0])])}. {cause.args[1]}"
        elif first["type"] == "missing":
            problem = f"{'.'.join(path)} is required. Add it."
        else:
            expected = "Input should be `key: value` pairs" if first["type"] == "model_type" else first["msg"]
            detail = cause if isinstance(cause, ValueError) else f"{expected}, not {first['input']!r}."
            problem = f"{'.'.join(path)}: {detail}" if path else str(detail)
        raise UserError(f"{origin}: {problem}") from error


def _with_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def redacted(value: Any) -> Any:
    """Settings without the passwords in their URLs, for writing down."""
    return _with_text(value, storage.redact)


def differences(before: Any, after: Any, key: str = "") -> list[str]:
    """One line for each dotted key whose value differs."""
    if isinstance(before, dict) and isinstance(after, dict):
        return [
            line
            for name in {**before, **after}
            for line in differences(before.get(name), after.get(name), f"{key}.{name}" if key else name)
        ]
    return [] if before == after else [f"{key}: {before} -> {after}"]
