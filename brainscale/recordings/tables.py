"""Tables as people save them: any common separator, a title above the header, empty rows, decimal commas."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from brainscale import storage
from brainscale.errors import UserError

MISSING = {"", "n/a", "na", "nan", "null", "#n/a"}
# Could be 1234 or 1.234.
_AMBIGUOUS = r"[+-]?[1-9]\d{0,2},\d{3}"

Rows = list[tuple[int, list[str]]]


def read_text(url: str) -> str:
    try:
        return storage.read_input(url).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{url} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def split_rows(text: str, separator: str) -> Rows:
    """The line number and cells of each row that is not empty."""
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=True
    )
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return [(line, cells) for line, cells in rows if any(cells)]


def canonical(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def read_table(url: str, key: Sequence[str]) -> pd.DataFrame:
    """Reads every cell as text, indexed by line number.

    `key` holds the accepted names of one required column, best first. That column marks the header row, and
    is renamed to the first name.
    """
    text, problem = read_text(url), ""
    found: list[tuple[Rows, str]] = []
    for separator in "\t;,| ":
        if separator == " " and any(len(rows[0][1]) > 1 for rows, _ in found):
            break
        try:
            rows = split_rows(text, separator)
        except csv.Error as error:
            problem = f" Its quotes may not pair up ({error})."
            continue
        headers = (i for i, (_, cells) in enumerate(rows) if any(canonical(cell) in key for cell in cells))
        if (start := next(headers, None)) is not None:
            found.append((rows[start:], separator))
    if not found:
        raise UserError(f"{url} has no column named {' or '.join(key)}. Add it to the header row.{problem}")
    # A title can hold the key as a word, but only the real header is as wide as the rows below it.
    rows, separator = max(
        found, key=lambda option: sum(len(cells) == len(option[0][0][1]) > 1 for _, cells in option[0])
    )
    table = _frame(rows, url)
    if separator == ";":
        table = table.apply(lambda cells: cells.str.replace(r"^([+-]?\d+),(\d+)$", r"\1.\2", regex=True))
    present = next(name for name in key if find_column(table, name))
    return table.rename(columns={find_column(table, present): key[0]})


def _frame(rows: Rows, url: str) -> pd.DataFrame:
    (_, header), *body = rows
    named = [canonical(name) for name in header if name]
    if repeated := [name for name in named if named.count(name) > 1]:
        raise UserError(f"{url} has two columns named {repeated[0]}. Rename one.")
    width = max(i for i, name in enumerate(header) if name) + 1
    for line, cells in body:
        if any(cells[width:]):
            raise UserError(
                f"{url}, line {line}, has more cells than the header's {width}. "
                "Quote values that hold the separator."
            )
    columns = {
        name: [row[i] if i < len(row) and row[i].casefold() not in MISSING else None for _, row in body]
        for i, name in enumerate(header)
        if name
    }
    return pd.DataFrame(columns, index=[line for line, _ in body], dtype="str")


def find_column(table: pd.DataFrame, name: str) -> str | None:
    """The table's own spelling of a column's name."""
    if name in table.columns:
        return name
    return next((column for column in table.columns if canonical(column) == canonical(name)), None)


def require_column(table: pd.DataFrame, name: str, origin: str) -> pd.Series:
    if (column := find_column(table, name)) is None:
        raise UserError(f"{origin}: there is no column {name}. The columns are {', '.join(table.columns)}.")
    return table[column]


def with_columns_named(table: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Respells the columns that match one of `names`."""
    return table.rename(columns={column: name for name in names if (column := find_column(table, name))})


def numbers(cells: pd.Series, origin: str) -> pd.Series:
    """A column as floats, with NaN where it is blank. `origin` and the index label name a bad cell."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells.astype(float)
    text = cells.astype("str").str.replace("\N{MINUS SIGN}", "-")
    commas = text[text.str.contains(",", na=False)]
    if len(commas) and commas.str.fullmatch(_AMBIGUOUS).all():
        raise UserError(
            f"{origin} {commas.index[0]}: the comma in {cells.name} {commas.iloc[0]} could mark decimals or "
            "thousands. Write a decimal point and no separator."
        )
    values = pd.to_numeric(text.str.replace(",", "."), errors="coerce").astype(float)
    if len(bad := cells[cells.notna() & ~np.isfinite(values)]):
        raise UserError(f"{origin} {bad.index[0]}: {cells.name} is {bad.iloc[0]!r}. Write a number, or n/a.")
    return values


def typed(table: pd.DataFrame, keep: Iterable[str] = ()) -> pd.DataFrame:
    """Turns columns of numbers into numbers. Codes such as 007 stay text, as do very long ones."""
    table = table.copy()
    for name in table.columns.difference(list(keep)):
        cells = table[name]
        if pd.api.types.is_string_dtype(cells) and not cells.str.match(r"0\d|\d{16}", na=False).any():
            with suppress(UserError):
                values = numbers(cells, "")
                whole = values.dropna().map(lambda value: value.is_integer() and abs(value) < 2**53).all()
                table[name] = values.astype("Int64") if whole else values
    return table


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


def header_of(url: str) -> list[str]:
    """The columns of a file, if `to_tsv` wrote it. An empty file has none."""
    start = storage.read(url, 0, 2**16) if storage.info(url)["size"] else b""
    return start.partition(b"\n")[0].decode(errors="replace").split("\t") if start else []
