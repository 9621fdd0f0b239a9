"""Reading and writing tables, from text files and workbooks."""

import csv
import datetime
import gzip
import io
import re
import unicodedata
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, compress, islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from charset_normalizer import from_bytes

from brainscale.errors import UserError
from brainscale.recordings.annex import read_fetched
from brainscale.runtime import storage

# From a text file or an Excel workbook to rows of cells.

# Of a text file or a workbook, once unpacked.
MOST_BYTES = 2**30
_MOST_WORKBOOK_BYTES = 2**28
_WORKBOOK, _OLD_WORKBOOK, _GZIP = b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b"

# Its line number and its cells.
Row = tuple[int, list[str]]
Rows = list[Row]


def decode(data: bytes) -> str | None:
    # Nearly any bytes are valid Windows-1252, so it comes last, whichever reading the library likes best.
    matches = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100)
    return next(map(str, sorted(matches, key=lambda match: match.encoding == "cp1252")), None)


def read_bytes(url: str) -> bytes:
    too_large = UserError(f"{url} holds more than {MOST_BYTES:,} bytes, the limit for a table. Split it.")
    if storage.exists(url) and storage.info(url)["size"] > MOST_BYTES:
        raise too_large
    data = read_fetched(url)
    if not data.startswith(_GZIP):
        return data
    try:
        # Measured first, so that a file past the limit is never held.
        with gzip.open(io.BytesIO(data)) as file:
            if file.seek(MOST_BYTES + 1) > MOST_BYTES:
                raise too_large
        return gzip.decompress(data)
    except (OSError, EOFError) as error:
        raise UserError(f"{url} cannot be unpacked: {error}. Copy it again.") from error


def as_text(data: bytes, url: str) -> str:
    if data.startswith(_OLD_WORKBOOK):
        raise UserError(f"{url} is an Excel 97-2003 workbook, or has a password. Save it as .xlsx or CSV.")
    text = decode(data)
    if text is None or "\0" in text:
        raise UserError(f"{url} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return text


def read_text(url: str) -> str:
    return as_text(read_bytes(url), url)


def each_row(utf8: bytes, separator: str, keep_empty: bool = False) -> Iterator[Row]:
    """One by one, from bytes, since a StringIO takes four for each character."""
    lines = io.TextIOWrapper(io.BytesIO(utf8), "utf-8", newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    for row in reader:
        cells = list(map(str.strip, row))
        if keep_empty or any(cells):
            yield reader.line_num, cells


def split_rows(text: str, separator: str, keep_empty: bool = False) -> Rows:
    return list(each_row(text.encode(), separator, keep_empty))


def is_workbook(data: bytes) -> bool:
    return data.startswith(_WORKBOOK)


def sheets(data: bytes, url: str) -> list[Rows]:
    """The rows that are not empty, of each visible sheet that has any."""
    import openpyxl

    try:
        unpacked = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist())
        if unpacked > _MOST_WORKBOOK_BYTES:
            raise ValueError(f"it unpacks to {unpacked:,} bytes, and the limit is {_MOST_WORKBOOK_BYTES:,}")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            found = [list(_rows(sheet)) for sheet in book.worksheets if sheet.sheet_state == "visible"]
    except Exception as error:  # of zipfile, the XML parser or openpyxl
        raise UserError(f"{url} cannot be read as an .xlsx workbook: {error}. Save it as CSV.") from error
    return [rows for rows in found if rows]


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # a sheet can claim any size
    count = 0
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        count += 1 + len(values)
        if count > _MOST_WORKBOOK_BYTES // 16:
            raise ValueError(f"a sheet has more than {_MOST_WORKBOOK_BYTES // 16:,} cells")
        if any(cells := [_cell(value) for value in values]):
            yield line, cells


def _cell(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    return "" if value is None else str(value).strip()


# Numbers as locales write them: with a decimal point or comma, and with or without groups of thousands.

_GROUPS = {".": ",", ",": "."}
# Spaces and apostrophes only ever set thousands apart.
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"
_FORMS = {
    mark: re.compile(
        rf"[+\-\N{{MINUS SIGN}}]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{group}{_SPACES}]\d{{3}})+|\d*)"
        rf"([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, group in _GROUPS.items()
}
_TO_PLAIN = {
    mark: str.maketrans(f"{mark}\N{MINUS SIGN}", ".-", group + _SPACES) for mark, group in _GROUPS.items()
}


def fits_decimal_mark(cell: str, mark: str) -> bool:
    return bool(_FORMS[mark].fullmatch(cell))


def plain_number(cell: str, mark: str) -> str:
    """As Python writes it, if the cell is a number with this decimal mark."""
    return cell.translate(_TO_PLAIN[mark]) if fits_decimal_mark(cell, mark) else cell


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that the cells prove. `1,234` and `1.234` prove neither."""
    proven = set()
    for cell in cells:
        if len(fitting := [mark for mark in _FORMS if fits_decimal_mark(cell, mark)]) == 1:
            proven.add(fitting[0])
    return proven


# Tables as people save them: any common separator, a title above the header, empty rows, decimal commas.

MISSING = {"", "n/a", "na", "n.a.", "<na>", "nan", "null", "#n/a", "#null!"}
# In the columns that name conditions, these are a null trial and a syllable.
_CONDITIONS = {"null", "Null", "NULL", "na", "Na"}
# BIDS caps ages, because a higher one could identify the person.
_CAPPED_AGE = r"^(?:>=? ?(89|90)|(89|90) ?\+)$"
_NO_SEPARATOR = "workbook"
_TEXT = pa.large_string()
# A row counts as so many cells more, so that a wrong separator, which leaves lines whole, reads few of them.
_BLOCK_CELLS, _CELLS_OF_A_ROW = 2**21, 500
_LONGEST_NAME = 1000
# A spreadsheet's errors start as comments do.
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")
_CODE, _NUMERAL = re.compile(r"0\d|\d{16}"), re.compile(r"\W*\d")


class NoSuchColumnError(UserError):
    pass


@lru_cache(2**16)
def canonical(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _from_header(rows: Rows, key: Sequence[str]) -> Rows:
    """Without a key, the header is the first row that is about as full as those below it."""
    if key:
        names = ((cell for cell in cells if len(cell) <= _LONGEST_NAME) for _, cells in rows)
        headers = (i for i, cells in enumerate(names) if any(canonical(cell) in key for cell in cells))
    else:
        filled = [sum(map(bool, cells)) for _, cells in rows]
        usual = Counter(filled).most_common(1)
        headers = (i for i, count in enumerate(filled) if count >= max(usual[0][0] - 1, min(usual[0][0], 2)))
    return rows[next(headers, len(rows)) :]


def _block(rows: Iterator[Row]) -> Rows:
    """The next rows, as many as are cheap to hold as Python's strings. It is all of an ordinary table."""
    block, cells = [], 0
    for row in rows:
        block.append(row)
        cells += len(row[1]) + _CELLS_OF_A_ROW
        if cells > _BLOCK_CELLS:
            break
    return block


def _read_rows(url: str, key: Sequence[str]) -> tuple[Iterator[Row], str]:
    """The header and the rows below it, and what separates their cells. The first block decides on both."""
    data, problem = read_bytes(url), ""
    found: list[tuple[Rows, Iterator[Row], str]] = []
    if is_workbook(data):
        tables = (_from_header(rows, key) for rows in sheets(data, url))
        found += [(rows, iter(()), _NO_SEPARATOR) for rows in islice(filter(None, tables), 1)]
    data = b"" if is_workbook(data) else as_text(data, url).encode()
    for separator in "\t;,| " if data else "":
        if separator == " " and any(len(rows[0][1]) > 1 for rows, *_ in found):
            break
        try:
            rest = each_row(data, separator)
            if rows := _from_header(_block(rest), key):
                found.append((rows, rest, separator))
        except csv.Error as error:
            problem = f" Its quotes may not pair up ({error})."
    if not found:
        wanted = f"no column named {' or '.join(key)}" if key else "no rows"
        raise NoSuchColumnError(f"{url} has {wanted}.{problem}")
    # A title can hold the key as a word, but only the real header is as wide as the rows below it.
    rows, rest, separator = max(
        found, key=lambda option: sum(len(cells) == len(option[0][0][1]) > 1 for _, cells in option[0])
    )
    return chain(rows, rest), separator


def read_table(url: str, key: Sequence[str] = (), conditions: Sequence[str] = ()) -> pd.DataFrame:
    """Reads every cell as text, indexed by line number. Of a workbook, it takes the first sheet that fits.

    `key` holds the accepted names of one required column, best first. That column marks the header row, and
    is renamed to the first name. `conditions` names the columns in which `null` is a label.
    """
    rows, separator = _read_rows(url, key)
    try:
        table = _table(rows, url, conditions)
    except csv.Error as error:
        raise UserError(f"{url} cannot be read. Its quotes may not pair up ({error}).") from error
    if separator != _NO_SEPARATOR:
        table = _with_plain_numbers(table, separator)
    present = (column for name in key if (column := find_column(table, name)))
    return table.rename(columns={next(present): key[0]}) if key else table


def _table(rows: Iterator[Row], url: str, conditions: Sequence[str]) -> pd.DataFrame:
    """Block by block into Arrow, since a biobank's table has a hundred million cells."""
    _, header = next(rows)
    named = Counter(canonical(name) for name in header if name)
    if repeated := [name for name, count in named.items() if count > 1]:
        raise UserError(f"{url} has two columns named {repeated[0]}. Rename one.")
    width = max(i for i, name in enumerate(header) if name) + 1
    has_conditions = np.array([canonical(name) in conditions for name in header[:width]])
    lines: list[int] = []
    parts: list[list[pa.Array]] = [[] for _ in range(width)]
    while block := _block(rows):
        flat: list[str] = []
        for line, cells in block:
            if any(cells[width:]):
                raise UserError(
                    f"{url}, line {line}, has more cells than the header's {width}. "
                    "Quote values that hold the separator."
                )
            lines.append(line)
            flat += cells[:width] + [""] * (width - len(cells))
        count = len(block)
        by_column = pa.array(flat, _TEXT).take(np.arange(len(flat)).reshape(count, width).T.ravel())
        known = pc.invert(pc.is_in(pc.ascii_lower(by_column), pa.array(MISSING)))
        if has_conditions.any():
            is_word = pc.is_in(by_column, pa.array(_CONDITIONS))
            known = pc.or_(known, pc.and_(is_word, has_conditions.repeat(count)))
        by_column = pc.if_else(known, by_column, None)
        for index, own in enumerate(parts):
            own.append(by_column.slice(index * count, count))
    columns = {name: pa.chunked_array(own, _TEXT) for name, own in zip(header, parts, strict=False) if name}
    return pa.table(columns).to_pandas().set_axis(lines)


def bare_numbers(url: str) -> np.ndarray | None:
    """Returns the rows of a text file that has numbers and no header, as FSL and SPM write, or else None."""
    if is_workbook(data := read_bytes(url)):
        return None
    rows = []
    try:
        for line in as_text(data, url).replace('"', "").splitlines():
            if (line := line.strip(" \t,;")) and not _COMMENT.match(line):
                cells = re.split(r",?[\s;]+", line)
                # Where something else separates the cells, a comma marks decimals.
                cells = [cell.replace(",", ".") for cell in cells] if len(cells) > 1 else line.split(",")
                rows.append(list(map(float, cells)))
        return np.asarray_chkfinite(rows or np.zeros((0, 0)))
    except ValueError:
        return None


def columns_matching(table: pd.DataFrame, pattern: str) -> list[str]:
    """Names the columns of a table of text, those with a cell in which RE2 finds the pattern.

    Many columns are searched at once, since each search takes as long to begin as a thousand cells do.
    """
    found: list[str] = []
    columns = [(name, pa.chunked_array(pa.array(cells.array, _TEXT))) for name, cells in table.items()]
    step = 1 + _BLOCK_CELLS // (1 + len(table))
    for start in range(0, len(columns), step):
        names, block = zip(*columns[start : start + step], strict=True)
        cells = pa.concat_arrays([each.combine_chunks() for each in block])
        hits = pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)
        found += compress(names, hits.reshape(len(names), len(table)).any(1))
    return found


def _with_plain_numbers(table: pd.DataFrame, separator: str) -> pd.DataFrame:
    """A file has one locale, so one column can show what `1,203` or `1.203` means in another."""

    def distinct(name: str) -> list[str]:
        return table[name].dropna().unique().tolist()

    def is_numeric(name: str) -> bool:
        return all(fits_decimal_mark(cell, ".") or fits_decimal_mark(cell, ",") for cell in distinct(name))

    with_commas = set(columns_matching(table, ","))
    # A column with no commas may well have been written by a program, unless semicolons show a locale.
    doubtful = list(filter(is_numeric, table.columns if separator == ";" else with_commas))
    if not doubtful:
        return table
    numeric = doubtful if separator == ";" else filter(is_numeric, table.columns)
    marks = {name: decimal_marks(distinct(name)) for name in numeric}
    shared = set().union(*marks.values())
    rewritten = {}
    for name in doubtful:
        own = marks[name] or shared
        # Semicolons separate cells where the comma marks decimals.
        if separator == ";" and name in with_commas and not marks[name] and own != {"."}:
            own = {","}
        if len(own) == 1:
            plain = {cell: plain_number(cell, min(own)) for cell in distinct(name)}
            rewritten[name] = table[name].map(plain).astype("str")
    return pd.DataFrame(dict(table.items()) | rewritten, copy=False)


def find_column(table: pd.DataFrame, name: str) -> str | None:
    """The table's own spelling of a column's name."""
    if name in table.columns:
        return name
    return next((column for column in table.columns.tolist() if canonical(column) == canonical(name)), None)


def require_column(table: pd.DataFrame, name: str, origin: str) -> pd.Series:
    if (column := find_column(table, name)) is None:
        raise UserError(f"{origin}: there is no column {name}. The columns are {', '.join(table.columns)}.")
    return table[column]


def with_columns_named(table: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Respells the columns that match one of `names`."""
    spellings = {canonical(column): column for column in reversed(table.columns.tolist())}
    own = set(table.columns.tolist())
    renamed = {
        spellings[key]: name for name in names if name not in own and (key := canonical(name)) in spellings
    }
    return table.rename(columns=renamed) if renamed else table


def numbers(cells: pd.Series, origin: str) -> pd.Series:
    """A column as floats, with NaN where it is blank. `origin` and the index label name a bad cell."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells.astype(float)
    text = cells.astype("str")
    values = pd.to_numeric(text, errors="coerce").astype(float)
    if (text.notna() & values.isna()).any():
        values = pd.to_numeric(_plain(text, origin), errors="coerce").astype(float)
    if len(bad := cells[cells.notna() & ~np.isfinite(values)]):
        raise UserError(f"{origin} {bad.index[0]}: {cells.name} is {bad.iloc[0]!r}. Write a number, or n/a.")
    return values


def _plain(text: pd.Series, origin: str) -> pd.Series:
    text = text.str.normalize("NFKC").str.replace(_CAPPED_AGE, lambda age: age[1] or age[2], regex=True)
    marks = decimal_marks(text.dropna().unique())
    commas = text[text.str.contains(",", na=False)]
    if len(commas) and not marks and fits_decimal_mark(commas.iloc[0], ","):
        raise UserError(
            f"{origin} {commas.index[0]}: the comma in {text.name} {commas.iloc[0]} could mark decimals or "
            "thousands. Write a decimal point and no separator."
        )

    def plain(cell: str) -> str:
        # A column that was typed by hand can have both 7.5 and 8,5.
        mixed = "," if "," in cell and not fits_decimal_mark(cell, ".") else "." if "," not in cell else ""
        mark = mixed if len(marks) == 2 else min(marks, default=".")
        return plain_number(cell, mark) if mark else cell

    return text.map(plain, na_action="ignore")


def typed(table: pd.DataFrame, keep: Iterable[str] = ()) -> pd.DataFrame:
    """Turns columns of numbers into numbers. Codes such as 007 stay text, as do very long ones."""
    kept = set(keep)
    columns = {name: cells.array if name in kept else _typed(cells) for name, cells in table.items()}
    return pd.DataFrame(columns, index=table.index, copy=False)


def _typed(cells: pd.Series) -> Any:
    if not pd.api.types.is_string_dtype(cells):
        return cells.array
    text = cells.to_numpy(object)
    known = text[~pd.isna(text)]
    if any(map(_CODE.match, set(known))):
        return cells.array
    values = np.asarray(pd.to_numeric(text, errors="coerce"), float)
    if np.isfinite(values).sum() < len(known):
        if not _NUMERAL.match(known[0]):
            return cells.array
        try:
            values = numbers(cells, "").to_numpy()
        except UserError:
            return cells.array
    filled = np.nan_to_num(values)
    if (filled % 1 == 0).all() and (np.abs(filled) < 2**53).all():
        return pd.arrays.IntegerArray(filled.astype(np.int64), np.isnan(values))
    return values


def label_key(value: Any) -> str:
    """Equal for spellings of one label: `Control` and `control`, `01` and `1.0`, or two kinds of space."""
    text = unicodedata.normalize("NFKC", str(value)).strip().casefold()
    return whole[1] if (whole := re.fullmatch(r"0*(\d+)(\.0*)?", text)) else text


def labels(cells: pd.Series) -> pd.Series:
    """A column as text, with each label in its most common spelling."""
    text = cells.astype("string").astype("str")
    spellings: dict[str, str] = {}
    for spelling in text.value_counts().sort_index().sort_values(ascending=False, kind="stable").index:
        spellings.setdefault(label_key(spelling), spelling)
    return text.map(lambda cell: spellings[label_key(cell)], na_action="ignore").astype("str")


def to_tsv(table: pd.DataFrame, header: bool = True) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: Any) -> Any:
        formula = isinstance(cell, str) and re.match(r"\s*[=@]|\s*[+-](?![\d.]*$)", cell)
        return f"'{cell}" if formula else cell

    safe = table.apply(lambda cells: cells if pd.api.types.is_numeric_dtype(cells) else cells.map(inert))
    return safe.rename(columns=inert).to_csv(sep="\t", index=False, header=header, na_rep="n/a").encode()


def from_tsv(data: bytes) -> pd.DataFrame:
    """Reads what `to_tsv` wrote, as text."""
    table = pd.read_csv(io.BytesIO(data), sep="\t", dtype="str", keep_default_na=False)
    return table.apply(lambda cells: cells.str.replace(r"^'(?=\s*[=@+-])", "", regex=True))
