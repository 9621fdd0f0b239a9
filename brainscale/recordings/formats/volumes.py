"""The reader of fMRI volumes."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd
import scipy  # loads a submodule when it is first used
from nibabel import Nifti1Image
from nibabel.affines import apply_affine, voxel_sizes

from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings import atlases, bids
from brainscale.recordings.formats import (
    AXES,
    MOST_UNITS,
    Files,
    Header,
    Units,
    blamed_on,
    gaps,
    locate,
    majority,
    nifti,
    parcel_means,
    unit_table,
    within,
)
from brainscale.recordings.formats.nifti import Grid

# Whether the brain in an image lies on the units, for an image that does not say which space it is in.

# Of a bright voxel's intensity. Brain extraction draws its first line about here too.
_DARK = 0.15
# The shares of the units that may lie on background noise, and on no brain at all while the brain sticks out.
_MOST_ON_NOISE, _MOST_UNCOVERED = 0.25, 0.18
# The share of the units that a mere shift may bring onto the brain.
_MOST_GAINED = 0.08
# The share of the brain that may lie beyond the units' outline by more than this share of its length.
_MOST_STRAY, _MARGIN = 0.05, 0.06
# The outline of an adult template's brain, in litres.
_TEMPLATE_LITRES = 1.2, 2.6
_FEWEST, _SAMPLED = 100, 5000


def _some(positions: np.ndarray) -> np.ndarray:
    """At random, because a fixed step would pick planes of the grid."""
    count = min(len(positions), _SAMPLED)
    return positions[np.random.default_rng(0).choice(len(positions), count, replace=False)]


def misfit(image: np.ndarray, grid: Grid, positions: np.ndarray) -> str | None:
    """What is wrong, if anything. `image` is a mean of volumes, in file order, with 0 for NaN."""
    if len(positions) < _FEWEST or not image.any():
        return None
    low, high = np.percentile(image[image != 0], [2, 98])
    # A denoised series has no intensities left, and shows its brain only by being masked.
    has_intensities = high > -4 * low
    head = image > _DARK * high if has_intensities else image != 0
    # Half the head's usual intensity leaves out most of the scalp.
    brain = image > np.median(image[head]) / 2 if has_intensities else head
    index, inside = grid.nearest(units := _some(positions))
    uncovered = ~(inside & brain[index])
    if uncovered.mean() <= _MOST_GAINED:
        return None
    bright = np.flatnonzero(brain)
    voxels = np.column_stack(np.unravel_index(_some(bright), grid.shape, order="F"))
    places = apply_affine(grid.affine, voxels)
    outline = scipy.spatial.ConvexHull(units, qhull_options="QJ")
    beyond = (places @ outline.equations[:, :3].T + outline.equations[:, 3]).max(1)
    stray = np.mean(beyond > _MARGIN * np.ptp(units, axis=0).max())
    if outline.volume > len(bright) * abs(np.linalg.det(grid.affine)) / 2:  # the units span the brain
        # A brain that is only small or cut off fits no better anywhere else.
        shift = places.mean(0) - units.mean(0)
        moved, still_inside = grid.nearest(units + shift)
        if np.mean(still_inside & brain[moved]) - np.mean(~uncovered) > _MOST_GAINED:
            return f"its brain lies {np.linalg.norm(shift):.0f} mm from the units"
        if uncovered.mean() > _MOST_UNCOVERED and stray > _MOST_STRAY:
            return f"{uncovered.mean():.0%} of the units miss its brain, and {stray:.0%} of it lies far away"
    # Voxels that are masked out become missing units, but noise would be scaled up into a signal.
    on_noise = np.mean(inside & ~head[index] & (image[index] != 0))
    is_template = _TEMPLATE_LITRES[0] < outline.volume / 1e6 < _TEMPLATE_LITRES[1]
    if on_noise > _MOST_ON_NOISE and (is_template or stray > _MOST_STRAY):
        return f"{on_noise:.0%} of the units lie on its background"
    return None


# fMRI volumes, as the voxels of a mask or the means of parcels. They are aligned through their affines.

TEMPLATE = "mni152"
_UNITS = "the units' mask or atlas"
_LEAST_OVERLAP = 0.5
# So many volumes show where the brain is.
_AVERAGED = 4
# Affines are stored as float32, so voxel centres that coincide can differ by this many voxels.
_SAME_VOXEL = 1e-3

# Each volume that is not blank, after its index and whether it is kept.
_Volumes = Iterator[tuple[int, bool, np.ndarray]]


def define_units(spec: Spec, first: Files) -> Units:
    if spec.units.atlas:
        return atlas_units(spec)[0]
    if not spec.units.mask:
        raise UserError(
            "Images need units.mask, for voxels, or units.atlas, for parcels. GIFT's time courses need "
            "units.table."
        )
    volume, grid = _mask(spec, spec.units.mask)
    # The order of nilearn's maskers, so that their `inverse_transform` puts values back into the image.
    voxels = np.argwhere(volume)
    if not spec.units.voxel_size:
        within(spec.units.mask, len(voxels), MOST_UNITS, "voxels")
        positions = apply_affine(grid.affine, voxels)
        lookup = {"positions": positions, **_placement(grid), "shape": np.array(grid.shape)}
        return Units(unit_table(_voxel_names(voxels), positions), lookup=lookup)
    # A coarser voxel is the mean of the mask's voxels in it, where picking one would alias.
    coarse = np.floor((voxels + 0.5) * voxel_sizes(grid.affine) / spec.units.voxel_size).astype(int)
    cells, parcel = np.unique(coarse, axis=0, return_inverse=True)
    return _parcel_units(_voxel_names(cells), voxels, parcel, grid)


def atlas_units(spec: Spec, in_table_order: bool = False) -> tuple[Units, np.ndarray]:
    """The parcels and their labels. With `in_table_order`, `units.table` may choose and order them."""
    assert spec.units.atlas
    url, table_url = locate(spec, spec.units.atlas[0]), spec.units.table and locate(spec, spec.units.table)
    with blamed_on(url):
        volume, grid = nifti.read_labels(url, "units.atlas")
    labels = np.unique(volume[volume != 0])
    if in_table_order and table_url:
        labels = atlases.listed_labels(table_url, labels, url)
    voxels = np.argwhere(np.isin(volume, labels))
    parcel = pd.Index(labels).get_indexer(volume[tuple(voxels.T)])
    return _parcel_units(atlases.label_names(url, labels, table_url), voxels, parcel, grid), labels


def _parcel_units(names: list[str], voxels: np.ndarray, parcel: np.ndarray, grid: Grid) -> Units:
    positions, parcels = apply_affine(grid.affine, voxels), np.zeros(grid.shape, np.int32)
    parcels[tuple(voxels.T)] = parcel + 1
    lookup = {"positions": positions, "parcel": parcel, "parcels": parcels} | _placement(grid)
    return Units(unit_table(names, parcel_means(positions, parcel, len(names))), lookup=lookup)


def _placement(grid: Grid) -> dict[str, np.ndarray]:
    return {"affine": grid.affine} | ({} if grid.is_oriented else {"unoriented": np.array(True)})


def _grid_of(units: Units) -> Grid:
    lookup = units.lookup
    shape = lookup["parcels"].shape if "parcels" in lookup else tuple(lookup["shape"].tolist())
    return Grid(shape, lookup["affine"], "unoriented" not in lookup)


@contextmanager
def _opened(
    spec: Spec, files: Files, units: Units, block_size: int
) -> Iterator[tuple[nifti.ImageHeader, Iterator[np.ndarray]]]:
    """Opens a run, with its grid in the units' space."""
    with nifti.opened_run(files, block_size) as (header, volumes):
        grid = nifti.beside(header.grid, files.url, _grid_of(units), _UNITS, spec.source.aligned)
        yield replace(header, grid=grid), volumes


def _voxel_names(voxels: np.ndarray) -> list[str]:
    return [f"voxel_{i}_{j}_{k}" for i, j, k in zip(*voxels.T.tolist(), strict=True)]


def _mask(spec: Spec, path: str) -> tuple[np.ndarray, Grid]:
    if path.lower() == TEMPLATE:
        from nilearn.datasets import load_mni152_brain_mask

        image = load_mni152_brain_mask(resolution=2)
        return image.get_fdata(), Grid(image.shape, image.affine)
    volume, grid = nifti.read_volume(url := locate(spec, path))
    if not volume.any():
        raise UserError(f"units.mask: {url} is empty. Use a mask with voxels above 0.")
    if len(np.unique(volume)) > 2 and (volume != volume.round()).any():
        raise UserError(f"units.mask: {url} holds fractions. Threshold it into a mask of 0 and 1.")
    return volume, grid


def _probe(grid: Grid, units: Units) -> tuple[np.ndarray, np.ndarray]:
    """The image's voxels at some of the units, and whether it holds each."""
    positions = units.lookup["positions"]
    return grid.nearest(positions[:: 1 + len(positions) // 10_000])


def _is_blank(volume: np.ndarray, probe: np.ndarray) -> bool:
    """Tells whether a volume is mostly NaN at the probed voxels, or zero throughout, as AFNI censors."""
    values = volume[probe]
    is_zero = not np.nan_to_num(values).any() and not np.nan_to_num(volume).any()
    return is_zero or 2 * np.isfinite(values).sum() < len(probe)


def read_header(spec: Spec, files: Files, units: Units) -> Header:
    key, path = ("atlas", spec.units.atlas[0]) if spec.units.atlas else ("mask", spec.units.mask)
    is_checked = not spec.source.aligned and "space" not in bids.entities(files.url)
    with _opened(spec, files, units, 2**16) as (header, volumes):
        index, inside = _probe(header.grid, units)
        if inside.mean() < _LEAST_OVERLAP:
            raise UserError(
                f"units.{key}: only {inside.mean():.0%} of {path} lies inside {files.url}. brainscale never "
                "registers images, so use one in the recordings' space."
            )
        values = math.prod(header.grid.shape) * header.volumes
        is_searched = gaps.is_searched(spec, values)
        blank, total = np.zeros(header.volumes, bool), np.zeros(math.prod(header.grid.shape) * is_checked)
        wanted = header.volumes if is_searched else _AVERAGED * is_checked
        for time, volume in enumerate(itertools.islice(volumes, wanted)):
            blank[time] = is_searched and _is_blank(volume, index[inside])
            if is_checked and time < _AVERAGED:
                total += np.nan_to_num(volume, posinf=0, neginf=0)
    if is_checked and (problem := misfit(total, header.grid, units.lookup["positions"])):
        raise UserError(
            f"{files.url} does not seem to be in the space of {path}: {problem}. brainscale never registers "
            "images, so use ones that are in that space. If this one is, set source.aligned=true."
        )
    # Where every volume is blank, it is the units that are missing.
    blank_volumes = [] if blank.all() else gaps.stretches(blank)
    return Header([(0, header.volumes)], header.repetition_time, start=header.start, blank=blank_volumes)


def read_series(spec: Spec, files: Files, units: Units, kept: np.ndarray) -> np.ndarray:
    with _opened(spec, files, units, 2**25) as (header, volumes):
        read = _parcels if "parcels" in units.lookup else _voxels
        index, inside = _probe(header.grid, units)
        sound = (
            (time, kept[time], volume)
            for time, volume in enumerate(volumes)
            if not _is_blank(volume, index[inside])
        )
        return read(spec, files, units, header, sound)


def _in_own_mask(spec: Spec, files: Files, grid: Grid, positions: np.ndarray) -> np.ndarray:
    if not files.mask:
        return np.array(True)
    mask, own = nifti.read_volume(files.mask)
    return (
        nifti.sample(mask, nifti.beside(own, files.mask, grid, files.url, spec.source.aligned), positions)
        != 0
    )


def _finite(volume: np.ndarray, grid: Grid, fwhm: float | None) -> np.ndarray:
    """The volume without NaN, and smoothed as nilearn smooths."""
    values = np.nan_to_num(volume.astype(float), posinf=0, neginf=0).reshape(grid.shape, order="F")
    if fwhm:
        values = scipy.ndimage.gaussian_filter(
            values, fwhm / np.sqrt(8 * np.log(2)) / voxel_sizes(grid.affine)
        )
    return values


def _voxels(
    spec: Spec, files: Files, units: Units, header: nifti.ImageHeader, volumes: _Volumes
) -> np.ndarray:
    grid, positions, fwhm = header.grid, units.lookup["positions"], spec.clean.smooth
    (index, inside), coordinates = grid.nearest(positions), grid.coordinates(positions)
    on_grid = np.abs(coordinates - coordinates.round()).max() < _SAME_VOXEL
    usable, varies = inside & _in_own_mask(spec, files, grid, positions), np.zeros(len(positions), bool)
    first, series, written = None, None, np.zeros(header.volumes, bool)
    for time, is_kept, volume in volumes:
        values, written[time] = volume[index], True
        if series is None:
            # As narrow as the file's own values allow, which halves the memory for most files.
            series = np.empty((header.volumes, len(positions)), np.promote_types(volume.dtype, np.float32))
        if is_kept:
            first = values if first is None else first
            usable &= np.isfinite(values)
            varies |= values != first
        if not on_grid:  # cubic splines, as nilearn resamples
            clipped = coordinates.clip(0, np.array(grid.shape) - 1).T
            values = scipy.ndimage.map_coordinates(_finite(volume, grid, fwhm), clipped, order=3)
        elif fwhm:
            values = _finite(volume, grid, fwhm).ravel("F")[index]
        series[time] = values
    if series is None:
        return np.full((header.volumes, len(positions)), np.nan, np.float32)
    series[~written] = np.nan
    # Smoothing and interpolation would lend a voxel outside the brain its neighbours' signal.
    series[:, ~(usable & varies)] = np.nan
    return series


def _parcels(
    spec: Spec, files: Files, units: Units, header: nifti.ImageHeader, volumes: _Volumes
) -> np.ndarray:
    """The atlas is brought to the image's grid, as nilearn does, so no signal is interpolated."""
    atlas, positions, count = units.lookup["parcels"], header.grid.positions(), len(units.table)
    parcel = nifti.sample(atlas, _grid_of(units), positions) * _in_own_mask(
        spec, files, header.grid, positions
    )
    index = np.flatnonzero(parcel)
    parcel = parcel[index] - 1
    series, varies = np.full((header.volumes, count), np.nan), np.zeros(len(index), bool)
    first = None
    for time, is_kept, volume in volumes:
        values = volume[index]
        if first is None:
            # Some pipelines write NaN outside the brain. One after the first kept volume spoils its parcel.
            counted = np.isfinite(values)
            sizes = np.bincount(parcel, counted, count)
        if is_kept:
            first = values if first is None else first
            varies |= counted & (values != first)
        if spec.clean.smooth:
            values = np.where(
                np.isfinite(values), _finite(volume, header.grid, spec.clean.smooth).ravel("F")[index], np.nan
            )
        series[time] = np.bincount(parcel, np.where(counted, values, 0), count) / np.maximum(sizes, 1)
    series[:, np.bincount(parcel, varies, count) == 0] = np.nan
    return series


def image_of(values: np.ndarray, units: Units) -> Nifti1Image:
    """A value for each unit, on the grid of the mask or atlas."""
    lookup = units.lookup
    if "parcels" in lookup:
        return Nifti1Image(np.r_[0, values].astype(np.float32)[lookup["parcels"]], lookup["affine"])
    grid, volume = _grid_of(units), np.zeros(lookup["shape"], np.float32)
    volume[tuple(grid.coordinates(lookup["positions"]).round().astype(int).T)] = values
    return Nifti1Image(volume, grid.affine)


def labels_of_units(url: str, units: Units) -> np.ndarray:
    """What a label image says at each unit: for a parcel, at most of its voxels."""
    positions = units.lookup.get("positions", units.table[AXES].to_numpy())
    image, grid = nifti.read_labels(url, "units.systems")
    if "affine" in units.lookup:
        grid = nifti.beside(grid, url, _grid_of(units), _UNITS, is_aligned=None)
    labels = nifti.sample(image, grid, np.nan_to_num(positions, nan=1e6))
    return majority(labels, units.lookup["parcel"], len(units.table)) if "parcels" in units.lookup else labels
