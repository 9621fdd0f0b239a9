"""Cutting a recording into samples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from brainscale.config.spec import Windows
from brainscale.errors import UserError
from brainscale.recordings.bids import Notes
from brainscale.recordings.event_files import LABELS
from brainscale.recordings.events import background_of, label_columns
from brainscale.recordings.formats import gaps
from brainscale.recordings.recording import Recording
from brainscale.recordings.tables import labels, typed

# Where a recording's samples lie, in time points.

# The fewest time points that have a correlation.
SHORTEST = 2


def to_points(seconds: float, repetition_time: float) -> int:
    """The nearest time point. Halves round up, also where division leaves them a hair below."""
    return math.floor(seconds / repetition_time + 0.5 + 1e-6)


@dataclass(frozen=True)
class Span:
    """One sample: `count` windows of `length` time points, `stride` apart."""

    start: int
    length: int
    stride: int
    count: int

    @property
    def stop(self) -> int:
        return self.start + (self.count - 1) * self.stride + self.length

    def fits(self, time_points: int) -> bool:
        return self.start >= 0 and self.stop <= time_points and self.length >= SHORTEST

    def cut(self, signal: np.ndarray) -> np.ndarray:
        """From units × time to windows × units × length."""
        starts = range(self.start, self.start + self.count * self.stride, self.stride)
        return np.stack([signal[:, start : start + self.length] for start in starts])


def grid_starts(time_points: int, first: Span) -> range:
    last_start = time_points - (first.stop - first.start)
    return range(first.start, last_start + 1, first.count * first.stride)


def grid_spans(time_points: int, first: Span) -> list[Span]:
    """`first`, and the samples that follow it at the same stride without sharing a window."""
    starts = grid_starts(time_points, first)
    return [Span(start, first.length, first.stride, first.count) for start in starts]


def time_covered(
    start: np.ndarray, stop: np.ndarray, onsets: np.ndarray, durations: np.ndarray
) -> np.ndarray:
    """How much of each stretch from start to stop lies in at least one of the intervals."""
    if not len(onsets):
        return np.zeros(len(start))
    order = np.argsort(onsets)
    ends = np.maximum.accumulate((onsets + durations.clip(min=0))[order])
    # Each interval, without what the earlier ones hold.
    begins = np.maximum(onsets[order], np.r_[-np.inf, ends[:-1]])
    total = np.cumsum(ends - begins)
    knots, so_far = np.c_[begins, ends].ravel(), np.c_[total - (ends - begins), total].ravel()
    return np.interp(stop, knots, so_far) - np.interp(start, knots, so_far)


# Which samples a recording gives, and their events or labels.

MOST_SAMPLES = 10_000_000


class _Cutter:
    def __init__(self, settings: Windows, recording: Recording) -> None:
        self.settings, self.recording = settings, recording
        self.length, self.stride = self._points("length", SHORTEST), self._points("stride", 1)
        self.delay = self._points("delay", -np.inf) or 0
        self.starts, self.counts = (np.array(column) for column in zip(*recording.segments, strict=True))
        self.offsets = self.counts.cumsum() - self.counts

    def _points(self, key: str, least: float) -> int | None:
        value = getattr(self.settings, key)
        if isinstance(value, str):
            value = to_points(float(value[:-1]), self.recording.seconds_per_point(f"windows.{key}"))
        if value is not None and value < least:
            raise UserError(f"windows.{key} comes to {value} time point(s). Make it at least {least}.")
        return value

    def _span(self, start: int, whole: int) -> Span:
        return Span(
            start, self.length or whole, self.stride or self.length or max(whole, 1), self.settings.per_sample
        )

    def on_grid(self) -> list[Span]:
        if self.length is None and self.recording.family != "sensors":
            # What scrubbing leaves is analysed as one series.
            spans = [self._span(self.delay, self.recording.time_points - self.delay)]
        elif self.length is None:
            spans = [self._span(start, count) for start, count in self._sound_stretches()]
        else:
            spans = [span for grid in self.grids() for span in grid_spans(*grid)]
        return [span for span in spans if span.length >= SHORTEST]

    def grids(self) -> list[tuple[int, Span]]:
        """Gives, for each unbroken stretch: its end, and its first sample."""
        stretches = zip(self.offsets.tolist(), self.counts.tolist(), self._leads(), strict=True)
        return [(offset + count, self._span(offset + lead, 0)) for offset, count, lead in stretches]

    def _leads(self) -> list[int]:
        """From each stretch's start to its first window, on a grid that goes on through dropouts."""
        timeline, period = (
            self.recording.timeline,
            (self.stride or self.length or 1) * self.settings.per_sample,
        )
        ratio = (timeline.step or 1) / (self.recording.repetition_time or 1)
        leads = (self.delay - round((each.start - each.origin) * ratio) for each in timeline.stretches)
        return [lead if lead >= 0 else lead % period for lead in leads]

    def _sound_stretches(self) -> Iterator[tuple[int, int]]:
        """The start and length of what the bad stretches leave of each unbroken one."""
        clear = self.recording.sound_points()
        for offset, count in zip(self.offsets.tolist(), self.counts.tolist(), strict=True):
            sound = clear[offset : offset + count] & (np.arange(count) >= self.delay)
            yield from ((offset + first, length) for first, length in gaps.stretches(sound))

    def at(self, onset: float, duration: float) -> Span | None:
        """None where the sample would leave its unbroken stretch."""
        step = self.recording.seconds_per_point("windows.at")
        if np.isnan(onset) or (self.length is None and np.isnan(duration)):
            return None
        segment = max(0, int(np.searchsorted(self.starts, onset / step + self.delay + 0.5 + 1e-6)) - 1)
        start = to_points(onset - self.starts[segment] * step, step) + self.delay
        span = self._span(start, self.length or to_points(duration, step))
        return (
            replace(span, start=start + int(self.offsets[segment]))
            if span.fits(self.counts[segment])
            else None
        )

    def seconds(self, spans: list[Span], purpose: str) -> tuple[np.ndarray, np.ndarray]:
        """When each sample starts and ends."""
        first, last = np.array([(span.start, span.stop - 1) for span in spans], int).reshape(-1, 2).T
        shift, step = self.starts - self.offsets, self.recording.seconds_per_point(purpose)
        start, stop = (
            index + shift[np.searchsorted(self.offsets, index, "right") - 1] for index in (first, last)
        )
        return start * step, (stop + 1) * step

    def unspoilt(self, spans: list[Span]) -> np.ndarray:
        """False for the windows that touch a stretch marked as bad, as MNE's epochs leave out."""
        if not self.recording.bad:
            return np.ones(len(spans), bool)
        clear = self.recording.sound_points()
        return np.array([clear[span.start : span.stop].all() for span in spans], bool)


def _interval_labels(cutter: _Cutter, spans: list[Span], events: pd.DataFrame) -> pd.DataFrame:
    """Returns each sample's onset, and its value in each of the events' columns of labels."""
    columns, background = label_columns(events), background_of(cutter.settings, events)
    open_ended = np.sort(events.onset[events.duration.isna()].dropna().to_numpy(float))
    events = events.dropna(subset=["onset", "duration"]).sort_values("onset", kind="stable")
    lag = cutter.delay * cutter.recording.seconds_per_point("source.events")
    start, stop = (times - lag for times in cutter.seconds(spans, "source.events"))
    found = {}
    for name in columns:
        is_number = name not in LABELS and pd.api.types.is_numeric_dtype(typed(events[[name]])[name])
        found[name] = (
            _at_middle(events, name, (start + stop) / 2)
            if is_number
            else _covering_most(events, name, start, stop, background)
        )
    # An event of unknown length may or may not cover the sample that it starts in.
    unknown = np.searchsorted(open_ended, stop) > np.searchsorted(open_ended, start)
    return pd.DataFrame(
        {"onset": start + lag} | {name: cells.where(~unknown) for name, cells in found.items()}
    )


def _at_middle(events: pd.DataFrame, column: str, middles: np.ndarray) -> pd.Series:
    """Returns the value of the event that is under way at each of the times, or a blank."""
    rows = np.searchsorted(events.onset.to_numpy(), middles, "right") - 1
    latest = events.reset_index(drop=True).reindex(rows).reset_index(drop=True)
    return latest[column].where(middles < latest.onset + latest.duration)


def _covering_most(
    events: pd.DataFrame, column: str, start: np.ndarray, stop: np.ndarray, background: str
) -> pd.Series:
    """Returns the label that covers most of each sample. The background has only the time without another."""

    def covered(rows: pd.DataFrame) -> np.ndarray:
        return time_covered(start, stop, rows.onset.to_numpy(float), rows.duration.to_numpy(float))

    events = events[(events[column] != background) & (events.duration > 0)]
    shares = {label: covered(rows) for label, rows in events.groupby(labels(events[column]))}
    shares[""] = covered(events[events[column].isna()])
    # Last, so that a label wins a tie.
    shares[background] = stop - start - covered(events)
    winners = pd.DataFrame(shares).round(6).idxmax(axis=1)
    return winners.where(winners != "")


def _all_background(settings: Windows, events: pd.DataFrame, rows: pd.DataFrame) -> bool:
    column = label_columns(events)[0]
    found, listed = set(rows[column].dropna()), set(events[column].dropna())
    return found == {background_of(settings, events)} and bool(listed - found)


def _why_none(settings: Windows, recording: Recording, spans: list[Span], listed: int) -> str:
    if not listed and settings.at == "events":
        return "its table lists no events. Check source.events, or leave it out."
    if spans:
        return "every window touches a stretch marked as bad. Check source.bad_stretches, or leave it out."
    if recording.header.trials:
        start, zero, stop, _ = recording.header.trials[0]
        return (
            f"no window fits in its trials, which run from {start - zero:g} s to {stop - zero:g} s. "
            "Shorten windows.length, or change windows.delay."
        )
    longest = max(count for _, count in recording.segments)
    onsets = ", check that onsets are in seconds" if settings.at == "events" else ""
    return (
        f"no window fits in its {recording.time_points} time points, of which {longest} are unbroken. "
        f"Shorten windows.length{onsets}, or leave it out."
    )


def check_samples(count: int) -> None:
    if count > MOST_SAMPLES:
        raise UserError(
            f"windows: there would be {count:,} samples or more, and the limit for a store is "
            f"{MOST_SAMPLES:,}. Lengthen windows.stride or windows.length, or use fewer recordings."
        )


def samples_on_grid(settings: Windows, recording: Recording) -> int:
    """Counts them without making them, bad stretches included. Whole recordings and events count as none."""
    if settings.at != "grid" or settings.length is None:
        return 0
    count = sum(len(grid_starts(*grid)) for grid in _Cutter(settings, recording).grids())
    # The whole grid is laid before it is thinned.
    return count if count > MOST_SAMPLES else min(count, settings.max_per_recording or count)


def cut(
    settings: Windows, recording: Recording, events: pd.DataFrame | None, notes: Notes | None = None
) -> tuple[list[Span], pd.DataFrame | None, int]:
    """The samples, a row for each if there are events, and the number that were left out for lack of room."""
    cutter = _Cutter(settings, recording)
    rows: pd.DataFrame | None
    if settings.at == "events" and events is not None:
        events = events.sort_values("onset", kind="stable")
        found = [
            cutter.at(event["onset"], event.get("duration", np.nan)) for event in events.to_dict("records")
        ]
        spans, rows = [span for span in found if span], events[np.array([bool(span) for span in found], bool)]
        listed = len(events)
    else:
        spans = cutter.on_grid()
        listed = len(spans)
        rows = None if events is None or not spans else _interval_labels(cutter, spans, events)
    chosen = np.flatnonzero(cutter.unspoilt(spans))
    if not len(chosen):
        raise UserError(
            f"{recording.files.url} gives no sample: {_why_none(settings, recording, spans, listed)}"
        )

    if notes and settings.at == "grid" and rows is not None and _all_background(settings, events, rows):
        notes.add(
            f"have events, but none covers most of a sample, so all are labelled "
            f"{background_of(settings, events)} (windows.at=events starts a sample at each)",
            recording.path,
        )
    left_out = listed - len(chosen)
    if settings.max_per_recording and len(chosen) > settings.max_per_recording:
        chosen = chosen[np.linspace(0, len(chosen) - 1, settings.max_per_recording).round().astype(int)]
    return [spans[index] for index in chosen], None if rows is None else rows.iloc[chosen], left_out
