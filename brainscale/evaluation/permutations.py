"""The permutation test (Ojala and Garriga 2010): which labels may change places, and the p-value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy  # loads a submodule when it is first used

from brainscale.config.job import Job
from brainscale.data.cohorts import Cohorts
from brainscale.errors import UserError
from brainscale.evaluation.confounds import read_confounds
from brainscale.evaluation.splits import linked_groups, sample_groups
from brainscale.evaluation.tasks import Task

# Each lies within the one before it.
_LEVELS = {"subject": "subjects", "recording": "recordings", "onset": "events"}
# With fewer arrangements of the labels, no p-value could reach 0.05.
_FEWEST_ARRANGEMENTS = 20


@dataclass(frozen=True)
class Shuffle:
    """Labels move between whole pieces, such as subjects, and only within a block, such as a fold."""

    name: str
    piece: np.ndarray  # of each sample, or -1 for one without a label
    labels: np.ndarray  # of each piece
    blocks: np.ndarray  # of each piece

    @classmethod
    def of(cls, values: np.ndarray, levels: pd.DataFrame, strata: pd.DataFrame) -> "Shuffle":
        """The pieces are those of the first of the nested `levels` that have one label each.

        They move within the level before, and within each combination of the columns of `strata`.
        """
        labelled = ~np.isnan(values)
        names = [*levels.columns, "samples"]
        table = pd.concat([strata, levels.assign(samples=np.arange(len(values)))], axis=1)[labelled]
        table, labels = table.set_axis(range(table.shape[1]), axis=1), pd.Series(values[labelled])

        def numbered(start: int, stop: int) -> np.ndarray:
            return table.groupby(list(range(start, stop)), dropna=False).ngroup().to_numpy()

        first = strata.shape[1]
        for depth in range(len(names)):
            pieces = numbered(first, first + depth + 1)
            if labels.groupby(pieces).nunique().max() == 1:
                break
        piece = np.full(len(values), -1)
        piece[labelled] = pieces
        rows = np.unique(pieces, return_index=True)[1]
        name = f"among {names[depth]}" + (f" within {names[depth - 1]}" if depth else "")
        return cls(name, piece, labels.to_numpy()[rows], numbered(0, first + depth)[rows])

    @property
    def log_arrangements(self) -> float:
        """The logarithm of the number of different ways in which the labels can lie."""
        table = pd.DataFrame({"block": self.blocks, "label": self.labels})
        orders, alike = (
            scipy.special.gammaln(each.value_counts().to_numpy() + 1).sum() for each in (table.block, table)
        )
        return orders - alike

    def drawn(self, seed: int) -> np.ndarray:
        """Gives each sample's label under one permutation."""
        draws = np.random.default_rng(seed).random(len(self.labels))
        labels = np.empty_like(self.labels)
        labels[np.argsort(self.blocks, kind="stable")] = self.labels[np.lexsort((draws, self.blocks))]
        return np.where(self.piece < 0, np.nan, labels[self.piece])


def shuffle_of(job: Job, split: pd.DataFrame | None, task: Task, data: Cohorts) -> Shuffle:
    """Each fold keeps its own labels, since the folds were stratified by them. So does each category of a
    confound, since the question is whether the signal says more than the confounds do."""
    assert job.split is not None and split is not None
    samples = data.samples
    levels = samples.filter(_LEVELS).rename(columns=_LEVELS)
    levels.insert(0, "groups", linked_groups(job.split, data))
    categories = read_confounds(task, samples).select_dtypes(exclude="number")
    folds = sample_groups(job.split, samples).map(split.set_index("group").fold)
    shuffle = Shuffle.of(task.target.values, levels, pd.concat([folds, categories], axis=1))
    needed = max(task.head.permutations + 1, _FEWEST_ARRANGEMENTS)
    if shuffle.log_arrangements < math.log(needed - 0.5):
        raise UserError(
            f"finetune.{task.name}.permutations: there are too few groups to permute. Shuffled "
            f"{shuffle.name}, within {' and '.join(['folds', *categories])}, the labels can lie in "
            f"{round(math.exp(shuffle.log_arrangements))} way(s), and the test needs {needed}. Use more "
            "groups, fewer folds or fewer permutations."
        )
    return shuffle


def p_value(score: float, null: Sequence[float | None], lower_is_better: bool) -> float:
    """The true labels count as one permutation. A tie or an undefined score counts against them."""
    leads = (score - np.array(null, float)) * (-1 if lower_is_better else 1)
    return float((1 + (~(leads > 1e-9 * abs(score))).sum()) / (1 + len(null)))
