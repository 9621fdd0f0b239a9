"""The readers of file formats, and their common interface."""

import io
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import Protocol, cast

import numpy as np
import pandas as pd
import scipy

from brainscale.config.spec import Spec
from brainscale.errors import BrainscaleError, UserError
from brainscale.recordings.annex import check_fetched
from brainscale.runtime import storage

# What the readers take and return, and the limits on a recording's size.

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
        """Takes a digest of what decides a recording's values, which systems do not."""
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


# One reader per family of formats. Each defines the units, reads a header, and reads time × units.

# The first ending that fits decides.
_FAMILIES = {
    "surfaces": (".dtseries.nii", ".ptseries.nii", ".gii"),
    "volumes": (".nii", ".nii.gz", ".head", ".brik", ".brik.gz"),
    "series": (".npy", ".tsv", ".csv", ".1d", ".txt", ".mat", ".xlsx", ".tsv.gz", ".csv.gz"),
    "sensors": (".edf", ".bdf", ".gdf", ".vhdr", ".set", ".fif", ".fif.gz", ".ds"),
}
# GIFT saves ICA time courses as two-dimensional images.
_GIFT = re.compile(r"_timecourses_ica_[^/]*\.nii(\.gz)?$")
# The optional keys that each family has a use for.
_KEYS = {
    "surfaces": "units.atlas units.surfaces clean.confounds",
    "volumes": "units.mask units.atlas units.table units.voxel_size source.mask clean.smooth clean.confounds",
    "series": "units.table units.atlas units.surfaces source.variable source.transpose clean.confounds",
    "sensors": "units.channels units.montage clean.notch clean.reference source.trigger_channel",
}
# What to do about files that we do not read.
_OTHERS = {
    (".eeg", ".vmrk"): "Name its .vhdr file",
    (".fdt",): "Name its .set file",
    (".meg4", ".res4"): "Name its .ds folder",
    (".hdr", ".img", ".mgh", ".mgz", ".mnc", ".dcm"): "Convert it to .nii",
    (".xls", ".ods"): "Save it as .xlsx or CSV",
    (".npz",): "Save its array as .npy",
    (".cnt", ".mff", ".con", ".sqd", ".cdt", ".xdf"): "Convert it to FIF with MNE",
}
# A library's advice is about its own options.
_ADVICE = re.compile(r"(?i)\b(try|use|using|consider|please|set|setting|pass|contact|install)\b|[a-z_]=|`")


class Reader(Protocol):
    def define_units(self, spec: Spec, first: Files) -> Units: ...

    def read_header(self, spec: Spec, files: Files, units: Units) -> Header: ...

    def read_series(self, spec: Spec, files: Files, units: Units, kept: np.ndarray) -> np.ndarray:
        """Returns time × units, with NaN for a unit that has no signal at the `kept` time points."""


def family_by_ending(path: str) -> str | None:
    if _GIFT.search(path):
        return "series"
    return next((name for name, endings in _FAMILIES.items() if path.lower().endswith(endings)), None)


def family(path: str, spec: Spec) -> str:
    if (found := family_by_ending(path)) is None:
        endings = ", ".join(ending for each in _FAMILIES.values() for ending in each)
        remedy = next(
            (f"{text}, or narrow" for key, text in _OTHERS.items() if path.lower().endswith(key)), "Narrow"
        )
        raise UserError(f"source.recordings: cannot read {path}. {remedy} the pattern to one of {endings}.")
    # With a table of units alone, images of any name are taken to be like GIFT's.
    return "series" if found == "volumes" and spec.units.table and not spec.units.atlas else found


def endings(name: str) -> tuple[str, ...]:
    return _FAMILIES[name]


def check_keys(name: str, spec: Spec, path: str) -> None:
    for key in sorted(set(" ".join(_KEYS.values()).split()) - set(_KEYS[name].split())):
        section, field = key.split(".")
        if getattr(getattr(spec, section), field):
            raise UserError(f"{key} does not apply to recordings such as {path}. Remove it.")


def reader(name: str) -> Reader:
    return cast(Reader, import_module(f"{__name__}.{name}"))


def companions(name: str, url: str) -> list[str]:
    """The other files that hold a part of the recording."""
    from brainscale.recordings.formats import nifti

    if name == "sensors":
        from brainscale.recordings.formats import sensor_files

        return sensor_files.companions(url)
    return [part for part in nifti.afni_pair(url) if part != url] if nifti.is_afni(url) else []


@contextmanager
def blamed_on(url: str) -> Iterator[None]:
    """Libraries raise anything at all, for a malformed file and for a sound one that they cannot handle."""
    try:
        yield
    except UserError:
        check_fetched(url)
        raise
    except BrainscaleError:
        raise
    except Exception as error:
        check_fetched(url)
        raise UserError(f"{url} {_problem(url, error)}") from error


def _problem(url: str, error: Exception) -> str:
    if not storage.exists(url):
        return "does not exist. Check the path."
    if storage.info(url)["type"] == "file" and not storage.info(url)["size"]:
        return "is empty. Copy or download it again."
    if isinstance(error, MemoryError):
        return "needs more memory than there is, or its header claims too much. Check its size, or split it."
    sentences = re.split(r"(?<=[.!?])\s+|\n", str(error).strip())
    cause = next((each for each in sentences if each and not _ADVICE.search(each)), type(error).__name__)
    return (
        f"cannot be read ({cause.rstrip('.')[:200]}). It may be damaged, or a variant of its format that "
        "brainscale does not know. If other programs open it, save it anew from one. To go on without it, "
        "raise source.allow_failures."
    )
