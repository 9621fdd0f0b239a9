"""The reader of ready-made time series."""

import math
import re
from dataclasses import replace

import numpy as np
import pandas as pd

from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.recordings import atlases, tables
from brainscale.recordings.formats import (
    AXES,
    Files,
    Header,
    Units,
    check_size,
    check_stored,
    gaps,
    locate,
    matlab,
    nifti,
    region_text,
    unit_table,
)
from brainscale.recordings.formats.region_text import Table
from brainscale.recordings.tables import label_key
from brainscale.runtime import storage
from brainscale.runtime.storage import npy

# Which column of a region table belongs to which unit. Names decide, and order only where there are none.

# How C-PAC, AFNI, R and MATLAB head a column that has only a number.
_NUMBERED = re.compile(r"(?i)(#|(?:nz)?mean_|x|v|var)? ?(\d+)(?:[.,]0*(?:e\+00)?)?")
# Schaefer's atlases give the same names to other parcels at each resolution.
_REUSED = re.compile(r"(?i)(\d+networks_)?[lr]h_[a-z]+(_[a-z]+)?_\d+")
# More unknown or absent parcels than these shares, and it is another atlas.
_MOST_UNKNOWN, _MOST_ABSENT = 0.1, 0.25


def _key(name: str) -> str:
    """R turns `7Networks_LH-Vis` into `X7Networks_LH.Vis`, and Python can leave `b'name'`."""
    text = re.sub(r"^b'(.*)'$", r"\1", label_key(name))
    return label_key(re.sub(r"^x(?=\d)", "", re.sub(r"[\W_]+", "_", text).strip("_")))


def numbers_in(heading: list[str]) -> list[int] | None:
    """The labels, if the heading only numbers its columns."""
    found = [_NUMBERED.fullmatch(name) for name in heading]
    if all(found) and len({match[1] for match in found if match}) == 1:
        return [int(match[2]) for match in found if match]
    try:
        values = [float(name) for name in heading]
    except ValueError:
        return None
    return [int(value) for value in values] if all(value.is_integer() for value in values) else None


def _says_nothing(heading: list[str]) -> bool:
    """pandas heads unnamed columns 0, 1, 2."""
    return not any(heading) or heading == [str(column) for column in range(len(heading))]


def candidate_headings(headings: list[list[str]]) -> list[list[str]]:
    """The rows that could name the columns, best first."""
    headings = [heading for heading in headings if not _says_nothing(heading)]
    joined = ["_".join(filter(None, names)) for names in zip(*headings, strict=True)]
    distinct = [names for names in headings if all(names) and len(set(names)) == len(names)]
    distinct.sort(key=lambda names: numbers_in(names) is not None)
    # A row that says the same of every column gives their unit of measure.
    if not distinct and any(len(set(names)) > 1 for names in headings):
        return [joined]
    return distinct + [joined] * (len(headings) > 1 and bool(distinct))


def unit_names(headings: list[list[str]], count: int) -> list[str]:
    found = candidate_headings(headings)
    if not found:
        return [str(column + 1) for column in range(count)]
    bare = all(not re.match("[A-Za-z]", name) for name in found[0]) and numbers_in(found[0])
    return (
        [str(label) for label in bare]
        if bare
        else [name or f"column {i + 1}" for i, name in enumerate(found[0])]
    )


def _labels_of(units: Units) -> list[int] | None:
    """The number by which a file may call each unit."""
    if "labels" in units.lookup:
        return units.lookup["labels"].tolist()
    names = units.table.name.tolist()
    endings = [int(ending[0]) for name in names if (ending := re.search(r"\d+$", name))]
    return numbers_in(names) or (endings if endings == list(range(1, len(names) + 1)) else None)


def _by_number(labels: list[int], units: Units) -> pd.Index | None:
    """The units' numbers, in the terms of a heading that has these."""
    own, count = _labels_of(units), len(units.table)
    if own and set(labels) <= {0, *own} and (0 in own or labels != list(range(count))):
        return pd.Index(own)
    if sorted(labels) in (list(range(count)), list(range(1, count + 1))):
        return pd.Index(sorted(labels))
    return pd.Index(own) if own and set(own) & set(labels) else None


def columns_of(
    headings: list[list[str]], units: Units, url: str, listed: bool
) -> tuple[np.ndarray, int] | None:
    """Each unit's column or -1, and the number of columns that are passed over. None where order decides.

    `listed` says that a table chose the units, so that the file may well have others.
    """
    found = candidate_headings(headings)
    if not found:
        return None
    wanted, options = pd.Index(units.table.name.map(_key)), []
    for names in found:
        labels = numbers_in(names)
        if (
            labels
            and not units.table.name.isin(names).all()
            and (own := _by_number(labels, units)) is not None
        ):
            options.append((pd.Index(labels), own, names))
        # Names that differ only in their punctuation are compared as they are.
        elif wanted.has_duplicates:
            options.append((pd.Index(names), pd.Index(units.table.name), names))
        else:
            options.append((pd.Index(map(_key, names)), wanted, names))
    theirs, ours, names = max(options, key=lambda option: option[1].isin(option[0]).sum())
    known = theirs.isin(ours)
    if not known.any():
        unnamed = units.table.name.tolist() == [str(i + 1) for i in range(len(wanted))]
        if unnamed and not units.lookup and not listed:
            return None
        raise UserError(
            f"{url} has columns such as {', '.join(names[:3])}, and the units are "
            f"{', '.join(units.table.name[:3])} and so on. Give the file's names in units.table, under "
            f"`{'index' if numbers_in(names) else 'name'}`. If the columns are the units in their order, set "
            "source.by_order=true."
        )
    if len(repeated := np.flatnonzero(theirs.duplicated() & known)):
        raise UserError(f"{url} has two columns named {names[repeated[0]]}. Rename one.")
    positions = pd.Series(np.flatnonzero(known), theirs[known])
    columns = positions.reindex(ours, fill_value=-1).to_numpy()
    unknown = [name for name, is_known in zip(names, known, strict=True) if not is_known]
    _check_same_atlas(url, names, unknown, columns, listed)
    return columns, len(unknown)


def _check_same_atlas(
    url: str, names: list[str], unknown: list[str], columns: np.ndarray, listed: bool
) -> None:
    numbered, absent = numbers_in(names) is not None, int((columns < 0).sum())
    reused = any(map(_REUSED.fullmatch, names))
    foreign = unknown if numbered or not listed else list(filter(_REUSED.fullmatch, unknown))
    # Parcels that a scan lacks are scattered, and those that a smaller atlas lacks are the last.
    smaller = reused or (numbered and (columns[: len(columns) - absent] >= 0).all())
    if len(foreign) > max(1, _MOST_UNKNOWN * len(names)) or (
        smaller and absent > max(1, _MOST_ABSENT * len(columns))
    ):
        raise UserError(
            f"{url} seems to be of another atlas: it has {len(names)} columns for {len(columns)} units, and "
            f"{len(names) - len(unknown)} are shared. Narrow source.recordings to one atlas, or list all of "
            "its regions in units.table."
        )


# Ready-made time series, one row per time point and one column per unit.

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
    return Units(unit_table(unit_names(headings, table.values.shape[1])))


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
    headings = candidate_headings(_read(spec, first.url).headings)
    theirs = numbers_in(headings[0]) if headings else None
    if not theirs or table.name.isin(headings[0]).any():
        return None
    for column in filter(None, (tables.find_column(table, name) for name in atlases.INDEX_COLUMNS)):
        if labels := numbers_in(table[column].fillna("").tolist()):
            return labels
    # The table has no numbers, so its rows take those of the first recording.
    counting = sorted(theirs) == list(range(1, len(table) + 1))
    unnumbered = not numbers_in(table.name.tolist())
    return sorted(theirs) if unnumbered and len(theirs) == len(table) and not counting else None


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
    matched = columns_of(headings, units, url, bool(spec.units.table or spec.units.atlas))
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
