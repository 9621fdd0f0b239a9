"""What a model is applied to: a store, a spec or raw recordings, checked against what the model expects."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pandas as pd

from brainscale import storage
from brainscale.config.loading import differences
from brainscale.config.spec import load_spec
from brainscale.errors import UserError
from brainscale.features.components import same_units
from brainscale.inference.model_config import check_modality, check_rates
from brainscale.inference.model_folder import Trained
from brainscale.inference.raw import plan_for, plans_of_files
from brainscale.shards.cohorts import sample_form
from brainscale.shards.plan import Plan
from brainscale.shards.sample import Sample
from brainscale.shards.store import Store, open_store
from brainscale.shards.stream import Stream
from brainscale.shards.tasks import cut_samples, task_of
from brainscale.shards.writer import report_failures

_READ_AHEAD = 8


@dataclass(frozen=True)
class Source:
    samples: pd.DataFrame
    # The samples at rising indices. No more than a recording is held at a time.
    read: Callable[[np.ndarray], Iterator[Sample]]


def _check(model: Trained, origin: str, spec: dict, recordings: pd.DataFrame) -> None:
    changes, lengths = (
        differences(sample_form(model.config["spec"]), sample_form(spec)),
        model.config["spec"]["lengths"],
    )
    if spec["windows"]["length"] not in lengths:
        changes += differences(lengths[0], spec["windows"]["length"], "windows.length")
    if changes:
        raise UserError(f"{origin} differs from the model's own spec: {'; '.join(changes)}. Make them agree.")
    check_rates(model.config, model.url, recordings.path.tolist(), recordings.repetition_time.to_numpy(float))


def from_store(model: Trained, store: Store) -> Source:
    check_modality(model.config, model.url, store.modality)
    if not same_units(model.units.table, store.units):
        raise UserError(
            f"The {len(store.units)} units of {store.url} are not the model's {len(model.units.table)}. "
            "Use a store of its units, or name raw images or sensor recordings, which are read on them."
        )
    _check(model, store.url, store.spec, store.recordings)
    stream = Stream(store, _READ_AHEAD, 0)
    return Source(
        store.samples, lambda indices: (group[0] for group in stream.read([i] for i in indices.tolist()))
    )


def _from_plans(model: Trained, origin: str, plans: list[Plan]) -> Source:
    for plan in plans:
        report_failures(plan)
        _check(model, origin, plan.spec.model_dump(mode="json"), plan.recordings)
    entries = [(task, entry) for plan in plans for task in [task_of(plan)] for entry in plan.entries]
    starts = np.cumsum([0, *(len(entry.spans) for _, entry in entries)])

    def read(indices: np.ndarray) -> Iterator[Sample]:
        for recording, own in groupby(indices, lambda index: np.searchsorted(starts, index, "right") - 1):
            task, entry = entries[recording]
            wanted = {index - starts[recording] for index in own}
            yield from cut_samples(task, entry, entry.recording.read(task.spec, task.units), only=wanted)

    # Every study has a sub-01.
    names = pd.concat([plan.recordings.subject.drop_duplicates() for plan in plans])
    tables = [
        plan.samples.assign(subject=storage.redact(plan.spec.source.root) + "/" + plan.samples.subject)
        if names.duplicated().any()
        else plan.samples
        for plan in plans
    ]
    return Source(pd.concat(tables, ignore_index=True), read)


def open_source(model: Trained, locations: Sequence[str], overrides: Sequence[str] = ()) -> Source:
    first, alone = storage.absolute(locations[0]), len(locations) == 1
    if alone and first.lower().endswith((".yaml", ".yml")):
        return _from_plans(model, first, [plan_for(model, load_spec(first, overrides))])
    is_folder = storage.exists(first) and storage.info(first)["type"] == "directory"
    if alone and is_folder and storage.exists(storage.join(first, "manifest.json")):
        if overrides:
            raise UserError(f"{first} is a store, so {overrides[0]} cannot apply. Name its spec instead.")
        return from_store(model, open_store(first))
    return _from_plans(
        model, "The spec with its overrides", list(plans_of_files(model, locations, overrides))
    )
