"""Cohorts that are described instead of read."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from brainscale.config.job import Job
from brainscale.config.loading import Section, resolve, validate
from brainscale.config.spec import Source, Spec
from brainscale.data.planning import Entry, Plan
from brainscale.data.store import Tables, open_store
from brainscale.data.windows import MOST_SAMPLES, check_samples, cut, samples_on_grid
from brainscale.errors import UserError
from brainscale.evaluation.tasks import TASKS
from brainscale.recordings import formats
from brainscale.recordings.catalogue import MOST_RECORDINGS
from brainscale.recordings.formats import Files, Header, Units, check_size, unit_table, within
from brainscale.recordings.recording import Recording
from brainscale.recordings.tables import canonical
from brainscale.recordings.timing import Stretch, Timeline
from brainscale.runtime import storage

# A cohort that is only described, so that a job can be sized before its recordings are there.


class Cohort(Section):
    """The `cohort.KEY=VALUE` arguments of `inspect JOB` and `doctor JOB`."""

    people: PositiveInt
    """How many there are."""
    units: int = Field(ge=2)
    """Voxels, vertices, parcels, components or channels."""
    time_points: int = Field(ge=2)
    """The time points of a recording, after any resampling."""
    recordings: PositiveInt = 1
    """The recordings of each person."""
    events: PositiveInt | None = None
    """In each recording. It is needed where `windows.at` is `events`."""
    classes: int = Field(default=2, ge=2, le=100_000)
    """The classes of each head that classifies."""
    repetition_time: PositiveFloat | None = None
    """In seconds. Unset, it follows from `rate`, or from the spec."""
    rate: PositiveFloat | None = None
    """In Hz, after any resampling."""
    modality: Literal["fmri", "eeg", "meg"] | None = None
    """Unset, `eeg` where the spec names sensor files, and else `fmri`."""

    @model_validator(mode="after")
    def _one_rate(self) -> Self:
        if self.rate and self.repetition_time:
            raise ValueError("rate and repetition_time say the same thing. Keep one.")
        return self


class _Arguments(Section):
    cohort: Cohort | None = None


def split_cohort(overrides: Sequence[str]) -> tuple[list[str], Cohort | None]:
    """The job's own overrides, and the cohort that the others describe."""
    described = [each for each in overrides if each.startswith("cohort.")]
    arguments = validate(_Arguments, resolve({}, described, "the arguments"), "the arguments")
    return [each for each in overrides if each not in described], arguments.cohort


# A described cohort as the plan of a store, which the planning of a job takes as it takes any other.

# The columns that stand for the job's own.
CLASS, NUMBER = "described_class", "described_number"
_NOWHERE = "memory://described"
_SYSTEMS, _BRAIN_MM = 7, 140


def spec_of(job: Job) -> Spec:
    """Finds the spec of the job's first data. A store that is not there yet is taken to have the default
    settings."""
    first = job.sources[0]
    if isinstance(first, Spec):
        return first
    if storage.exists(storage.join(storage.absolute(first), "manifest.json")):
        return Spec.model_validate(open_store(first).spec)
    return Spec(store=first, source=Source(root=_NOWHERE, recordings="*.npy"))


def without_own_columns(job: Job) -> Job:
    """The job on made-up labels, which every sample has. A user's task may read any column, so it goes."""
    heads = {}
    for name, head in job.finetune.items():
        if head.task in TASKS:
            target = head.target and (CLASS if head.task == "classification" else NUMBER)
            unselected: dict[str, Any] = {"where": {}, "merge": {}, "positive": None, "covariates": []}
            unselected |= {"confounds": [], "permutations": 0}
            heads[name] = head.model_copy(update=unselected | {"target": target, "disjoint": True})
    split = job.split
    if split is not None:
        changes = {
            "group": "path" if canonical(split.group) in ("run", "session") else "subject",
            "folds": split.folds if isinstance(split.folds, int) else 5,
            "test": "all" if split.test == "all" else "0",
            "validation": None if split.validates else "none",
        }
        split = split.model_copy(update=changes)
    pretrain = job.pretrain and job.pretrain.model_copy(update={"disjoint": True, "patience": None})
    sections: dict[str, Any] = {"split": split, "pretrain": pretrain, "finetune": heads}
    return job.model_copy(update=sections | {"output": _NOWHERE, "tune": None, "fold_settings": {}})


def _units(count: int, modality: str) -> Units:
    """On a grid that fills the head, in systems of equal size."""
    side = math.ceil(count ** (1 / 3))
    places = np.column_stack(np.unravel_index(np.arange(count), (side,) * 3))
    table = unit_table((f"unit {number}" for number in range(count)), (places / side - 0.5) * _BRAIN_MM)
    table["system"] = [f"system {number * _SYSTEMS // count}" for number in range(count)]
    return Units(table if modality == "fmri" else table.assign(type=modality), modality)


def _seconds_per_point(spec: Spec, cohort: Cohort, modality: str) -> float | None:
    rate = cohort.rate or spec.clean.resample
    stated = spec.source.repetition_time
    seconds = cohort.repetition_time or (1 / rate if rate else stated if isinstance(stated, float) else None)
    windows = spec.windows
    in_seconds = any(isinstance(each, str) for each in (windows.length, windows.stride, windows.delay))
    if seconds is None and (in_seconds or windows.at == "events" or modality != "fmri"):
        raise UserError("The samples depend on the rate. Give cohort.repetition_time, or cohort.rate in Hz.")
    return seconds


def unbroken_recording(family: str, time_points: int, seconds: float | None) -> Recording:
    segments = [(0.0, time_points)]
    timeline = Timeline(seconds, [Stretch(0, time_points, 0.0, 0.0)], volumes=time_points)
    files = Files("a recording of the cohort")
    return Recording("", family, files, "", Header(segments, seconds), timeline, [], segments, seconds)


def _entry(spec: Spec, cohort: Cohort, recording: Recording) -> Entry:
    windows, events = spec.windows, None
    if windows.at == "events":
        if cohort.events is None:
            raise UserError("The spec's windows start at events. Give cohort.events, for each recording.")
        within("The cohort", cohort.events, MOST_SAMPLES, "events in a recording")
        # They fill the recording. Where they lie changes no size, so all are put where they must fit.
        duration = recording.time_points * recording.seconds_per_point("windows.at") / cohort.events
        events = pd.DataFrame({"onset": np.zeros(cohort.events), "duration": duration})
        windows = windows.model_copy(update={"delay": 0})
    spans, _, left_out = cut(windows, recording, events)
    return Entry(recording, spans, left_out)


def plan_of(spec: Spec, units: Units, entries: list[Entry], subjects: np.ndarray, classes: int) -> Plan:
    """Makes a plan of recordings that are all cut as the first is. `subjects` has each one's number."""
    first, count = entries[0], len(entries)
    recordings = pd.DataFrame({"subject": subjects.astype(str), "path": np.arange(count).astype(str)})
    if spec.source.dataset:
        recordings["dataset"] = spec.source.dataset
    numbers = np.arange(count).repeat(len(first.spans))
    samples = recordings.iloc[numbers].reset_index(drop=True)
    samples = samples.assign(
        key=samples.path,
        recording=numbers,
        start=np.tile([span.start for span in first.spans], count),
        length=np.tile([span.length for span in first.spans], count),
    )
    samples[CLASS] = pd.Categorical.from_codes(
        samples.index % classes, [f"class {n}" for n in range(classes)]
    )
    samples[NUMBER] = samples.index % 10
    seconds = np.full(count, first.recording.repetition_time, float)
    recordings = recordings.assign(time_points=first.recording.time_points, repetition_time=seconds)
    return Plan(spec, units, entries, Tables(recordings, samples, [], bytes), [], {}, {}, [])


def plan_described(spec: Spec, cohort: Cohort) -> Plan:
    """Every entry is the same one. Nothing is read."""
    pattern = spec.source.recordings
    family = formats.family(pattern, spec) if formats.family_by_ending(pattern) else "series"
    modality = cohort.modality or ("eeg" if family == "sensors" else "fmri")
    check_size("A recording of the cohort", cohort.time_points, cohort.units)
    recording = unbroken_recording(family, cohort.time_points, _seconds_per_point(spec, cohort, modality))
    count = cohort.people * cohort.recordings
    within("The cohort", count, MOST_RECORDINGS, "recordings")
    check_samples(samples_on_grid(spec.windows, recording))
    entry = _entry(spec, cohort, recording)
    check_samples(count * len(entry.spans))
    subjects = np.arange(cohort.people).repeat(cohort.recordings)
    return plan_of(spec, _units(cohort.units, modality), [entry] * count, subjects, cohort.classes)
