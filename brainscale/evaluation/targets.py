"""A head's target for every sample, and the level at which it is scored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from brainscale.config.job import Finetune
from brainscale.data.store import SAMPLE_COLUMNS
from brainscale.errors import UserError
from brainscale.recordings.catalogue import passing
from brainscale.recordings.tables import label_key, labels, numbers, require_column


@dataclass(frozen=True)
class Target:
    """A head's truth for every sample.

    Attributes
    ----------
    values : ndarray of shape (samples,)
        A class's index or a number, and NaN where the label is missing or not wanted. Folds are stratified
        by it.
    classes : list of str, or None
        None unless each sample has one class.
    level : {"subject", "sample", "unit"}
        What is scored. A subject's outputs are averaged.
    positive : int, optional
        The class that AUROC is for.
    names : sequence of str
        The names of `columns`.
    columns : ndarray of shape (samples, names), optional
        The truth of a task that has several values for each sample.

    Examples
    --------
    >>> table = pandas.DataFrame({"anxiety": [0, 1, 1], "depression": [1, 1, None]})
    >>> brainscale.Target.of_columns(table, "subject").is_labelled.tolist()
    [True, True, False]
    """

    values: np.ndarray
    classes: list[str] | None
    level: str
    positive: int | None = None
    names: Sequence[str] = ()
    columns: np.ndarray | None = None

    @classmethod
    def of_columns(cls, table: pd.DataFrame, level: str) -> "Target":
        """Makes a target from columns of numbers.

        Parameters
        ----------
        table : DataFrame
            A row for each sample, and a column for each output. A sample with a blank in any is left out.
        level : {"subject", "sample"}
            What is scored.
        """
        columns = table.to_numpy(float)
        complete = ~np.isnan(columns).any(1)
        values = np.full(len(columns), np.nan)
        values[complete] = np.unique(columns[complete], axis=0, return_inverse=True)[1]
        return cls(
            values, None, level, None, list(table.columns), np.where(complete[:, None], columns, np.nan)
        )

    @property
    def truth(self) -> np.ndarray:
        return self.values if self.columns is None else self.columns

    @property
    def is_labelled(self) -> np.ndarray:
        return ~np.isnan(self.values)

    def labelled(self, indices: np.ndarray) -> np.ndarray:
        """Gives those of the samples' `indices` that have a label."""
        return indices[self.is_labelled[indices]]


def label_column(samples: pd.DataFrame, name: str, key: str) -> pd.Series:
    """One of the user's columns, and not one that only says where a sample is stored."""
    return require_column(samples.drop(columns=SAMPLE_COLUMNS, errors="ignore"), name, key)


def selected(name: str, head: Finetune, samples: pd.DataFrame) -> np.ndarray:
    """Whether each sample meets the head's `where`."""
    key = f"finetune.{name}.where"
    meets = np.ones(len(samples), bool)
    for column, conditions in head.where.items():
        cells = label_column(samples, column, key).set_axis(samples.path)
        meets &= passing(cells, conditions, key).to_numpy(bool)
    return meets


def merged_labels(cells: pd.Series, merge: dict[str, list[str]]) -> pd.Series:
    names = {label_key(label): name for name, members in merge.items() for label in [*members, name]}
    return labels(cells).map(lambda label: names.get(label_key(label), label), na_action="ignore")


def _check_merge(merge: dict[str, list[str]], cells: pd.Series, key: str) -> None:
    known = {label_key(label): label for label in labels(cells).dropna().unique()}
    members = [label for each in merge.values() for label in each]
    keys = [label_key(label) for label in members]
    for label in members:
        if label_key(label) not in known:
            raise UserError(f"{key}: {label} is not one of {', '.join(sorted(known.values()))}.")
        if keys.count(label_key(label)) > 1:
            raise UserError(f"{key}: {label} is in two classes. Keep it in one.")


def read_target(name: str, head: Finetune, samples: pd.DataFrame, participant_columns: list[str]) -> Target:
    """The head's `target` column, as classes or as numbers."""
    assert head.target is not None
    wanted = selected(name, head, samples)
    key = f"finetune.{name}.target"
    cells = label_column(samples, head.target, key)
    level = "subject" if cells.name in participant_columns else "sample"
    if head.task == "regression":
        values = numbers(cells.where(wanted).set_axis(samples.path), f"{key}, for")
        return Target(values.to_numpy(), None, level)
    if cells.name in ("subject", "path"):
        raise UserError(
            f"{key}: a model keeps its class names, and holds no participant's id. Use a column of aliases."
        )
    _check_merge(head.merge, cells, f"finetune.{name}.merge")
    text = merged_labels(cells, head.merge).where(wanted)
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
