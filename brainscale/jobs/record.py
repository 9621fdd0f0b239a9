"""A run's job.yaml and split.tsv, and the settings that its stages have been trained with."""

import os
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import pandas as pd
import yaml
from pydantic import BaseModel

from brainscale import storage
from brainscale.config.job import Finetune, Job, Pretrain
from brainscale.config.loading import escaped, redacted, unescaped, validate
from brainscale.config.model import read_model
from brainscale.errors import UserError
from brainscale.evaluation.splits import COLUMNS
from brainscale.inference.model_config import read_config, trained_settings
from brainscale.jobs.checkpoint_folder import CheckpointFolder
from brainscale.jobs.folders import fold_folders, is_finished, possible_stages
from brainscale.migrations.settings import upgraded
from brainscale.recordings.tables import from_tsv, to_tsv

_LIBRARIES = ("brainscale", "torch", "deepspeed", "ray", "numpy", "nilearn")
Settings = dict[str, Any]


class Provenance(BaseModel):
    """What job.yaml says of a run beyond its job."""

    store: str  # the versions of the stores in `data`, joined by +
    stores: list[str] = []  # their URLs
    extra_store: str = ""  # likewise, of `pretrain.extra_data`
    extra_stores: list[str] = []
    labels: str = ""  # the versions that the labels come from, where they are later ones
    unchecked: list[str] = []  # why the last command could not tell whether the data have changed
    versions: dict[str, str | None] = {}
    directory: str = ""
    scan: str | None = None
    # The keys of the model and the stages that the user set. Version 0.1 did not record them.
    written: list[str] | None = None


@dataclass(frozen=True)
class Record:
    job: Job
    provenance: Provenance


def refuse_changes(output: str, changes: list[str]) -> None:
    if changes:
        lines = "".join(f"\n  {change}" for change in dict.fromkeys(changes))
        raise UserError(
            f"{output} was trained with other settings:{lines}\nRestore them, or use a new output."
        )


def written_job(output: str) -> dict[str, Any] | None:
    """The run's job.yaml as it is written, or None where there is none."""
    url = storage.join(output, "job.yaml")
    try:
        recorded = yaml.safe_load(storage.read(url))
    except FileNotFoundError:
        return None
    except yaml.YAMLError:
        recorded = None
    if not isinstance(recorded, dict) or "provenance" not in recorded:
        raise UserError(
            f"brainscale did not write {url}, and a run there would overwrite it. Use another folder."
        )
    return unescaped(recorded, url)


def has_begun(output: str) -> bool:
    """Whether a stage has left a model or a checkpoint, even a damaged one."""
    for stage in possible_stages(output):
        checkpoints = CheckpointFolder(storage.join(output, stage))
        if is_finished(checkpoints.stage_url) or any(map(checkpoints.is_committed, checkpoints.steps())):
            return True
    return False


def read_record(output: str) -> Record | None:
    """Of a run that has begun to train. Until then, anything may change."""
    values = written_job(output)
    if values is None or not any(map(has_begun, [output, *fold_folders(output)])):
        return None
    job = validate(Job, values, storage.join(output, "job.yaml"))
    return Record(job, Provenance.model_validate(values["provenance"]))


def _with_new_fields(stored: Settings) -> Settings:
    """Read through the types, so that a field which was added since has its default."""
    settings = upgraded(stored)
    settings["model"] = read_model(settings["model"]).model_dump(mode="json")
    if "pretrain" in settings:
        settings["pretrain"] = Pretrain.model_validate(settings["pretrain"]).settings()
    if "finetune" in settings:
        settings["finetune"] = {
            name: Finetune.model_validate(head | {"where": {}}).settings() | {"where": head.get("where")}
            for name, head in settings["finetune"].items()
        }
    return settings


def recorded_settings(stage_url: str) -> Settings | None:
    """What a stage has been trained with, or None if it has left neither a model nor a checkpoint."""
    model = storage.join(stage_url, "model")
    if config := read_config(model):
        return _with_new_fields(trained_settings(model, config))
    manifest = CheckpointFolder(stage_url).newest_manifest()
    return _with_new_fields(manifest.settings) if manifest else None


def begun_stages(output: str) -> dict[str, Settings]:
    """Also the heads that the job no longer names."""
    found = {stage: recorded_settings(storage.join(output, stage)) for stage in possible_stages(output)}
    return {stage: settings for stage, settings in found.items() if settings}


def recorded_split(output: str) -> pd.DataFrame | None:
    with suppress(FileNotFoundError):
        if has_begun(output):
            return from_tsv(storage.read(storage.join(output, "split.tsv"))).set_axis(COLUMNS, axis=1)
    return None


def _write_job(output: str, values: dict[str, Any]) -> None:
    text = yaml.safe_dump(escaped(values), sort_keys=False, allow_unicode=True)
    storage.write(storage.join(output, "job.yaml"), text.encode())


def record_backend(output: str, backend: str) -> None:
    """Only a worker knows it, from its own device."""
    values = written_job(output)
    assert values is not None
    _write_job(output, values | {"provenance": values["provenance"] | {"scan": backend}})


def _version(library: str) -> str | None:
    """None for code that was sent to a cluster and is not installed there."""
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def write_record(job: Job, of_data: Provenance, split: pd.DataFrame | None) -> None:
    before = read_record(job.output)
    provenance = of_data.model_copy(
        update={
            "versions": {name: _version(name) for name in _LIBRARIES},
            "directory": os.getcwd(),
            # What the workers added still holds if this command finds nothing to train.
            "scan": before.provenance.scan if before else None,
            # A run's own job.yaml has every key, and says nothing of what the user set.
            "written": job.provenance.get("written") if job.provenance else job.written_keys(),
        }
    )
    described = redacted(provenance.model_dump(exclude_defaults=True))
    _write_job(job.output, redacted(job.model_dump(mode="json")) | {"provenance": described})
    if job.split is not None and split is not None:
        name = job.split.group if job.split.group not in COLUMNS else "group"
        storage.write(storage.join(job.output, "split.tsv"), to_tsv(split.rename(columns={"group": name})))
