"""Looks for labelled events, and describes them."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import pandas as pd

from brainscale.config.spec import Windows
from brainscale.errors import UserError
from brainscale.recordings import bids
from brainscale.recordings.event_files import LABELS, OTHER_LABELS
from brainscale.recordings.events import ANNOTATIONS, NO_SEIZURE, TRIGGERS, EventReader
from brainscale.recordings.tables import canonical
from brainscale.shards.plan import Plan
from brainscale.shards.store import SAMPLE_COLUMNS
from brainscale.starter.draft import Draft
from brainscale.starter.fields import literal
from brainscale.starter.folder import Folder
from brainscale.starter.words import is_named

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
