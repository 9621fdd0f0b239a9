"""What a spec's store will hold, worked out from headers and tables before anything is written."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from brainscale import storage
from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.features import windows
from brainscale.features.components import complete_systems
from brainscale.features.windows import Span
from brainscale.recordings import bids
from brainscale.recordings.catalogue import find_recordings
from brainscale.recordings.recording import Recording, check_spaces, describe, read_events
from brainscale.recordings.tables import find_column, typed
from brainscale.recordings.units import AXES, read_units
from brainscale.shards.store import RECORDING_COLUMNS, SAMPLE_COLUMNS

_HEADER_THREADS = 16
_FAILURES_SHOWN = 10


@dataclass(frozen=True)
class Entry:
    """One recording and the samples to cut from it, by key."""

    recording: Recording
    spans: dict[str, Span]


@dataclass(frozen=True)
class Plan:
    spec: Spec
    entries: list[Entry]
    units: pd.DataFrame
    recordings: pd.DataFrame
    samples: pd.DataFrame
    participant_columns: list[str]
    events_left_out: int


def plan_store(spec: Spec) -> Plan:
    dataset = bids.Dataset(storage.absolute(spec.source.root))
    catalogue, participant_columns = find_recordings(dataset, spec.source)
    check_spaces(spec, catalogue)
    units = read_units(dataset.root, spec.units)
    positions = units[AXES].to_numpy()
    units["system"] = complete_systems(positions, units.system)

    def plan_one(row: dict[str, Any]) -> tuple[Entry, pd.DataFrame, int] | UserError:
        try:
            return _plan_recording(dataset, spec, row, positions)
        except UserError as error:
            return error

    with ThreadPoolExecutor(_HEADER_THREADS) as pool:
        results = list(pool.map(plan_one, catalogue.to_dict("records")))
    refuse_failures([str(result) for result in results if isinstance(result, UserError)], len(results))
    entries, events, left_out = zip(*(r for r in results if not isinstance(r, UserError)), strict=True)

    renamed = _clear_of(catalogue, [*RECORDING_COLUMNS, *SAMPLE_COLUMNS])
    labels = typed(
        catalogue.rename(columns=renamed),
        keep={key for path in catalogue.path for key in bids.entities(path)} | {"subject", "path"},
    )
    if spec.source.dataset:
        labels["dataset"] = spec.source.dataset
    recordings = labels.assign(
        time_points=[entry.recording.time_points for entry in entries],
        repetition_time=np.array([entry.recording.repetition_time for entry in entries], float),
    )
    participant_columns = [renamed.get(name, name) for name in participant_columns]
    samples = _sample_table(entries, events, labels)
    return Plan(spec, list(entries), units, recordings, samples, participant_columns, sum(left_out))


def refuse_failures(failures: list[str], recordings: int) -> None:
    """Raises one error for all the recordings that failed."""
    distinct = list(dict.fromkeys(failures))
    if len(distinct) == 1 or len(failures) == recordings:
        others = f" All {recordings} recordings fail." if len(distinct) > 1 else ""
        raise UserError(distinct[0] + others)
    if failures:
        more = [f"... and {len(distinct) - _FAILURES_SHOWN} more."] * (len(distinct) > _FAILURES_SHOWN)
        lines = [f"{len(failures)} of {recordings} recordings fail:", *distinct[:_FAILURES_SHOWN], *more]
        raise UserError("\n  ".join(lines))


def _plan_recording(
    dataset: bids.Dataset, spec: Spec, row: dict[str, Any], positions: np.ndarray
) -> tuple[Entry, pd.DataFrame, int]:
    """The entry, the events of its samples, and the number of events left out."""
    recording = describe(dataset, spec, row, positions)

    def points(key: str, least: float) -> int | None:
        value = getattr(spec.windows, key)
        if isinstance(value, str):
            value = windows.to_points(float(value[:-1]), recording.seconds_per_point(f"windows.{key}"))
        if value is not None and value < least:
            raise UserError(f"windows.{key} comes to {value} time point(s). Make it at least {least}.")
        return value

    length, stride, delay = (
        points("length", windows.SHORTEST),
        points("stride", 1),
        points("delay", -np.inf) or 0,
    )

    def span(start: int, whole: int) -> Span:
        return Span(
            start + delay, length or whole, stride or length or max(whole, 1), spec.windows.per_sample
        )

    if spec.windows.at == "grid":
        spans = windows.grid(recording.time_points, span(0, recording.time_points - delay))
        events = pd.DataFrame(index=range(len(spans)))
        listed = len(spans)
    else:
        step, events = recording.seconds_per_point("windows.at"), read_events(dataset, spec, row)
        listed, events = len(events), events.dropna(subset=["onset"] if length else ["onset", "duration"])
        events = events.sort_values("onset", kind="stable")
        spans = [
            span(
                windows.to_points(event["onset"], step), length or windows.to_points(event["duration"], step)
            )
            for event in events.to_dict("records")
        ]
    fits = np.array([span.fits(recording.time_points) for span in spans], bool)
    if not fits.any():
        raise UserError(
            f"{recording.url} gives no sample: no window fits in its {recording.time_points} time points. "
            "Shorten windows.length, check that onsets are in seconds, or leave it out."
        )
    # WebDataset ends a key at its first dot. The digest keeps alike names apart.
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", recording.path.rsplit("/")[-1].split(".")[0])[:64]
    prefix = f"{stem}_{storage.digest(recording.path)[:8]}"
    keyed = {f"{prefix}_{i:06d}": spans[position] for i, position in enumerate(np.flatnonzero(fits))}
    return Entry(recording, keyed), events[fits], listed - len(keyed)


def _clear_of(table: pd.DataFrame, taken: list[str]) -> dict[str, str]:
    """New names for the user's columns that would clash with ours."""
    return {name: f"label_{name}" for ours in taken if (name := find_column(table, ours))}


def _sample_table(entries: Any, events: Any, labels: pd.DataFrame) -> pd.DataFrame:
    samples = pd.DataFrame(
        [
            (key, index, span.start, span.length)
            for index, entry in enumerate(entries)
            for key, span in entry.spans.items()
        ],
        columns=["key", "recording", "start", "length"],
    )
    spellings: dict[str, str] = {}
    described = pd.concat(
        [table.rename(columns=lambda name: spellings.setdefault(name.casefold(), name)) for table in events],
        ignore_index=True,
    )
    described = typed(described.rename(columns=_clear_of(described, [*labels.columns, *SAMPLE_COLUMNS])))
    return pd.concat([samples, labels.iloc[samples.recording].reset_index(drop=True), described], axis=1)
