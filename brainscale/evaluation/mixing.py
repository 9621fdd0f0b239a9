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


def _chances_to_be_best(losses: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """From predictors × samples, by the Bayesian bootstrap of groups (Yao et al. 2018, "pseudo-BMA+")."""
    by_group = pd.DataFrame(losses.T).groupby(groups).sum().to_numpy()
    draws = np.random.default_rng(0).dirichlet(np.ones(len(by_group)), _DRAWS) * len(by_group)
    return scipy.special.softmax(-evidence(groups) * draws @ by_group, axis=1).mean(0)


def mixing_weights(predictions: np.ndarray, labels: Labels, prior: np.ndarray | None = None) -> np.ndarray:
    """From predictors × samples × outputs. With little evidence, they stay near `prior`.

    Unset, that is each predictor's chance to be the best, so that those which are about as good are averaged.
    """
    if labels.classes:  # a sample of a class that a predictor never saw says nothing of its worth
        own = predictions[:, np.arange(len(labels.values)), labels.values.astype(int)]
        usable = (own != UNSEEN_LOGIT).all(0)
        predictions, labels = predictions[:, usable], labels[usable]
    if len(predictions) == 1 or len(np.unique(labels.values)) < 2:
        return np.full(len(predictions), 1 / len(predictions)) if prior is None else prior
    alone = np.stack([labels.losses(each) for each in predictions])
    # Over its mean, an absolute error is a log loss.
    unit = 1.0 if labels.classes else alone.sum(1).min() or 1.0
    centre = _chances_to_be_best(alone / unit, labels.groups) if prior is None else prior
    strength = _PRIOR / evidence(labels.groups)

    def loss(weights: np.ndarray) -> float:
        fit = labels.losses(np.tensordot(weights, predictions, 1)).sum() / unit
        return fit + strength * ((weights - centre) ** 2).sum()

    return scipy.optimize.minimize(loss, centre, bounds=[(0, None)] * len(centre), tol=1e-10).x
