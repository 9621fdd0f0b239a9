"""Predictions at the target's level, and their scores."""

import warnings

import numpy as np
import pandas as pd
from sklearn import metrics

from brainscale.evaluation.targets import Target

_IDENTIFYING = ["subject", "session", "task", "run", "path", "onset", "start", "key"]


def at_level(
    target: Target, samples: pd.DataFrame, indices: np.ndarray, outputs: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """The identifying columns, truth and outputs of each sample, or their means for each subject."""
    rows, truth = samples.iloc[indices].reset_index(drop=True), target.values[indices]
    if target.level == "sample":
        return rows[[name for name in _IDENTIFYING if name in rows]], truth, outputs
    means = pd.DataFrame(outputs).groupby(rows.subject).mean()
    return (
        means.index.to_frame(index=False),
        pd.Series(truth).groupby(rows.subject).first().to_numpy(),
        means.to_numpy(),
    )


def prediction_table(
    target: Target, rows: pd.DataFrame, truth: np.ndarray, outputs: np.ndarray
) -> pd.DataFrame:
    if target.classes is None:
        return rows.assign(target=truth, prediction=outputs[:, 0])
    names = np.array(target.classes)
    table = rows.assign(target=names[truth.astype(int)], prediction=names[outputs.argmax(1)])
    return table.join(pd.DataFrame(outputs, columns=[f"p_{name}" for name in names]))


def score(target: Target, truth: np.ndarray, outputs: np.ndarray) -> dict[str, float | None]:
    """`outputs` holds class probabilities or regressed values. An undefined score is None."""
    with warnings.catch_warnings(action="ignore"):  # about classes absent from the truth, and constant values
        if target.classes is None:
            errors = outputs[:, 0] - truth
            scores = {"mae": np.abs(errors).mean(), "mse": np.square(errors).mean()}
            scores["r"] = np.corrcoef(truth, outputs[:, 0])[0, 1]
        else:
            predicted = outputs.argmax(1)
            # The positive class against the rest, or else the mean over the classes that occur.
            wanted = range(len(target.classes)) if target.positive is None else [target.positive]
            pairs = [(truth == k, outputs[:, k]) for k in wanted if 0 < (truth == k).sum() < len(truth)]
            scores = {
                "accuracy": metrics.accuracy_score(truth, predicted),
                "balanced_accuracy": metrics.balanced_accuracy_score(truth, predicted),
                "auroc": np.mean([metrics.roc_auc_score(*pair) for pair in pairs]),
                "auc_pr": np.mean([metrics.average_precision_score(*pair) for pair in pairs]),
            }
    return {name: float(value) if np.isfinite(value) else None for name, value in scores.items()}
