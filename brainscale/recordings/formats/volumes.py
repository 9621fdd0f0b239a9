"""fMRI volumes, as the voxels of a mask or the means of parcels. They are aligned through their affines."""

from collections.abc import Iterator

import numpy as np
import scipy  # loads a submodule when it is first used
from nibabel import Nifti1Image
from nibabel.affines import apply_affine, voxel_sizes

from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings.atlases import label_names
from brainscale.recordings.formats import nifti
from brainscale.recordings.formats.common import (
    AXES,
    MOST_UNITS,
    Files,
    Header,
    Units,
    locate,
    majority,
    parcel_means,
    unit_table,
    within,
)
from brainscale.recordings.formats.nifti import Grid

TEMPLATE = "mni152"
_LEAST_OVERLAP = 0.5
# Affines are stored as float32, so voxel centres that coincide can differ by this many voxels.
_SAME_VOXEL = 1e-3


def define_units(spec: Spec, first: Files) -> Units:
    if spec.units.atlas:
        url = locate(spec, spec.units.atlas[0])
        volume, grid = nifti.read_labels(url, "units.atlas")
        voxels = np.argwhere(volume)
        labels, parcel = np.unique(volume[tuple(voxels.T)], return_inverse=True)
        names = label_names(url, labels, spec.units.table and locate(spec, spec.units.table))
    elif spec.units.mask:
        volume, grid = _mask(spec, spec.units.mask)
        # The order of nilearn's maskers, so that their `inverse_transform` puts values back into the image.
        voxels = np.argwhere(volume)
        if not spec.units.voxel_size:
            within(spec.units.mask, len(voxels), MOST_UNITS, "voxels")
            positions = apply_affine(grid.affine, voxels)
            lookup = {"positions": positions, "affine": grid.affine, "shape": np.array(grid.shape)}
            return Units(unit_table(_voxel_names(voxels), positions), lookup=lookup)
        # A coarser voxel is the mean of the mask's voxels in it, where picking one would alias.
        coarse = np.floor((voxels + 0.5) * voxel_sizes(grid.affine) / spec.units.voxel_size).astype(int)
        cells, parcel = np.unique(coarse, axis=0, return_inverse=True)
        names = _voxel_names(cells)
    else:
        raise UserError("units: images need a mask, for voxels, or an atlas, for parcels. Add one.")
    positions, parcels = apply_affine(grid.affine, voxels), np.zeros(grid.shape, np.int32)
    parcels[tuple(voxels.T)] = parcel + 1
    lookup = {"positions": positions, "parcel": parcel, "parcels": parcels, "affine": grid.affine}
    return Units(unit_table(names, parcel_means(positions, parcel, len(names))), lookup=lookup)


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


def read_header(spec: Spec, files: Files, units: Units) -> Header:
    header, positions = nifti.read_header(files.url), units.lookup["positions"]
    if (
        overlap := header.grid.nearest(positions[:: 1 + len(positions) // 10_000])[1].mean()
    ) < _LEAST_OVERLAP:
        key, path = ("atlas", spec.units.atlas[0]) if spec.units.atlas else ("mask", spec.units.mask)
        raise UserError(
            f"units.{key}: only {overlap:.0%} of {path} lies inside {files.url}. brainscale never "
            "registers images, so use one in the recordings' space."
        )
    return Header([(0, header.volumes)], header.repetition_time)


def read_series(spec: Spec, files: Files, units: Units) -> np.ndarray:
    with nifti.opened(files.url, 2**25) as (header, volumes):
        read = _parcels if "parcels" in units.lookup else _voxels
        return read(spec, files, units, header, volumes)


def _in_own_mask(files: Files, positions: np.ndarray) -> np.ndarray:
    return nifti.sample(*nifti.read_volume(files.mask), positions) != 0 if files.mask else np.array(True)


def _finite(volume: np.ndarray, grid: Grid, fwhm: float | None) -> np.ndarray:
    """The volume without NaN, and smoothed as nilearn smooths."""
    values = np.nan_to_num(volume.astype(float), posinf=0, neginf=0).reshape(grid.shape, order="F")
    if fwhm:
        values = scipy.ndimage.gaussian_filter(
            values, fwhm / np.sqrt(8 * np.log(2)) / voxel_sizes(grid.affine)
        )
    return values


def _voxels(
    spec: Spec, files: Files, units: Units, header: nifti.ImageHeader, volumes: Iterator[np.ndarray]
) -> np.ndarray:
    grid, positions, fwhm = header.grid, units.lookup["positions"], spec.clean.smooth
    (index, inside), coordinates = grid.nearest(positions), grid.coordinates(positions)
    on_grid = np.abs(coordinates - coordinates.round()).max() < _SAME_VOXEL
    usable, varies = inside & _in_own_mask(files, positions), np.zeros(len(positions), bool)
    for time, volume in enumerate(volumes):
        values = volume[index]
        if time == 0:
            # As narrow as the file's own values allow, which halves the memory for most files.
            first = values
            series = np.empty((header.volumes, len(positions)), np.promote_types(volume.dtype, np.float32))
        usable &= np.isfinite(values)
        varies |= values != first
        if not on_grid:  # cubic splines, as nilearn resamples
            clipped = coordinates.clip(0, np.array(grid.shape) - 1).T
            values = scipy.ndimage.map_coordinates(_finite(volume, grid, fwhm), clipped, order=3)
        elif fwhm:
            values = _finite(volume, grid, fwhm).ravel("F")[index]
        series[time] = values
    # Smoothing and interpolation would lend a voxel outside the brain its neighbours' signal.
    series[:, ~(usable & varies)] = np.nan
    return series


def _parcels(
    spec: Spec, files: Files, units: Units, header: nifti.ImageHeader, volumes: Iterator[np.ndarray]
) -> np.ndarray:
    """The atlas is brought to the image's grid, as nilearn does, so no signal is interpolated."""
    atlas, positions, count = units.lookup["parcels"], header.grid.positions(), len(units.table)
    parcel = nifti.sample(atlas, Grid(atlas.shape, units.lookup["affine"]), positions) * _in_own_mask(
        files, positions
    )
    index = np.flatnonzero(parcel)
    parcel = parcel[index] - 1
    series, varies = np.empty((header.volumes, count)), np.zeros(len(index), bool)
    for time, volume in enumerate(volumes):
        values = volume[index]
        if time == 0:
            # Some pipelines write NaN outside the brain. One that comes later spoils its parcel.
            first, counted = values, np.isfinite(values)
            sizes = np.bincount(parcel, counted, count)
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
    grid, volume = Grid(tuple(lookup["shape"]), lookup["affine"]), np.zeros(lookup["shape"], np.float32)
    volume[tuple(grid.coordinates(lookup["positions"]).round().astype(int).T)] = values
    return Nifti1Image(volume, grid.affine)


def labels_of_units(url: str, units: Units) -> np.ndarray:
    """What a label image says at each unit: for a parcel, at most of its voxels."""
    positions = units.lookup.get("positions", units.table[AXES].to_numpy())
    labels = nifti.sample(*nifti.read_labels(url, "units.systems"), np.nan_to_num(positions, nan=1e6))
    return majority(labels, units.lookup["parcel"], len(units.table)) if "parcels" in units.lookup else labels
