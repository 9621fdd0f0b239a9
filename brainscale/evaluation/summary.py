"""Means over folds and seeds, with intervals that are paired between methods."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pandas as pd

from brainscale.evaluation.intervals import Design, Estimate
from brainscale.evaluation.scores import Metrics, Resamples, number

Scores = dict[str, Any]
Values = dict[str, float | None]


class Scorer(Protocol):
    """The part of a task that scores."""

    def score(self, truth: np.ndarray, outputs: np.ndarray) -> Values: ...

    def resampled(self, resamples: Resamples, truth: np.ndarray, outputs: np.ndarray) -> Metrics: ...


@dataclass(frozen=True)
class Tested:
    """One method's outputs on one test fold. With equal groups and `seed`, two get the same resamples."""

    scorer: Scorer
    groups: np.ndarray  # of each row
    truth: np.ndarray
    outputs: np.ndarray
    seed: int

    @cached_property
    def score(self) -> Values:
        return self.scorer.score(self.truth, self.outputs)

    @cached_property
    def design(self) -> Design:
        return Design.of(self.groups, self.truth, self.seed)

    @cached_property
    def resampled(self) -> Metrics:
        resamples = self.design.resamples
        if len(resamples.counts) == 1:  # without its one group, the fold is empty
            return {name: np.full(1, np.nan) for name in self.score}
        return self.scorer.resampled(resamples, self.truth, self.outputs)


def _values(row: pd.Series) -> Values:
    return {name: number(value) for name, value in row.items()}


def mean_of(scores: Sequence[Values]) -> Values:
    """Each metric's mean where it is defined."""
    return _values(pd.DataFrame(scores, dtype=float).mean())


def _spread_of(scores: Sequence[Values]) -> Values:
    return _values(pd.DataFrame(scores, dtype=float).std())


@dataclass
class Trials:
    """One method's tests, by training seed and then by fold."""

    tests: dict[str, dict[str, Tested]] = field(default_factory=dict)

    def add(self, seed: int, fold: str, tested: Tested) -> None:
        self.tests.setdefault(str(seed), {})[fold] = tested

    @property
    def folds(self) -> dict[str, Tested]:
        """Of the first seed. All seeds have the same rows."""
        return next(iter(self.tests.values()))

    @cached_property
    def estimates(self) -> dict[str, Estimate | None]:
        """Each metric's mean with its noise, or None where it is undefined."""
        grid = [[folds[name] for name in sorted(folds)] for folds in self.tests.values()]
        return {
            metric: Estimate.of(
                metric,
                [each.design for each in grid[0]],
                np.array([[each.score[metric] for each in folds] for folds in grid], float),
                [[each.resampled[metric] for each in folds] for folds in grid],
            )
            for metric in grid[0][0].score
        }

    def scores(self) -> Scores:
        """A score is the mean over the seeds and over the folds in which it is defined."""
        seeds = {seed: mean_of([each.score for each in folds.values()]) for seed, folds in self.tests.items()}
        intervals = {metric: each and each.interval() for metric, each in self.estimates.items()}
        found: Scores = {"test": mean_of(list(seeds.values())), "interval": intervals}
        if len(self.folds) > 1:
            folds = {name: mean_of([each[name].score for each in self.tests.values()]) for name in self.folds}
            found |= {"spread": _spread_of(list(folds.values())), "folds": folds}
        if len(seeds) > 1:
            found |= {"seed_spread": _spread_of(list(seeds.values())), "seeds": seeds}
        return found

    def sizes(self) -> Scores:
        folds = self.folds.values()
        return {
            "n": sum(len(each.truth) for each in folds),
            "groups": sum(len(np.unique(each.groups)) for each in folds),
        }

    def minus(self, other: "Trials") -> dict[str, list[float] | None]:
        """Gives the interval of each metric's difference, paired by group. Both must have the same folds."""
        ours, theirs = (
            [folds[name].outputs for folds in each.tests.values() for name in self.folds]
            for each in (self, other)
        )
        is_same = len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))
        found: dict[str, list[float] | None] = dict.fromkeys(self.estimates)
        for metric, first in self.estimates.items():
            if first and (second := other.estimates[metric]):
                found[metric] = [0.0, 0.0] if is_same else first.difference(second)
        return found


def one_test(scorer: Scorer, groups: np.ndarray, truth: np.ndarray, outputs: np.ndarray, seed: int) -> Scores:
    """`n`, `groups`, `test` and `interval`, for one set of rows."""
    trials = Trials({"": {"": Tested(scorer, groups, truth, outputs, seed)}})
    return trials.sizes() | trials.scores()
