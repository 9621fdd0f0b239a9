"""Columns in a few words."""

import pandas as pd

from brainscale.data.store import SAMPLE_COLUMNS

_SHOWN = 10


def counts(cells: pd.Series) -> str:
    found, blank = cells.value_counts(), int(cells.isna().sum())
    if len(found) <= _SHOWN:
        text = ", ".join(
            f"{value} ({count})"
            for value, count in found.sort_index(
                key=lambda values: values.astype("str") if values.dtype == object else values
            ).items()
        )
    else:
        text = (
            f"{cells.min():g} to {cells.max():g}"
            if pd.api.types.is_numeric_dtype(cells)
            else f"{len(found)} values"
        )
    return f"{text}; {blank} blank" if blank else text


def label_counts(samples: pd.DataFrame) -> dict[str, str]:
    return {
        name: counts(samples[name])
        for name in samples.columns.drop([*SAMPLE_COLUMNS, "path"], errors="ignore")
    }
