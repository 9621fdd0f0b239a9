"""Prints docs/reference.md, from the models' docstrings. `make reference` saves it."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from brainscale.config.compute import Compute
from brainscale.config.job import Finetune, Job, Pretrain, Split, Stage
from brainscale.config.loading import Section
from brainscale.config.model import BrainMambaConfig, FSTMambaConfig, ModelConfig, PaperConfig
from brainscale.config.profile import (
    Allocation,
    KubeRayProfile,
    Profile,
    RayProfile,
    SlurmProfile,
    Toleration,
)
from brainscale.config.spec import Clean, Graph, Source, Spec, UnitsSpec, Windows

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
