"""Joining recordings to the tables of their labels."""

import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from glob import has_magic
from typing import Any

import numpy as np
import pandas as pd

from brainscale.config.spec import Source
from brainscale.errors import UserError
from brainscale.recordings import bids
from brainscale.recordings.bids import Notes
from brainscale.recordings.tables import (
    NoSuchColumnError,
    canonical,
    columns_matching,
    find_column,
    label_key,
    read_table,
    with_columns_named,
)
from brainscale.runtime import storage

# Codes such as -9999, which stand for a missing value in a table of labels.

Listed = list[str] | dict[str, list[str]] | None

_LONG_CODES = [int(digit * length) for digit in "789" for length in range(3, 8)] + [99, 998, 9998, 999.9]
_CODES = [*_LONG_CODES, *(-code for code in _LONG_CODES), -88, -77, -9, -8, -7, -1]
# What SAS, Stata and people write for no number.
_SIGNS = [".", "-", "--", "?", "\N{EN DASH}", "\N{EM DASH}"]
_SUSPECT = "[-.?\N{EN DASH}\N{EM DASH}]+|([-\N{MINUS SIGN}][1789]+|[789]{3,}|99)([.][09]*)?"
_SUSPECT += "|[-\N{MINUS SIGN}]?[1789][.][0789]*[eE][+]?0?[0-6]"  # as a scientific format saves them
# In such a column, 999 is a name like any other.
_IDENTIFIERS = re.compile(r"(^|_)(id|family|fold|site|subject|scan|sample|index)$|\wid$")
# So few other values do not show what is far from them.
_FEWEST = 5


def _is_far(code: float, others: np.ndarray) -> bool:
    if not len(others):
        return code <= -99
    low, high = others.min(), others.max()
    if code > 0:
        enough = code > 99 or len(others) >= _FEWEST
        return bool(enough and code > 2 * high and code - high > 3 * max(high - low, 1))
    if code <= -99:
        return bool(low >= 0 or (code < 2 * low and low - code > 3 * (high - low)))
    # -1 and +1 are a common pair of classes.
    count = len(np.unique(others)) if code == -1 else len(others)
    return bool(count >= _FEWEST and low >= 0 and low - code > 2 * others.std())


def _usual_codes(cells: pd.Series) -> pd.Series:
    """Which cells hold one, in a column of numbers."""
    signs = cells.isin(_SIGNS)
    which, distinct = cells.factorize(use_na_sentinel=False)
    numbers = pd.to_numeric(distinct.str.replace("\N{MINUS SIGN}", "-"), errors="coerce").to_numpy(float)
    values = pd.Series(numbers[which], cells.index)
    if 2 * values.count() <= cells.count() - signs.sum():
        # Among words, only these are beyond doubt.
        return values.isin([-999, -9999, -99999])
    suspects = values.isin(_CODES)
    others = values[~suspects].dropna().to_numpy()
    codes = [code for code in values[suspects].unique() if _is_far(code, others)]
    if _IDENTIFIERS.search(canonical(str(cells.name))):
        codes = [code for code in codes if code < 0]
    return signs | values.isin(codes)


def without_codes(table: pd.DataFrame, listed: Listed, notes: Notes, origin: str) -> pd.DataFrame:
    """A table of text with its codes blanked. `listed` is `source.missing`."""
    if table.empty:
        return table
    by_column = {canonical(name): codes for name, codes in listed.items()} if isinstance(listed, dict) else {}
    suspect, blanked = set(columns_matching(table, f"^({_SUSPECT})$")), {}
    for name, cells in table.items():
        codes = listed if isinstance(listed, list) else by_column.get(canonical(name))
        if codes == [] or not (codes or name in suspect):
            continue
        if codes:
            keys = set(map(label_key, codes))
            spellings = [each for each in cells.dropna().unique() if label_key(each) in keys]
            blanked[name] = cells = cells.mask(cells.isin(spellings))
        usual = _usual_codes(cells)
        if usual.any():
            notes.say(
                f"In {origin}, {name} has {' and '.join(sorted(cells[usual].unique()))}, taken for missing. "
                f"If that is a value, set source.missing={{{name}: []}}."
            )
            blanked[name] = cells.mask(usual)
    return pd.DataFrame(dict(table.items()) | blanked, copy=False) if blanked else table


# Each recording's rows in the tables of participants, sessions and scans.

ID_COLUMNS = ("participant_id", "subject_id", "sub_id", "subject", "participant")
# Files that differ only in these are versions of one acquisition.
VARIANTS = ("space", "res", "den", "echo", "desc", "part", "seg", "atlas", "parc", "stat", "cohort")
# What a table's own `subject` column is called, while the recordings' holds their scans.
PERSON = "subject of the scan"
# The columns that can tell a subject's rows apart, by the recordings' column that they match.
FURTHER_KEYS = {
    "session": (
        "session_id",
        "session",
        "ses_id",
        "ses",
        "visit_id",
        "visit",
        "timepoint",
        "wave",
        "eventname",
    ),
    "task": ("task_id", "task"),
    "run": ("run_id", "run"),
}
# Joins the parts of a key.
_AND = ", "
_MOST_FIELDS = 50
_SUMMARY_ROW = "((grand )?totals?|sum|mean|average):?"


def entity_key(value: str) -> str:
    """Returns a key that is equal for `run-01` and `1`, and for `year_1_arm_1` and BIDS's `Year1Arm1`."""
    text = re.sub(r"^(ses|task|run)-", "", value.casefold())
    return label_key(re.sub(r"[\W_]", "", text) if re.search("[a-z]", text) else text)


def _unique(keys: pd.Series, url: str, remedy: str = "Keep one.") -> pd.Series:
    if len(repeated := keys[keys.duplicated()]):
        first, second = keys.index[keys == repeated.iloc[0]][:2]
        raise UserError(f"{url}: lines {first} and {second} are both for {repeated.iloc[0]}. {remedy}")
    return keys


def _read_participants(dataset: bids.Dataset, source: Source, url: str, subjects: pd.Series) -> pd.DataFrame:
    """Reads a table, or all that a glob matches, with the ids in the first of ID_COLUMNS.

    A row of totals is dropped, unless its id is among the recordings' `subjects`.
    """
    given = [source.id_column] if isinstance(source.id_column, str) else source.id_column
    names = tuple(map(canonical, given)) if given else ID_COLUMNS
    pattern = url.removeprefix(f"{dataset.root}/")
    is_glob = has_magic(pattern) and not storage.exists(url)
    urls = [dataset.url(path) for path in storage.glob(dataset.root, pattern)] if is_glob else [url]
    if not urls:
        raise UserError(f"source.participants: no files match {url}. Check the pattern.")
    tables: list[pd.DataFrame] = []
    for each in urls:
        try:
            table = read_table(each, names).dropna(subset=names[0])
        except NoSuchColumnError as error:
            raise UserError(f"{error} Name the column of ids in source.id_column.") from error
        # Such a row includes the codes for missing values, which would then not stand out from it.
        if (summaries := table[names[0]].str.fullmatch(_SUMMARY_ROW, case=False)).any():
            is_person = table[names[0]].map(bids.subject_key).isin(subjects.map(bids.subject_key))
            table = table[~summaries | is_person]
        tables.append(with_columns_named(table, tables[0].columns) if tables else table)
    table = pd.concat(tables) if is_glob else tables[0]
    if table[names[0]].duplicated().any():
        table = table.drop_duplicates()
    ids = table.pop(names[0])
    table = without_codes(table, source.missing, dataset.notes, pattern)
    if source.subject_column and (own := find_column(table, "subject")):
        table = table.rename(columns={own: PERSON})
    return table.assign(**{ID_COLUMNS[0]: ids})


def _as_in(ours: pd.Series, theirs: pd.Series) -> pd.Series:
    """BIDS labels have only letters and digits, so the table's `NDAR_INV01` is a path's `NDARINV01`."""
    spellings = pd.Series(theirs.unique(), dtype="str")
    bare = spellings.str.replace(r"^sub[_ ]|[\W_]", "", regex=True).map(label_key)
    # 1_11 and 11_1 are two people.
    usable = ~bare.duplicated(keep=False) & ~spellings.isin(ours) & spellings.str.contains(r"[a-z]")
    return ours.where(
        ours.isin(theirs), ours.map(dict(zip(bare[usable], spellings[usable], strict=True)))
    ).fillna(ours)


def _rows_of(
    table: pd.DataFrame, listed: pd.DataFrame, url: str
) -> tuple[pd.DataFrame, pd.Series, list[str]]:
    """Each recording's row, whether it has one, and the columns that differ among a subject's rows."""
    subjects = theirs = listed.pop(ID_COLUMNS[0]).map(bids.subject_key).astype("str")
    ours = _as_in(table.subject.map(bids.subject_key), theirs)
    remedy = "Keep one."
    for name, spellings in FURTHER_KEYS.items():
        column = next(filter(None, (find_column(listed, each) for each in spellings)), None)
        if not column or not theirs.duplicated().any():
            continue
        if not (own := find_column(table, name) or find_column(table, column)):
            remedy = f"To tell them apart by {column}, put {{{name}}} in source.recordings."
            continue
        theirs = theirs + _AND + listed.pop(column).fillna("").map(entity_key)
        ours = ours + _AND + table[own].fillna("").map(entity_key)
    rows = listed.set_axis(_unique(theirs, url, remedy)).reindex(ours).set_axis(table.index)
    return rows, ours.isin(theirs), varying(listed, subjects)


def varying(table: pd.DataFrame, subjects: pd.Series) -> list[str]:
    """The columns that have several values for one subject."""
    if not subjects.duplicated().any():
        return []
    return table.columns[table.groupby(subjects.to_numpy()).nunique().max() > 1].tolist()


def participants(
    dataset: bids.Dataset, source: Source, table: pd.DataFrame
) -> tuple[pd.DataFrame, list[str]]:
    """The recordings' columns in all the tables, and those of them that change within a subject."""
    paths = source.participants
    if paths is None:
        paths = dataset.inherited("", "participants", "tsv")
        if not paths and (raw := dataset.in_raw_data("", "participants", "tsv")):
            # It was not asked for, so it need not fit.
            with suppress(UserError):
                return participants(dataset, source.model_copy(update={"participants": raw}), table)
    joined, per_session = pd.DataFrame(index=table.index), []
    for path in paths:
        listed = _read_participants(dataset, source, url := dataset.url(path), table.subject)
        examples = ", ".join(listed[ID_COLUMNS[0]][:3]) or "none"
        rows, found, changing = _rows_of(table, listed, url)
        if not found.any():
            raise UserError(
                f"{url} has no row for any recording, such as {table.path.iloc[0]}, whose subject is "
                f"{table.subject.iloc[0]}. Its ids include {examples}. Check source.id_column, and "
                "{subject} in source.recordings."
            )
        for recording in table.path[~found]:
            dataset.notes.add(
                f"have no row in {posixpath.basename(path)}, and so none of its labels", recording
            )
        rows = with_columns_named(rows, joined.columns)
        for name in rows.columns.intersection(joined.columns):
            both = rows[name].notna() & joined[name].notna()
            if (clash := both & (rows[name].map(label_key) != joined[name].map(label_key))).any():
                raise UserError(
                    f"{url} and an earlier table disagree on {name} for subject "
                    f"{table.subject[clash].iloc[0]}. Correct one, or rename the column."
                )
        joined = add_columns(joined, rows)
        per_session += changing
    return joined, per_session


def acquisition(path: str) -> str:
    """The same for a raw file and its derivatives."""
    fields = {key: label_key(value) for key, value in bids.entities(path).items() if key not in VARIANTS}
    suffix = "bold" if bids.suffix(path) == "timeseries" else bids.suffix(path)
    return "_".join([*(f"{key}-{value}" for key, value in sorted(fields.items())), suffix]).casefold()


def _scan_key(filename: str) -> str:
    return posixpath.basename(filename.replace("\\", "/")).casefold()


_KEYS: dict[str, tuple[tuple[str, ...], Callable[[str], str]]] = {
    "scans": (("filename",), _scan_key),
    "sessions": (("session_id", "session"), entity_key),
}


def per_folder(dataset: bids.Dataset, source: Source, table: pd.DataFrame, kind: str) -> pd.DataFrame:
    """Each recording's row in the nearest scans or sessions table."""
    names, key = _KEYS[kind]

    @cache
    def rows_in(url: str) -> dict[str, dict[str, Any]]:
        listed = read_table(url, names).dropna(subset=names[0])
        keys = listed.pop(names[0]).map(key).astype("str")
        # One sessions table at the top can hold every subject's.
        if kind == "sessions" and (ids := find_column(listed, ID_COLUMNS[0])):
            keys = listed.pop(ids).map(bids.subject_key) + _AND + keys
        rows = listed.set_axis(_unique(keys, url)).to_dict("index")
        # A table of raw scans describes their derivatives too.
        raw = {acquisition(name): row for name, row in rows.items() if kind == "scans" and "sub-" in name}
        return raw | rows

    spellings: dict[str, str] = {}
    found = []
    for recording in table.filter(["path", "subject", "session"]).to_dict("records"):
        path, session = recording["path"], recording.get("session")
        url = dataset.nearest_table(path, kind)
        rows = rows_in(url) if url else {}
        if not rows:
            keys = []
        elif kind == "scans":
            keys = [key(path), acquisition(re.sub("_hemi-[LR]", "", path))]
        else:
            keys = [key(str(session)), bids.subject_key(recording["subject"]) + _AND + key(str(session))]
        row = next((rows[each] for each in keys if each in rows), None)
        if row is None:
            dataset.notes.add(f"have no row in a {kind} table", path, held_back=not url)
        elif row:
            dataset.notes.release(f"have no row in a {kind} table")
        found.append(
            {spellings.setdefault(name.casefold(), name): cell for name, cell in (row or {}).items()}
        )
    rows_found = pd.DataFrame(found, index=table.index, dtype="str")
    return without_codes(rows_found, source.missing, dataset.notes, f"the {kind} tables")


def fields_of(table: pd.DataFrame, source: Source) -> list[dict[str, Any]]:
    """Each recording's cells, to find its files by. Of a wide table's later columns, only the named."""
    named = bids.named_in(source.model_dump_json())
    kept = [name for place, name in enumerate(table.columns) if place < _MOST_FIELDS or name in named]
    return table[kept].to_dict("records")


def add_columns(table: pd.DataFrame, extra: pd.DataFrame) -> pd.DataFrame:
    """`extra` adds columns and fills blanks."""
    if extra.columns.empty:
        return table
    extra = with_columns_named(extra, table.columns)
    shared = extra.columns.intersection(table.columns)
    filled = table.fillna(extra[shared]) if len(shared) else table
    return pd.concat([filled, extra.drop(columns=shared)], axis=1)
