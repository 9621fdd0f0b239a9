"""When each of a file's time points was measured, and which of them are kept."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings import bids, confounds, markers
from brainscale.recordings.formats import Files, Header, gaps
from brainscale.recordings.tables import find_column, numbers, read_table, require_column

# Anything longer is milliseconds taken for seconds.
LONGEST_REPETITION_TIME = 30.0
# Of a repetition time: how far a volume may be from where equal steps would put it.
_JITTER = 0.1
# Repetition times that differ by this share are one, rounded in two ways.
_SAME_STEP = 0.005
# Of a time point: an overlap this small comes from rounded onsets.
_ROUNDING = 1e-3


@dataclass(frozen=True)
class Stretch:
    """Time points that follow each other without a gap."""

    row: int  # the first one's in the file
    count: int
    start: float  # in time points, on the events' clock
    # Where its grid of windows starts. That is before a dropout, so that the later windows stay in place.
    origin: float


@dataclass(frozen=True)
class Timeline:
    step: float | None  # seconds per time point
    stretches: list[Stretch]
    # fMRI: the rows that the run had before any were censored, as stretches of those that the file has.
    acquired: gaps.Stretches | None = None
    volumes: int = 0  # of the whole run
    is_even: bool = True  # False for sparse imaging, whose gaps are no whole number of time points
    late: float = 0.0  # fMRI: the time of the file's first volume, in time points

    @property
    def segments(self) -> list[tuple[float, int]]:
        return [(each.start, each.count) for each in self.stretches]

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate([each.row + np.arange(each.count) for each in self.stretches])

    @property
    def times(self) -> np.ndarray:
        return np.concatenate([each.start + np.arange(each.count) for each in self.stretches])

    @property
    def places(self) -> np.ndarray:
        """Each kept time point's index in the whole run."""
        if self.acquired is None:
            return self.rows
        return np.flatnonzero(gaps.mask(self.acquired, self.volumes))[self.rows]

    def keeping(self, kept: np.ndarray) -> "Timeline":
        """Returns a copy with gaps at those of its time points that are not `kept`."""
        parts = np.split(kept, np.cumsum([each.count for each in self.stretches])[:-1])
        pieces = [
            Stretch(each.row + first, length, each.start + first, each.origin)
            for each, part in zip(self.stretches, parts, strict=False)
            for first, length in gaps.stretches(part)
        ]
        return replace(self, stretches=pieces)


def unmarked(segments: list[tuple[float, int]], step: float, bad: list[tuple[float, float]]) -> np.ndarray:
    """Tells for each time point whether it is clear of all bad stretches.

    `segments` has the start and length of each unbroken stretch, in time points of `step` seconds, and `bad`
    has onsets and durations in seconds. A mark with no duration spoils the time point that it is on.
    """
    times = np.concatenate([np.zeros(0), *(start + np.arange(count) for start, count in segments)])
    sound = np.ones(len(times), bool)
    for onset, duration in np.reshape(bad, (-1, 2)) / step:
        end = onset + max(duration - _ROUNDING, 2 * _ROUNDING)
        sound[slice(*np.searchsorted(times, [onset - 1 + _ROUNDING, end]))] = False
    return sound


def of_sensors(header: Header, joints: list[float]) -> Timeline:
    """`joints` are in seconds, and add to the file's own."""
    assert header.seconds_per_point
    blank = gaps.mask(header.blank, header.time_points)
    stretches, row = [], 0
    for start, count in markers.split(
        header.segments, [joint / header.seconds_per_point for joint in joints]
    ):
        sound = gaps.stretches(~blank[row : row + count])
        stretches += [Stretch(row + first, length, start + first, start) for first, length in sound]
        row += count
    return Timeline(header.seconds_per_point, stretches)


def _seconds(stated: Any, origin: str, path: str) -> float:
    if isinstance(stated, float | int) and np.isfinite(stated):
        return float(stated)
    return float(numbers(pd.Series([str(stated)], [path], name="it"), f"{origin} for").iloc[0])


class RawRun(NamedTuple):
    """What the data set above derivatives/ says of the run that a derivative was made from."""

    step: float | None = None
    volumes: int | None = None


def raw_run(dataset: bids.Dataset, path: str) -> RawRun:
    from brainscale.recordings.formats import nifti  # late, so that training needs no reader's library

    step = volumes = None
    with suppress(UserError):
        sidecar = bids.merged(dataset.in_raw_data(path, "bold", "json"))
        step = _step(sidecar.get("RepetitionTime"), "The raw run's RepetitionTime", path)
    with suppress(UserError):  # raw images are often not fetched
        for url in dataset.in_raw_data(path, "bold", "nii")[-1:]:
            volumes = nifti.read_header(url).volumes
    return RawRun(step, volumes)


def _step(stated: Any, origin: str, path: str) -> float | None:
    if pd.isna(stated) or stated == "n/a":
        return None
    seconds = _seconds(stated, origin, path)
    if not 0 < seconds <= LONGEST_REPETITION_TIME:
        raise UserError(f"{origin} is {stated} for {path}. Give it in seconds, in source.repetition_time.")
    return seconds


def _steps(
    spec: Spec, row: dict[str, Any], header: Header, sidecar: dict[str, Any], raw: RawRun
) -> tuple[float | None, float | None]:
    """Returns the repetition time that the spec or the sidecar states, and the one that holds."""
    given, origin, path = spec.source.repetition_time, "source.repetition_time", row["path"]
    if isinstance(given, str):
        given = row[given] if given in row else require_column(pd.DataFrame([row]), given, origin).iloc[0]
    if step := _step(given, origin, path):
        return step, step
    stated = _step(sidecar.get("RepetitionTime"), "The sidecar's RepetitionTime", path)
    claims = [
        each for each in (stated, header.seconds_per_point) if each and 0 < each <= LONGEST_REPETITION_TIME
    ]
    if not (claims and raw.step):
        return stated, next(iter(claims), raw.step)
    differing = [each for each in claims if not math.isclose(each, raw.step, rel_tol=_SAME_STEP)]
    has_raw_volumes = raw.volumes == header.time_points
    for claim in [] if has_raw_volumes else differing:
        if _lasts_as_long(raw, header.time_points, claim):  # it was resampled in time
            return stated, claim
    if claims[0] not in differing or (stated and not has_raw_volumes):
        return stated, claims[0]
    if has_raw_volumes and not stated:  # many tools leave 1 s in the header
        return stated, raw.step
    raise UserError(
        f"{path} gives a repetition time of {claims[0]:g} s, and the sidecar of its raw run {raw.step:g} s. "
        "Say which holds in source.repetition_time."
    )


def _lasts_as_long(raw: RawRun, volumes: int, step: float | None) -> bool:
    if not (raw.volumes and raw.step and step) or math.isclose(step, raw.step, rel_tol=_SAME_STEP):
        return volumes == raw.volumes
    return abs(volumes * step - raw.volumes * raw.step) <= max(step, raw.step)


def check_fits_raw_run(spec: Spec, path: str, timeline: Timeline, raw: RawRun) -> None:
    """Refuses a derivative for its raw run's events, unless it is as long or says where it starts."""
    if spec.source.start_time is not None or timeline.late >= 1 or raw.volumes in (None, timeline.volumes):
        return
    if not _lasts_as_long(raw, timeline.volumes, timeline.step):
        raise UserError(
            f"{path} has {timeline.volumes} volumes, and the raw run that its events are for has "
            f"{raw.volumes}. Give the time of its first volume in source.start_time, in seconds."
        )


def check_fits_raw_recording(dataset: bids.Dataset, path: str, header: Header) -> None:
    """Refuses EEG or MEG for its raw recording's events, if it was cropped."""
    raw = bids.merged(dataset.in_raw_data(path, bids.suffix(path), "json")).get("RecordingDuration")
    seconds = sum(header.segments[-1]) * (header.seconds_per_point or 0)
    if isinstance(raw, float | int) and seconds < raw - 1:
        raise UserError(
            f"{path} lasts {seconds:g} s, and the raw recording that its events are for {raw:g} s. Name the "
            "events that fit it in source.events, or the raw table if only its end was cut."
        )


def _volume_timing(listed: Any, volumes: int, stated: float | None, url: str) -> tuple[np.ndarray, float]:
    """Each volume's time in time points, and a time point's seconds."""
    seconds = np.atleast_1d(np.asarray(listed, float))
    steps = np.diff(seconds)
    if seconds.shape != (volumes,) or volumes < 2 or not (steps > 0).all():
        raise UserError(
            f"{url} has {volumes} volumes, and its sidecar's VolumeTiming must list as many rising times. "
            "Correct the sidecar."
        )
    adjoining = steps < (1 + _JITTER) * steps.min()
    step = float(steps[adjoining].mean().round(9))
    first = np.maximum.accumulate(np.where(np.r_[False, adjoining], 0, np.arange(volumes)))
    times = seconds[first] / step + np.arange(volumes) - first
    if adjoining.mean() < 1 / 3 or np.abs(times - seconds / step).max() > 2 * _JITTER:
        raise UserError(
            f"{url}: by its sidecar's VolumeTiming, the volumes are not evenly spaced, even in clusters. "
            "Resample it in time, or leave it out."
        )
    if stated and abs(stated / step - 1) > _JITTER:
        raise UserError(
            f"{url} has a repetition time of {stated:g} s, but by its sidecar's VolumeTiming {step:g} s. "
            "Correct the sidecar or source.repetition_time."
        )
    return times, step


def _censored(url: str) -> np.ndarray | None:
    """XCP-D's outliers.tsv, with a 1 for each volume that it censored. None for a table of something else."""
    table = read_table(url)
    column = find_column(table, "denoising") or find_column(table, "framewise_displacement")
    if not column and len(table.columns) > 1:
        return None
    flags = table[column or table.columns[0]].str.lower().str.removesuffix(".0")
    return flags.isin(["1", "true"]).to_numpy() if flags.isin(["0", "1", "true", "false"]).all() else None


def of_fmri(
    spec: Spec, row: dict[str, Any], files: Files, header: Header, sidecar: dict[str, Any], raw: RawRun
) -> Timeline:
    """Places a run's volumes in time, and leaves out those that are blank, censored or not steady."""
    count, (stated, step) = header.time_points, _steps(spec, row, header, sidecar, raw)
    start = _start(spec, row["path"], header, sidecar)
    if not (files.outliers or files.confounds or header.blank or "VolumeTiming" in sidecar):
        first = start / step if step else 0.0
        return Timeline(step, [Stretch(0, count, first, first)], volumes=count, late=first)
    censored = _censored(files.outliers) if files.outliers else None
    if censored is None:
        censored = np.zeros(count, bool)
    if count not in (len(censored), (~censored).sum()):
        raise UserError(
            f"{files.url} has {count} time points, but {files.outliers} lists {len(censored)}, of which "
            f"{censored.sum()} are censored. Use the table of this run."
        )
    # The file either lacks the censored volumes, or has something made up in their place.
    in_file = ~censored if count < len(censored) else np.ones(count, bool)
    kept = ~censored
    kept[np.flatnonzero(in_file)[gaps.mask(header.blank, count)]] = False
    times = np.arange(len(kept), dtype=float)
    if "VolumeTiming" in sidecar:
        times, step = _volume_timing(sidecar["VolumeTiming"], len(kept), stated, files.url)
    if step:
        times += start / step - (0 if spec.source.start_time is None else times[0])
    is_even = bool(np.allclose(np.diff(times), 1))
    steady = np.ones(len(kept), bool)
    if files.confounds and spec.clean.confounds:
        steady[:] = False
        steady[confounds.load(files.confounds, spec.clean.confounds, len(kept))[1]] = True
    rows, stretches = np.cumsum(in_file) - 1, []
    for run in _runs(np.flatnonzero(steady), times):
        for piece in _runs(run[kept[run]], times):
            stretches.append(
                Stretch(int(rows[piece[0]]), len(piece), float(times[piece[0]]), float(times[run[0]]))
            )
    acquired = None if in_file.all() else gaps.stretches(in_file)
    return Timeline(step, stretches, acquired, len(kept), is_even, float(times[0]))


def _runs(indices: np.ndarray, times: np.ndarray) -> list[np.ndarray]:
    breaks = np.flatnonzero(np.abs(np.diff(times[indices]) - 1) > 1e-6) + 1
    return np.split(indices, breaks) if len(indices) else []


def _start(spec: Spec, path: str, header: Header, sidecar: dict[str, Any]) -> float:
    if spec.source.start_time is not None:
        return spec.source.start_time
    if sidecar.get("StartTime") not in (None, "n/a"):
        return _seconds(sidecar["StartTime"], "The sidecar's StartTime", path)
    return 0.0 if "VolumeTiming" in sidecar else header.start


def required(seconds: float | None, url: str, purpose: str) -> float:
    if seconds is None:
        raise UserError(
            f"{url} has no usable repetition time, which {purpose} needs. "
            "Set source.repetition_time, in seconds."
        )
    return seconds
