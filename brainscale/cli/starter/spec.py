"""Guessing a spec."""

import logging
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import pandas as pd

from brainscale.cli.starter.draft import Draft, best_plan
from brainscale.cli.starter.folder import Folder
from brainscale.cli.starter.naming import is_named, literal
from brainscale.cli.starter.source import guess_source
from brainscale.cli.starter.units import unit_guesses
from brainscale.config.spec import Windows
from brainscale.data.planning import Plan
from brainscale.data.store import SAMPLE_COLUMNS
from brainscale.errors import UserError
from brainscale.recordings import bids, formats
from brainscale.recordings.bids import named_in
from brainscale.recordings.event_files import LABELS, OTHER_LABELS
from brainscale.recordings.events import ANNOTATIONS, NO_SEIZURE, TRIGGERS, EventReader
from brainscale.recordings.tables import canonical

log = logging.getLogger(__name__)


# Looks for labelled events, and describes them.

# The fewest events per recording that are taken for the trials of an experiment.
_TRIALS = 10
# Many BIDS data sets have no trial_type, or one that is the same throughout.
CLASS_COLUMNS = (*LABELS, *OTHER_LABELS, "stim_type", "value")
_NO_LABEL = r"onset|duration|sample|channels?|confidence|.*(file|time|index|number|id)|rt|trial|hed"
# The names of files that may list events, the likeliest first. TUH's `_bi` files have two classes.
_EVENT_FILES = (
    r"(event|onset)[^/]*\.[ct]sv$",
    r"\.(csv|tse)_bi$",
    r"\.tse$|hypnogram\.edf$|[-_]eve\.fif(\.gz)?$",
    r"(?<!spm)\.mat$",
    r"\.txt$",
    r"\.csv$",
)
_EXAMPLES, _MOST_PATTERNS = 20, 8


class Events(NamedTuple):
    source: Draft  # the keys that find them
    duration: float  # the usual one, in seconds
    are_many: bool
    are_adjacent: bool  # most start as the one before ends
    are_alike: bool  # nearly all have the usual duration


def event_label(events: pd.DataFrame) -> str | None:
    """Returns the column that says what each event is: one with a usual name, or the first that varies."""
    filled = [name for name in events.columns if name not in SAMPLE_COLUMNS and events[name].notna().any()]
    usual = [name for kind in CLASS_COLUMNS for name in filled if canonical(name) == kind]
    names = usual or [name for name in filled if not is_named(name, _NO_LABEL)]
    return max(names, key=lambda name: events[name].nunique() > 1, default=None)


def find_events(folder: Folder, survey: Plan) -> Events | None:
    """Returns the first kind of events that half the recordings of their tasks have, if any."""
    stated, rows = survey.spec.source.events, survey.recordings.to_dict("records")
    # A cohort may have events for one of its several tasks.
    tasks = survey.recordings.get("task", pd.Series("", survey.recordings.index)).fillna("")
    for pattern in [stated] if stated else [None, *_patterns_beside(folder, survey), ANNOTATIONS, TRIGGERS]:
        tables = {
            index: table
            for index, row in enumerate(rows)
            if (table := _read(folder, survey, pattern, index, row)) is not None
        }
        with_events = sorted(tasks[list(tables)].unique())
        if not tables or 2 * len(tables) < tasks.isin(with_events).sum():
            continue
        events = pd.concat(tables)
        duration = float(events.duration.fillna(0).median())
        are_many = len(events) >= _TRIALS * len(tables)
        # A clinician's notes are few and have no duration, and are no labels.
        if pattern in (ANNOTATIONS, TRIGGERS) and not (stated or duration or are_many):
            continue
        # One label tells nothing apart, unless the time outside its intervals is a class.
        if events.label.nunique() < 2 and not (stated or str(pattern).startswith("{stem}")):
            continue
        source = (
            Draft().set("source.events", pattern, "Guessed: each recording's events.") if pattern else Draft()
        )
        if len(with_events) < tasks.nunique():
            where = survey.spec.source.where | {"task": with_events}
            source = source.set("source.where", where, "The other tasks have no events.")
        if has_background := (events.label == NO_SEIZURE).any():
            source = source.set("windows.background", NO_SEIZURE, "Time that no event covers is this too.")
        spacing = events.onset.groupby(level=0).diff().median()
        are_alike = not has_background and ((events.duration - duration).abs() < 0.01 * duration).mean() > 0.9
        return Events(source, duration, are_many, abs(spacing - duration) < 0.01 * duration, are_alike)
    return None


def _read(
    folder: Folder, survey: Plan, pattern: str | None, index: int, row: dict[str, Any]
) -> pd.DataFrame | None:
    """Returns the onset, duration and label of each of a recording's events, if it has any."""
    source = survey.spec.source.model_copy(update={"events": pattern})
    spec = survey.spec.model_copy(update={"source": source, "windows": Windows(length=2, at="events")})
    recording = survey.entries[index].recording
    # Without a pattern, the file's own would stand in for a table, but only at events.
    header = recording.header if pattern else replace(recording.header, annotations=[], triggers=[])
    try:
        table = EventReader(folder.dataset, spec, row, survey.units, header, recording.step).events()
    except UserError as error:
        if re.search(
            r"source\.(onsets_in|repetition_time)", str(error)
        ):  # they are events, and one key is lacking
            raise
        return None
    if table is None or not (column := event_label(table)):
        return None
    return table.assign(label=table[column]).reindex(columns=["onset", "duration", "label"])


def _patterns_beside(folder: Folder, survey: Plan) -> list[str]:
    """Returns the patterns of files that hold events, and of which each recording has its own."""
    rows = survey.recordings.to_dict("records")
    others = sorted(set(folder.files) - set(survey.recordings.path))
    kinds = [[path for path in others if re.search(form, path.lower())] for form in _EVENT_FILES]
    examples: dict[str, int] = {}
    for files in kinds:
        for index, row in enumerate(rows[:_EXAMPLES]):
            named = (
                path
                for path in files
                if str(row["scan" if survey.spec.source.subject_column else "subject"]) in path
            )
            own = [path for path in named if folder.goes_with(path, row["path"])]
            for pattern in _generalised(own, row["path"], survey.spec.source.recordings):
                examples.setdefault(pattern, index)
    found = []
    for pattern, index in examples.items():
        if not set(bids.named_in(pattern)) <= {"stem", "folder", *rows[0]}:
            continue
        if len({bids.filled(pattern, row) for row in rows}) == len(rows):
            found.append((pattern, index))
    return [
        pattern
        for pattern, index in found[:_MOST_PATTERNS]
        if _read(folder, survey, pattern, index, rows[index]) is not None
    ]


def _generalised(files: list[str], recording: str, recordings: str) -> Iterator[str]:
    """Yields patterns for a recording's files, with placeholders for what their paths share with its own."""
    fields = bids.entities(recording) | (bids.placeholders(recordings, recording) or {})
    names = {value: name for name, value in reversed(fields.items())}
    values = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    starts = {"{stem}": bids.stem(recording), "{folder}/": posixpath.dirname(recording) + "/"}
    conditions = defaultdict(list)
    for path in files:
        start = next((name for name, text in starts.items() if path.startswith(text)), "")
        rest = literal(path.removeprefix(starts.get(start, "")))
        pattern = start + re.sub(
            rf"(?<!\d)({values})(?![^\W_])", lambda found: f"{{{names[found[0]]}}}", rest
        )
        if pattern.endswith(".txt"):
            conditions[posixpath.dirname(pattern), *bids.named_in(pattern)].append(pattern)
        elif start == "{stem}" or not re.search(
            r"sub-[^/]*_events\.tsv$", path
        ):  # BIDS's own are found anyway
            yield pattern
    # FSL has a file for each condition.
    for patterns in (each for each in conditions.values() if len(each) > 1):
        words = [re.split(r"([-_./])", pattern) for pattern in patterns]
        before, after = _shared_start(words), _shared_start([each[::-1] for each in words])[::-1]
        yield "".join([*before, "*", *after])


def _shared_start(lists: list[list[str]]) -> list[str]:
    return [same[0] for same in takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))]


# Guesses a spec. Its cleaning and windows are those that did best on the public data sets.

# Past this many units, a whole recording is too large a sample.
_MANY_UNITS, _SHORT_WINDOW = 5000, 64
# Seconds. An fMRI event that is shorter than a block gets a window that holds its response.
_BLOCK, _RESPONSE = 8, 12
_SENSOR_WINDOW, _LOW_PASS, _HIGHEST_RATE = 4, 45, 256
# Seconds. A longer event is a state, such as a stage of sleep, and not a trial.
_LONGEST_TRIAL = 10
# Seconds. Events of one length up to this, as scored epochs are, are the samples.
_LONGEST_EPOCH = 60
# Fewer electrodes do not span the scalp, so that their mean is signal and no reference.
_FEWEST_TO_AVERAGE = 16
_SCALED = "Gives each unit a variance of 1."


def guess_spec(folder: Folder, draft: Draft, given: Draft) -> tuple[Draft, Plan]:
    """`given` has what the user set, which wins."""
    draft, catalogue = guess_source(folder, draft, given)
    try:
        draft, plan = _completed(folder, draft, given, catalogue)
    except UserError as error:
        raise UserError(
            f"With source.recordings={(draft | given).get('source.recordings')}: {error}"
        ) from error
    if plan.failures:
        why = f"These are left out. The first: {next(iter(plan.failures.values()))}"
        draft = draft.set("source.allow_failures", len(plan.failures), why)
    return draft | given, plan


def _completed(folder: Folder, draft: Draft, given: Draft, catalogue: pd.DataFrame) -> tuple[Draft, Plan]:
    """A first plan, of whole recordings, shows what cleaning and windows would suit them."""
    units, survey = best_plan(
        [draft | each for each in unit_guesses(folder, catalogue, draft, given)], _lenient(catalogue) | given
    )
    survey = survey.with_labels(named_in(survey.spec.source.events or ""))
    settings = _for_fmri if survey.units.modality == "fmri" else _for_sensors
    neighbours = 6 if survey.units.modality != "fmri" else max(1, min(30, len(survey.units.table) // 5))
    graph = Draft().set("graph.neighbours", neighbours, "Each unit's edges go to its most correlated others.")
    graph = graph.set("graph.stored", False, "The default model reads no graphs.")
    return best_plan((units | each | graph for each in settings(folder, survey)), given)


def _lenient(catalogue: pd.DataFrame) -> Draft:
    """Lets EEG and MEG of any rate and reference be planned, so that their headers can be compared."""
    if formats.family_by_ending(catalogue.path[0]) != "sensors":
        return Draft()
    return Draft().set("clean.resample", 100).set("clean.reference", "average")


def _for_fmri(folder: Folder, survey: Plan) -> Iterator[Draft]:
    """The best settings first, and then those that ask less of the data."""
    cleanings = [Draft()]
    if any("desc-confounds" in path for path in folder.files):
        why = "Regresses out motion, white matter and CSF. Or scrubbing, compcor, or a list of columns."
        cleanings.insert(0, Draft().set("clean.confounds", "simple", why))
    elif "clean" not in survey.recordings.path[0] and (
        motion := folder.motion_pattern(list(survey.recordings.path))
    ):
        found = Draft().set("source.confounds", motion, "Guessed: each run's head motion.")
        cleanings.insert(0, found.set("clean.confounds", ["*"], "Regresses out all of its columns."))
    first, count = survey.entries[0].recording, len(survey.units.table)
    parcels = first.family == "series" or survey.spec.units.atlas or ".ptseries." in first.path
    events = find_events(folder, survey)
    if events and not any(entry.recording.step for entry in survey.entries):
        log.warning(
            "The events are not used, because no file gives the time between two volumes. To decode them, "
            "run init again with source.repetition_time=SECONDS."
        )
        events = None
    if events:
        # Where one event follows the other at once, a longer window would hold the next one too.
        if events.duration >= _BLOCK or (
            events.are_adjacent and events.duration >= 2 * (first.step or 1) - 1e-6
        ):
            length, why = events.duration, "The events' usual duration."
        else:
            length, why = _RESPONSE, "Holds the response to a short event."
        draft = events.source.set(
            "windows.at", "events", "A sample starts at each onset. `delay: 5s` would shift it."
        )
        draft = draft.set("windows.length", f"{length:g}s", why).set("clean.standardize", "unit", _SCALED)
    else:
        scale, why = (
            ("recording", "Keeps the parcels' relative amplitudes, which are informative at rest.")
            if parcels
            else ("unit", _SCALED)
        )
        draft = Draft().set("clean.standardize", scale, why)
        if count > _MANY_UNITS and survey.recordings.time_points.median() > _SHORT_WINDOW + 10:
            draft = draft.set(
                "windows.length", _SHORT_WINDOW, "Time points. Whole recordings would be large."
            )
            draft = draft.set("windows.max_per_recording", 8)
        else:
            draft = draft.set("windows.length", None, "Each whole recording is a sample. Or 64, or 120s.")
    return (draft | cleaning for cleaning in cleanings)


def _for_sensors(folder: Folder, survey: Plan) -> Iterator[Draft]:
    recordings = [entry.recording for entry in survey.entries]
    rates = {round(1 / each.step, 3) for each in recordings if each.step}
    rate = min(rates) if min(rates) <= _HIGHEST_RATE else 200
    if recordings[0].header.trials:
        yield Draft().set("windows.at", "events", "The files hold trials, which are taken as they are.")
    draft = Draft().set("clean.high_pass", 1, "In Hz. Removes drift.")
    if rate > 2 * _LOW_PASS:
        draft = draft.set("clean.low_pass", _LOW_PASS, "Stays below the frequency of the mains.")
    if rates != {rate}:
        listed = ", ".join(f"{each:g}" for each in sorted(rates))
        draft = draft.set("clean.resample", rate, f"In Hz. The files have {listed}.")
    if len({each.header.reference for each in recordings}) > 1:
        draft = draft.set("clean.reference", "average", "The files have different references.")
    grid = draft.set("windows.length", f"{_SENSOR_WINDOW}s", "Each recording is cut into windows this long.")
    if events := find_events(folder, survey):
        is_brief = events.duration < _SENSOR_WINDOW / 2
        if is_brief or (events.are_many and events.duration <= _LONGEST_TRIAL):
            yield from _at_trials(
                draft | events.source, 1 if is_brief else math.floor(events.duration), survey
            )
        elif events.are_many and events.are_alike and events.duration <= _LONGEST_EPOCH:
            epochs = draft.set("windows.at", "events", "Guessed: each event is a sample.") | events.source
            yield epochs.set("windows.length", f"{events.duration:g}s", "The events' duration.")
        yield grid | events.source
    yield grid
    yield draft.set("windows.length", None, "The recordings are short, so each is one sample.")


def _at_trials(draft: Draft, seconds: int, survey: Plan) -> Iterator[Draft]:
    draft = (
        draft.set("windows.at", "events", "Guessed: the events are trials, and a sample starts at each.")
        .set("windows.length", f"{seconds}s", "From each onset.")
        .set("clean.high_pass", 0.3, "In Hz. Removes drift, and keeps the slow evoked responses.")
    )
    if set(survey.units.table.type) == {"eeg"} and len(survey.units.table) >= _FEWEST_TO_AVERAGE:
        yield draft.set("clean.reference", "average", "Spreads the reference evenly over the scalp.")
    yield draft
