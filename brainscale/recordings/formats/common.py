"""What the readers take and return, and the limits on a recording's size."""

import io
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import scipy

from brainscale import storage
from brainscale.config.spec import Spec
from brainscale.errors import UserError

AXES = ["x", "y", "z"]
MOST_UNITS, MOST_TIME_POINTS = 2_500_000, 200_000_000
# In one volume, in a whole file, and in a recording's units × time.
MOST_VOXELS, MOST_DECODED, MOST_VALUES = 2**28, 2**35, 2**32
# Deflate can pack no tighter.
_BEST_COMPRESSION = 1032

# Onset and duration in seconds, and description.
Annotation = tuple[float, float, str]
# Start, time zero and end in seconds, and label.
Trial = tuple[float, float, float, str | None]


def within(url: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UserError(
            f"{url} has {count:,} {what}, and the limit is {limit:,}. Split it, or make it coarser."
        )


def check_size(url: str, time_points: int, width: int) -> None:
    """Call before decoding a file of this many columns."""
    within(url, time_points, MOST_TIME_POINTS, "time points")
    within(url, width, MOST_UNITS, "units")
    within(url, time_points * width, MOST_VALUES, "values")


def check_stored(url: str, claimed: int, size: int, compressed: bool = False) -> None:
    """Call before reading as many bytes as a header claims, from a file of this size."""
    if claimed > size * (_BEST_COMPRESSION if compressed else 1):
        raise UserError(
            f"{url} is cut short, or its header is wrong: that needs {claimed:,} bytes, and there are "
            f"{size:,}. Copy or download it again."
        )


def locate(spec: Spec, path: str) -> str:
    return storage.join(storage.absolute(spec.source.root), path)


@dataclass(frozen=True)
class Files:
    """A recording's file, and the URLs of those that belong with it."""

    url: str
    partner: str | None = None  # the right hemisphere
    mask: str | None = None
    channels: str | None = None
    confounds: str | None = None
    outliers: str | None = None  # the volumes that XCP-D censored
    electrodes: str | None = None
    coordinates: str | None = None  # the unit and axes of the electrodes' positions
    volumes: tuple[str, ...] = ()  # of a run that has a file for each


@dataclass(frozen=True)
class Units:
    table: pd.DataFrame  # name, x, y, z, system, and for sensors type
    modality: str = "fmri"
    lookup: dict[str, np.ndarray] = field(default_factory=dict)  # the reader's own
    space: str | None = None

    def lookup_bytes(self) -> bytes:
        np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **self.lookup)
        return buffer.getvalue()

    @cached_property
    def digest(self) -> str:
        """Of what decides a recording's values, which systems do not."""
        arrays = {
            name: [array.shape, storage.checksum(array.tobytes())] for name, array in self.lookup.items()
        }
        return storage.digest([self.table.name.str.cat(sep="\n"), arrays])


@dataclass(frozen=True)
class Header:
    # Each unbroken stretch: its start, in time points since the recording began, and its length.
    segments: list[tuple[float, int]]
    seconds_per_point: float | None = None
    reference: str | None = None
    annotations: list[Annotation] = field(default_factory=list)
    start: float = 0.0  # the first time point's time, in seconds
    # The first row and the length of each stretch that is NaN, zero or flat.
    blank: list[tuple[int, int]] = field(default_factory=list)
    triggers: list[Annotation] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    # Why events cannot be placed, if they cannot.
    doubt: str | None = None
    # For `Notes.add`.
    remarks: list[str] = field(default_factory=list)
    compensation: int | None = None  # CTF's grade of gradient compensation

    @property
    def time_points(self) -> int:
        return sum(count for _, count in self.segments)


def unit_table(names: Iterable[str], positions: np.ndarray | None = None) -> pd.DataFrame:
    table = pd.DataFrame({"name": list(names)}, dtype="str")
    table[AXES] = math.nan if positions is None else positions
    return table.assign(system=pd.Series(index=table.index, dtype="str"))


def parcel_means(values: np.ndarray, parcel: np.ndarray, count: int) -> np.ndarray:
    """From sites × anything to parcels × anything. Sites that are not finite throughout do not count."""
    used = np.flatnonzero((parcel >= 0) & np.isfinite(values).all(1))
    sums = scipy.sparse.csr_array((np.ones(len(used)), (parcel[used], used)), (count, len(values))) @ values
    sizes = np.bincount(parcel[used], minlength=count)
    return sums / np.where(sizes, sizes, np.nan)[:, None]


def majority(labels: np.ndarray, parcel: np.ndarray, count: int) -> np.ndarray:
    """Each parcel's most common label other than 0, or 0 if it has none."""
    votes = pd.DataFrame({"parcel": parcel, "label": labels})[labels != 0].value_counts().sort_index()
    winners = votes.sort_values(ascending=False, kind="stable").index.to_frame(index=False)
    return winners.groupby("parcel").label.first().reindex(range(count), fill_value=0).to_numpy()
