"""NIfTI-1 and NIfTI-2 images, read volume by volume in one pass."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, cast

import nibabel as nib
import numpy as np
from isal import igzip, igzip_lib
from nibabel.affines import apply_affine
from nibabel.spatialimages import HeaderDataError

from brainscale import storage
from brainscale.errors import UserError
from brainscale.recordings.formats.common import MOST_DECODED, MOST_VOXELS, within

_SECONDS = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}
_NIFTI2_HEADER_BYTES = 540


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, ...]
    affine: np.ndarray

    def coordinates(self, positions: np.ndarray) -> np.ndarray:
        return apply_affine(np.linalg.inv(self.affine), positions)

    def positions(self) -> np.ndarray:
        """Of every voxel, in file order."""
        return apply_affine(self.affine, np.indices(self.shape).reshape(3, -1, order="F").T)

    def nearest(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, the nearest voxel's index in file order, and whether the grid holds it."""
        voxels = np.floor(self.coordinates(positions) + 0.5).astype(np.int64)
        inside = ((voxels >= 0) & (voxels < self.shape)).all(1)
        return np.ravel_multi_index(tuple(voxels.T), self.shape, mode="clip", order="F"), inside


@dataclass(frozen=True)
class ImageHeader:
    grid: Grid
    volumes: int
    repetition_time: float | None


@contextmanager
def opened(url: str, block_size: int) -> Iterator[tuple[ImageHeader, Iterator[np.ndarray]]]:
    """The header, and the scaled volumes one by one as flat arrays in file order."""
    try:
        with storage.open_stream(url, block_size) as file:
            stream = cast(IO[bytes], igzip.IGzipFile(fileobj=file)) if url.lower().endswith(".gz") else file
            start = stream.read(_NIFTI2_HEADER_BYTES)
            kinds = [kind for kind in (nib.Nifti2Header, nib.Nifti1Header) if kind.may_contain_header(start)]
            if not kinds:
                raise HeaderDataError("it has no NIfTI header")
            raw = kinds[0](start[: kinds[0].sizeof_hdr])
            header = _describe(raw, url)
            yield header, _volumes(stream, start, raw, header)
    except FileNotFoundError:
        raise UserError(f"{url} does not exist. Check the path.") from None
    except (OSError, EOFError, HeaderDataError, igzip_lib.IsalError) as error:  # type: ignore[misc]
        raise UserError(f"{url} is not a readable NIfTI image: {error}. Replace the file.") from error


def _describe(raw: Any, url: str) -> ImageHeader:
    shape = (*raw.get_data_shape(), 1, 1, 1)
    if np.prod(shape[4:]) != 1 or raw.get_data_dtype().kind not in "iuf":
        raise HeaderDataError("it is not a series of volumes of real numbers")
    within(url, math.prod(shape[:3]), MOST_VOXELS, "voxels per volume")
    within(url, math.prod(shape), MOST_DECODED, "values")
    step = float(str(raw["pixdim"][4])) * _SECONDS.get(raw.get_xyzt_units()[1], 0)
    return ImageHeader(Grid(shape[:3], raw.get_best_affine()), shape[3], step or None)


def _volumes(stream: IO[bytes], start: bytes, raw: Any, header: ImageHeader) -> Iterator[np.ndarray]:
    dtype, (slope, intercept) = raw.get_data_dtype(), raw.get_slope_inter()
    size = int(np.prod(header.grid.shape)) * dtype.itemsize
    offset = max(raw.get_data_offset(), raw.single_vox_offset)
    stream.read(max(0, offset - len(start)))
    ahead = io.BytesIO(start[offset:])
    for index in range(header.volumes):
        data = ahead.read(size)
        data += stream.read(size - len(data))
        if len(data) < size:
            raise EOFError(f"it ends in volume {index + 1} of {header.volumes}")
        volume = np.frombuffer(data, dtype)
        yield (
            volume
            if slope is None or (slope, intercept) == (1, 0)
            else volume * np.float64(slope) + intercept
        )
    stream.read(1)  # gzip checks its CRC only at the end


def read_header(url: str) -> ImageHeader:
    with opened(url, 2**16) as (header, _):
        return header


def read_volume(url: str) -> tuple[np.ndarray, Grid]:
    """A mask or label image, with 0 for NaN."""
    with opened(url, 2**23) as (header, volumes):
        if header.volumes != 1:
            raise UserError(f"{url} has {header.volumes} volumes. A mask or label image must have one.")
        (volume,) = volumes
        return np.nan_to_num(volume).reshape(header.grid.shape, order="F"), header.grid


def sample(volume: np.ndarray, grid: Grid, positions: np.ndarray) -> np.ndarray:
    """The value of the voxel nearest to each position, and 0 outside the image."""
    index, inside = grid.nearest(positions)
    return np.where(inside, volume.ravel("F")[index], 0)


def read_labels(url: str, key: str) -> tuple[np.ndarray, Grid]:
    volume, grid = read_volume(url)
    if np.abs(volume - volume.round()).max() > 1e-3 or not volume.any():
        raise UserError(f"{key}: {url} is empty or holds fractions. Use an image of whole-number labels.")
    return volume.round().astype(np.int32), grid
