"""The intervals of scores, for one test and over folds and seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import scipy  # loads a submodule when it is first used

from brainscale.evaluation.scores import Metrics, Resamples, number

# 95% intervals of scores and of paired differences, which hold for few groups and few cases.
#
# The variance is the jackknife's, over groups. A bootstrap's percentiles are far too narrow in small studies.
# `benchmarks/coverage.py` measures how often these intervals hold the true value.

# The lowest value of each metric whose highest is 1.
_LOWEST = {"accuracy": 0, "balanced_accuracy": 0, "auroc": 0, "auc_pr": 0, "r": -1}
_ERRORS = ("mae", "mse")
# These count each row equally. Any other may count each class equally, and so rest on the rarest.
_OF_ROWS = ("accuracy", "r", *_ERRORS)
# Three groups have two degrees of freedom, or a little less if they differ in size.
_LEAST_FREEDOM = 1.5
# Each fold's model was trained on the other folds. A chance likeness of two groups therefore counts twice,
# once when each is tested, which can double the variance of the mean. The predictions cannot show how far,
# and this factor covers both random labels and a real effect in the simulation.
_OVERLAP = 1.75
# A few groups tend to miss the long tail of a metric without bounds. Its variance is raised as if this many
# more degrees of freedom had added to the sum of squares.
_TAIL = 3.0


def _typical(shares: np.ndarray) -> float:
    """Gives the share of those that contribute most to the variance."""
    return float(np.sqrt((shares**4).sum() / (shares**2).sum()))


class Shares(NamedTuple):
    """How a fold's score is shared among what was tested, whatever the predictions."""

    variance: float  # if each group's own were 1
    freedom: float  # one less than the effective number of groups
    row: float  # the share of one row
    cell: float  # of the rows of one group that have one truth, which may all be wrong together

    @classmethod
    def of(cls, weights: np.ndarray, groups: np.ndarray, cells: np.ndarray) -> "Shares":
        rows = weights / weights.sum()
        by_group = np.bincount(groups, rows)
        variance = (by_group**2).sum()
        return cls(
            variance,
            variance / _typical(by_group) ** 2 - 1,
            _typical(rows),
            _typical(np.bincount(cells, rows)),
        )


@dataclass(frozen=True)
class Design:
    """What one fold's groups and labels allow a test to show."""

    resamples: Resamples
    by_row: Shares
    by_class: Shares

    @classmethod
    def of(cls, groups: np.ndarray, truth: np.ndarray, seed: int) -> "Design":
        """From each row's group and truth. `seed` is for `Resamples.of`."""
        resamples = Resamples.of(groups, seed)
        cells, rarity = np.unique(groups, return_inverse=True)[1], np.zeros(len(truth))
        for column in truth.reshape(len(truth), -1).T:
            _, label, sizes = np.unique(column, return_inverse=True, return_counts=True)
            rarity += 1 / (sizes[label] * len(sizes))
            cells = np.unique(cells * len(sizes) + label, return_inverse=True)[1]
        by_row, by_class = (Shares.of(each, resamples.group, cells) for each in (np.ones(len(truth)), rarity))
        return cls(resamples, by_row, by_class)


def _influences(scores: np.ndarray, resampled: Sequence[np.ndarray]) -> np.ndarray:
    """Gives each group's effect on the mean of the folds' scores, so that their squares add to its variance.

    Without a group that is the fold's only one, or its only case, the fold has no score. That group's effect
    is then the fold's departure from the others, and is NaN where there are none.
    """
    folds, found = np.isfinite(scores).sum(), []
    for score, without in zip(scores, resampled, strict=True):
        effects = (score - without) * np.sqrt(1 - 1 / len(without)) / folds
        needed = np.isnan(without)
        if np.isnan(score):
            effects[:] = 0
        elif needed.any() and folds > 1:
            effects[needed] = (score - np.nanmean(scores)) / np.sqrt(folds * (folds - 1) * needed.sum())
        found.append(effects)
    return np.concatenate(found)


def _satterthwaite(variances: Sequence[float] | np.ndarray, freedoms: Sequence[float] | np.ndarray) -> float:
    """Gives the degrees of freedom of a sum of estimated variances."""
    return float(np.sum(variances) ** 2 / np.sum(np.square(variances) / freedoms))


def _wilson(share: float, error: float, quantile: float) -> np.ndarray:
    """Gives Wilson's interval, for as many trials as would have this standard error."""
    inside = np.clip(share, min(error, 0.5), max(1 - error, 0.5))
    pull = (quantile * error) ** 2 / (inside * (1 - inside))
    reach = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return (share + pull / 2 + np.array([-reach, reach])) / (1 + pull)


@dataclass(frozen=True)
class Estimate:
    """One method's mean score over folds and seeds, with what is known of its noise."""

    metric: str
    by_seed: np.ndarray
    influences: np.ndarray  # of the groups of all folds
    shares: Shares  # of all folds together
    folds: int
    bias: float  # by the jackknife; AUC-PR's is upward, the more so the smaller the folds

    @classmethod
    def of(
        cls,
        metric: str,
        designs: Sequence[Design],
        scores: np.ndarray,
        resampled: Sequence[Sequence[np.ndarray]],
    ) -> "Estimate | None":
        """Gives None for a metric that no fold has.

        Parameters
        ----------
        metric : str
            Its name, which tells the range of a built-in one.
        designs : sequence of Design
            One for each fold.
        scores : ndarray
            Seeds × folds, with NaN where the metric is undefined.
        resampled : nested sequences of ndarray
            For each seed and fold, the score without each group.
        """
        defined = np.isfinite(scores)
        if not defined.any():
            return None
        seeds, folds = (np.flatnonzero(defined.any(axis)).tolist() for axis in (1, 0))
        influences = np.mean([_influences(scores[seed], resampled[seed]) for seed in seeds], 0)
        own = [designs[fold].by_row if metric in _OF_ROWS else designs[fold].by_class for fold in folds]
        variances, freedoms, rows, cells = np.array(own).T
        count = len(folds)
        # A score of just two groups, such as the AUROC of a case and a control, is all right or all wrong.
        rows[[len(each := resampled[seeds[0]][fold]) == 2 and np.isnan(each).all() for fold in folds]] = 1
        # Folds that rest on one group each have only their differences to go by.
        freedoms = freedoms.clip(max(1 - 1 / count, 1e-9))
        freedom = _satterthwaite(variances, freedoms)
        shares = Shares(variances.sum() / count**2, freedom, _typical(rows) / count, _typical(cells) / count)
        biases = [
            (len(resampled[seed][fold]) - 1) * np.mean(resampled[seed][fold] - scores[seed, fold])
            for seed in seeds
            for fold in folds
        ]
        bias = float(np.nan_to_num(biases).mean())
        return cls(metric, np.nanmean(scores[seeds], 1), influences, shares, len(designs), bias)

    @property
    def lowest(self) -> int | None:
        """The lowest value of a bounded metric. A user's task may give one of the same name in percent."""
        return _LOWEST.get(self.metric) if self.by_seed.max() < 1 + 1e-9 else None

    def _noise(
        self, influences: np.ndarray, seeds: list[np.ndarray], paired: bool = False
    ) -> tuple[float, float] | None:
        """Gives the standard error and Student's quantile, or None where too few groups allow neither."""
        if self.shares.freedom < _LEAST_FREEDOM:
            return None
        variance = (influences**2).sum() * (_OVERLAP if self.folds > 1 else 1)
        if self.lowest is not None:
            # A few rows that are all right, or on which two methods agree, do not show that all would.
            width = 1 - self.lowest
            row, cell = (width * self.shares.row) ** 2, (width * self.shares.cell / 2) ** 2
            # Wilson's interval allows for that at the ends of the range. In these two it can be anywhere.
            hides_agreement = paired or self.metric == "balanced_accuracy"
            variance = np.max([variance + hides_agreement * row, row, cell])
        else:
            variance *= 1 + _TAIL / self.shares.freedom
        # Groups that all score alike show nothing of how others would.
        if not np.sqrt(variance) > 1e-12 * np.abs(self.by_seed).max():
            return None
        varied = [each for each in seeds if len(each) > 1]
        variances = [variance, *(each.var(ddof=1) / len(each) for each in varied)]
        freedom = _satterthwaite(variances, [self.shares.freedom, *(len(each) - 1 for each in varied)])
        return np.sqrt(sum(variances)), scipy.special.stdtrit(freedom, 0.975)

    def interval(self) -> list[float] | None:
        """Gives the score's interval, which keeps within a built-in metric's range."""
        score = self.by_seed.mean()
        if not (noise := self._noise(self.influences, [self.by_seed])):
            return None
        error, quantile = noise
        if (lowest := self.lowest) is not None:
            share = np.clip((score - self.bias - lowest) / (1 - lowest), 0, 1)
            ends = lowest + (1 - lowest) * _wilson(share, error / (1 - lowest), quantile)
            return ends.clip([lowest, score], [score, 1]).tolist()
        reach = np.array([-1, 1]) * quantile * error
        if self.metric in _ERRORS:
            return (score * np.exp(reach / score)).tolist()
        # Johnson's correction for skew, which here only lengthens the side of the long tail.
        skew = (self.influences**3).sum() / (self.influences**2).sum() ** 1.5
        shift = error * skew * (2 * quantile**2 + 1) / 6
        return (score + reach + np.sort([0, shift])).tolist()

    def difference(self, other: "Estimate") -> list[float] | None:
        """Gives the interval of this score minus another method's on the same groups."""
        ours, theirs = self.by_seed, other.by_seed
        seeds = [ours - theirs] if len(ours) == len(theirs) else [ours, theirs]
        if not (noise := self._noise(self.influences - other.influences, seeds, paired=True)):
            return None
        most = np.inf if self.lowest is None else 1 - self.lowest
        return (ours.mean() - theirs.mean() + np.array([-1, 1]) * np.prod(noise)).clip(-most, most).tolist()


# Means over folds and seeds, with intervals that are paired between methods.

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
        """The tests of the first seed. All seeds have the same rows."""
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


def one_test(scorer: Scorer, groups: np.ndarray, truth: np.ndarray, outputs: np.ndarray, seed: int) -> Trials:
    return Trials({"": {"": Tested(scorer, groups, truth, outputs, seed)}})


def against(own: Trials, other: Trials, reference: str | None = None) -> Scores:
    """Gives the other's scores, and the interval of `own` minus them. `reference` names an `own` that is not
    the head's answer."""
    found = other.scores() | {"difference": own.minus(other)}
    return found | {"reference": {"name": reference, "test": own.scores()["test"]}} if reference else found
