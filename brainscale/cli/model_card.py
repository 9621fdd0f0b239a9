"""What `inspect` says of a model: what it takes, what it was trained on, and how it scored."""

import posixpath
from collections.abc import Iterator
from typing import Any

import pandas as pd

from brainscale import storage
from brainscale.config.spec import Clean
from brainscale.inference.membership import Seen
from brainscale.inference.model_config import FORMAT_VERSION, Config, read_private, read_units, spelled_rates
from brainscale.report.summaries import counts
from brainscale.report.text import answer_of, score_lines

_NAMED_UNITS = 4


def headline(config: Config) -> str:
    architecture = config["architecture"]
    if not architecture["outputs"]:
        return f"model: {architecture['model']}"
    role = f"classes {', '.join(config['classes'])}" if config["classes"] else architecture["task"]
    return f"model: {architecture['model']}, {role}"


def _settings(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in values.items() if value is not None) or "none"


def _network(url: str, config: Config) -> Iterator[str]:
    architecture = config["architecture"]
    if architecture["has_encoder"]:
        sizes = {key: architecture["config"][key] for key in ("preset", "width", "layers")}
        yield f"encoder: {architecture['config']['encoder']}, {_settings(sizes)}"
    if architecture["objective"]:
        yield f"objective: {architecture['objective']}"
    for head in config["settings"].get("finetune", {}).values():
        yield f"head: {_settings({key: head[key] for key in ('target', 'init', 'mode', 'epochs')})}"
    if architecture["outputs"]:
        weights = architecture["members"]
        if (
            len(weights) > 1 and config["format_version"] < FORMAT_VERSION
        ):  # which kept them among its tensors
            from brainscale.inference.model_folder import Trained

            weights = Trained.load(url).architecture.members
        yield f"answers as: {answer_of(weights)}"
    if architecture["joint_readouts"]:
        yield "This head is from before version 0.3, so its network includes linear readouts."
    if config.get("selected_by"):
        known = config.get("where", {})
        conditions = (" ".join([name, *known.get(name, [])]) for name in config["selected_by"])
        yield f"trained on a selection by: {'; '.join(conditions)}"


def _inputs(config: Config, units: pd.DataFrame) -> Iterator[str]:
    spec, shape = config["spec"], config["architecture"]["shape"]
    names = ", ".join([*units.name[:_NAMED_UNITS], *["..."] * (len(units) > _NAMED_UNITS)])
    space = f" in {spec['space']}" if spec["space"] else ""
    yield f"units: {len(units)} of {spec['modality']}{space} ({names}), read from {spec['family']}"
    yield f"systems: {counts(units.system)}"
    if others := config["other_modalities"]:
        yield f"also pretrained on: {len(others)} other kind(s) of input, of {', '.join(sorted(set(others)))}"
    yield f"cleaning: {_settings(Clean.model_validate(spec['clean']).model_dump())}"
    yield f"rate: {spelled_rates(config) if config['repetition_time'] else 'unknown'}"
    lengths = " to ".join(map(str, sorted({shape["shortest"], shape["longest"]})))
    cut = {key: spec["windows"][key] for key in ("at", "length", "stride", "delay")}
    yield f"samples: {shape['windows']} window(s) of {lengths} time points ({_settings(cut)})"


def _training_data(url: str, config: Config) -> Iterator[str]:
    seen = Seen.of(url, config)
    yield "training data, stage by stage:"
    for size in seen.sizes:
        name = size["dataset"] or "unnamed"
        yield f"  {name}: {size['recordings']} recording(s) of {size['subjects']} subject(s)"
    for name in sorted(seen.without_ids().unlisted - {size["dataset"] for size in seen.sizes}):
        people = f"{len(seen.subjects[name])} subject(s)" if name in seen.subjects else "of unknown size"
        yield f"  {name or 'unnamed'}: {people}"
    if "subjects" in config["seen"]:
        yield "This folder holds hashes of ids, which can be reversed. To share it, copy it with save_model."
    elif read_private(url, config) is None:
        yield "It lies outside its run, so a test on a data set of the same name needs `disjoint`."


def _scores(url: str, config: Config) -> Iterator[str]:
    scores = config.get("scores")
    in_run = storage.join(posixpath.dirname(url), "scores.json")
    if config["format_version"] == 1 and url.endswith("/model") and storage.exists(in_run):
        scores = storage.read_json(in_run)
    if scores:
        yield from score_lines("scores when it was trained", scores)
    elif config["architecture"]["outputs"]:
        yield "scores: none are recorded"


def model_card(url: str, config: Config) -> Iterator[str]:
    yield headline(config)
    yield from _network(url, config)
    yield from _inputs(config, read_units(url, config)[0])
    yield from _training_data(url, config)
    yield from _scores(url, config)
