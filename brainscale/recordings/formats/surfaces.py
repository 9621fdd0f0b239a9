"""CIFTI and GIFTI. Sites are matched by structure and vertex number, and voxels by position."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel.affines import apply_affine
from nibabel.cifti2 import BrainModelAxis, ParcelsAxis, ScalarAxis, SeriesAxis
from nibabel.cifti2.parse_cifti2 import Cifti2Parser

from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings.formats import (
    MOST_VALUES,
    Files,
    Header,
    Units,
    blamed_on,
    check_size,
    check_stored,
    gaps,
    locate,
    majority,
    parcel_means,
    unit_table,
    within,
)
from brainscale.runtime import storage

_HEMISPHERES = ("CIFTI_STRUCTURE_CORTEX_LEFT", "CIFTI_STRUCTURE_CORTEX_RIGHT")


@dataclass(frozen=True)
class _Sites:
    names: np.ndarray  # cortex_left_12 for a vertex; voxel_-10_4_2, in millimetres, for a voxel
    meshes: dict[str, int]  # each surface's number of vertices
    axis: BrainModelAxis

    @classmethod
    def of(cls, axis: BrainModelAxis) -> "_Sites":
        structures = pd.Series(axis.name).str.removeprefix("CIFTI_STRUCTURE_").str.lower()
        names = (structures + "_" + pd.Series(axis.vertex).astype("str")).to_numpy(object)
        if axis.volume_mask.any():
            positions = apply_affine(axis.affine, axis.voxel[axis.volume_mask]).round(2) + 0.0
            names[axis.volume_mask] = [f"voxel_{x:g}_{y:g}_{z:g}" for x, y, z in positions.tolist()]
        return cls(names.astype(str), dict(axis.nvertices), axis)

    @classmethod
    def of_hemispheres(cls, sizes: Sequence[int]) -> "_Sites":
        left, right = (
            BrainModelAxis.from_surface(np.arange(n), n, name)
            for n, name in zip(sizes, _HEMISPHERES, strict=True)
        )
        return cls.of(left + right)

    def find(self, units: Units, url: str) -> np.ndarray:
        """Where each of the units' sites is among these, or -1."""
        for name, size in zip(_HEMISPHERES, units.lookup["meshes"], strict=True):
            if size and self.meshes.get(name, size) != size:
                raise UserError(
                    f"{url} is on a mesh of {self.meshes[name]} vertices, and the units on one of {size}. "
                    "brainscale never resamples surfaces, so use files of one density."
                )
        return pd.Index(self.names).get_indexer(units.lookup["sites"])


def _cifti(url: str, values: bool = True) -> tuple[Any, Any, np.ndarray]:
    """The two axes, and the matrix if it is wanted."""
    with blamed_on(url), storage.open_stream(url, 2**22) as file:
        image = nib.Cifti2Image.from_stream(file)  # type: ignore[arg-type]
        check_size(url, *image.shape)
        check_stored(url, math.prod(image.shape) * image.get_data_dtype().itemsize, storage.info(url)["size"])
        for length, axis in zip(image.shape, map(image.header.matrix.get_index_map, (0, 1)), strict=True):
            stated = axis.number_of_series_points or sum(model.index_count for model in axis.brain_models)
            if stated not in (0, length):
                raise UserError(
                    f"{url} describes {stated:,} rows or columns, and has {length:,}. Save it again."
                )
        return image.header.get_axis(0), image.header.get_axis(1), np.asarray(image.dataobj if values else [])


def _gifti_image(url: str) -> nib.GiftiImage:
    with blamed_on(url):
        within(url, storage.info(url)["size"], MOST_VALUES, "bytes")
        data = storage.read_input(url)
        tags = re.findall(rb"<DataArray\s[^>]*", data)
        values = sum(math.prod(map(int, re.findall(rb"Dim\d\s*=\s*.(\d+)", tag))) for tag in tags)
        within(url, values, MOST_VALUES, "values")
        check_stored(url, values, len(data), compressed=True)
        return nib.GiftiImage.from_bytes(data)


def _gifti(url: str) -> np.ndarray:
    """Maps × vertices."""
    arrays = [array.data for array in _gifti_image(url).darrays]
    return arrays[0].T if arrays[0].ndim == 2 else np.stack(arrays)


def _dense(files: Files) -> tuple[_Sites | ParcelsAxis, np.ndarray]:
    if files.partner:
        halves = _gifti(files.url), _gifti(files.partner)
        return _Sites.of_hemispheres([half.shape[1] for half in halves]), np.hstack(halves)
    _, axis, values = _cifti(files.url)
    return axis if isinstance(axis, ParcelsAxis) else _Sites.of(axis), values


def _labels(urls: list[str]) -> tuple[_Sites, np.ndarray, dict[int, str]]:
    """The first map of a dlabel, or a left and a right label.gii."""
    if len(urls) == 1 and urls[0].lower().endswith(".dlabel.nii"):
        maps, axis, values = _cifti(urls[0])
        return _Sites.of(axis), values[0].astype(int), {key: name for key, (name, _) in maps.label[0].items()}
    if len(urls) != 2 or not all(url.lower().endswith(".gii") for url in urls):
        raise UserError(
            "units.atlas: surfaces need a .dlabel.nii file, or a list of a left and a right .label.gii."
        )
    halves, names = [], dict[int, str]()
    for side, url in zip("LR", urls, strict=True):
        # The hemispheres often use the same numbers.
        image, shift = _gifti_image(url), max(names, default=0)
        own = {key + shift: name for key, name in image.labeltable.get_labels_as_dict().items() if key > 0}
        names |= {key: f"{name}_{side}" if name in names.values() else name for key, name in own.items()}
        halves.append(np.where(image.darrays[0].data > 0, image.darrays[0].data + shift, 0))
    return _Sites.of_hemispheres([len(half) for half in halves]), np.concatenate(halves), names


def _positions(spec: Spec, sites: _Sites) -> np.ndarray:
    """NaN for vertices, unless `units.surfaces` gives their meshes."""
    names, positions = pd.Series(sites.names), np.full((len(sites.names), 3), np.nan)
    if (voxel := names.str.startswith("voxel_")).any():
        positions[voxel] = names[voxel].str.split("_", expand=True).iloc[:, 1:].astype(float)
    for name, path in zip(_HEMISPHERES, spec.units.surfaces or (), strict=False):
        with blamed_on(url := locate(spec, path)):
            points = np.asarray(_gifti_image(url).agg_data("pointset"))
        if len(points) != sites.meshes.get(name, len(points)):
            raise UserError(
                f"units.surfaces: {url} has {len(points)} vertices, and the units {sites.meshes[name]}."
            )
        own = names.str.startswith(name.removeprefix("CIFTI_STRUCTURE_").lower())
        positions[own] = points[names[own].str.split("_").str[-1].astype(int)]
    return positions


def define_units(spec: Spec, first: Files) -> Units:
    if spec.units.atlas:
        return atlas_units(spec)[0]
    axis = _dense(first)[0] if first.partner else _cifti(first.url, values=False)[1]
    if isinstance(axis, ParcelsAxis):
        return Units(unit_table(axis.name), lookup={"header": _scalar_header(axis)})
    sites = axis if isinstance(axis, _Sites) else _Sites.of(axis)
    return _units(spec, sites, sites.names.tolist(), np.arange(len(sites.names)))


def atlas_units(spec: Spec) -> tuple[Units, np.ndarray]:
    """The parcels and their labels."""
    sites, labels, named = _labels([locate(spec, path) for path in spec.units.atlas or ()])
    sites = _Sites(sites.names[labels > 0], sites.meshes, sites.axis[labels > 0])
    used, parcel = np.unique(labels[labels > 0], return_inverse=True)
    return _units(spec, sites, [named.get(label, str(label)) for label in used.tolist()], parcel), used


def _units(spec: Spec, sites: _Sites, names: list[str], parcel: np.ndarray) -> Units:
    meshes = np.array([sites.meshes.get(name, 0) for name in _HEMISPHERES])
    table = unit_table(names, parcel_means(_positions(spec, sites), parcel, len(names)))
    lookup = {"sites": sites.names, "parcel": parcel, "meshes": meshes, "header": _scalar_header(sites.axis)}
    return Units(table, lookup=lookup)


def _scalar_header(axis: BrainModelAxis | ParcelsAxis) -> np.ndarray:
    """The XML of a CIFTI file with one map on this axis."""
    return np.frombuffer(nib.Cifti2Header.from_axes((ScalarAxis(["value"]), axis)).to_xml(), np.uint8)


def image_of(values: np.ndarray, units: Units) -> nib.Cifti2Image:
    """A value for each unit: a dscalar, or a pscalar where the recordings were parcellated already."""
    (parser := Cifti2Parser()).parse(string=units.lookup["header"].tobytes())
    dense = "sites" in units.lookup
    image = nib.Cifti2Image(
        (values[units.lookup["parcel"]] if dense else values)[None].astype(np.float32), parser.header
    )
    image.nifti_header.set_intent("ConnDenseScalar" if dense else "ConnParcelScalr")
    return image


def read_header(spec: Spec, files: Files, units: Units) -> Header:
    if files.partner:
        series, _ = _unaveraged(files, units)
        return Header([(0, len(series))], blank=gaps.blank_rows(series))
    time, axis, _ = _cifti(files.url, values=False)
    is_searched = gaps.is_searched(spec, len(time) * len(axis))
    blank = gaps.blank_rows(_unaveraged(files, units)[0]) if is_searched else []
    if isinstance(time, SeriesAxis) and time.unit == "SECOND":
        return Header([(0, len(time))], float(time.step), start=float(time.start), blank=blank)
    return Header([(0, len(time))], blank=blank)


def read_series(spec: Spec, files: Files, units: Units, kept: np.ndarray) -> np.ndarray:
    series, is_dense = _unaveraged(files, units)
    if not (spec.units.atlas and is_dense):
        return series
    blank = gaps.mask(gaps.blank_rows(series), len(series))
    parcel = np.where(np.isfinite(series)[kept & ~blank].all(0), units.lookup["parcel"], -1)
    means = parcel_means(np.nan_to_num(series, copy=False).T, parcel, len(units.table)).T
    return np.where(blank[:, None], np.nan, means)


def _unaveraged(files: Files, units: Units) -> tuple[np.ndarray, bool]:
    """Returns time × the units' sites, or time × units for a file of parcels, and whether it is of sites."""
    axis, values = _dense(files)
    if isinstance(axis, ParcelsAxis):
        columns = pd.Index(axis.name).get_indexer(units.table.name)
    elif "sites" not in units.lookup:
        raise UserError(
            f"{files.url} is not parcellated like the other recordings. Name their dlabel in units.atlas."
        )
    else:
        columns = axis.find(units, files.url)
    series = values[:, columns].astype(np.promote_types(values.dtype, np.float32), copy=False)
    series[:, columns < 0] = np.nan
    return series, isinstance(axis, _Sites)


def labels_of_units(url: str, units: Units) -> tuple[np.ndarray, dict[int, str]]:
    """What a dlabel says at each unit, and the names of its labels."""
    if "sites" not in units.lookup:
        raise UserError(
            f"units.systems: {url} can label only vertices, or the parcels of a dlabel. Use a table."
        )
    sites, labels, names = _labels([url])
    found = sites.find(units, url)
    return majority(np.where(found >= 0, labels[found], 0), units.lookup["parcel"], len(units.table)), names
