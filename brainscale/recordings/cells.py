"""From a text file or an Excel workbook to rows of cells."""

import csv
import datetime
import gzip
import io
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from charset_normalizer import from_bytes

from brainscale import storage
from brainscale.errors import UserError
from brainscale.recordings.annex import read_fetched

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
