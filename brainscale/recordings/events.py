"""A recording's events: from a table, a hypnogram, or the file's own annotations, triggers or trials."""

from contextlib import suppress
from functools import cache
from typing import Any

import pandas as pd

from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings import bids, formats, markers
from brainscale.recordings.cells import is_workbook, read_bytes
from brainscale.recordings.formats.common import Annotation, Header
from brainscale.recordings.missing import without_codes
from brainscale.recordings.tables import (
    NoSuchColumnError,
    find_column,
    numbers,
    read_table,
    require_column,
    with_columns_named,
)

ANNOTATIONS, TRIGGERS = "annotations", "triggers"
NO_EVENTS = "have no events, so their samples have no labels from them"
_ONSETS, _ENDS = ("onset", "start_time", "start"), ("stop_time", "end_time", "stop", "end")
_LABELS = ("trial_type", "label")
# EEGLAB's export puts its markers in `value`.
_CONDITIONS = (*_LABELS, "value")
# What hypnograms and MNE call the label, in a table that `source.events` names.
_OTHER_LABELS = ("description", "stage", "sleep_stage", "annotation", "condition")
_ANNOTATION_FILES = (".edf", ".bdf", ".vmrk")


def label_column(events: pd.DataFrame) -> str | None:
    return next((name for name in _LABELS if name in events), None)


def _frame(annotations: list[Annotation]) -> pd.DataFrame:
    table = pd.DataFrame(annotations, columns=["onset", "duration", "trial_type"])
    return table.astype({"onset": float, "duration": float, "trial_type": "str"})


def _read_file(url: str, recording: str, is_named: bool) -> pd.DataFrame:
    if url.lower().endswith(_ANNOTATION_FILES):
        from brainscale.recordings.formats.sensor_files import read_annotations

        with formats.blamed_on(url):
            return _frame(read_annotations(url, recording))
    try:
        events = with_columns_named(read_table(url, _ONSETS, _CONDITIONS), ["duration", *_CONDITIONS])
    except NoSuchColumnError as error:
        raise UserError(
            f"{error} Name a table of onsets in seconds, or an EDF+ file, in source.events."
        ) from error
    others = [column for name in _OTHER_LABELS if (column := find_column(events, name))]
    if others and is_named and not label_column(events):
        events["trial_type"] = events[others[0]]
    for name in events.columns.intersection(["onset", "duration"]):
        events[name] = numbers(events[name], f"{url}, line")
    ends = [column for name in _ENDS if (column := find_column(events, name))]
    if ends and "duration" not in events:
        events["duration"] = numbers(events.pop(ends[0]), f"{url}, line") - events.onset
    return events


def _named_file(dataset: bids.Dataset, spec: Spec, row: dict[str, Any]) -> str | None:
    if spec.source.events in (None, ANNOTATIONS, TRIGGERS):
        return None
    return dataset.url(dataset.companion(str(spec.source.events), row, "source.events"))


def _marked(events: pd.DataFrame, spec: Spec, has_joints: bool) -> tuple[pd.Series, pd.Series]:
    """Which rows are bad stretches, and which are joints."""
    bad = joints = pd.Series(False, events.index)
    for name in events.columns.intersection(_CONDITIONS):
        labels = events[name].dropna().unique()
        bad = bad | events[name].isin(markers.bad_labels(labels, spec.source.bad_stretches))
        joints = joints | events[name].isin(
            [label for label in labels if has_joints and markers.is_joint(label)]
        )
    return bad & ~joints, joints


def _marks(
    events: pd.DataFrame, spec: Spec, has_joints: bool
) -> tuple[list[tuple[float, float]], list[float]]:
    events = events.dropna(subset="onset")
    bad, joints = _marked(events, spec, has_joints)
    stretches = events[bad].reindex(columns=["onset", "duration"]).fillna(0.0)
    return list(stretches.itertuples(index=False, name=None)), events.onset[joints].tolist()


def own_bad_stretches(spec: Spec, header: Header) -> list[tuple[float, float]]:
    notes = header.annotations + header.triggers
    return _marks(_frame(notes), spec, has_joints=True)[0] if notes else []


def marks_beside(
    dataset: bids.Dataset, spec: Spec, row: dict[str, Any], has_joints: bool
) -> tuple[list[tuple[float, float]], list[float]]:
    """The onset and duration of bad stretches, and the times of joints, in the files of events."""
    urls = {dataset.nearest_table(row["path"], "events")}
    with suppress(UserError):  # `read_events` says so
        urls.add(_named_file(dataset, spec, row))
    bad: list[tuple[float, float]] = []
    joints: list[float] = []
    for url in sorted(filter(None, urls)):
        data = read_bytes(url)
        if spec.source.bad_stretches or is_workbook(data) or markers.HINT.search(data):
            found = _marks(
                _read_file(url, dataset.url(row["path"]), bool(spec.source.events)), spec, has_joints
            )
            bad, joints = bad + found[0], joints + found[1]
    return bad, joints


@cache
def _no_events() -> pd.DataFrame:
    return _frame([])


def _own_events(dataset: bids.Dataset, spec: Spec, path: str, header: Header) -> pd.DataFrame:
    if header.trials:
        # At events, a sample starts at the trial's time zero. On a grid, the whole trial has its label.
        rows = []
        for start, zero, stop, label in header.trials:
            onset = zero if spec.windows.at == "events" and start <= zero < stop else start
            rows.append((onset, stop - onset, label))
        return _frame(rows)  # type: ignore[arg-type]
    if not (header.annotations or header.triggers):  # `init` asks this of every recording, several times
        return _no_events().copy()
    annotations, triggers = (
        _conditions(_frame(each), spec, True) for each in (header.annotations, header.triggers)
    )
    if spec.source.events == TRIGGERS or spec.source.trigger_channel or annotations.empty:
        return triggers
    if len(triggers) and not spec.source.events:
        dataset.notes.add(
            "took events from their annotations, and also have triggers (source.events=triggers)", path
        )
    return annotations


def _conditions(events: pd.DataFrame, spec: Spec, has_joints: bool) -> pd.DataFrame:
    bad, joints = _marked(events, spec, has_joints)
    return events[~bad & ~joints]


def read_events(
    dataset: bids.Dataset, spec: Spec, row: dict[str, Any], header: Header
) -> pd.DataFrame | None:
    """Onset and duration in seconds, and the other columns as text. None where a grid has no labels."""
    path, asked, at_events = row["path"], spec.source.events, spec.windows.at == "events"
    if not (asked or at_events or spec.windows.length or header.trials):
        return None
    url = _named_file(dataset, spec, row)
    # A table's onsets are not on the clock of trials that were cut out and laid end to end.
    if not asked and not header.trials:
        url = dataset.nearest_table(path, "events")
    if url:
        events = _from_file(dataset, spec, path, header, url)
    elif asked or at_events or header.trials:
        events = _own_events(dataset, spec, path, header)
        if events.empty and at_events:
            raise UserError(
                f"windows.at is events, but {path} has no {asked or 'events.tsv, annotations or triggers'}. "
                "Name its events in source.events, or their channel in source.trigger_channel."
            )
    else:
        events = None
    if events is None:
        dataset.notes.add(NO_EVENTS, path, held_back=not dataset.beside(path, "events"))
    elif events.empty:
        dataset.notes.add(
            f"have no events, so all of their samples are labelled {spec.windows.background}", path
        )
    else:
        dataset.notes.release(NO_EVENTS)
    return events


def _from_file(dataset: bids.Dataset, spec: Spec, path: str, header: Header, url: str) -> pd.DataFrame | None:
    at_events, family = spec.windows.at == "events", formats.family(path, spec)
    events = _conditions(
        _read_file(url, dataset.url(path), bool(spec.source.events)), spec, has_joints=family == "sensors"
    )
    if not at_events and not spec.source.events and not ("duration" in events and label_column(events)):
        return None
    if not (at_events and spec.windows.length):
        require_column(events, "duration", url)
    if not at_events and not label_column(events):
        raise UserError(f"{url} has no column named trial_type or label. Add one.")
    if header.doubt:
        raise UserError(f"Events cannot be placed, because {header.doubt}")
    others = events.columns.difference(["onset", "duration", *_CONDITIONS])
    if len(others):
        events[others] = without_codes(events[others], spec.source.missing, dataset.notes, "the events")
    return events


def check_not_trimmed(dataset: bids.Dataset, spec: Spec, path: str, volumes: int) -> None:
    """The raw events fit a derivative only if it starts where the raw run does."""
    from brainscale.recordings.formats import nifti

    url = dataset.nearest_table(path, "events")
    if spec.source.events or spec.source.start_time is not None or not url or "/derivatives/" in url:
        return
    raw_volumes = 0
    for raw in dataset.in_raw_data(path, "bold", "nii")[-1:]:
        with suppress(UserError):  # raw images are often not fetched
            raw_volumes = nifti.read_header(raw).volumes
    if raw_volumes > volumes:
        raise UserError(
            f"{path} has {volumes} volumes, and the raw run that its events are for has {raw_volumes}. "
            "Give the time of its first volume in source.start_time, in seconds."
        )
