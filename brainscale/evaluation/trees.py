"""Gradient-boosted trees. scikit-learn fits them, and they are kept as arrays, which need no pickle."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads a submodule when it is first used

from brainscale.evaluation.linear import calibrated, group_losses, inner_folds, inner_groups

Arrays = Mapping[str, np.ndarray]

_BOOSTING = {"max_features": 0.1, "max_bins": 32, "early_stopping": False, "random_state": 0}


def forest_of(fitted: Any, y: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    """Gives the nodes of all trees, and each tree's root and output. A leaf leads to itself."""
    trees = [tree.nodes for each_round in fitted._predictors for tree in each_round]
    nodes, lengths = np.concatenate(trees), [len(tree) for tree in trees]
    roots = np.cumsum([0, *lengths[:-1]])
    children = np.stack([nodes["left"], nodes["right"]], 1) + roots.repeat(lengths)[:, None]
    start, outputs = np.zeros(1), np.zeros(1, int)
    if classes:
        # Dividing by the sizes balances the classes. Class weights would make the fit ten times slower.
        seen, sizes = np.unique(y.astype(int), return_counts=True)
        start, outputs = np.full(classes, -np.inf), seen[-fitted.n_trees_per_iteration_ :]
        start[seen] = -np.log(sizes)
    start[outputs] += fitted._baseline_prediction[0]
    return {
        "children": np.where(nodes["is_leaf"][:, None], np.arange(len(nodes))[:, None], children),
        "feature": nodes["feature_idx"],
        "threshold": nodes["num_threshold"],
        "value": nodes["value"],
        "roots": roots,
        "outputs": np.resize(outputs, len(trees)),
        "start": start,
    }


def forest_outputs(forest: Arrays, x: np.ndarray) -> np.ndarray:
    """Gives values, or the probabilities of classes under equal priors."""
    at, rows = np.tile(forest["roots"], (len(x), 1)), np.arange(len(x))[:, None]
    for _ in range(np.diff(forest["roots"], append=len(forest["value"])).max()):
        is_above = x[rows, forest["feature"][at]] > forest["threshold"][at]
        before, at = at, forest["children"][at, is_above.astype(int)]
        if (at == before).all():
            break
    count = len(forest["start"])
    sums = forest["start"] + forest["value"][at] @ np.eye(count)[forest["outputs"]]
    return scipy.special.softmax(sums, axis=1) if count > 1 else sums


def _mean_outputs(forests: list[Arrays], x: np.ndarray) -> np.ndarray:
    mean = np.mean([forest_outputs(forest, x) for forest in forests], 0)
    with np.errstate(divide="ignore"):
        return np.log(mean) if mean.shape[1] > 1 else mean


def tree_outputs(arrays: Arrays, x: np.ndarray) -> np.ndarray:
    """Gives the mean of the models that `fit_trees` made: values, or logits under equal priors."""
    prefixes = [key.removesuffix("roots") for key in arrays if key.endswith(".roots")]
    forests: list[Arrays] = [
        {key.removeprefix(prefix): each for key, each in arrays.items()} for prefix in prefixes
    ]
    return arrays["factor"] * _mean_outputs(forests, x)


def fit_trees(x: np.ndarray, y: np.ndarray, classes: int, groups: np.ndarray) -> tuple[Arrays, pd.Series]:
    """Fits trees without each fold of the groups in turn. With no classes, `y` is regressed.

    Returns the arrays of those models, and each group's loss while it was held out.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    groups = inner_groups(groups)
    folds = inner_folds(y, groups)
    arrays: dict[str, np.ndarray] = {}
    held_out = np.empty((len(y), max(classes, 1)))
    for fold in np.unique(folds):
        rows = folds != fold
        trees = (
            HistGradientBoostingClassifier(**_BOOSTING)
            if classes
            else HistGradientBoostingRegressor("absolute_error", max_iter=200, **_BOOSTING)
        )
        forest = forest_of(trees.fit(x[rows], y[rows]), y[rows], classes)
        held_out[~rows] = _mean_outputs([forest], x[~rows])
        arrays |= {f"forest-{fold}.{key}": each for key, each in forest.items()}
    if classes:
        shares, factor = calibrated(held_out, y.astype(int))
    else:
        shares, factor = np.abs(held_out[:, 0] - y) / len(y), 1.0
    return arrays | {"factor": np.array(factor)}, group_losses(shares, groups)
