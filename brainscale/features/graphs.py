"""Each unit's most correlated others."""

import numpy as np

# Correlations held at once, whatever the number of units.
_BLOCK_VALUES = 2**22


def nearest_neighbours(signal: np.ndarray, k: int) -> np.ndarray:
    """Units × k indices by falling Pearson correlation, and -1 where there is none.

    A unit that is constant in `signal` (units × time) has no edges, in or out.
    """
    neighbours = np.full((len(signal), k), -1, np.int32)
    live = np.flatnonzero(np.ptp(signal, axis=1) > 0)
    k = min(k, len(live) - 1)
    if k < 1:
        return neighbours
    centred = signal[live] - signal[live].mean(1, keepdims=True, dtype=np.float64)
    scaled = (centred / np.linalg.norm(centred, axis=1, keepdims=True)).astype(np.float32)
    rows = max(1, _BLOCK_VALUES // len(live))
    for start in range(0, len(live), rows):
        correlations = scaled[start : start + rows] @ scaled.T
        np.fill_diagonal(correlations[:, start:], -np.inf)
        best = np.sort(np.argpartition(correlations, -k, axis=1)[:, -k:], axis=1)
        order = np.argsort(-np.take_along_axis(correlations, best, 1), axis=1, kind="stable")
        neighbours[live[start : start + rows], :k] = live[np.take_along_axis(best, order, 1)]
    return neighbours
