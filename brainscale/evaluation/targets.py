"""A head's target for every sample, and the level at which it is scored."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from brainscale.config.job import Head
from brainscale.errors import UserError
from brainscale.recordings.tables import label_key, labels, numbers, require_column
from brainscale.shards.store import SAMPLE_COLUMNS


@dataclass(frozen=True)
class Target:
    values: np.ndarray  # a class's index or a number; NaN where the label is missing
    classes: list[str] | None  # None for regression
    level: str  # subject or sample
    positive: int | None = None

    def labelled(self, indices: np.ndarray) -> np.ndarray:
        return indices[~np.isnan(self.values[indices])]


def label_column(samples: pd.DataFrame, name: str, key: str) -> pd.Series:
    """One of the user's columns, and not one that only says where a sample is stored."""
    return require_column(samples.drop(columns=SAMPLE_COLUMNS, errors="ignore"), name, key)


def read_target(name: str, head: Head, samples: pd.DataFrame, participant_columns: list[str]) -> Target:
    key = f"finetune.{name}.target"
    cells = label_column(samples, head.target, key)
    level = "subject" if cells.name in participant_columns else "sample"
    if head.task == "regression":
        return Target(numbers(cells.set_axis(samples.path), f"{key}, for").to_numpy(), None, level)
    text = labels(cells)
    classes = sorted(text.dropna().unique())
    if len(classes) < 2:
        raise UserError(
            f"{key}: {cells.name} has {len(classes)} class(es). Choose a column with two or more."
        )
    positive = 1 if len(classes) == 2 else None
    if head.positive is not None:
        keys = [label_key(label) for label in classes]
        if label_key(head.positive) not in keys:
            raise UserError(f"finetune.{name}.positive: {head.positive} is not one of {', '.join(classes)}.")
        positive = keys.index(label_key(head.positive))
    codes = text.map({label: index for index, label in enumerate(classes)})
    return Target(codes.to_numpy(float), classes, level, positive)
