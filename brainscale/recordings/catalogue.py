"""Which recordings a spec names, with the columns that their paths and tables give them."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import pandas as pd

from brainscale.config.spec import Source
from brainscale.errors import UserError
from brainscale.recordings import bids
from brainscale.recordings.selection import Selection, select
from brainscale.recordings.tables import (
    canonical,
    find_column,
    label_key,
    read_table,
    with_columns_named,
)

ID_COLUMNS = ("participant_id", "subject_id", "sub_id", "subject", "participant")
# Files that differ only in these are versions of one acquisition.
_VARIANTS = ("space", "res", "den", "echo", "desc", "part")


def find_recordings(
    dataset: bids.Dataset, source: Source, named: dict[str, dict[str, str]] | None = None
) -> tuple[Selection, list[str]]:
    """One row of text per recording, and the names of the columns that describe participants.

    `named` has the fields of files that the user gave one by one, in place of the pattern's matches.
    """
    matches = _first_parts(named or bids.match(dataset.root, source.recordings))
    if not matches:
        raise UserError(
            f"source.recordings: no files match {source.recordings} under {dataset.root}. "
            "Check the pattern and source.root."
        )
    table = pd.DataFrame([fields | {"path": path} for path, fields in matches.items()], dtype="str")
    _check_subjects(table)
    participants = _participants(dataset, source, table)
    # The more specific source wins, and the path is the most specific.
    for extra in (_per_folder(dataset, table, "scans"), _per_folder(dataset, table, "sessions")):
        table = _add_columns(table, extra)
    participant_columns = [name for name in participants.columns if not find_column(table, name)]
    selection = select(_add_columns(table, participants), source, dataset)
    _check_one_file_per_run(selection.table, matches)
    return selection, participant_columns


def _first_parts(matches: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    """A left hemisphere stands for its pair, and the first part of a split FIF file for the others."""
    rights = {bids.right_hemisphere(path) for path in matches}
    later = re.compile(r"(-\d+|_split-0*(?:[2-9]|[1-9]\d+)(_\w+))\.fif$")
    firsts = {
        path: later.sub(lambda part: f"_split-01{part[2]}.fif" if part[2] else ".fif", path)
        for path in matches
    }
    return {
        path: {
            key: value
            for key, value in fields.items()
            if key not in ("hemi", "split") or not path.endswith((".gii", ".fif"))
        }
        for path, fields in matches.items()
        if path not in rights and (firsts[path] == path or firsts[path] not in matches)
    }


def _check_subjects(table: pd.DataFrame) -> None:
    nameless = table.path[table.subject.isna()] if "subject" in table else table.path
    if len(nameless):
        raise UserError(
            f"source.recordings: {nameless.iloc[0]} names no subject. Use BIDS names such as sub-01, "
            "or put {subject} in the pattern."
        )
    spellings = table.subject.drop_duplicates()
    if len(
        alike := spellings[spellings.map(bids.subject_key).duplicated(keep=False)].sort_values(
            key=lambda s: s.map(bids.subject_key)
        )
    ):
        raise UserError(
            f"source.recordings: subjects {alike.iloc[0]} and {alike.iloc[1]} may be one person or two. "
            "Rename the files of one."
        )


def _indexed(url: str, names: tuple[str, ...], key: Callable[[str], str]) -> pd.DataFrame:
    """A table indexed by its key column, which must be unique."""
    table = read_table(url, names).dropna(subset=names[0])
    keys = table.pop(names[0]).map(key)
    if len(repeated := keys[keys.duplicated()]):
        first, second = keys.index[keys == repeated.iloc[0]][:2]
        raise UserError(f"{url}: lines {first} and {second} are both for {repeated.iloc[0]}. Keep one.")
    return table.set_axis(keys)


def _participants(dataset: bids.Dataset, source: Source, table: pd.DataFrame) -> pd.DataFrame:
    paths = source.participants
    if paths is None:
        paths = dataset.inherited("", "participants", "tsv")
    keys, joined = table.subject.map(bids.subject_key), pd.DataFrame(index=table.index)
    for url in map(dataset.url, paths):
        listed = _indexed(
            url, (canonical(source.id_column),) if source.id_column else ID_COLUMNS, bids.subject_key
        )
        if not keys.isin(listed.index).any():
            raise UserError(
                f"{url} has no row for any recording's subject, such as {table.subject.iloc[0]}. "
                "Check its participant_id column."
            )
        rows = with_columns_named(listed.reindex(keys).set_axis(table.index), joined.columns)
        for name in rows.columns.intersection(joined.columns):
            both = rows[name].notna() & joined[name].notna()
            if (clash := both & (rows[name].map(label_key) != joined[name].map(label_key))).any():
                raise UserError(
                    f"{url} and an earlier table disagree on {name} for subject "
                    f"{table.subject[clash].iloc[0]}. Correct one, or rename the column."
                )
        joined = _add_columns(joined, rows)
    return joined


def _acquisition(path: str) -> str:
    """The same for a raw file and its derivatives."""
    fields = {key: value for key, value in bids.entities(path).items() if key not in _VARIANTS}
    return "_".join(
        [*(f"{key}-{value}" for key, value in sorted(fields.items())), bids.suffix(path)]
    ).casefold()


def _per_folder(dataset: bids.Dataset, table: pd.DataFrame, kind: str) -> pd.DataFrame:
    """Each recording's row in the nearest scans or sessions table."""
    column, key = {"scans": ("filename", _scan_key), "sessions": ("session_id", _session_key)}[kind]

    @cache
    def rows_in(file: str) -> dict[str, dict[str, Any]]:
        rows = _indexed(dataset.url(file), (column,), key).to_dict("index")
        # A table of raw scans describes their derivatives too.
        return {_acquisition(name): row for name, row in rows.items() if name.startswith("sub-")} | rows

    spellings: dict[str, str] = {}
    found = []
    for path in table.path:
        files = dataset.inherited(path, kind, "tsv")
        rows = rows_in(files[-1]) if files else {}
        names = (
            [key(path), _acquisition(path)]
            if kind == "scans"
            else [key(bids.entities(path).get("session", ""))]
        )
        row = next((rows[name] for name in names if name in rows), {})
        found.append({spellings.setdefault(name.casefold(), name): cell for name, cell in row.items()})
    return pd.DataFrame(found, index=table.index, dtype="str")


def _scan_key(filename: str) -> str:
    return posixpath.basename(filename.replace("\\", "/")).casefold()


def _session_key(session: str) -> str:
    return label_key(session.casefold().removeprefix("ses-"))


def _add_columns(table: pd.DataFrame, extra: pd.DataFrame) -> pd.DataFrame:
    """`extra` adds columns and fills blanks."""
    extra = with_columns_named(extra, table.columns)
    filled = {name: table[name].fillna(extra[name]) if name in table else extra[name] for name in extra}
    return pd.DataFrame({**dict(table.items()), **filled}, index=table.index)


def _check_one_file_per_run(table: pd.DataFrame, matches: dict[str, dict[str, str]]) -> None:
    runs = defaultdict(list)
    for path in table.path:
        own = {key: value for key, value in matches[path].items() if key not in _VARIANTS}
        runs[posixpath.dirname(path), _acquisition(path), *own.items()].append(path)
    for first, second, *_ in (paths for paths in runs.values() if len(paths) > 1):
        differing = [key for key in _VARIANTS if matches[first].get(key) != matches[second].get(key)]
        differing = differing or sorted(set(re.split("[_.]", first)) ^ set(re.split("[_.]", second)))
        raise UserError(
            f"source.recordings: {first} and {second} count as one run, and differ in "
            f"{' and '.join(differing)}. Narrow the pattern to one, or tell them apart with a placeholder."
        )
