"""Denoising by nilearn (fMRI) or MNE (EEG and MEG), then resampling and scaling."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np
import scipy  # loads a submodule when it is first used

from brainscale.config.spec import Clean
from brainscale.recordings.formats import gaps
from brainscale.recordings.timing import Timeline

Transform = Callable[[np.ndarray], np.ndarray]

# Small enough for the CPU's cache.
_BLOCK_VALUES = 2**17
# What is left of a constant or a straight line is rounding error, about this far below its size.
_ROUNDING = 1e-10
# nilearn's fifth-order Butterworth filter pads each end with up to this many time points.
SHORTEST_FILTERED = 34
# Volumes. Over a longer gap, a spline swings far outside the signal's range.
_LONGEST_SPLINE = 10


def detrend(block: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
    """The whole of the default cleaning, which so needs neither nilearn's import nor its copies."""
    ramp = np.arange(len(block)) - (len(block) - 1) / 2 if times is None else times - times.mean()
    basis = np.stack([np.full(len(block), len(block) ** -0.5), ramp / np.linalg.norm(ramp)])
    block -= basis.T @ (basis @ block)
    return block


def bridged(block: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Puts the block's rows where `known` is true, and draws straight lines through the other rows."""
    position = np.interp(np.arange(len(known)), np.flatnonzero(known), np.arange(len(block)))
    before, share = position.astype(int), position[:, None] % 1
    return block[before] * (1 - share) + block[np.ceil(position).astype(int)] * share


def _interpolated(block: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Fills short gaps with cubic splines, as nilearn does before it filters, and long ones with lines."""
    knots = known.copy()
    for first, length in gaps.stretches(~known):
        knots[first : first + length] = length > _LONGEST_SPLINE
    spline = scipy.interpolate.CubicSpline(np.flatnonzero(knots), bridged(block, known)[knots])
    return spline(np.arange(len(known)))


def by_nilearn(settings: Clean, timeline: Timeline, confounds: np.ndarray | None) -> Transform:
    """Returns the denoising of the timeline's time points. `confounds` has a row for every volume."""
    filtered = bool(settings.high_pass or settings.low_pass)
    if not filtered and confounds is None:
        times = timeline.times if len(timeline.stretches) > 1 else None
        return partial(detrend, times=times) if settings.detrend else lambda block: block
    from nilearn import signal

    places = timeline.places
    known = np.isin(np.arange(places[0], places[-1] + 1), places)

    # nilearn's own `sample_mask` lets some censored rows into its filter, so it is given none of them.
    def without_drift(block: np.ndarray) -> np.ndarray:
        if not filtered:
            return detrend(block) if settings.detrend else block
        return signal.clean(
            block if known.all() else _interpolated(block, known),
            detrend=settings.detrend,
            standardize=None,
            high_pass=settings.high_pass,
            low_pass=settings.low_pass,
            t_r=timeline.step,
            butterworth__copy=True,  # else it filters column by column
        )[known]

    if confounds is None or not confounds.size:
        return without_drift
    regressors = without_drift(confounds[places])
    return lambda block: signal.clean(
        without_drift(block), detrend=False, standardize=None, confounds=regressors
    )


def by_mne(settings: Clean, step: float) -> Transform:
    from mne.filter import filter_data, notch_filter

    def denoise(block: np.ndarray) -> np.ndarray:
        if settings.detrend and len(block) > 1:
            block = detrend(block)
        elif settings.detrend or settings.high_pass:  # in a short stretch, the filter would ring at an offset
            block = block - block.mean(0)
        rows = block.T.copy()
        if settings.notch:
            rows = notch_filter(rows, 1 / step, settings.notch, verbose="error")
        if settings.high_pass or settings.low_pass:
            rows = filter_data(rows, 1 / step, settings.high_pass, settings.low_pass, verbose="error")
        return rows.T

    return denoise


def resampled_length(count: int, ratio: float) -> int:
    return max(1, round(count * ratio))


def resampling_by_mne(ratio: float) -> Transform:
    from mne.filter import resample

    return lambda block: resample(block, up=ratio, npad="auto", axis=0, verbose="error")


def resampling_in_phase(ratio: float) -> Transform:
    """MNE's method can shift a signal by half a time point, which in fMRI is a second or more."""
    from scipy.signal import resample_poly

    up, down = Fraction(ratio).limit_denominator(10_000).as_integer_ratio()

    def resample(block: np.ndarray) -> np.ndarray:
        mean = block.mean(0)  # taken out, or the filter's ripple on it would swamp the signal
        return (
            resample_poly(block - mean, up, down, padtype="line")[: resampled_length(len(block), ratio)]
            + mean
        )

    return resample


def per_segment(transform: Transform, timeline: Timeline) -> Transform:
    """Applies the transform to each stretch alone, so that no filter reaches across a gap."""
    lengths = [each.count for each in timeline.stretches]
    return lambda block: np.concatenate(
        [transform(part) for part in np.split(block, np.cumsum(lengths)[:-1])]
    )


@dataclass(frozen=True)
class Cleaner:
    steps: list[Transform]
    standardize: str | bool  # unit, recording or False
    types: np.ndarray  # units of one type share a scale
    rows: np.ndarray | slice  # the time points that are kept
    time_points: int  # after the steps
    sound: np.ndarray | slice  # those of them that are not in a bad stretch, which gets the others' mean

    def __call__(self, series: np.ndarray) -> np.ndarray:
        """From time × units, which it overwrites, to units × time. Missing units, and only they, are zero."""
        result, spread = series[: self.time_points], np.zeros(series.shape[1])
        if len(result) < self.time_points:
            result = np.empty((self.time_points, series.shape[1]), series.dtype)
        width = max(1, _BLOCK_VALUES // len(series))
        for start in range(0, series.shape[1], width):
            columns = slice(start, start + width)
            result[:, columns], spread[columns] = self._block(series[self.rows, columns].astype(float))
        if self.standardize == "recording":
            scales = np.ones(len(spread))
            for kind in np.unique(self.types[spread > 0]):
                scales[self.types == kind] = np.sqrt(
                    np.mean(spread[(self.types == kind) & (spread > 0)] ** 2)
                )
            result /= scales
        return result.T

    def _block(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cleaned block, and each unit's standard deviation before scaling."""
        low, high = block.min(0), block.max(0)
        present = np.isfinite(low) & np.isfinite(high) & (high > low)
        block[:, ~present] = 0
        for step in self.steps:
            block = step(block)
        mean = block[self.sound].mean(0)
        if not isinstance(self.sound, slice):
            block[~self.sound] = mean  # which changes no correlation
        centred = block - mean
        counted = centred[self.sound]
        spread = np.sqrt(np.einsum("tu,tu->u", counted, counted) / (len(counted) - 1))
        present &= spread > _ROUNDING * np.maximum(-low, high)
        if self.standardize:
            block = centred
        if self.standardize == "unit":
            block /= np.where(present, spread, 1)
        block[:, ~present] = 0
        return block, spread * present


def narrowed(signal: np.ndarray, float16: bool) -> np.ndarray:
    """float16 only where no unit would overflow, or fade into its coarse smallest numbers."""
    peaks = np.maximum(signal.max(1), -signal.min(1))
    fits = ((peaks == 0) | ((peaks > 2**-10) & (peaks < np.finfo(np.float16).max))).all()
    stored = np.empty(signal.shape, np.float16 if float16 and fits else np.float32)
    rows = max(1, _BLOCK_VALUES // signal.shape[1])
    for start in range(0, len(signal), rows):  # by blocks, because this transposes
        stored[start : start + rows] = signal[start : start + rows]
    return stored
