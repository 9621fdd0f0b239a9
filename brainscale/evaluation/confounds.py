"""A head's confounds: the user's columns, and the design matrix that is regressed out."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from brainscale.data.store import Sample
from brainscale.errors import UserError
from brainscale.evaluation.baselines import covariate_model, read_covariates
from brainscale.evaluation.targets import label_column
from brainscale.evaluation.tasks import Task
from brainscale.models.architecture import Confound
from brainscale.models.inputs import Batch
from brainscale.recordings.tables import canonical, find_column, label_key, numbers

log = logging.getLogger(__name__)

# Beside a held-out sample's. It is so small that it decides only what those leave open.
_TRAINING_WEIGHT = 1e-3


def read_confounds(task: Task, samples: pd.DataFrame) -> pd.DataFrame:
    """Gives numbers, or text for categories. Every labelled sample must have a value."""
    key, labelled = f"finetune.{task.name}.confounds", task.target.is_labelled
    for name in task.head.confounds:
        cells = label_column(samples, name, key)
        if canonical(name) == canonical(task.head.target or ""):
            raise UserError(f"{key}: {cells.name} is the target, so nothing would be left. Remove it.")
        if len(blank := samples.subject[cells.isna() & labelled].unique()):
            raise UserError(
                f"{key}: {cells.name} is missing for {len(blank)} subject(s), such as {blank[0]}. Fill it "
                "in, or leave them out with the head's where."
            )
    table = read_covariates(task.name, task.head, samples, "confounds")
    for name, cells in table.select_dtypes(exclude="number").items():
        people = samples.subject[labelled].groupby(cells[labelled]).nunique()
        if name in ("subject", "path") or (
            len(people) > 2 and people.median() <= 2 < samples.subject.nunique()
        ):
            raise UserError(
                f"{key}: most values of {name} belong to one or two people. A model keeps its confounds' "
                "values, and holds no participant's id. Use a coarser column."
            )
    return table


def fit_confounds(table: pd.DataFrame, fit: np.ndarray) -> tuple[Confound, ...]:
    """Takes each column's statistics from the samples in `fit`."""
    found = []
    for name, cells in table.iloc[np.sort(fit)].items():
        if pd.api.types.is_numeric_dtype(cells):
            found.append(Confound(name, mean=float(cells.mean()), spread=float(cells.std(ddof=0)) or 1.0))
        else:
            found.append(Confound(name, shares=cells.value_counts(normalize=True).sort_index().to_dict()))
    return tuple(found)


def _columns(confound: Confound, samples: pd.DataFrame) -> np.ndarray:
    """Gives NaN for a sample whose value is missing, or is a category that training did not have."""
    name = find_column(samples, confound.name)
    cells = samples[name] if name else pd.Series(np.nan, samples.index)
    if not confound.shares:
        values = numbers(cells.set_axis(samples.path), "The confound, for").to_numpy()
        return (values[:, None] - confound.mean) / confound.spread
    keys = cells.astype("string").map(label_key, na_action="ignore").fillna("").to_numpy(str)
    marks = keys[:, None] == np.array([label_key(level) for level in confound.shares])
    return np.where(marks.any(1, keepdims=True), marks - np.array([*confound.shares.values()]), np.nan)


def design_matrix(confounds: Sequence[Confound], samples: pd.DataFrame) -> np.ndarray:
    """Gives samples × a column for each number and each category. Zero is the training samples' mean."""
    return np.nan_to_num(np.hstack([np.empty((len(samples), 0)), *(_columns(c, samples) for c in confounds)]))


def warn_of_unknown(confounds: Sequence[Confound], samples: pd.DataFrame) -> None:
    for confound in confounds:
        if count := int(np.isnan(_columns(confound, samples)[:, 0]).sum()):
            log.warning(
                f"For {count} of {len(samples)} sample(s), the confound {confound.name} is missing or has a "
                "value that training did not have. They count as the training average, so its effect stays "
                "in their predictions."
            )


def output_slopes(design: np.ndarray, outputs: np.ndarray, is_held_out: np.ndarray) -> np.ndarray:
    """Regresses a network's outputs on the confounds, and gives confounds × outputs.

    Outputs for the samples that it trained on follow their labels, and so would overstate the slopes. They
    serve only for a category that no held-out sample has.
    """
    weights = np.where(is_held_out, 1, _TRAINING_WEIGHT)[:, None]
    centred = (weights * (each - np.average(each, 0, weights[:, 0] ** 2)) for each in (design, outputs))
    return np.linalg.lstsq(next(centred), next(centred), 1e-8)[0]


class BeyondConfounds:
    """A task whose loss is that of the network's outputs plus those of a model of the confounds alone.

    So the network gains nothing by learning what the confounds already say of the label.
    """

    def __init__(self, task: Task, samples: pd.DataFrame, train: np.ndarray) -> None:
        self._task = task
        everyone = np.arange(len(samples))
        outputs = covariate_model(read_confounds(task, samples), task.target, train, everyone)[1]
        outputs = np.log(outputs.clip(min=1e-6)) if task.target.classes else outputs
        self._offsets = outputs - outputs[train].mean(0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task, name)

    def example(self, sample: Sample, index: int, seed: int) -> tuple[Sample, np.ndarray]:
        sample, truth = self._task.example(sample, index, seed)
        return sample, np.r_[truth, self._offsets[index]]

    def batch_losses(self, outputs: Tensor, truth: Tensor, batch: Batch) -> Tensor:
        return self._task.batch_losses(outputs + truth[:, 1:], truth[:, 0], batch)
