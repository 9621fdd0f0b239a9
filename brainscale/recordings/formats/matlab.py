"""MATLAB files of any version, through pymatreader."""

import math
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from brainscale.errors import UserError
from brainscale.recordings.formats import MOST_VALUES, check_stored, within

# CONN keeps its confounds among the regions.
_NO_REGION = re.compile(r"(?i)(gr[ae]y matter|white matter|csf|realignment|scrubbing|effect of .*|qc_.*)")


def read_variables(path: str, url: str) -> dict[str, Any]:
    from pymatreader import read_mat

    for values in _sizes(path, url):
        within(url, values, MOST_VALUES, "values")
        check_stored(url, values, os.path.getsize(path), compressed=True)
    with warnings.catch_warnings(action="ignore"):  # about classes that it cannot read, and we do not need
        return read_mat(path)


def _sizes(path: str, url: str) -> list[int]:
    """How many values each variable claims to hold."""
    from scipy.io import matlab, whosmat

    with open(path, "rb") as file:
        if matlab.matfile_version(file)[0] < 2:
            return [math.prod(shape) for _, shape, kind in whosmat(file) if kind != "sparse"]
    import h5py

    sizes: list[int] = []

    def measure(name: str, link: Any) -> None:
        # MATLAB writes no links, and these would read other files.
        item = hdf5[name] if isinstance(link, h5py.HardLink) else None
        if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
            raise UserError(f"{url}: {name} lies outside the file. Save it from MATLAB.")
        if isinstance(item, h5py.Dataset):
            sizes.append(math.prod(item.shape or ()))

    with h5py.File(path, "r") as hdf5:
        links: dict[str, Any] = {}
        hdf5.visititems_links(links.__setitem__)
        for name, link in links.items():
            measure(name, link)
    return [sum(sizes)]


def _fields(variables: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in variables.items():
        if isinstance(value, dict):
            yield from _fields(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _cells_of_regions(cells: Any, names: Any) -> tuple[np.ndarray, list[list[str]]] | None:
    """Joins a cell array that has a series for each of the names, as CONN saves it."""
    if not (isinstance(cells, list) and isinstance(names, list) and len(cells) == len(names)):
        return None
    # Of a region's several components, the first is its mean.
    series = {
        name.strip(): np.reshape(cell, (len(cell), -1))[:, 0]
        for name, cell in zip(names, cells, strict=True)
        if np.size(cell) > 1 and not _NO_REGION.fullmatch(name)
    }
    return np.column_stack(list(series.values())), [list(series)]


def read_matrix(path: str, url: str, variable: str | None) -> tuple[np.ndarray, list[list[str]]]:
    """The one matrix, or the one named, and each list of text that the file holds."""
    fields = dict(_fields(read_variables(path, url)))
    if regions := _cells_of_regions(fields.get(variable or "data"), fields.get("names")):
        return regions
    matrices = [name for name, value in fields.items() if isinstance(value, np.ndarray) and value.ndim == 2]
    outermost = [name for name in matrices if "." not in name] or matrices
    chosen = [name for name in matrices if name == variable] if variable else outermost
    if len(chosen) != 1:
        raise UserError(
            f"{url} holds the matrices {', '.join(matrices) or 'none'}. Name one in source.variable."
        )
    lists = (
        list(value)
        for value in fields.values()
        if isinstance(value, list)
        or (isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "U")
    )
    texts = [items for items in lists if items and all(isinstance(item, str) for item in items)]
    return fields[chosen[0]], [[item.strip() for item in items] for items in texts]
