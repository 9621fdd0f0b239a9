"""Reading image files."""

import io
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any, cast

import nibabel as nib
import numpy as np
from isal import igzip, igzip_lib
from nibabel.affines import apply_affine
from nibabel.brikhead import AFNIHeader
from nibabel.spatialimages import HeaderDataError

from brainscale.errors import UserError
from brainscale.recordings.annex import check_fetched
from brainscale.recordings.formats import MOST_DECODED, MOST_VOXELS, Files, check_stored, within
from brainscale.recordings.tables import read_text
from brainscale.runtime import storage

# AFNI's HEAD and BRIK pairs.

_AFNI_ENDING = re.compile(r"\.(HEAD|BRIK(\.gz)?)$")
# By the code in TAXIS_NUMS.
_AFNI_SECONDS = {77001: 1e-3, 77002: 1.0}


def is_afni(url: str) -> bool:
    return bool(_AFNI_ENDING.search(url))


def afni_pair(url: str) -> tuple[str, str]:
    """The HEAD and the BRIK, from either."""
    stem = _AFNI_ENDING.sub("", url)
    for brik in (f"{stem}.BRIK", f"{stem}.BRIK.gz"):
        check_fetched(brik)
        if storage.exists(brik):
            return f"{stem}.HEAD", brik
    raise UserError(f"{url} has no .BRIK or .BRIK.gz beside it. Add it, unpacked if it is a .bz2.")


def read_afni_head(url: str) -> Any:
    return AFNIHeader.from_fileobj(io.StringIO(read_text(url), newline=None))


def afni_timing(head: Any) -> tuple[float, float]:
    """The time of the first volume and the repetition time in seconds, or zeros."""
    start, step = map(float, np.append(head.info.get("TAXIS_FLOATS", 0), 0)[:2])
    codes = np.atleast_1d(head.info.get("TAXIS_NUMS", [0, 0, 77002])).tolist()
    unit = _AFNI_SECONDS.get(codes[2], 0)
    return start * unit, step * unit


# NIfTI-1, NIfTI-2 and AFNI images, read volume by volume in one pass.

_SECONDS = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}
_NIFTI2_HEADER_BYTES = 540
# Scaling 116 labels into one byte moves them this far. An interpolated image has values halfway.
_BLUR = 0.25


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, ...]
    affine: np.ndarray
    is_oriented: bool = (
        True  # False where the header has neither an sform nor a qform, and the affine is a guess
    )

    def equals(self, other: "Grid") -> bool:
        return self.shape == other.shape and np.allclose(self.affine, other.affine, atol=1e-3)

    def coordinates(self, positions: np.ndarray) -> np.ndarray:
        return apply_affine(np.linalg.inv(self.affine), positions)

    def positions(self) -> np.ndarray:
        """Gives the position of every voxel, in file order."""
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
    start: float  # the first volume's time, in seconds
    dtype: np.dtype


@contextmanager
def opened(url: str, block_size: int) -> Iterator[tuple[ImageHeader, Iterator[np.ndarray]]]:
    """The header, and the scaled volumes one by one as flat arrays in file order."""
    head, data = afni_pair(url) if is_afni(url) else (None, url)
    try:
        with storage.open_stream(data, block_size) as file:
            is_packed = data.lower().endswith(".gz")
            stream = cast(IO[bytes], igzip.IGzipFile(fileobj=file)) if is_packed else file
            start = b"" if head else stream.read(_NIFTI2_HEADER_BYTES)
            header, offset, scales = _describe_afni(head) if head else _describe(start, url)
            size = math.prod(header.grid.shape) * header.volumes * header.dtype.itemsize
            check_stored(url, offset + size, storage.info(data)["size"], is_packed)
            yield header, _volumes(stream, start, offset, header, scales)
    except FileNotFoundError:
        check_fetched(url)
        raise UserError(f"{url} does not exist. Check the path.") from None
    except (OSError, EOFError, HeaderDataError, igzip_lib.IsalError) as error:  # type: ignore[misc]
        check_fetched(url)
        raise UserError(
            f"{url} is not a readable {'AFNI' if head else 'NIfTI'} image: {error}. Check that its name fits "
            "its format, or copy it again."
        ) from error


@contextmanager
def opened_run(files: Files, block_size: int) -> Iterator[tuple[ImageHeader, Iterator[np.ndarray]]]:
    """As `opened`, for a run in one file or with a file for each volume."""
    if not files.volumes:
        with opened(files.url, block_size) as image:
            yield image
        return
    first = read_header(files.url)

    def volume(url: str) -> np.ndarray:
        values, grid = _only_volume(url)
        if not grid.equals(first.grid):
            raise UserError(
                f"{url} is on another grid than {files.url}. Use the resliced or normalised volumes."
            )
        return values.ravel("F").astype(np.promote_types(values.dtype, np.float32))

    # SPM writes the time of day into a volume's offset.
    yield replace(first, volumes=len(files.volumes), start=0.0), map(volume, files.volumes)


def beside(grid: Grid, url: str, other: Grid, name: str, is_aligned: bool | None) -> Grid:
    """Returns the grid of the image at `url`, in the space of the image `name`, whose grid is `other`.

    Without an orientation, left and right and the origin are unknown, unless the user says `is_aligned`.
    """
    if grid.is_oriented and other.is_oriented:
        return grid
    if grid.equals(other) or (is_aligned and grid.shape == other.shape):
        return other
    order = " If the two have their voxels in one order, set source.aligned=true."
    remedy = order if grid.shape == other.shape else ""
    raise UserError(
        f"{name if grid.is_oriented else url} has no orientation, since its sform and qform codes are 0, so "
        f"it cannot be matched to {url if grid.is_oriented else name}. Save it with its affine.{remedy}"
    )


# Each volume's slope and intercept.
_Scales = Iterable[tuple[float, float]]


def _check_shape(url: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if min(shape) < 1:
        raise HeaderDataError(f"its shape is {shape}")
    if math.prod(shape[4:]) != 1 or dtype.kind not in "iuf":
        raise UserError(f"{url} holds {dtype} of shape {shape}. Save one series of volumes of real numbers.")
    within(url, math.prod(shape[:3]), MOST_VOXELS, "voxels per volume")
    within(url, math.prod(shape), MOST_DECODED, "values")


def _describe(start: bytes, url: str) -> tuple[ImageHeader, int, _Scales]:
    """The header, and where the volumes start."""
    kinds = [kind for kind in (nib.Nifti2Header, nib.Nifti1Header) if kind.may_contain_header(start)]
    if not kinds:
        raise HeaderDataError("it has no NIfTI header")
    raw: Any = kinds[0](start[: kinds[0].sizeof_hdr])
    shape = (*map(int, raw.get_data_shape()), 1, 1, 1, 1)[: max(4, raw["dim"][0])]
    unit = _SECONDS.get(raw.get_xyzt_units()[1], 0)
    # AFNI saves a series that has no time axis as x, y, z, 1, t.
    if len(shape) > 4 and shape[3] == 1:
        shape, unit = shape[:3] + shape[4:], 0
    _check_shape(url, shape, raw.get_data_dtype())
    step, first = (
        float(np.nan_to_num(float(str(value)))) * unit for value in (raw["pixdim"][4], raw["toffset"])
    )
    header = ImageHeader(
        Grid(shape[:3], raw.get_best_affine(), bool(raw["sform_code"] or raw["qform_code"])),
        shape[3],
        step or None,
        first,
        raw.get_data_dtype(),
    )
    slope, intercept = raw.get_slope_inter()
    return (
        header,
        max(raw.get_data_offset(), raw.single_vox_offset),
        itertools.repeat((slope or 1, intercept or 0)),
    )


def _describe_afni(url: str) -> tuple[ImageHeader, int, _Scales]:
    head = read_afni_head(url)
    shape, (first, step) = head.get_data_shape(), afni_timing(head)
    _check_shape(url, shape, head.get_data_dtype())
    header = ImageHeader(
        Grid(shape[:3], head.get_affine()), shape[3], step or None, first, head.get_data_dtype()
    )
    # A factor of 0 means none.
    factors = itertools.chain(np.atleast_1d(head.info.get("BRICK_FLOAT_FACS", 0)), itertools.repeat(0))
    return header, 0, ((factor or 1, 0) for factor in factors)


def _volumes(
    stream: IO[bytes], start: bytes, offset: int, header: ImageHeader, scales: _Scales
) -> Iterator[np.ndarray]:
    size = math.prod(header.grid.shape) * header.dtype.itemsize
    stream.read(max(0, offset - len(start)))
    ahead = io.BytesIO(start[offset:])
    for index, (slope, intercept) in zip(range(header.volumes), scales, strict=False):
        data = ahead.read(size)
        data += stream.read(size - len(data))
        if len(data) < size:
            raise EOFError(f"it ends in volume {index + 1} of {header.volumes}")
        volume = np.frombuffer(data, header.dtype)
        yield volume if (slope, intercept) == (1, 0) else volume * np.float64(slope) + intercept
    stream.read(1)  # gzip checks its CRC only at the end


def read_header(url: str) -> ImageHeader:
    with opened(url, 2**16) as (header, _):
        return header


def _only_volume(url: str) -> tuple[np.ndarray, Grid]:
    with opened(url, 2**23) as (header, volumes):
        if header.volumes != 1:
            raise UserError(
                f"{url} has {header.volumes} volumes. A mask, a label image or a run's single volume has one."
            )
        (volume,) = volumes
        return volume.reshape(header.grid.shape, order="F"), header.grid


def read_values(url: str) -> np.ndarray:
    return _only_volume(url)[0]


def read_volume(url: str) -> tuple[np.ndarray, Grid]:
    """A mask or label image, with 0 for NaN, and whole numbers that the header's scaling blurred rounded."""
    volume, grid = _only_volume(url)
    whole = (volume := np.nan_to_num(volume)).round()
    return whole if whole.any() and np.abs(volume - whole).max() < _BLUR else volume, grid


def sample(volume: np.ndarray, grid: Grid, positions: np.ndarray) -> np.ndarray:
    """The value of the voxel nearest to each position, and 0 outside the image."""
    index, inside = grid.nearest(positions)
    return np.where(inside, volume.ravel("F")[index], 0)


def read_labels(url: str, key: str) -> tuple[np.ndarray, Grid]:
    volume, grid = read_volume(url)
    if (volume != volume.round()).any() or not volume.any():
        raise UserError(f"{key}: {url} is empty or holds fractions. Use an image of whole-number labels.")
    return volume.astype(np.int32), grid
