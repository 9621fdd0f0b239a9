"""What a run began with, and how its data have changed since."""

import itertools
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd
import yaml
from pydantic import BaseModel

from brainscale.config.job import Finetune, Job, Pretrain
from brainscale.config.loading import escaped, redacted, unescaped, validate
from brainscale.config.model import read_model
from brainscale.data.cohorts import Cohorts
from brainscale.data.planning import Plan
from brainscale.data.store import Store, open_store
from brainscale.data.versions import changes, relabelled
from brainscale.errors import BrainscaleError, UserError
from brainscale.evaluation.confounds import read_confounds
from brainscale.evaluation.splits import COLUMNS
from brainscale.evaluation.tasks import TASKS, read_task
from brainscale.inference.model_config import read_config, trained_settings
from brainscale.migrations.settings import upgraded
from brainscale.recordings.tables import canonical, from_tsv, to_tsv
from brainscale.runtime import storage
from brainscale.runtime.storage.lease import Lease
from brainscale.training.run_folder import CheckpointFolder, fold_folders, is_finished, possible_stages

log = logging.getLogger(__name__)


# A run's job.yaml and split.tsv, and the settings that its stages have been trained with.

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
    """Reads the record of a run that has begun to train. Until then, anything may change."""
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
    """Only a worker knows it, from its own device. The pretraining that trials share has no job.yaml."""
    if values := written_job(output):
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


# A run keeps its recordings and its split, and follows corrections of its labels.

_FILE = "labels.json"
Part = TypeVar("Part", bound=Store | Plan)


def split_columns(job: Job) -> list[str]:
    return [name for name in (job.split.group, job.split.folds) if isinstance(name, str)] if job.split else []


def narrowed(job: Job, part: Part) -> Part:
    """Keeps, of a wide participants table, only the columns that the job names. A user's task may read
    any."""
    names = split_columns(job)
    for head in job.finetune.values():
        if head.task not in TASKS:
            return part
        names += [head.target or "", *head.where, *head.covariates, *head.confounds]
    return cast(Part, part.with_labels(names))


def labelled_data(
    job: Job, stores: Sequence[Store | Plan], labels: Sequence[Store | Plan] | None = None
) -> Cohorts:
    """The samples of each of `stores`, with its own labels or those of its counterpart in `labels`."""
    parts: list[Store | Plan] = []
    for store, later in zip(stores, labels or stores, strict=True):
        if isinstance(store, Plan) or (isinstance(later, Store) and later.fingerprint == store.fingerprint):
            parts.append(narrowed(job, store))
        else:
            parts.append(relabelled(narrowed(job, store), narrowed(job, later), split_columns(job)))
    return Cohorts(parts)


def _checksum(job: Job, name: str, data: Cohorts) -> str | None:
    """Takes a checksum of all that a head takes from the labels. None where these labels would not do for
    it."""
    try:
        task = read_task(name, job.head(name), data.samples, data.participant_columns)
        confounds = to_tsv(read_confounds(task, data.samples)) if task.head.confounds else b""
    except UserError:
        return None
    target = task.target
    values = storage.checksum(np.nan_to_num(target.truth, nan=np.inf).astype("<f8").tobytes() + confounds)
    return storage.digest([target.classes, list(target.names), target.level, values])


def move(source: str, destination: str) -> None:
    """All is copied before anything is deleted. The labels' file goes last, so a cut move is made again."""
    names = sorted(storage.sizes(source), key=lambda name: name == _FILE)
    for name in names:
        storage.write(storage.join(destination, name), storage.read(storage.join(source, name)))
    for name in names:
        storage.remove(storage.join(source, name))
    storage.remove_folder(source)


def new_aside(output: str) -> str:
    """Names the next free `earlier/N`."""
    taken = storage.names(storage.join(output, "earlier"))
    return storage.join(output, "earlier", next(n for n in map(str, itertools.count(1)) if n not in taken))


def set_aside_outdated(job: Job, runs: list[str], began_with: Cohorts, data: Cohorts, lease: Lease) -> None:
    """Moves each head whose labels have changed to `earlier/N/`, so that it is trained again.

    `runs` are the outputs of the job's seeds and folds. A head that does not say what its labels were has
    those that the job `began_with`.
    """
    runs = [*runs, *fold_folders(job.output)]
    # The folders above the runs hold their mean scores.
    outputs = sorted({job.output, *runs, *(run.rpartition("/")[0] for run in runs if run != job.output)})
    aside = new_aside(job.output)
    for name in job.finetune:
        now, original = _checksum(job, name, data), _checksum(job, name, began_with)
        moved = False
        for output in outputs:
            folder = storage.join(output, "finetune", name)
            names = storage.names(folder)
            before = (
                storage.read_json(storage.join(folder, _FILE))["checksum"] if _FILE in names else original
            )
            if before == now:
                continue
            lease.check()
            if set(names) - {_FILE}:
                move(folder, aside + folder.removeprefix(job.output))
                moved = True
            storage.write_json(storage.join(folder, _FILE), {"checksum": now})
        if moved:
            log.warning(
                f"The labels of finetune/{name} have changed, so it trains again. What it had is in {aside}"
            )


# In what a run's results are not those of its data as they are now.


def _of_store(record: Record, url: str, began_with: str, labelled_by: str | None) -> list[str]:
    """`labelled_by` is None for extra data, whose labels nothing reads."""

    def version(fingerprint: str | None = None) -> Store:
        return narrowed(record.job, open_store(url, fingerprint))

    newest = version()
    if newest.fingerprint == began_with and labelled_by in (None, began_with):
        return []
    found = changes(version(began_with), newest)
    kept = {canonical(name) for name in [*split_columns(record.job), "subject", "dataset"]}
    of_split = {
        name: count for name, count in found.relabelled.items() if labelled_by and canonical(name) in kept
    }
    facts = []
    if ignored := replace(found, relabelled=of_split):
        facts.append(
            f"Since this run began, in {url}: {ignored}. The run keeps its recordings and its split, so its "
            "results are not those of the current data. For those, use a new output."
        )
    if labelled_by and labelled_by != newest.fingerprint:
        found = changes(version(labelled_by), newest)
        labels = {name: count for name, count in found.relabelled.items() if canonical(name) not in kept}
        if labels:
            text = replace(found, replaced=[], removed=[], added=[], units=False, relabelled=labels)
            facts.append(
                f"Since this job last ran, in {url}: {text}. Run it again to refit the heads that use them."
            )
    return facts


def read_staleness(output: str) -> list[str]:
    """Whole sentences for the output, `inspect` and the report. Current results have none."""
    record = read_record(output)
    if record is None:
        return []
    provenance = record.provenance
    facts = [f"The data could not be checked for changes: {reason}" for reason in provenance.unchecked]
    labels = (provenance.labels or provenance.store).split("+")
    stores = [
        *zip(provenance.stores, provenance.store.split("+"), labels, strict=False),
        *(
            (url, version, None)
            for url, version in zip(provenance.extra_stores, provenance.extra_store.split("+"), strict=False)
        ),
    ]
    for url, began_with, labelled_by in stores:
        try:
            facts += _of_store(record, url, began_with, labelled_by)
        except BrainscaleError as error:  # a run may be read on a machine that cannot reach its store
            facts.append(f"The data could not be checked for changes: {error}")
    return facts
