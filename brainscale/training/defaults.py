"""The values of the keys that a job leaves unset.

A run that has begun keeps the values that it began with, whatever the defaults are now. A job that continues
a model takes that model's. The rest follow from the preset and the amount of data.
"""

import math
from typing import Any, TypeVar

import numpy as np

from brainscale.config.job import Job
from brainscale.config.loading import Section, validate
from brainscale.config.model import ModelConfig, read_model, validate_model
from brainscale.data.cohorts import Cohorts
from brainscale.errors import UserError
from brainscale.evaluation.tasks import Task, read_task
from brainscale.inference.model_config import read_config, require_config
from brainscale.migrations import settings as released
from brainscale.models.encoder import ENCODERS, Amount, TargetKind, encoder_class
from brainscale.models.external import external_class, with_numbers
from brainscale.models.objective import OBJECTIVES, objective_class
from brainscale.runtime import storage
from brainscale.training.record import Record, begun_stages
from brainscale.training.run_folder import fold_folders
from brainscale.training.stages import keeps_last_epoch, shape_of

Values = dict[str, Any]
S = TypeVar("S", bound=Section)
# Another library's model sees about this many samples, as in the 800 steps of 32 that suit EEGNet.
_EXTERNAL_SAMPLES = 25_600
# A refit doubles a head's time, and the more samples there are, the less a few further ones add.
_REFIT_SAMPLES, _REFIT_TIME_POINTS = 2000, 1_000_000


def head_defaults(model: ModelConfig, task: Task, amount: Amount) -> Values:
    """Asks the head's own encoder, which may be that of the model that it starts from."""
    is_small = amount.samples <= _REFIT_SAMPLES or amount.time_points <= _REFIT_TIME_POINTS
    needs_validation = task.head.patience or task.head.confounds or not keeps_last_epoch(task, model)
    values = {"refit": is_small and not needs_validation}
    if task.head.is_external:
        epochs = math.ceil(_EXTERNAL_SAMPLES / max(amount.samples, 1))
        return values | {"epochs": min(max(epochs, 10), 100), "lr": 0.003, "batch_size": 32}
    kind: TargetKind = (
        "units" if task.target.level == "unit" else "classes" if task.target.classes else "numbers"
    )
    return values | encoder_class(model).head_defaults(model, task.head, kind, amount)


def require_trusted(job: Job, url: str, model: ModelConfig) -> None:
    """A model folder does not get to choose code to import."""
    if model.encoder not in (*ENCODERS, job.model.encoder):
        raise UserError(
            f"{url} needs the code of {model.encoder}. If you trust it, write that name as model.encoder."
        )


def model_of(job: Job, name: str) -> ModelConfig:
    """The settings of a head's encoder. A finished head's start may be gone, and then its own model tells."""
    url = job.finetune[name].init_url
    start = read_config(storage.absolute(url)) if url else None
    for run in (fold_folders(job.output) or [job.output]) if url else ():
        start = start or read_config(storage.join(run, "finetune", name, "model"))
    model = read_model(start["architecture"]["config"]) if start else job.model
    require_trusted(job, f"finetune.{name}.init: {url}", model)
    return model


def _filled(section: S, values: Values, key: str) -> S:
    """With `values` for the keys that the user left out or set to null. It still knows which those are."""
    written = section.model_dump(exclude_unset=True)
    kept = {name: value for name, value in written.items() if value is not None or name not in values}
    filled: Any = (
        validate_model(values | kept, "job")
        if key == "model"
        else validate(type(section), values | kept, key)
    )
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
        model = unset("model", stored["model"], released.model_defaults(stored["model"]))
        if written is None:
            model["encoder"] = stored["model"]["encoder"]
    begun = {stage for run in fold_folders(job.output) or [job.output] for stage in begun_stages(run)}

    def is_redefined(name: str) -> bool:
        """A head that has not begun may become another, which its old defaults would not suit."""
        if name not in job.finetune or f"finetune/{name}" in begun:
            return False
        before = stored["finetune"][name]
        now = released.for_begun_head(job.finetune[name], before).model_dump(mode="json")
        keys = {key for key in now if f"finetune.{name}.{key}" in (written or ())}
        return any(before[key] != now[key] for key in keys | job.finetune[name].model_fields_set)

    pretrain = stored.get("pretrain")
    heads = {
        name: unset(f"finetune.{name}", head, released.HEAD_DEFAULTS)
        for name, head in stored["finetune"].items()
        if not is_redefined(name)
    }
    kept = {
        name: released.for_begun_head(head, stored["finetune"][name] if name in heads else {})
        for name, head in job.finetune.items()
    }
    job = job.model_copy(update={"finetune": kept})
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
    read = with_numbers(getattr(section, "options", {})) | options.model_dump(mode="json")
    completed = section.model_copy(update=unset | {"options": read})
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
        units = max(len(kind.units) for kind in pretraining.kinds)
        amount = Amount(len(pretraining), int(pretraining.samples.length.sum()), pretraining.modality, units)
        if (chosen := job.pretrain.objective or encoder.objective) is None:
            raise UserError(f"pretrain.objective: {job.model.encoder} has no objective of its own. Name one.")
        values = encoder.pretrain_defaults(job.model, job.pretrain, amount) | {"objective": chosen}
        objective = objective_class(chosen)
        objective.check(encoder)
        sections["pretrain"] = _completed(
            job.pretrain,
            values,
            objective.read_options(job.pretrain.options, "pretrain.options"),
        )
    are_trials = bool(job.finetune) and shape_of(data, np.arange(len(data))).is_fmri_trial
    for name, head in job.finetune.items():
        if head.is_external:
            external_class(head.model, f"finetune.{name}.model")
        task = read_task(name, job.head(name), data.samples, data.participant_columns)
        lengths = data.samples.length[task.target.is_labelled]
        counts = round(head.labels * len(lengths)), round(head.labels * lengths.sum())
        amount = Amount(*counts, data.modality, are_fmri_trials=are_trials)
        sections["finetune"][name] = _completed(
            head, head_defaults(model_of(job, name), task, amount), task.options
        )
    return job.model_copy(update=sections)
