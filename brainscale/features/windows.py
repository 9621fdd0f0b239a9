"""Where a recording's samples lie, in time points."""

import math
from dataclasses import dataclass

import numpy as np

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


def grid(time_points: int, first: Span) -> list[Span]:
    """`first`, and the samples that follow it at the same stride without sharing a window."""
    starts = grid_starts(time_points, first)
    return [Span(start, first.length, first.stride, first.count) for start in starts]


def covered(start: np.ndarray, stop: np.ndarray, onsets: np.ndarray, durations: np.ndarray) -> np.ndarray:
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
