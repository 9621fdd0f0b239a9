"""One reader per family of formats. Each defines the units, reads a header, and reads time × units."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Protocol, cast

import numpy as np

from brainscale.config.spec import Spec
from brainscale.errors import BrainscaleError, UserError
from brainscale.recordings.formats.common import Files, Header, Units

# The first ending that fits decides.
_FAMILIES = {
    "surfaces": (".dtseries.nii", ".ptseries.nii", ".gii"),
    "volumes": (".nii", ".nii.gz"),
    "series": (".npy", ".tsv", ".csv", ".1d", ".txt", ".mat"),
    "sensors": (".edf", ".bdf", ".vhdr", ".set", ".fif", ".fif.gz"),
}
# The optional keys that each family has a use for.
_KEYS = {
    "surfaces": "units.atlas units.surfaces clean.confounds",
    "volumes": "units.mask units.atlas units.table units.voxel_size source.mask clean.smooth clean.confounds",
    "series": "units.table source.variable source.transpose clean.confounds",
    "sensors": "units.channels units.montage clean.notch clean.reference",
}


class Reader(Protocol):
    def define_units(self, spec: Spec, first: Files) -> Units: ...

    def read_header(self, spec: Spec, files: Files, units: Units) -> Header: ...

    def read_series(self, spec: Spec, files: Files, units: Units) -> np.ndarray:
        """Time × units, with NaN for a unit that the recording lacks."""


def family_by_ending(path: str) -> str | None:
    return next((name for name, endings in _FAMILIES.items() if path.lower().endswith(endings)), None)


def family(path: str, spec: Spec) -> str:
    if (found := family_by_ending(path)) is None:
        endings = ", ".join(ending for each in _FAMILIES.values() for ending in each)
        raise UserError(f"source.recordings: cannot read {path}. Narrow the pattern to one of {endings}.")
    # GIFT saves ICA time courses as two-dimensional images.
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


@contextmanager
def blamed_on(url: str) -> Iterator[None]:
    """Libraries raise anything at all for a malformed file."""
    try:
        yield
    except (BrainscaleError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().rstrip(".") or type(error).__name__
        raise UserError(f"{url} cannot be read: {cause}. Replace the file, or leave it out.") from error
