"""Detrending, filtering and scaling, with units that have no signal marked as missing."""

import numpy as np

from brainscale.config.spec import Clean

_BLOCK_UNITS = 4096
# What is left of a constant or a straight line is rounding error, about this far below its size.
_ROUNDING = 1e-10
# nilearn's fifth-order Butterworth filter pads each end with up to this many time points.
SHORTEST_FILTERED = 34


def clean(series: np.ndarray, settings: Clean, repetition_time: float | None) -> np.ndarray:
    """From time × units to float32 units × time. A missing unit is all zeros, and no other unit is."""
    from nilearn import signal

    for start in range(0, series.shape[1], _BLOCK_UNITS):
        block = series[:, start : start + _BLOCK_UNITS]  # a view, cleaned in place to bound memory
        block[:, ~np.isfinite(block).all(0)] = 0
        floor = _ROUNDING * np.abs(block).max(0)
        varies = block.std(0) > floor
        block[:] = signal.clean(
            block,
            detrend=settings.detrend,
            standardize=None,
            high_pass=settings.high_pass,
            low_pass=settings.low_pass,
            t_r=repetition_time,
        )
        spread = block.std(0, ddof=1)
        present = varies & (spread > floor)
        if settings.standardize:
            block -= block.mean(0)
        if settings.standardize == "unit":
            block /= np.where(present, spread, 1)
        block[:, ~present] = 0
    if settings.standardize == "recording" and series.any():
        series /= np.sqrt(np.vdot(series, series) / series.any(0).sum() / (len(series) - 1))
    return np.ascontiguousarray(series.T, np.float32)
