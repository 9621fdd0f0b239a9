"""Which units a model reads raw time series and sensor recordings on. Columns are matched by name."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.features.components import SAME_PLACE_MM, complete_systems
from brainscale.recordings import bids, formats
from brainscale.recordings.formats.common import AXES, Units
from brainscale.recordings.recording import find_files

log = logging.getLogger(__name__)

# With fewer of the model's units than this, recordings are of another atlas or montage.
_LEAST_SHARED = 0.5


def rows_by_name(wanted: pd.DataFrame, given: pd.DataFrame) -> np.ndarray:
    """Each wanted unit's row among the given ones, or -1."""
    row_of = {name: row for row, name in enumerate(given.name.str.casefold())}
    rows = np.array([row_of.get(name, -1) for name in wanted.name.str.casefold()])
    apart = np.abs(wanted[AXES].to_numpy(float) - given[AXES].to_numpy(float)[rows]) > SAME_PLACE_MM
    # A number means another parcel in another atlas.
    rows[wanted.name.str.isdecimal().to_numpy(bool) & apart.any(1)] = -1
    return rows


def reordered(signal: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Units × time in the order of `rows`, with zeros for the missing units."""
    return np.where((rows >= 0)[:, None], signal[rows], 0)


def is_numbered(table: pd.DataFrame) -> bool:
    """As the columns of a file without names are."""
    counted = table.name.tolist() == [str(row + 1) for row in range(len(table))]
    return counted and bool(table[AXES].isna().all(axis=None))


def units_to_read(
    trained: Units, spec: Spec, first: dict[str, Any], family: str, others_allowed: bool
) -> tuple[Units, np.ndarray | None]:
    """The units to read the recordings on and, if they then need reordering, the rows of the model's units.

    `first` is a row of the catalogue. With `others_allowed`, recordings of another atlas or montage keep
    their own units.
    """
    has_table = family == "series" and bool(spec.units.table)
    if family in ("volumes", "surfaces") or not (has_table or others_allowed):
        return trained, None
    dataset = bids.Dataset(spec.source.root)
    with formats.blamed_on(dataset.url(first["path"])):
        own = formats.reader(family).define_units(spec, find_files(dataset, spec, first, family))
    unnamed = is_numbered(trained.table) or is_numbered(own.table)
    if unnamed and len(own.table) == len(trained.table):
        return (own, np.arange(len(own.table))) if has_table else (trained, None)
    rows = rows_by_name(trained.table, own.table)
    shared = int((rows >= 0).sum())
    if not unnamed and shared >= _LEAST_SHARED * len(rows):
        if not has_table:
            return trained, None
        if shared < len(rows):
            log.warning(f"{spec.units.table} lacks {len(rows) - shared} of the model's {len(rows)} units")
        return own, rows
    if not others_allowed:
        raise UserError(
            f"units.table: {spec.units.table} lists {shared} of the model's {len(rows)} units, named like "
            f"{trained.table.name.iloc[0]}. Use time series of the same parcels, or name the table "
            "that describes their columns, as units.table=FILE."
        )
    systems = complete_systems(own.table, own.table.system)
    return replace(own, table=own.table.assign(system=systems)), None
