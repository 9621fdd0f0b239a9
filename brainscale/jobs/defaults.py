"""The values of the keys that a job leaves unset.

A run that has begun keeps the values that it began with, whatever the defaults are now. A job that continues
a model takes that model's. The rest follow from the preset and the amount of data.
"""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

from brainscale import storage
from brainscale.config import released
from brainscale.config.job import Job, Pretrain
from brainscale.config.loading import Section, validate
from brainscale.config.model import BrainMambaConfig
from brainscale.inference.model_config import read_config, require_config
from brainscale.jobs.folders import fold_folders
from brainscale.jobs.record import Record, begun_stages
from brainscale.models.encoder import ENCODERS, encoder_class
from brainscale.models.sources.decoder import span_of
from brainscale.objectives import OBJECTIVES, objective_class
from brainscale.shards.cohorts import Cohorts
from brainscale.tasks import read_task
from brainscale.tasks.base import Task

Values = dict[str, Any]
S = TypeVar("S", bound=Section)
_SHORT_WINDOW, _STEPS_OF_ONE_CROP, _FEWEST_EPOCHS, _FEWEST_STEPS = 16, 10, 2, 200
_EPOCHS_OF_ONE_SAMPLE, _ANOMALY_SAMPLES = 50, 1500


@dataclass(frozen=True)
class Amount:
    """How much a stage has to train on. It is counted over all folds, so that they get the same settings."""

    samples: int
    time_points: int  # of all samples together


def _batch_size(samples: int) -> int:
    return min(max(2 ** round(math.log2(max(samples, 1)) / 2), 16), 64)


def pretrain_defaults(model: BrainMambaConfig, stage: Pretrain, amount: Amount, modality: str) -> Values:
    if model.encoder != "sources":
        return {"objective": "contrastive", "steps": 1000, "lr": 0.001, "batch_size": 16}
    # Windows of a few time points need more of them in a step.
    is_short = amount.time_points < _SHORT_WINDOW * amount.samples
    batch_size = stage.batch_size or (_batch_size(amount.samples) if is_short else 16)
    # A long recording holds several crops. More of them, or a larger model, repay more steps.
    crops = max(amount.samples, amount.time_points / span_of(modality))
    size = model.width * model.layers / BrainMambaConfig().width
    steps = max(_STEPS_OF_ONE_CROP * crops**0.45 * math.sqrt(size), _FEWEST_EPOCHS * crops / batch_size)
    steps = max(10 * math.ceil(steps / 10), _FEWEST_STEPS)
    return {"objective": "masked", "steps": steps, "lr": 0.004, "batch_size": batch_size}


def head_defaults(model: BrainMambaConfig, task: Task, amount: Amount) -> Values:
    """`model` is the head's own, which may be that of the model that it starts from."""
    if model.encoder == "sources" and task.target.level == "unit":
        return {"epochs": math.ceil(_ANOMALY_SAMPLES / max(amount.samples, 1)), "lr": 0.01, "batch_size": 16}
    if not task.is_stacked(model):
        return {"epochs": 20, "lr": 0.001, "batch_size": 16}
    epochs = _EPOCHS_OF_ONE_SAMPLE / max(amount.samples, 1) ** 0.25
    values: Values = {"lr": 0.006, "batch_size": _batch_size(amount.samples), "encoder_lr": 1.0}
    if task.target.classes:
        values["loss"] = "cross-entropy"
    if task.head.model == "fst-mamba":  # whose steps cost several times as much
        return values | {"epochs": math.ceil(epochs / 2)}
    return values | {"epochs": math.ceil(epochs), "mode": "full"}


def model_of(job: Job, name: str) -> BrainMambaConfig:
    """The settings of a head's encoder. A finished head's start may be gone, and then its own model tells."""
    url = job.finetune[name].init_url
    start = read_config(storage.absolute(url)) if url else None
    for run in (fold_folders(job.output) or [job.output]) if url else ():
        start = start or read_config(storage.join(run, "finetune", name, "model"))
    return BrainMambaConfig.model_validate(start["architecture"]["config"]) if start else job.model


def _filled(section: S, values: Values, key: str) -> S:
    """With `values` for the keys that the user left out or set to null. It still knows which those are."""
    written = section.model_dump(exclude_unset=True)
    kept = {name: value for name, value in written.items() if value is not None or name not in values}
    filled = validate(type(section), values | kept, key)
    object.__setattr__(filled, "__pydantic_fields_set__", set(section.model_fields_set))
    return filled


def _with_sections(job: Job, model: Values, pretrain: Values, heads: dict[str, Values]) -> Job:
    sections = {
        "model": _filled(job.model, model, "model"),
        "pretrain": job.pretrain and _filled(job.pretrain, pretrain, "pretrain"),
        "finetune": {
            name: _filled(head, heads.get(name, {}), f"finetune.{name}")
            for name, head in job.finetune.items()
        },
    }
    return job.model_copy(update=sections)


def _fits(job: Job, model: Values) -> bool:
    """Sizes are of no use under another preset or encoder."""
    written = job.model.model_dump(include={"preset", "encoder"}, exclude_unset=True)
    return written.items() <= model.items()


def with_recorded_values(job: Job, record: Record | None) -> Job:
    """A key that the user did set, and has since removed, gets today's default, and so counts as changed."""
    stored: Values = {"finetune": {}}
    if record:
        stored = record.job.model_dump(mode="json")
    else:  # stages without a job.yaml
        for settings in begun_stages(job.output).values():
            stored |= settings | {"finetune": stored["finetune"] | settings.get("finetune", {})}
    if "model" not in stored:
        return job
    written = record.provenance.written if record else None

    def unset(key: str, values: Values, defaults: Values) -> Values:
        if written is None:
            return {name: value for name, value in defaults.items() if values[name] == value}
        return {name: value for name, value in values.items() if f"{key}.{name}" not in written}

    model = {}
    if _fits(job, stored["model"]):
        model = unset("model", stored["model"], released.MODEL_DEFAULTS.get(stored["model"]["preset"], {}))
        if written is None:  # or the old defaults among these would select the per-unit encoder
            model["encoder"] = stored["model"]["encoder"]
    begun = {stage for run in fold_folders(job.output) or [job.output] for stage in begun_stages(run)}

    def is_redefined(name: str) -> bool:
        """A head that has not begun may become another, which its old defaults would not suit."""
        if name not in job.finetune or f"finetune/{name}" in begun:
            return False
        before, now = stored["finetune"][name], job.finetune[name].model_dump(mode="json")
        keys = {key for key in now if f"finetune.{name}.{key}" in (written or ())}
        return any(before[key] != now[key] for key in keys | job.finetune[name].model_fields_set)

    pretrain = stored.get("pretrain")
    heads = {
        name: unset(f"finetune.{name}", head, released.HEAD_DEFAULTS)
        for name, head in stored["finetune"].items()
        if not is_redefined(name)
    }
    return _with_sections(
        job, model, unset("pretrain", pretrain, released.PRETRAIN_DEFAULTS) if pretrain else {}, heads
    )


def with_values_of_start(job: Job) -> Job:
    """`pretrain.init` decides the model, for the heads from scratch too."""
    if job.pretrain is None or job.pretrain.init is None:
        return job
    architecture = require_config(job.pretrain.init)["architecture"]
    # Only classes of ours or of the job's: a model folder does not get to choose code to import.
    model = architecture["config"]
    if not _fits(job, model) or model["encoder"] not in (*ENCODERS, job.model.encoder):
        model = {}
    objective = architecture["objective"]
    pretrain = {"objective": objective} if objective in OBJECTIVES else {}
    return job.model_copy(
        update={
            "model": _filled(job.model, model, "model"),
            "pretrain": _filled(job.pretrain, pretrain, "pretrain"),
        }
    )


def _completed(section: S, values: Values, options: Section) -> S:
    """Options are stored as their class reads them, so that `1e-3` and `0.001` are one value."""
    unset = {name: value for name, value in values.items() if getattr(section, name) is None}
    completed = section.model_copy(update=unset | {"options": options.model_dump(mode="json")})
    object.__setattr__(completed, "__pydantic_fields_set__", set(section.model_fields_set))
    return completed


def with_defaults(job: Job, data: Cohorts, pretraining: Cohorts) -> Job:
    """Also finds the classes that the job names, and checks their options."""
    encoder = encoder_class(job.model)
    sections: Values = {
        "model": _completed(job.model, {}, encoder.read_options(job.model.options, "model.options")),
        "finetune": {},
    }
    if job.pretrain:
        amount = Amount(len(pretraining), int(pretraining.samples.length.sum()))
        values = pretrain_defaults(job.model, job.pretrain, amount, pretraining.modality)
        objective = objective_class(job.pretrain.objective or values["objective"])
        objective.check(encoder)
        sections["pretrain"] = _completed(
            job.pretrain,
            values,
            objective.read_options(job.pretrain.options, "pretrain.options"),
        )
    for name, head in job.finetune.items():
        task = read_task(name, job.head(name), data.samples, data.participant_columns)
        lengths = data.samples.length[task.target.is_labelled]
        amount = Amount(round(head.labels * len(lengths)), round(head.labels * lengths.sum()))
        sections["finetune"][name] = _completed(
            head, head_defaults(model_of(job, name), task, amount), task.options
        )
    return job.model_copy(update=sections)
