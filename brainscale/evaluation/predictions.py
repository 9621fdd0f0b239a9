"""Tables of predictions: for a subject, a sample or a unit in each row."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from brainscale.recordings.tables import find_column

_IDENTIFYING = ["dataset", "subject", "session", "task", "run", "path", "onset", "start", "key"]


def identifying(samples: pd.DataFrame) -> pd.DataFrame:
    return samples[[name for name in _IDENTIFYING if name in samples]].reset_index(drop=True)


def at_level(
    level: str, samples: pd.DataFrame, values: np.ndarray, apart: Sequence[str] = ()
) -> tuple[pd.DataFrame, np.ndarray]:
    """The identifying columns and values (samples × anything), or their means for each subject.

    A subject's samples are not averaged across the columns in `apart`.
    """
    rows = identifying(samples)
    if level != "subject":
        return rows, values
    columns = dict.fromkeys(
        ["subject", *(column for name in apart if (column := find_column(samples, name)))]
    )
    means = (
        pd.DataFrame(values)
        .groupby([samples[name].reset_index(drop=True) for name in columns], dropna=False)
        .mean()
    )
    return means.index.to_frame(index=False), means.to_numpy()


def prediction_table(
    rows: pd.DataFrame, classes: list[str] | None, outputs: np.ndarray, truth: np.ndarray | None = None
) -> pd.DataFrame:
    if truth is not None:
        rows = rows.assign(target=np.array(classes)[truth.round().astype(int)] if classes else truth)
    if classes is None:
        return rows.assign(prediction=outputs[:, 0])
    table = rows.assign(prediction=np.array(classes)[outputs.argmax(1)])
    return table.join(pd.DataFrame(outputs, columns=[f"p_{name}" for name in classes]))


def unit_rows(samples: pd.DataFrame, units: pd.Series, present: np.ndarray) -> pd.DataFrame:
    """A row for each present unit of each sample."""
    sample, unit = np.nonzero(present)
    return identifying(samples).iloc[sample].assign(unit=units.to_numpy()[unit]).reset_index(drop=True)


def outputs_of(table: pd.DataFrame, classes: list[str] | None) -> np.ndarray:
    """Reads back what `prediction_table` wrote."""
    return table.iloc[:, -len(classes or [0]) :].to_numpy(float)
