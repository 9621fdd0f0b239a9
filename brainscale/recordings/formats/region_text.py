"""Region time series as text or a workbook: which cells are names, which count time, and which are signal."""

import math
import re
from dataclasses import dataclass, field

import numpy as np

from brainscale.errors import UserError
from brainscale.recordings import tables
from brainscale.recordings.formats import check_size
from brainscale.recordings.tables import MISSING, Rows, as_text, is_workbook, read_bytes, sheets, split_rows

_TIME_WORDS = (
    r"t|tr|tp|times?|time.?(point|stamp|step)s?|onset|sec(ond)?s?|m?s|vol(ume)?s?|frames?|scans?|samples?"
    r"|index|idx|rows?|n|nr|no|sub.?brick"
)
_TIME_NAME = re.compile(
    rf"(?i)(|#|x|\.\.\.1|unnamed: ?\d+(\.\d+)?|({_TIME_WORDS})([\W_]+({_TIME_WORDS}|in|number|id))*\W*)"
)
# Columns that describe the recording, and so are the same in every row.
_ABOUT_NAME = re.compile(
    r"(?i)(|file|sub.?brick|sub|subj|subject|participant|ses|session|run|task|site|group|age|tr)([\W_]?id)?"
)
# What numbers a time point, such as t12, vol0003.nii or 00:01:30.
_TIME_LABEL = re.compile(rf"(?i)(({_TIME_WORDS})[\W_]*)?\d[\W\dTZ]*(m?s)?|.*\.(nii|gz|img|head).*|\d+\[.*")
# A time column that leaves out more than this share of the rows is counting something else.
_MOST_ABSENT = 0.9


@dataclass(frozen=True)
class Table:
    values: np.ndarray  # time × columns, with NaN throughout a time point that is blank or absent
    # Each row of names above the columns.
    headings: list[list[str]] = field(default_factory=list)
    # Why events cannot be placed, if they cannot.
    doubt: str | None = None


def _number(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        if cell.casefold() in MISSING:
            return math.nan
    marks = [mark for mark in ",." if tables.fits_decimal_mark(cell, mark)]
    return float(tables.plain_number(cell, marks[0])) if marks else None


def _is_word(cell: str) -> bool:
    return _number(cell) is None


def _is_comment(cell: str) -> bool:
    """A spreadsheet's errors, such as #DIV/0! and #N/A, start as comments do."""
    return cell.startswith(("#", "%")) and not re.fullmatch(r"#([A-Z/0]+[!?]|N/A)", cell)


def _separator(text: str) -> str:
    """The last rows are data, so they show it."""
    lines = (line for line in reversed(text.splitlines()) if line.strip() and not _is_comment(line))
    last = next(lines, "")
    if (
        "," in last
        and re.fullmatch(r" *([^\s,;]+(,\d\S*)? +)+[^\s,;]+(,\d[^\s,]*)? *", last)
        and "." not in last
    ):
        return " "  # with decimal commas
    return next((each for each in "\t;|," if each in last), " ")


def _read_rows(url: str) -> tuple[Rows, str]:
    """The rows and their separator. An empty line has no cells, and a row of blanks has empty ones."""
    data = read_bytes(url)
    if is_workbook(data):
        found = sheets(data, url)
        if len(found) != 1:
            raise UserError(f"{url} has {len(found)} sheets with cells. Save the time series alone.")
        filled, width = dict(found[0]), max(len(cells) for _, cells in found[0])
        check_size(url, max(filled), width)
        lines = range(min(filled), max(filled) + 1)
        return [(line, [*filled.get(line, ()), *[""] * width][:width]) for line in lines], ""
    text = as_text(data, url)
    separator = _separator(text)
    if separator == " ":
        text = re.sub(r"(?m)\t| +(?=\r?$)", lambda blank: " " * (blank[0] == "\t"), text)
    rows = split_rows(text, separator, keep_empty=True)
    return [(line, [] if cells == [""] else cells) for line, cells in rows], separator


def _uncommented(rows: Rows, width: int) -> Rows:
    """C-PAC and NumPy write the names as the last comment above the numbers, and AFNI as an earlier one."""
    first = next(i for i, (_, cells) in enumerate(rows) if any(cells) and not _is_comment(cells[0]))
    kept = [(line, cells) for line, cells in rows if not (cells and _is_comment(cells[0]))]
    comments = [(line, cells) for line, cells in rows[:first] if any(cells)]
    # Above a row of words, a comment is only a comment.
    if not comments or 2 * sum(map(_is_word, rows[first][1])) > width:
        return kept
    line, above = next((row for row in comments if "Mean_" in row[1][-1]), comments[-1])
    names = [above[0].lstrip("#% "), *above[1:]]
    for candidate in (names, names[1:] if not names[0] else [], re.findall(r"[^\s,;]+", " ".join(names))):
        if _used_width(candidate) == width and 2 * sum(map(bool, candidate)) > width:
            marked = [f"#{name}" if name.isdecimal() else name for name in candidate]
            return sorted([(line, marked), *kept], key=lambda row: row[0])
    return kept


def _used_width(cells: list[str]) -> int:
    return next((len(cells) - back for back, cell in enumerate(reversed(cells)) if cell), 0)


def _no_time_points(url: str) -> UserError:
    return UserError(f"{url} holds no time points: its last line must be numbers. Correct the file.")


def _is_title(cells: list[str], width: int, has_row_labels: bool) -> bool:
    used = list(filter(None, cells))
    if not used or not _is_word(used[0]) or 2 * sum(map(_is_word, used)) < len(used):
        return False
    is_sparse = 2 * len(used) <= width and _used_width(cells) < width
    is_short = len(cells) < width - has_row_labels or len(used) == 1 < width
    return is_sparse or is_short or _used_width(cells) > width


def _below_titles(rows: Rows, width: int, has_row_labels: bool, spaced: bool) -> Rows:
    start, last = 0, None
    for index, (_, cells) in enumerate(rows):
        if _is_title(cells, width, has_row_labels):
            start, last = index + 1, index
        elif not any(cells):
            start += bool(start)
        elif last is not None and not spaced and not _is_word(cells[-1]):
            # So many cells just above the numbers are names, which must not be passed over for not fitting.
            used = sum(map(bool, rows[last][1]))
            return rows[last if used > max(2, width / 2) else start :]
        else:
            break
    return rows[start:]


def _rectangle(url: str) -> tuple[Rows, int | None]:
    """The rows of one width, without comments and titles, and the first empty line among the numbers."""
    rows, separator = _read_rows(url)
    filled = [cells for _, cells in rows if any(cells) and not _is_comment(cells[0])]
    if not filled or all(map(_is_word, filter(None, filled[-1]))):
        raise _no_time_points(url)
    # A separator at the end of every row adds no column.
    width = max(_used_width(cells) for cells in filled if len(cells) == len(filled[-1]))
    has_row_labels = _is_word(filled[-1][0]) or filled[-1][0].isdecimal()
    rows = _below_titles(_uncommented(rows, width), width, has_row_labels, spaced=separator == " ")
    kept: Rows = []
    empty = []
    for line, cells in rows:
        if not cells:
            empty.append((line, len(kept)))
            continue
        if not any(cells):
            cells = [""] * width
        elif not kept and has_row_labels and len(cells) == width - 1:
            cells = ["", *cells]  # R writes no heading over the rows' labels
        if len(cells) < width or _used_width(cells) > width:
            raise UserError(
                f"{url}, line {line}, does not have the {width} cells of the last row. Correct it."
            )
        kept.append((line, cells[:width]))
    among = [line for line, above in empty if 0 < above < len(kept) and not _is_word(kept[above - 1][1][-1])]
    # A file with an empty line after every row has only had its line ends doubled.
    return kept, among[0] if among and len(empty) < len(kept) - 1 else None


def _whole_numbers(cells: list[str]) -> list[int] | None:
    whole = [int(value) for value in map(_number, cells) if value is not None and value.is_integer()]
    return whole if len(whole) == len(cells) else None


def _is_numbering(cells: list[str], below: list[list[str]]) -> bool:
    """pandas heads unnamed columns 0, 1, 2, and other tools head parcels by their labels."""
    labels = _whole_numbers(cells)
    if not labels or len(labels) < 2 or len(set(labels)) < len(labels) or min(labels) < 0:
        return False
    counting = labels == list(range(labels[0], labels[0] + len(labels))) and labels[0] <= 1
    # Only among fractions do whole numbers stand out as a heading.
    whole = sum(_whole_numbers(row) is not None for row in below[:50])
    if len(labels) == 2:
        return counting and not whole
    return counting or not whole or (labels == sorted(labels) and 2 * whole < len(below[:50]))


def _count_headings(grid: list[list[str]]) -> int:
    """How many rows at the top are names, or blank rows above names."""
    last = next(row for row in reversed(grid) if any(row))
    signal = [column for column, cell in enumerate(last) if not _is_word(cell)]
    count = 0
    for index, row in enumerate(grid[:-1]):
        cells = [row[column] for column in signal if row[column]]
        if not cells:
            # pandas gives the name of the rows' labels a row of its own.
            count += bool(count == index and any(row) and count)
            continue
        labelled = cells[1:] if _is_word(cells[0]) else cells
        below = [[each[column] for column in signal[1:]] for each in grid[index + 1 : index + 51]]
        only_a_label = count and len(signal) > 1 and labelled == [] and row[0]
        if not (only_a_label or 2 * sum(map(_is_word, cells)) > len(cells) or _is_numbering(labelled, below)):
            break
        count = index + 1
    return count


def _floats(cells: tuple[str, ...]) -> np.ndarray | None:
    try:
        return np.array(list(map(float, cells)))
    except ValueError:
        marks = tables.decimal_marks(cells)
        values = [
            _number(tables.plain_number(cell, min(marks)) if len(marks) == 1 else cell) for cell in cells
        ]
        return None if None in values else np.array(values)


def _counts_time(values: np.ndarray, names: list[str], is_first: bool) -> bool:
    known = values[np.isfinite(values)]
    steps = np.diff(known)
    if len(steps) < 2:
        return False
    if any(names) and all(_TIME_NAME.fullmatch(name) for name in names):
        # Runs that were joined start again.
        return bool(np.mean(steps > 0) > 0.9)
    if not is_first or steps.min() <= 0:
        return False
    if names and not any(names):
        return True
    # No signal rises in equal steps.
    return len(steps) > 3 and bool(np.mean(np.abs(steps - np.median(steps)) < 0.02 * np.median(steps)) > 0.8)


def _placed(
    values: np.ndarray, times: np.ndarray, url: str, has_start: bool
) -> tuple[np.ndarray, str | None]:
    """Gives the time points that a time column leaves out a row of NaN."""
    known = np.flatnonzero(np.isfinite(times))
    steps = np.diff(times[known]) / np.diff(known)
    uneven = f"the time column of {url} does not rise in equal steps. Save one run, with every time point."
    if steps.min() <= 0:
        return values, uneven
    step = steps[steps < 1.2 * steps.min()].mean()
    absent = np.diff(times[known]) / step - np.diff(known)
    if np.abs(absent - absent.round()).max() > 0.2 or absent.sum() > len(values) / (1 - _MOST_ABSENT):
        return values, uneven
    values = np.insert(values, np.repeat(known[1:], absent.round().astype(int)), np.nan, axis=0)
    first = times[known[0]] - known[0] * step
    # Rows are numbered from 0 or from 1.
    if not has_start and not -0.01 < first / step < 1.01:
        return values, (
            f"the time column of {url} starts at {first:g}, so time points may have been cut. "
            "Give the first one's time in source.start_time, in seconds."
        )
    return values, None


def _check_not_regions(cells: tuple[str, ...], names: list[str], headings: list[list[str]], url: str) -> None:
    """A column of names beside columns that are only numbered means that the rows are the regions."""
    distinct = len(set(cells)) == len(cells) and not all(map(_TIME_LABEL.fullmatch, cells))
    named = (
        not re.fullmatch(rf"(?i)(#|v|x|var|column|{_TIME_WORDS})?[\W_]*[\d.]+s?", heading[-1])
        for heading in headings
    )
    if distinct and not any(named) and not any(_TIME_NAME.fullmatch(name) for name in names if len(name) > 1):
        raise UserError(
            f"{url} names its time points {', '.join(cells[:3])}, which look like regions. "
            "Switch source.transpose."
        )


def read(url: str, transpose: bool, has_start: bool) -> Table:
    """`has_start` says that the spec gives the first time point's time."""
    rows, empty_line = _rectangle(url)
    grid = [cells for _, cells in rows]
    if transpose:
        while not any(grid[-1]):
            grid.pop()
        # The regions' names may stand in any column.
        columns = sorted(zip(*grid, strict=True), key=lambda column: not _is_word(column[-1]))
        grid = [list(column) for column in columns]
    count = _count_headings(grid)
    headings = [row for row in grid[:count] if any(row)]
    signal: dict[int, np.ndarray] = {}
    times = None
    for column, cells in enumerate(zip(*grid[count:], strict=True)):
        names, values = [heading[column] for heading in headings], _floats(cells)
        if values is None:
            words = [index for index, cell in enumerate(cells) if _is_word(cell)]
            if 2 * len(words) <= sum(cell.casefold() not in MISSING for cell in cells):
                line = rows[column if transpose else count + words[0]][0]
                raise UserError(f"{url}, line {line}: {cells[words[0]]!r} is not a number. Correct it.")
            _check_not_regions(cells, names, headings, url)
        elif _counts_time(values, names if any(names) or column == 0 else ["?"], is_first=not signal):
            times = values if times is None else times
        elif not (len(set(cells)) == 1 and names and all(map(_ABOUT_NAME.fullmatch, names))):
            signal[column] = values
    if not signal:
        raise _no_time_points(url)
    values, doubt = np.column_stack(list(signal.values())), None
    if times is not None:
        values, doubt = _placed(values, times, url, has_start)
    elif empty_line and not transpose:
        doubt = (
            f"line {empty_line} of {url} is empty, and may or may not be a time point. "
            "Delete it, or fill it with n/a."
        )
    return Table(values, [[heading[column] for column in signal] for heading in headings], doubt)
