"""The tables that a fetched data set gets."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from brainscale import storage
from brainscale.recordings.tables import to_tsv


def write_table(path: Path, table: pd.DataFrame) -> None:
    storage.write(str(path), to_tsv(table))


def with_folds(people: pd.DataFrame, folds: int, balanced: Sequence[str] = ()) -> pd.DataFrame:
    """People go to the folds in turn, so each fold gets its share of each value of the `balanced` columns."""
    people = people.sort_values([*balanced, "participant_id"]).assign(fold=np.arange(len(people)) % folds)
    return people.sort_values("participant_id")
