"""What a head is scored against on one fold: the classical baselines, and its covariates alone."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from brainscale.config.job import Job
from brainscale.evaluation.baselines import Baseline, Baselines
from brainscale.evaluation.covariates import covariate_model
from brainscale.evaluation.scores import number
from brainscale.evaluation.splits import head_parts
from brainscale.evaluation.targets import Target
from brainscale.jobs.stages import shape_of
from brainscale.models.architecture import InputSpec
from brainscale.shards.cohorts import Cohorts
from brainscale.tasks.base import Parts, Task


@dataclass(frozen=True)
class Comparison:
    name: str
    table: pd.DataFrame  # with the rows and columns of the head's predictions.tsv
    choice: dict[str, float | None] = field(default_factory=dict)  # what the inner cross-validation found


@dataclass(frozen=True)
class HeadComparisons:
    methods: dict[str, Comparison]  # `baseline`, and `covariates` if the head has any
    candidates: dict[str, Comparison]  # all that the baseline was chosen from, by their features


def _fitted(parts: Parts) -> np.ndarray:
    return np.concatenate([parts["train"], parts["validation"]])


def baselines_of(data: Cohorts, train: np.ndarray) -> Baselines:
    """Sets up the baselines for these training samples."""
    return Baselines(data, InputSpec(data.kind_of(train[0]).units, shape_of(data, train)), train)


class FoldComparisons:
    """They do not depend on the seed, and the heads share their features, so each is worked out once."""

    def __init__(self, job: Job, data: Cohorts, parts: Parts, groups: np.ndarray) -> None:
        self._job, self._data, self._parts, self._groups = job, data, parts, groups
        self._baselines = baselines_of(data, _fitted(parts))
        self._known: dict[str, HeadComparisons] = {}

    def of(self, task: Task, covariates: pd.DataFrame) -> HeadComparisons:
        if task.name not in self._known:
            parts = head_parts(self._job, task.name, task.target, self._parts, self._data.samples)
            own = task.baseline(self._job, self._data, parts)
            found = (
                HeadComparisons({"baseline": Comparison(*own)}, {}) if own else self._classical(task, parts)
            )
            if len(covariates.columns):
                found.methods["covariates"] = self._covariates(task, covariates, parts)
            self._known[task.name] = found
        return self._known[task.name]

    def _classical(self, task: Task, parts: Parts) -> HeadComparisons:
        fit, test = _fitted(parts), parts["test"]
        # With a share of the labels, the head sees nothing of the other groups, and nor may its baseline.
        baselines = self._baselines if task.head.labels == 1 else baselines_of(self._data, fit)
        by_column: dict[bytes, list[Baseline]] = {}

        def comparison(features: str | None) -> Comparison:
            """Of these features, or else of the best for each of the target's columns."""
            used = []

            def method(target: Target) -> tuple[str, np.ndarray]:
                column = target.values.tobytes()
                if column not in by_column:
                    by_column[column] = baselines.predict(target, fit, test, self._groups, task.head.balance)
                used.append(next(each for each in by_column[column] if features in (None, each.features)))
                return used[-1].name, used[-1].outputs

            name, table = task.predicted_by(method, self._data, test)
            if len(used) > 1:
                return Comparison(name, table)
            return Comparison(name, table, {"penalty": used[0].penalty, "inner_loss": number(used[0].loss)})

        best = comparison(None)
        # Whether trees are tried depends on a column's classes.
        tried = [[each.features for each in found] for found in by_column.values()]
        shared = [features for features in tried[0] if all(features in others for others in tried)]
        return HeadComparisons({"baseline": best}, {features: comparison(features) for features in shared})

    def _covariates(self, task: Task, covariates: pd.DataFrame, parts: Parts) -> Comparison:
        method, table = task.predicted_by(
            lambda target: covariate_model(covariates, target, _fitted(parts), parts["test"]),
            self._data,
            parts["test"],
        )
        return Comparison(f"{method} on {', '.join(covariates)}", table)
