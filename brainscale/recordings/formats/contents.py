"""What an EEG or MEG file holds, whatever its format."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from brainscale.recordings.formats.common import Annotation, Trial
from brainscale.recordings.formats.edf import Edf

_BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class Stream:
    """Some of a file's channels, not yet read."""

    rate: float
    count: int
    # Channels × time, from one sample up to another.
    read: Callable[[int, int], np.ndarray]

    def blocks(self, channels: int) -> Iterator[np.ndarray]:
        length = max(1, _BLOCK_VALUES // channels)
        return (self.read(start, min(start + length, self.count)) for start in range(0, self.count, length))


@dataclass(frozen=True)
class Contents:
    types: dict[str, str]  # by name, in the file's order
    positions: dict[str, np.ndarray]  # in millimetres
    stream: Callable[[list[str]], Stream]
    annotations: list[Annotation]
    first_sample: int = 0  # its number in MNE's events
    bad: list[str] = field(default_factory=list)
    # Of an epoched file, whose trials are laid end to end.
    trials: list[Trial] = field(default_factory=list)
    edf: Edf | None = None
    compensation: int | None = None  # CTF's grade
    remarks: list[str] = field(default_factory=list)


def annotations_of(notes: Any, first_time: float = 0.0) -> list[Annotation]:
    """From MNE's."""
    onsets, durations = (notes.onset - first_time).tolist(), np.nan_to_num(notes.duration).tolist()
    return list(zip(onsets, durations, map(str, notes.description), strict=True))
