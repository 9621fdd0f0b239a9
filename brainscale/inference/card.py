"""A model's card, in the Hugging Face Hub's format: README.md, with its metadata as YAML on top.

It is made from config.json and the table of units, so it holds no id either.
"""

import textwrap
from collections.abc import Iterator
from typing import Any

import pandas as pd
import yaml

from brainscale.config.spec import Clean
from brainscale.inference.model_config import (
    FORMAT_VERSION,
    Config,
    read_units,
    require_config,
    spelled_rates,
)
from brainscale.runtime import storage

_NAMED_UNITS = 4
_HEAD_USAGE = """\
MODEL is this folder, or `hf://OWNER/NAME` on the Hugging Face Hub. The recordings are read and cleaned as
those of training were. A class that is not brainscale's own needs `--allow-code`.

```sh
brainscale predict MODEL RECORDINGS --out predictions.tsv
```
"""
_ENCODER_USAGE = """\
MODEL is this folder, or `hf://OWNER/NAME` on the Hugging Face Hub. A head fine-tunes it with `init: MODEL`.

```sh
brainscale embed MODEL RECORDINGS --out embeddings.zarr
```
"""


def headline(config: Config) -> str:
    architecture = config["architecture"]
    if not architecture["outputs"]:
        return f"model: {architecture['model']}"
    role = f"classes {', '.join(config['classes'])}" if config["classes"] else architecture["task"]
    return f"model: {architecture['model']}, {role}"


def listed(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in values.items() if value is not None) or "none"


def encoder_lines(config: Config) -> Iterator[str]:
    architecture = config["architecture"]
    if architecture["has_encoder"]:
        sizes = {key: architecture["config"][key] for key in ("preset", "width", "layers")}
        yield f"encoder: {architecture['config']['encoder']}, {listed(sizes)}"
    if architecture["objective"]:
        yield f"objective: {architecture['objective']}"


def input_lines(config: Config, units: pd.DataFrame) -> Iterator[str]:
    spec, shape = config["spec"], config["architecture"]["shape"]
    names = ", ".join([*units.name[:_NAMED_UNITS], *["..."] * (len(units) > _NAMED_UNITS)])
    space = f" in {spec['space']}" if spec["space"] else ""
    yield f"units: {len(units)} of {spec['modality']}{space} ({names}), read from {spec['family']}"
    if others := config["other_modalities"]:
        yield f"also pretrained on: {len(others)} other kind(s) of input, of {', '.join(sorted(set(others)))}"
    yield f"cleaning: {listed(Clean.model_validate(spec['clean']).model_dump())}"
    yield f"rate: {spelled_rates(config) if config['repetition_time'] else 'unknown'}"
    lengths = " to ".join(map(str, sorted({shape["shortest"], shape["longest"]})))
    cut = {key: spec["windows"][key] for key in ("at", "length", "stride", "delay")}
    yield f"samples: {shape['windows']} window(s) of {lengths} time points ({listed(cut)})"


def size_lines(sizes: list[dict[str, Any]]) -> Iterator[str]:
    for size in sizes:
        name = size["dataset"] or "unnamed"
        yield f"{name}: {size['recordings']} recording(s) of {size['subjects']} subject(s)"


def _score_lines(scores: dict[str, Any]) -> Iterator[str]:
    ends = {name: each or [None, None] for name, each in scores["interval"].items()}
    columns = {"model": scores["test"]} | {
        title: {name: each[end] for name, each in ends.items()} for end, title in enumerate(["2.5%", "97.5%"])
    }
    others = scores.get("members", {}) | ({"baseline": scores["baseline"]} if "baseline" in scores else {})
    table = pd.DataFrame(columns | {name: each["test"] for name, each in others.items()}, dtype=float)
    yield f"On {scores['n']} test {scores['level']}s. The model is the weighted sum of its members."
    yield table.to_string(na_rep="n/a", float_format="{:.3g}".format)
    if "baseline" in scores:
        yield f"baseline: {scores['baseline']['name']}"


def _metadata(config: Config) -> dict[str, Any]:
    architecture, scores = config["architecture"], config.get("scores")
    task = architecture["task"] if architecture["outputs"] else "feature-extraction"
    found: dict[str, Any] = {
        "library_name": "brainscale",
        "tags": ["neuroscience", config["spec"]["modality"], architecture["model"], task],
    }
    if scores:
        # The head's own data come last. They need not be on the Hub, so `datasets` is left to the author.
        dataset = "".join(size["dataset"] for size in config["seen"].get("sizes", [])[-1:]) or "unnamed"
        metrics = [{"type": name, "value": each} for name, each in scores["test"].items() if each is not None]
        result = {"task": {"type": task}, "dataset": {"name": dataset, "type": dataset, "split": "test"}}
        found["model-index"] = [{"name": architecture["model"], "results": [result | {"metrics": metrics}]}]
    return found


def model_card(config: Config, units: pd.DataFrame, usage: str | None = None) -> bytes:
    """Users' names go into blocks of code, where Markdown and HTML stay text."""
    is_head, scores = bool(config["architecture"]["outputs"]), config.get("scores")
    heads = config["settings"].get("finetune", {}).values()
    targets = (f"target: {head['target']}" for head in heads)
    confounds = [name for head in heads for name in head.get("confounds", ())]
    sections = {
        "Model": [
            headline(config),
            *targets,
            *(f"confound: {name}" for name in confounds),
            *encoder_lines(config),
        ],
        "Input": list(input_lines(config, units)),
        "Training data, stage by stage": list(size_lines(config["seen"].get("sizes", []))),
        "Scores": list(_score_lines(scores)) if scores else [],
    }
    blocks = {
        title: textwrap.indent("\n".join(lines), "    ") + "\n" for title, lines in sections.items() if lines
    }
    blocks["Use"] = usage or (_HEAD_USAGE if is_head else _ENCODER_USAGE)
    blocks["Limits"] = (
        "It is for research, and not for clinical decisions. Scores need not hold for other people, sites\n"
        "or devices. These files hold no participant's id.\n"
    )
    front = yaml.safe_dump(_metadata(config), sort_keys=False)
    title = f"# A brainscale {'head' if is_head else 'encoder'}\n"
    return "\n".join(
        [f"---\n{front}---\n", title, *(f"## {name}\n\n{text}" for name, text in blocks.items())]
    ).encode()


def write_card(url: str) -> None:
    """Writes a model's card anew. A folder of an earlier release stays as it is."""
    config = require_config(url)
    if config["format_version"] == FORMAT_VERSION:
        storage.write(storage.join(url, "README.md"), model_card(config, read_units(url, config)[0]))
