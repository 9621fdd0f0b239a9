"""Ready-made time series, one row per time point and one column per unit."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from brainscale import storage
from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings import atlases, tables
from brainscale.recordings.formats import gaps, matlab, nifti, region_names, region_text
from brainscale.recordings.formats.common import (
    AXES,
    Files,
    Header,
    Units,
    check_size,
    check_stored,
    locate,
    unit_table,
)
from brainscale.recordings.formats.region_text import Table
from brainscale.storage import npy

# Most region series come whole in one request of this many bytes.
_FIRST_READ = 2**20


def is_array(url: str) -> bool:
    """Such a file has no names."""
    return url.lower().endswith((".npy", ".nii", ".nii.gz"))


def define_units(spec: Spec, first: Files) -> Units:
    if spec.units.atlas:
        return _atlas_units(spec)
    if spec.units.table:
        return _table_units(spec, locate(spec, spec.units.table), first)
    table = _read(spec, first.url)
    headings = [] if spec.source.by_order else table.headings
    return Units(unit_table(region_names.unit_names(headings, table.values.shape[1])))


def _atlas_units(spec: Spec) -> Units:
    from brainscale.recordings.formats import surfaces, volumes

    assert spec.units.atlas
    if spec.units.atlas[0].lower().endswith((".dlabel.nii", ".gii")):
        units, labels = surfaces.atlas_units(spec)
    else:
        units, labels = volumes.atlas_units(spec, in_table_order=True)
    return replace(units, lookup=units.lookup | {"labels": labels})


def _table_units(spec: Spec, url: str, first: Files) -> Units:
    if bare := atlases.bare_list(url):
        return Units(unit_table(bare))
    try:
        table = tables.read_table(url, atlases.NAME_COLUMNS)
    except tables.NoSuchColumnError as error:
        raise UserError(f"units.table: {error} Use a table with one, or a bare list of names.") from error
    if table.empty:
        raise UserError(f"{url} lists no units. Add one row for each column of the time series.")
    if len(blank := table.index[table.name.isna()]):
        raise UserError(f"{url}, line {blank[0]}: a unit needs a name. Fill it in.")
    units = unit_table(table.name)
    for axis in AXES if any(tables.find_column(table, axis) for axis in AXES) else ():
        units[axis] = tables.numbers(tables.require_column(table, axis, url), f"{url}, line").to_numpy()
    if system := tables.find_column(table, "system"):
        units["system"] = tables.labels(table[system]).reset_index(drop=True)
    labels = _labels(spec, table, first)
    return Units(units, lookup={} if labels is None else {"labels": np.array(labels)})


def _labels(spec: Spec, table: pd.DataFrame, first: Files) -> list[int] | None:
    """Each unit's number, where the recordings number their columns."""
    if is_array(first.url) or spec.source.by_order:
        return None
    headings = region_names.candidates(_read(spec, first.url).headings)
    theirs = region_names.numbers_in(headings[0]) if headings else None
    if not theirs or table.name.isin(headings[0]).any():
        return None
    for column in filter(None, (tables.find_column(table, name) for name in atlases.INDEX_COLUMNS)):
        if labels := region_names.numbers_in(table[column].fillna("").tolist()):
            return labels
    # The table has no numbers, so its rows take those of the first recording.
    counting = sorted(theirs) == list(range(1, len(table) + 1))
    unnumbered = not region_names.numbers_in(table.name.tolist())
    return sorted(theirs) if unnumbered and len(theirs) == len(table) and not counting else None


def column_names(spec: Spec, url: str) -> list[str] | None:
    """The names that a file gives its columns, if it gives any."""
    return next(iter(region_names.candidates(_read(spec, url).headings)), None)


def read_header(spec: Spec, files: Files, units: Units) -> Header:
    if files.url.lower().endswith(".npy"):
        return _npy_header(spec, files.url, units)
    table = _read(spec, files.url)
    _check_not_symmetric(files.url, table.values)
    values, passed_over = _in_unit_order(spec, table, files.url, units)
    return Header(
        [(0, len(values))],
        blank=gaps.blank_rows(values),
        doubt=table.doubt,
        remarks=["have columns that are none of the units, and are passed over"] * bool(passed_over),
    )


def _npy_header(spec: Spec, url: str, units: Units) -> Header:
    shape, _ = npy.layout(start := _npy_start(url))
    shape = shape[::-1] if spec.source.transpose else shape
    _check_width(spec, url, shape, len(units.table))
    if not gaps.is_searched(spec, math.prod(shape)):
        return Header([(0, shape[0])])
    values = npy.load(start if len(start) < _FIRST_READ else storage.read_input(url))
    _check_not_symmetric(url, values)
    return Header([(0, shape[0])], blank=gaps.blank_rows(values.T if spec.source.transpose else values))


def _check_not_symmetric(url: str, values: np.ndarray) -> None:
    is_square = len(values) == values.shape[1] > 2
    if is_square and np.allclose(values, values.T, atol=0, equal_nan=True) and len(np.unique(values)) > 2:
        raise UserError(
            f"{url} holds a symmetric matrix, as connectivity is, and no time series. "
            "Name the regions' signals in source.recordings."
        )


def read_series(spec: Spec, files: Files, units: Units, kept: np.ndarray) -> np.ndarray:
    return _in_unit_order(spec, _read(spec, files.url), files.url, units)[0]


def _in_unit_order(spec: Spec, table: Table, url: str, units: Units) -> tuple[np.ndarray, int]:
    """Time × units, and the number of columns that are passed over."""
    headings = [] if spec.source.by_order else table.headings
    matched = region_names.columns_of(headings, units, url, bool(spec.units.table or spec.units.atlas))
    if matched is None:
        _check_width(spec, url, table.values.shape, len(units.table))
        return table.values, 0
    columns, passed_over = matched
    return np.where(columns >= 0, table.values[:, columns], np.nan), passed_over


def _read(spec: Spec, url: str) -> Table:
    ending = url.lower().removesuffix(".gz").rsplit(".")[-1]
    lists: list[list[str]] = []
    if ending == "npy":
        values = npy.load(_npy_start(url, whole=True))
    elif ending == "mat":
        with storage.local_copies([url]) as (path,):
            values, lists = matlab.read_matrix(path, url, spec.source.variable)
    elif ending == "nii":
        values = nifti.read_values(url).squeeze()
    else:
        table = region_text.read(url, spec.source.transpose, has_start=spec.source.start_time is not None)
        check_size(url, *table.values.shape)
        return table
    _check_array(url, values.shape, values.dtype)
    values = (values.T if spec.source.transpose else values).astype(float)
    return Table(values, [names for names in lists if len(names) == values.shape[1]])


def _npy_start(url: str, whole: bool = False) -> bytes:
    """The first bytes or the whole file, once its header is checked."""
    shape, dtype = npy.layout(start := storage.read(url, 0, _FIRST_READ))
    _check_array(url, shape, dtype)
    is_all = len(start) < _FIRST_READ
    check_stored(url, math.prod(shape) * dtype.itemsize, len(start) if is_all else storage.info(url)["size"])
    return storage.read_input(url) if whole and not is_all else start


def _check_array(url: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype.kind not in "iuf" or len(shape) != 2 or min(shape) < 1:
        raise UserError(
            f"{url} holds {dtype} values of shape {shape}. Save it as time × units of real numbers."
        )
    check_size(url, max(shape), min(shape))


def _check_width(spec: Spec, url: str, shape: tuple[int, ...], units: int) -> None:
    if shape[1] == units:
        return
    if shape[0] == units:
        remedy = "Switch source.transpose"
    elif spec.units.atlas:
        remedy = (
            "Check that units.atlas is its atlas. If it lacks some labels, list the others in units.table"
        )
    elif spec.units.table:
        remedy = "Check that units.table belongs to it"
    else:
        remedy = (
            "That is the first recording's number. If the rows are regions, switch source.transpose. If the "
            "files are of several atlases, narrow source.recordings to one"
        )
    raise UserError(f"{url} has shape {shape}, but must be time × {units} units. {remedy}.")
