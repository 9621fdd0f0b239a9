"""A recording's events: from a BIDS table, a table of intervals such as TUH's, or the file's annotations."""

from typing import Any

import pandas as pd

from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings import bids
from brainscale.recordings.formats.common import Header
from brainscale.recordings.tables import find_column, numbers, read_table, require_column, with_columns_named

ANNOTATIONS = "annotations"
_ONSETS, _ENDS = ("onset", "start_time", "start"), ("stop_time", "end_time", "stop", "end")
_LABELS = ("trial_type", "label")


def read_events(
    dataset: bids.Dataset, spec: Spec, row: dict[str, Any], header: Header
) -> pd.DataFrame | None:
    """Onset and duration in seconds, and the other columns as text. None where a grid has no labels."""
    pattern, at_events = spec.source.events, spec.windows.at == "events"
    if not (pattern or at_events or spec.windows.length):
        return None
    paths = [] if pattern else dataset.inherited(row["path"], "events", "tsv")
    if pattern == ANNOTATIONS or (at_events and not pattern and not paths and header.annotations):
        events = pd.DataFrame(header.annotations, columns=["onset", "duration", "trial_type"])
        return events[~events.trial_type.astype("str").str.match("(?i)bad|boundary|edge|new segment")]
    if pattern:
        paths = [dataset.companion(pattern, row, "source.events")]
    elif not paths and at_events:
        raise UserError(
            f"windows.at is events, but {row['path']} has no events.tsv. Name it in source.events."
        )
    elif not paths:
        return None
    url = dataset.url(paths[-1])
    events = with_columns_named(read_table(url, _ONSETS), ["duration", *_LABELS])
    for name in events.columns.intersection(["onset", "duration"]):
        events[name] = numbers(events[name], f"{url}, line")
    ends = [column for name in _ENDS if (column := find_column(events, name))]
    if ends and "duration" not in events:
        events["duration"] = numbers(events.pop(ends[0]), f"{url}, line") - events.onset
    if not at_events and not pattern and not ("duration" in events and label_column(events)):
        return None
    if not (at_events and spec.windows.length):
        require_column(events, "duration", url)
    if not at_events and not label_column(events):
        raise UserError(f"{url} has no column named trial_type or label. Add one.")
    return events


def label_column(events: pd.DataFrame) -> str | None:
    return next((name for name in _LABELS if name in events), None)
