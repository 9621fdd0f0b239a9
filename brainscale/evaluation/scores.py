"""Test predictions and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads a submodule when it is first used

from brainscale.evaluation.targets import Target
from brainscale.recordings.tables import find_column

# Tables of predictions: for a subject, a sample or a unit in each row.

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


# The built-in metrics, of a test fold and of its resamples.
#
# A resample is a count for each group, so one sort serves them all, where scikit-learn would sort for each.

_MOST_RESAMPLES = 200
# Of rows × resamples.
_WEIGHTS_AT_ONCE = 2**22
Metrics = dict[str, np.ndarray]


def _ranking(
    positive: np.ndarray, scores: np.ndarray, counts: np.ndarray, group: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """AUROC and average precision, NaN without both classes. Only the positives' scores are thresholds."""
    thresholds = np.unique(-scores[positive])
    # The first threshold that each row reaches, or one past the last.
    reached = np.searchsorted(thresholds, -scores)
    is_tied = np.r_[thresholds, np.nan][reached] == -scores

    def at_thresholds(rows: np.ndarray) -> np.ndarray:
        shape = len(thresholds) + 1, counts.shape[1]
        table = scipy.sparse.csr_array((np.ones(rows.sum()), (reached[rows], group[rows])), shape)
        return (table @ counts.T).T

    hits, misses, ties = map(at_thresholds, (positive, ~positive, ~positive & is_tied))
    found, wrong = hits.cumsum(1), misses.cumsum(1)
    auroc = (hits * (wrong[:, -1:] - wrong + ties / 2)).sum(1) / (found[:, -1] * wrong[:, -1])
    precision = (hits * found / np.maximum(found + wrong, 1)).sum(1) / found[:, -1]
    return auroc, np.where(np.isnan(auroc), np.nan, precision)


def _metrics(
    target: Target, truth: np.ndarray, outputs: np.ndarray, counts: np.ndarray, group: np.ndarray
) -> Metrics:
    """In each resample, which takes each row as often as `counts` (resamples × groups) takes its group."""
    rows = counts @ np.bincount(group)

    def mean(values: np.ndarray) -> np.ndarray:
        return counts @ np.bincount(group, values) / rows

    if target.classes is None:
        errors, a, b = outputs[:, 0] - truth, truth - truth.mean(), outputs[:, 0] - outputs[:, 0].mean()
        spread = np.sqrt((mean(a * a) - mean(a) ** 2) * (mean(b * b) - mean(b) ** 2))
        r = (mean(a * b) - mean(a) * mean(b)) / np.where(
            spread > 1e-9 * np.abs(a).max() * np.abs(b).max(), spread, np.nan
        )
        return {"mae": mean(np.abs(errors)), "mse": mean(errors**2), "r": r}
    # The positive class against the rest, or else the mean over the classes, which needs them all.
    classes, right = range(len(target.classes)), outputs.argmax(1) == truth
    wanted = classes if target.positive is None else [target.positive]
    auroc, auc_pr = np.mean([_ranking(truth == k, outputs[:, k], counts, group) for k in wanted], axis=0)
    if target.level == "unit":  # anomalies are so rare that accuracy says nothing
        return {"auc_pr": auc_pr, "auroc": auroc}
    recalls = np.array([mean(right & (truth == k)) / mean(truth == k) for k in classes])
    return {
        "accuracy": mean(right),
        "balanced_accuracy": recalls.mean(0),
        "auroc": auroc,
        "auc_pr": auc_pr,
    }


def headline(scores: dict[str, Any], has_positive_class: bool) -> str:
    """The metric that sums a head up. One that is undefined on this test gives way to the next."""
    order = ["auc_pr"] if scores["level"] == "unit" else ["auroc"] if has_positive_class else []
    order = [metric for metric in [*order, *scores["test"]] if metric in scores["test"]]
    return next((metric for metric in order if scores["test"][metric] is not None), order[0])


def number(value: np.ndarray | float) -> float | None:
    return float(value) if np.isfinite(value) else None


def score(target: Target, truth: np.ndarray, outputs: np.ndarray) -> dict[str, float | None]:
    """`outputs` holds class probabilities or regressed values. An undefined score is None."""
    with np.errstate(invalid="ignore", divide="ignore"):
        metrics = _metrics(target, truth, outputs, np.ones((1, 1)), np.zeros(len(truth), int))
    return {name: number(values[0]) for name, values in metrics.items()}


@dataclass(frozen=True)
class Resamples:
    """The jackknife samples of one test fold: each leaves out one group. Every method gets the same ones."""

    counts: np.ndarray  # resamples × groups: 1 where the group is kept
    group: np.ndarray  # of each row

    @classmethod
    def of(cls, groups: np.ndarray, seed: int) -> "Resamples":
        """From each row's group. Many groups are dealt at random into fewer, which costs little precision."""
        names, group = np.unique(groups, return_inverse=True)
        count = min(len(names), _MOST_RESAMPLES)
        dealt = np.random.default_rng(seed).permutation(len(names)) % count
        return cls(1 - np.eye(count, dtype=int), dealt[group])

    def scores(self, target: Target, truth: np.ndarray, outputs: np.ndarray) -> Metrics:
        """Gives each built-in metric in each resample, and NaN where it is undefined."""
        pieces = np.array_split(
            self.counts, min(len(self.counts), 1 + len(self.counts) * len(truth) // _WEIGHTS_AT_ONCE)
        )
        with np.errstate(invalid="ignore", divide="ignore"):
            found = [_metrics(target, truth, outputs, piece.astype(float), self.group) for piece in pieces]
        return {name: np.concatenate([each[name] for each in found]) for name in found[0]}
