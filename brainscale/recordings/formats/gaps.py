"""Time points that hold NaN, zeros or padding in place of a signal."""

from collections.abc import Callable, Iterable

import numpy as np

from brainscale.config.spec import Spec
from brainscale.errors import UserError

# Larger files are searched only on request, because that reads them twice.
MOST_SEARCHED = 2**25
# A channel that lacks more of its time than this is missing, and costs the others nothing.
_LONGEST_DROPOUT = 0.2
# No live amplifier holds all its channels still for this many seconds and samples.
_FLAT_SECONDS, _FLAT_SAMPLES = 0.1, 10

# The first row and the length of each stretch.
Stretches = list[tuple[int, int]]


def is_searched(spec: Spec, values: int) -> bool:
    return bool(spec.source.find_gaps) or values <= MOST_SEARCHED


def stretches(marked: np.ndarray) -> Stretches:
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2)
    return [(start, stop - start) for start, stop in edges.tolist()]


def mask(found: Stretches, count: int) -> np.ndarray:
    marked = np.zeros(count, bool)
    for start, length in found:
        marked[start : start + length] = True
    return marked


def blank_rows(series: np.ndarray) -> Stretches:
    """Finds the rows of time × units where most units that ever have a value have none, or all are 0."""
    finite = np.isfinite(series)
    blank = (2 * finite.sum(1) < finite.any(0).sum()) | ~(finite & (series != 0)).any(1)
    # Where every row is blank, it is the units that are missing.
    return [] if blank.all() else stretches(blank)


def check_none_kept(series: np.ndarray, kept: np.ndarray, url: str) -> None:
    """Refuses time × units with blank rows among the `kept`, as a file that was not searched can have."""
    if not blank_rows(series[kept, :: 1 + series.shape[1] // 1000]):
        return
    if len(blank := np.flatnonzero(mask(blank_rows(series), len(series)) & kept)):
        raise UserError(
            f"{url} is zero or NaN at {len(blank)} time point(s), first at number {blank[0] + 1}. "
            "Set source.find_gaps=true, which leaves them out."
        )


def in_channels(blocks: Callable[[], Iterable[np.ndarray]], rate: float) -> Stretches:
    """Finds where all channels are flat, where most are NaN, and where one drops out briefly.

    `blocks` gives the recording in pieces of channels × time, and `rate` is in Hz.
    """
    lacking, last, steps = np.zeros(1, int), None, []
    for block in blocks():
        lacking = lacking + (~np.isfinite(block)).sum(1)
        with np.errstate(invalid="ignore"):
            change = np.diff(block, prepend=np.nan if last is None else last)
        steps.append(np.fmax.reduce(np.abs(change)) == 0)
        last = block[:, -1:]
    still = np.concatenate(steps)
    return stretches(_padding(still, len(lacking), rate) | _dropouts(blocks, lacking, len(still)))


def _padding(still: np.ndarray, channels: int, rate: float) -> np.ndarray:
    """Marks the flat stretches. `still` is true where no channel has changed since the sample before."""
    flat = [(first - 1, length + 1) for first, length in stretches(still) if length + 1 < len(still)]
    if channels > 1:
        flat = [each for each in flat if each[1] >= max(_FLAT_SAMPLES, _FLAT_SECONDS * rate)]
    else:  # a lone channel is also flat where it clips or the brain is silent
        flat = [each for each in flat if each[1] >= rate and (each[0] == 0 or sum(each) == len(still))]
    return mask(flat, len(still))


def _dropouts(blocks: Callable[[], Iterable[np.ndarray]], lacking: np.ndarray, count: int) -> np.ndarray:
    """Marks the time points that NaN spoils. `lacking` counts each channel's."""
    if not ((lacking > 0) & (lacking < count)).any():
        return np.zeros(count, bool)
    live = lacking < count
    brief = lacking - np.median(lacking[live]) <= _LONGEST_DROPOUT * count
    most, any_one = [], []
    for block in blocks():
        absent = ~np.isfinite(block)
        most.append(2 * absent[live].sum(0) > live.sum())
        any_one.append(absent[brief].any(0))
    narrow, wide = np.concatenate(most), np.concatenate(any_one)
    return wide | narrow if (wide & ~narrow).mean() <= _LONGEST_DROPOUT else narrow
