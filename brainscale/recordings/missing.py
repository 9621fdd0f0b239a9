"""Codes such as -9999, which stand for a missing value in a table of labels."""

import re

import numpy as np
import pandas as pd

from brainscale.recordings.notes import Notes
from brainscale.recordings.tables import canonical, columns_matching, label_key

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
