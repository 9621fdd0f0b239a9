"""One reader per family of formats. Each defines the units, reads a header, and reads time × units."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Protocol, cast

import numpy as np

from brainscale import storage
from brainscale.config.spec import Spec
from brainscale.errors import BrainscaleError, UserError
from brainscale.recordings.annex import check_fetched
from brainscale.recordings.formats.common import Files, Header, Units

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
    from brainscale.recordings.formats import afni

    if name == "sensors":
        from brainscale.recordings.formats import sensor_files

        return sensor_files.companions(url)
    return [part for part in afni.pair(url) if part != url] if afni.is_afni(url) else []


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
