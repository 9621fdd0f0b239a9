"""`source.where`: which of the matched recordings are wanted."""

import operator
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pandas as pd

from brainscale.config.spec import Source
from brainscale.errors import UserError
from brainscale.recordings import bids, confounds
from brainscale.recordings.joins import fields_of
from brainscale.recordings.tables import find_column, label_key, numbers, require_column

MOTION = "mean_fd"
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_READ_THREADS = 16


class Selection(NamedTuple):
    table: pd.DataFrame
    # Why, by path.
    left_out: dict[str, str]
    failures: dict[str, str]


def passing(cells: pd.Series, conditions: list[str], origin: str) -> pd.Series:
    """A cell must meet every comparison, and equal one of the plain values if there are any."""
    key = bids.subject_key if cells.name == "subject" else label_key
    keys, passes, plain = cells.map(key, na_action="ignore"), cells.notna(), []
    for condition in conditions:
        if bound := re.fullmatch(r"([<>]=?)\s*(.*)", condition):
            limit = numbers(pd.Series([bound[2]], [cells.name], name="the limit"), f"{origin},").iloc[0]
            passes &= _COMPARISONS[bound[1]](numbers(cells, f"{origin}, for"), limit)
        elif condition.startswith("!="):
            passes &= keys != key(condition[2:].strip())
        else:
            plain.append(key(condition))
    passes = passes & keys.isin(plain) if plain else passes
    if not passes.any():
        raise UserError(
            f"{origin}: no recording has {cells.name} {', '.join(conditions)}. "
            f"Its values include {', '.join(map(str, cells.dropna().unique()[:8]))}."
        )
    return passes


def select(table: pd.DataFrame, source: Source, dataset: bids.Dataset) -> Selection:
    def motion_of(row: dict[str, Any]) -> float | str:
        try:
            return confounds.mean_displacement(confounds.find(dataset, source, row))
        except UserError as error:
            return str(error)

    left_out: dict[str, str] = {}
    failures: dict[str, str] = {}
    # Motion comes last, because it is read from a file per recording.
    for name, conditions in sorted(source.where.items(), key=lambda item: item[0] == MOTION):
        if name == MOTION and not find_column(table, name):
            with ThreadPoolExecutor(_READ_THREADS) as pool:
                motion = dict(zip(table.path, pool.map(motion_of, fields_of(table, source)), strict=True))
            failures = {path: found for path, found in motion.items() if isinstance(found, str)}
            table = table[~table.path.isin(failures)]
            if table.empty:
                raise UserError(next(iter(failures.values())))
            table = table.assign(**{MOTION: [motion[path] for path in table.path]})
        cells = require_column(table, name, "source.where").set_axis(table.path)
        passes = passing(cells, conditions, "source.where")
        left_out |= {
            path: f"source.where: {name} is {cell}"
            for path, cell in cells[~passes].astype(object).fillna("blank").items()
        }
        table = table[passes.to_numpy()]
    return Selection(table.reset_index(drop=True), left_out, failures)
