"""Reads the files that list events: tables, and those of FSL, SPM, MNE and TUH, and hypnograms."""

import posixpath
import re

import numpy as np
import pandas as pd

from brainscale.config.spec import Source
from brainscale.errors import UserError
from brainscale.recordings import bids, formats
from brainscale.recordings.formats import Annotation, matlab
from brainscale.recordings.tables import (
    NoSuchColumnError,
    bare_numbers,
    find_column,
    numbers,
    read_table,
    read_text,
    with_columns_named,
)
from brainscale.runtime import storage

LABELS = ("trial_type", "label")
# What hypnograms, MNE and some BIDS data sets call the label.
OTHER_LABELS = ("description", "stage", "sleep_stage", "annotation", "condition", "event_type", "eventtype")
# EEGLAB's export puts its markers in `value`.
CONDITIONS = (*LABELS, "value", *OTHER_LABELS)
_ONSETS, _ENDS = ("onset", "start_time", "start"), ("stop_time", "end_time", "stop", "end")
_OF_SENSORS = re.compile(r"(?i)(\.(edf|bdf|vmrk|eve)|[-_]eve\.(fif|fif\.gz|txt|lst))$")


def frame(annotations: list[Annotation]) -> pd.DataFrame:
    table = pd.DataFrame(annotations, columns=["onset", "duration", "trial_type"])
    return table.astype({"onset": float, "duration": float, "trial_type": "str"})


def read_file(url: str, source: Source, recording: str) -> pd.DataFrame:
    """Returns a file's events, with their onset and duration. Some count the samples of the `recording`."""
    with formats.blamed_on(url):
        if _OF_SENSORS.search(url):
            from brainscale.recordings.formats.sensor_files import read_annotations

            return frame(read_annotations(url, recording))
        if url.lower().endswith(".mat"):
            return _spm_conditions(url)
        return _tuh_terms(url) if re.search(r"(?i)\.tse(_\w+)?$", url) else _table(url, source)


def _table(url: str, source: Source) -> pd.DataFrame:
    try:
        events = with_columns_named(read_table(url, _ONSETS, CONDITIONS), ["duration", *LABELS, "value"])
    except NoSuchColumnError as error:
        raise UserError(
            f"{error} Nor is each of its lines three numbers, as in FSL's files. Correct it, or name a table "
            "of onsets in seconds in source.events."
        ) from error
    others = [column for name in OTHER_LABELS if (column := find_column(events, name))]
    if others and source.events and events.columns.intersection(LABELS).empty:
        events["trial_type"] = events[others[0]]
    for name in events.columns.intersection(["onset", "duration"]):
        events[name] = numbers(events[name], f"{url}, line")
    ends = [column for name in _ENDS if (column := find_column(events, name))]
    if ends and "duration" not in events:
        events["duration"] = numbers(events.pop(ends[0]), f"{url}, line") - events.onset
    return events


def read_conditions(urls: list[str], pattern: str) -> pd.DataFrame | None:
    """Returns the events of FSL's three-column files, or None if they are files of another kind.

    Each holds one condition, whose name is what the last `*` of the filled `pattern` matched. Empty files are
    passed over, and so are other numbers, such as HCP's Sync.txt.
    """
    events: list[Annotation] = []
    before, star, after = posixpath.basename(pattern).rpartition("*")
    for url in urls:
        if _OF_SENSORS.search(url) or url.lower().endswith(".mat") or (rows := bare_numbers(url)) is None:
            return None
        name = posixpath.basename(url)
        fields = star and bids.placeholders(f"{before}{{condition}}{after}", name)
        label = bids.stem(fields["condition"] if fields else name)
        if rows.shape[1] == 3:
            # FSL wants a row of zeros for a condition that never occurred.
            events += [(onset, length, label) for onset, length, weight in rows.tolist() if length or weight]
        elif len(urls) == 1:
            return None
    return frame(events)


def _tuh_terms(url: str) -> pd.DataFrame:
    """Reads a `.tse` file: after its version, lines of start, stop, label and confidence for all channels."""
    if not (text := read_text(url)).strip():
        raise UserError(f"{url} is empty. Copy or download it again.")
    lines = (line.partition("#")[0].split() for line in text.splitlines())
    rows = {
        number: cells for number, cells in enumerate(lines, 1) if cells and "version" not in cells[0].lower()
    }
    if odd := [number for number, cells in rows.items() if len(cells) not in (3, 4)]:
        raise UserError(
            f"{url}, line {odd[0]}, is not a start, a stop, a label and a confidence. Correct it."
        )
    table = pd.DataFrame(
        [[*cells, None][:4] for cells in rows.values()],
        list(rows),
        ["onset", "stop", "label", "confidence"],
        "str",
    )
    onset, stop = (numbers(table.pop(name), f"{url}, line") for name in ("onset", "stop"))
    return table.assign(onset=onset, duration=stop - onset, channel="TERM")


def _spm_conditions(url: str) -> pd.DataFrame:
    with storage.local_copies([url]) as (path,):
        variables = matlab.read_variables(path, url)
    if not {"names", "onsets", "durations"} <= variables.keys():
        raise UserError(f"{url} lacks SPM's names, onsets and durations. Name another file in source.events.")
    names = np.ravel(variables["names"]).tolist()
    # The reader unwraps a cell array of one cell.
    onsets, durations = (
        [variables[key]] if len(names) == 1 else variables[key] for key in ("onsets", "durations")
    )
    events = [
        (float(onset), float(duration), str(name).strip())
        for name, starts, lengths in zip(names, onsets, durations, strict=True)
        if np.size(starts)
        for onset, duration in np.broadcast(np.ravel(starts), np.ravel(lengths))
    ]
    return frame(events)


def spm_unit(url: str, events: pd.DataFrame, step: float, volumes: int) -> str:
    """SPM keeps the unit in its design, so the file shows it only where the other would not fit the run."""
    last = events.onset.max()
    if step == 1 or not last < volumes:
        return "seconds"
    if last >= volumes * step:
        return "scans"
    raise UserError(
        f"{url} has SPM's onsets, which fit the run both in seconds and in scans. Set source.onsets_in to "
        "seconds or scans, as the units for the design were."
    )


def nested_conditions(events: pd.DataFrame) -> list[str]:
    """Returns the conditions that only ever start inside longer events, as a block's correct trials do."""
    onset, duration = events.onset.to_numpy(), events.duration.to_numpy()
    label = events.trial_type.to_numpy(object)
    inside = (onset[:, None] >= onset) & (onset[:, None] < onset + duration) & (duration[:, None] < duration)
    is_nested = pd.Series((inside & (label[:, None] != label)).any(1)).groupby(label).all()
    return is_nested.index[is_nested].tolist()
