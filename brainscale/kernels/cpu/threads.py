"""Cuts a batch into tiles, and shares them among threads."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch

TILE = 64
# Below this many tiles per thread, waking the thread costs more than it saves.
_MIN_TILES = 8
# A cut inside a sequence costs a second pass, so threads take whole sequences unless that is this uneven.
_MAX_IMBALANCE = 1.25

T = TypeVar("T")
R = TypeVar("R")


def _split(tiles: range, parts: int, unit: int = 1) -> list[range]:
    cuts = (len(tiles) // unit * part // parts * unit for part in range(parts + 1))
    return [tiles[start:stop] for start, stop in pairwise(cuts) if stop > start]


class Plan:
    """`parts` holds each thread's tiles."""

    def __init__(self, batch: int, length: int, taps: int) -> None:
        self.length, self.rows = length, max(TILE, taps)  # a halo reaches back one tile at most
        self._per_sequence = -(-length // self.rows)
        if length <= self.rows:
            starts = np.arange(0, batch * length, self.rows // length * length)
        else:
            starts = (length * np.arange(batch)[:, None] + np.arange(0, length, self.rows)).ravel()
        self._bounds = np.append(starts, batch * length)
        self.tiles = range(len(starts))
        threads = max(1, min(torch.get_num_threads(), len(starts) // _MIN_TILES))
        whole = -(-batch // threads) * threads <= _MAX_IMBALANCE * batch
        self.parts = _split(self.tiles, threads, self._per_sequence if whole else 1)

    def bounds(self, tiles: range) -> np.ndarray:
        return self._bounds[tiles.start : tiles.stop + 1]

    def continued(self, tiles: range) -> slice:
        """The places of `tiles` among all those that start mid-sequence."""
        return slice(*(tile + -tile // self._per_sequence for tile in (tiles.start, tiles.stop)))

    def handovers(self, backward: bool) -> list[tuple[int, range]]:
        """Runs of tiles that lead up to a cut inside a sequence, each with the number of its part.

        They come in the order of the pass, and there are no more of them than threads.
        """
        spans, order = [], -1 if backward else 1
        for number, part in enumerate(self.parts):
            if backward and (count := -part.start % self._per_sequence):
                spans.append((number, part[:count]))
            elif not backward and (count := part.stop % self._per_sequence):
                spans.append((number, part[-count:]))
        runs = [
            (number, run) for number, span in spans for run in _split(span, len(self.parts) // len(spans))
        ]
        return runs[::order]

    def is_inside_a_sequence(self, cut: int) -> bool:
        return cut % self._per_sequence > 0


_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Found through torch's own library, so it is the OpenMP that torch uses.
_openmp = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def _on_every_thread(task: Callable[[Any], None]) -> None:
    """Borrows torch's threads if it can. They spin after each operation, and would starve any others."""
    if _openmp is not None:
        _openmp(_Task(task), None, torch.get_num_threads(), 0)
    else:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            pool.map(task, range(torch.get_num_threads()))


def side_by_side(work: Callable[[T], R], jobs: Sequence[T]) -> list[R]:
    if len(jobs) < 2:
        return [work(job) for job in jobs]
    queue, results, failures = enumerate(jobs), {}, []

    def take_jobs(_: Any) -> None:
        try:
            for number, job in queue:
                results[number] = work(job)
        except BaseException as error:  # it cannot pass through C
            failures.append(error)

    _on_every_thread(take_jobs)
    if failures:
        raise failures[0]
    return [results[number] for number in range(len(jobs))]
