"""The weights with which several predictors add up, from what each predicted for groups it had not seen."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy  # loads a submodule when it is first used

from brainscale.evaluation.linear import evidence

# The prior has a standard deviation of a half around the weights that it favours.
_PRIOR, _DRAWS = 2.0, 200
# In place of -inf, for a class that a predictor never saw.
UNSEEN_LOGIT = -30.0


@dataclass(frozen=True)
class Labels:
    values: np.ndarray  # a class's index, or a number less the mean that the predictions are centred on
    classes: int  # 0 for numbers
    groups: np.ndarray
    balance: bool

    def __getitem__(self, rows: np.ndarray) -> "Labels":
        return Labels(self.values[rows], self.classes, self.groups[rows], self.balance)

    def losses(self, outputs: np.ndarray) -> np.ndarray:
        """Each sample's part of the log loss or the mean absolute error."""
        if not self.classes:
            return np.abs(outputs[:, 0] - self.values) / len(outputs)
        truth = self.values.astype(int)
        weights = 1 / np.bincount(truth)[truth] if self.balance else np.ones(len(truth))
        own = outputs[np.arange(len(truth)), truth]
        return (scipy.special.logsumexp(outputs, axis=1) - own) * weights / weights.sum()


def _comparable(predictions: np.ndarray, labels: Labels) -> tuple[np.ndarray, Labels]:
    """A sample of a class that a predictor never saw says nothing of its worth."""
    if not labels.classes:
        return predictions, labels
    own = predictions[:, np.arange(len(labels.values)), labels.values.astype(int)]
    usable = (own != UNSEEN_LOGIT).all(0)
    return predictions[:, usable], labels[usable]


def _unit(predictions: np.ndarray, labels: Labels) -> float:
    """Over its mean, an absolute error is a log loss."""
    return 1.0 if labels.classes else min(labels.losses(each).sum() for each in predictions) or 1.0


def chances_to_be_best(predictions: np.ndarray, labels: Labels, odds: np.ndarray) -> np.ndarray:
    """From predictors × samples × outputs and their prior odds. It resamples groups, as pseudo-BMA+ does."""
    predictions, labels = _comparable(predictions, labels)
    if len(np.unique(labels.values)) < 2:
        return odds / odds.sum()
    losses = np.stack([labels.losses(each) for each in predictions], 1) / _unit(predictions, labels)
    by_group = pd.DataFrame(losses).groupby(labels.groups).sum().to_numpy()
    draws = np.random.default_rng(0).dirichlet(np.ones(len(by_group)), _DRAWS) * len(by_group)
    chances = odds * scipy.special.softmax(-evidence(labels.groups) * draws @ by_group, axis=1).mean(0)
    return chances / chances.sum()


def mixing_weights(predictions: np.ndarray, labels: Labels, prior: np.ndarray) -> np.ndarray:
    """From predictors × samples × outputs. With little evidence, they stay near `prior`."""
    predictions, labels = _comparable(predictions, labels)
    if len(predictions) == 1 or len(np.unique(labels.values)) < 2:
        return prior
    unit, strength = _unit(predictions, labels), _PRIOR / evidence(labels.groups)

    def loss(weights: np.ndarray) -> float:
        fit = labels.losses(np.tensordot(weights, predictions, 1)).sum() / unit
        return fit + strength * ((weights - prior) ** 2).sum()

    return scipy.optimize.minimize(loss, prior, bounds=[(0, None)] * len(prior), tol=1e-10).x
