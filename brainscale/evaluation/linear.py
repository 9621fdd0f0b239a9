"""Linear models in closed form, and the weights of an ensemble."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import scipy  # loads a submodule when it is first used

from brainscale.evaluation.targets import Target

# Smaller problems with the same solutions, for linear fits on thousands of samples and features.

# Below this many features, or beyond this share of them, one eigendecomposition is the quicker way.
_FEWEST_FEATURES, _LARGEST_SHARE = 1024, 0.25
_TOLERANCE = 1e-7
_ROUNDS_PER_CHECK = 16


def sample_coordinates(x: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """The rows of a wide `x` in an orthonormal basis of their span, which is empty if they are all zero.

    The function takes weights on those coordinates to weights on the features.
    """
    gram = (x @ x.T).astype(float)
    # The products are float32, so what is left below this is rounding.
    noise = 1e-5 * gram.diagonal().mean()
    factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(gram.T, noise, lower=1, overwrite_a=1)
    factor, order = np.tril(factor[:, :rank]), pivots - 1

    def on_features(weights: np.ndarray) -> np.ndarray:
        mixture = np.zeros((len(x), weights.shape[1]), x.dtype)
        mixture[order[:rank]] = scipy.linalg.solve_triangular(factor[:rank], weights, "T", lower=True)
        return (x.T @ mixture).astype(float)

    return factor[np.argsort(order)], on_features


def scatter_axes(rows: np.ndarray, directions: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """Variances and axes of S = rowsᵀ rows / n: enough of them to give (S + p)⁻¹ directions for p ≥ penalty.

    All those solutions lie in one Krylov space, which for a few directions is far smaller than the whole.
    """
    count, width = rows.shape
    most = int(_LARGEST_SHARE * width)
    if width >= _FEWEST_FEATURES and 2 * _ROUNDS_PER_CHECK * directions.shape[1] <= most:
        found = _block_lanczos(rows, directions, penalty, most)
        if found is not None:
            return found
    return scipy.linalg.eigh(rows.T @ rows / count, driver="evd")


def _block_lanczos(
    rows: np.ndarray, directions: np.ndarray, penalty: float, most: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """None where the space would need more than `most` dimensions."""
    basis, images = np.empty((2, most, rows.shape[1]))
    block, size, rounds = scipy.linalg.orth(directions, _TOLERANCE).T, 0, 0
    while 0 < len(block) <= most - size:
        image = block @ rows.T @ rows / len(rows)
        basis[size : size + len(block)], images[size : size + len(block)] = block, image
        size, rounds = size + len(block), rounds + 1
        known, rest = basis[:size], image
        for _ in range(2):  # once leaves too much rounding
            rest = rest - rest @ known.T @ known
        _, lengths, block = np.linalg.svd(rest, full_matrices=False)
        block = block[lengths > _TOLERANCE * penalty]
        if rounds % _ROUNDS_PER_CHECK == 0 or not len(block):
            variances, turn = np.linalg.eigh(known @ images[:size].T)
            solution = turn @ (turn.T @ (known @ directions) / (variances + penalty)[:, None])
            error = images[:size].T @ solution + penalty * (known.T @ solution) - directions
            if np.linalg.norm(error) <= _TOLERANCE * np.linalg.norm(directions):
                return variances, known.T @ turn
    return None


# Ridge regression and shrunk linear discriminant analysis, with the penalty chosen by cross-validation.
#
# One eigendecomposition gives the fit at every penalty, where scikit-learn's search would refit for each. The
# tests check both methods against scikit-learn's.

# As multiples of the mean eigenvalue of the scatter matrix.
PENALTIES = np.logspace(3, -3, 13)
_INNER_FOLDS, _TINY = 5, 1e-100
_STANDARD_ERRORS = 2
# The prior on the penalty's logarithm has a standard deviation of one decade.
_PRIOR = 0.5
# A fit decomposes a square matrix whose side is the lesser of samples and features.
_LARGEST_SIDE = 4096
# Feature values in a wide fit (float32), and in a narrow one (float64).
_MOST_WIDE, _MOST_NARROW = 2**28, 2**26
# The least and the most spread that calibration may give to the logits.
_LOGIT_SPREADS = (1e-2, 20.0)


@dataclass(frozen=True)
class LinearFit:
    weights: np.ndarray  # features × outputs
    bias: np.ndarray  # -inf for a class that was not seen
    penalty: float
    # Each training group's while it was held out, scaled so that their mean is the loss of them all.
    # It is empty where too few groups allow none.
    losses: pd.Series
    held_out: np.ndarray  # samples × outputs, each from a fit without its group
    slopes: np.ndarray  # confounds × outputs: what the confounds add to the outputs, and is to be taken off

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weights + self.bias


def most_samples(width: int, classes: int) -> int:
    """That a fit of this many features takes, so that its memory is bounded."""
    if width > _LARGEST_SIDE:
        return min(_LARGEST_SIDE, _MOST_WIDE // width)
    return _MOST_NARROW // (width + len(PENALTIES) * classes)


def fit_bytes(samples: int, widths: Sequence[int]) -> int:
    """An estimate, for blocks of features that are fitted in turn: three copies of them all in float32, and
    five of the largest block's coordinates in float64."""
    return samples * (12 * sum(widths) + 40 * min(samples, max(widths)))


def effective_sample_size(groups: np.ndarray) -> float:
    """A group's samples are alike, so they count for more than one and less than their number."""
    return np.sqrt(len(groups) * len(np.unique(groups)))


def subsample(target: Target, fit: np.ndarray, most: int) -> np.ndarray:
    """At most this many samples, drawn at random. The largest classes give way first."""
    shuffled = np.random.default_rng(0).permutation(fit)
    if target.classes:
        turn = pd.Series(shuffled).groupby(target.values[shuffled]).cumcount()
        shuffled = shuffled[np.argsort(turn.to_numpy(), kind="stable")]
    return np.sort(shuffled[:most])


def penalty_path(
    x: np.ndarray, y: np.ndarray, classes: int, typical: float | None = None
) -> tuple[np.ndarray, np.ndarray, float]:
    """The weights (penalties × features × outputs), the biases, and the variance that scales the penalties.

    With no classes, `y` is regressed.
    """
    centre = x.mean(0)
    if classes:
        members = np.eye(classes)[y.astype(int)]
        sizes = members.sum(0)
        means = members.T @ x / np.maximum(sizes, 1)[:, None]
        residuals = x - means[y.astype(int)]
        directions = (means - centre).T
    else:
        residuals = x - centre
        directions = residuals.T @ (y - y.mean())[:, None] / len(x)
    if typical is None:  # with one sample of each class, there is no scatter within them
        scatter = np.einsum("ij,ij->", residuals, residuals) / len(x) or x.var(0).sum()
        typical = scatter / min(x.shape) or 1.0
    penalties = PENALTIES * typical
    variances, axes = scatter_axes(residuals, directions, penalties.min())
    weights = axes @ (axes.T @ directions / (variances.clip(0) + penalties[:, None])[..., None])
    if not classes:
        return weights, y.mean() - centre @ weights, typical
    bias = -np.einsum("pfc,cf->pc", weights, (means + centre) / 2)
    return weights, np.where(sizes > 0, bias, -np.inf), typical


def inner_groups(groups: np.ndarray) -> np.ndarray:
    """Gives the groups to hold out. Where there is only one, they are stretches of it."""
    return groups if len(np.unique(groups)) > 1 else np.arange(len(groups)) * _INNER_FOLDS // len(groups)


def group_losses(shares: np.ndarray, groups: np.ndarray) -> pd.Series:
    """Adds up each sample's share of a loss by group, scaled so that the groups' mean is the whole loss."""
    by_group = pd.Series(shares, groups).dropna().groupby(level=0).sum()
    return by_group * len(by_group)


def clearly_better(losses: pd.Series, usual: pd.Series) -> bool:
    """Tests whether the groups' `losses` lie below the `usual` ones by more than the noise between groups."""
    gains = (usual - losses).dropna()
    return bool(gains.mean() > _STANDARD_ERRORS * gains.sem())


def inner_folds(y: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Deals whole groups into folds, in the order of their labels."""
    order = pd.Series(y).groupby(groups).mean().sort_values(kind="stable").index
    return order.get_indexer(groups) % _INNER_FOLDS


def calibrated(logits: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    """Finds the best factor on the logits, and gives each sample's share of the balanced log loss and it."""
    shares = np.full(len(y), np.nan)
    seen = np.isfinite(logits[np.arange(len(y)), y])
    if len(np.unique(y[seen])) < 2:
        return shares, 1.0
    margins = logits[seen] - logits[seen].max(1, keepdims=True)
    own = margins[np.arange(len(margins)), y[seen]]
    weights = 1 / np.bincount(y[seen])[y[seen]]
    spread = np.abs(margins[np.isfinite(margins)]).mean() or 1.0

    def losses(log_spread: float) -> np.ndarray:
        factor = np.exp(log_spread) / spread
        return (np.log(np.exp(factor * margins).sum(1)) - factor * own) * weights / weights.sum()

    best = scipy.optimize.minimize_scalar(
        lambda each: losses(each).sum(), bounds=np.log(_LOGIT_SPREADS), options={"xatol": 0.02}
    )
    shares[seen] = losses(best.x)
    return shares, np.exp(best.x) / spread


def _own_logits(x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Penalties × classes: the logit, without bias, that each class's fitted mean has for that class."""
    return np.where(np.isfinite(bias), -2 * (bias + x.mean(0) @ weights), 0)


def _inflation(held_out: np.ndarray, fitted: np.ndarray, y: np.ndarray, classes: int) -> np.ndarray:
    """Penalties × classes: the share of a class's own logit in the fit that its held-out samples lack.

    Both arguments are penalties × samples. LDA takes its bias from the fitted logit, which many features
    inflate, and most for a rare class. Each class's share is shrunk toward that of all classes, as far as
    the noise of its samples explains the difference.
    """
    members = np.eye(classes)[y]
    sizes, totals = members.sum(0), (fitted @ members).clip(min=_TINY)
    common = held_out.sum(1, keepdims=True) / totals.sum(1, keepdims=True)
    departures = (held_out - common * fitted) @ members / totals
    errors = held_out - (common + departures)[:, y] * fitted
    noise = (errors**2).sum(1, keepdims=True) / max(len(y) - classes, 1) * sizes / totals**2
    real = ((departures**2 - noise) @ (sizes > 0) / max((sizes > 0).sum(), 1)).clip(min=0)[:, None]
    return 1 - common - departures * real / (real + noise).clip(min=_TINY)


def _deconfounded(x: np.ndarray, confounds: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives all of `x` less its regression on the confounds within `rows`, and that regression's slopes."""
    if not confounds.size:
        return x, np.zeros((0, x.shape[1]))
    slopes = np.linalg.pinv(confounds[rows] - confounds[rows].mean(0), 1e-8) @ x[rows]
    return x - confounds @ slopes, slopes


def _fit_narrow(
    raw: np.ndarray, y: np.ndarray, classes: int, groups: np.ndarray, confounds: np.ndarray
) -> LinearFit:
    x, slopes = _deconfounded(raw, confounds, np.arange(len(y)))
    weights, bias, typical = penalty_path(x, y, classes)
    folds = inner_folds(y, groups)
    held_out = np.empty((len(PENALTIES), len(y), max(classes, 1)))
    own = np.empty((len(PENALTIES), folds.max() + 1, max(classes, 1)))
    for fold in np.unique(folds):
        # Residuals of all samples together sum to zero, which would set a fold against the others.
        inner = _deconfounded(raw, confounds, folds != fold)[0]
        inside = inner[folds != fold]
        inner_weights, inner_bias, _ = penalty_path(inside, y[folds != fold], classes, typical)
        held_out[:, folds == fold] = inner[folds == fold] @ inner_weights + inner_bias[:, None]
        own[:, fold] = _own_logits(inside, inner_weights, inner_bias)
    if classes:
        truth = y.astype(int)
        logits = held_out[:, np.arange(len(y)), truth]
        seen = np.isfinite(logits[0])
        fitted = own[:, folds[seen], truth[seen]]
        inflation = _inflation(logits[:, seen] + fitted / 2, fitted, truth[seen], classes)
        held_out += own[:, folds] * inflation[:, None] / 2
        bias = bias + _own_logits(x, weights, bias) * inflation / 2
        shares, factors = zip(*(calibrated(each, truth) for each in held_out), strict=True)
    else:
        shares, factors = tuple(np.abs(held_out[..., 0] - y) / len(y)), (1.0,) * len(PENALTIES)
    # With little evidence, the penalty stays near the middle.
    losses = np.nansum(shares, axis=1)
    losses = losses if classes else losses / (losses.min() or 1.0)  # which makes errors a log loss
    best = (losses + _PRIOR * np.log10(PENALTIES) ** 2 / effective_sample_size(groups)).argmin()
    factor, losses = factors[best], group_losses(shares[best], groups)
    weights, bias, held_out = (factor * each[best] for each in (weights, bias, held_out))
    return LinearFit(weights, bias, PENALTIES[best], losses, held_out, slopes @ weights)


def fit_linear(
    x: np.ndarray, y: np.ndarray, classes: int, groups: np.ndarray, confounds: np.ndarray | None = None
) -> LinearFit:
    """From centred features. It gives values, or the logits of classes under equal priors.

    `confounds` (samples × columns) are regressed out of the features.
    """
    problem = y, classes, inner_groups(groups), np.empty((len(x), 0)) if confounds is None else confounds
    if x.shape[1] <= len(x):
        return _fit_narrow(x.astype(float), *problem)
    # The weights lie in the span of the samples, so the search runs on their coordinates there.
    coordinates, on_features = sample_coordinates(x)
    if not coordinates.size:  # constant features
        model = _fit_narrow(np.zeros((len(x), 1)), *problem)
        return replace(model, weights=np.zeros((x.shape[1], len(model.bias))))
    model = _fit_narrow(coordinates, *problem)
    return replace(model, weights=on_features(model.weights))


# The weights with which several predictors add up, from what each predicted for groups it had not seen.

# The prior has a standard deviation of a half around the weights that it favours.
_WEIGHT_PRIOR, _DRAWS = 2.0, 200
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
    chances = odds * scipy.special.softmax(
        -effective_sample_size(labels.groups) * draws @ by_group, axis=1
    ).mean(0)
    return chances / chances.sum()


def mixing_weights(
    predictions: np.ndarray, labels: Labels, prior: np.ndarray, convex: bool = False
) -> np.ndarray:
    """From predictors × samples × outputs. With little evidence, they stay near `prior`.

    `convex` makes them add up to 1. It is for numbers, where a mixture can cancel each group's offset by
    chance, so a group then counts only once.
    """
    predictions, labels = _comparable(predictions, labels)
    if len(predictions) == 1 or len(np.unique(labels.values)) < 2:
        return prior
    evidence = len(np.unique(labels.groups)) if convex else effective_sample_size(labels.groups)
    unit, strength = _unit(predictions, labels), _WEIGHT_PRIOR / evidence

    def loss(weights: np.ndarray) -> float:
        fit = labels.losses(np.tensordot(weights, predictions, 1)).sum() / unit
        return fit + strength * ((weights - prior) ** 2).sum()

    total = [scipy.optimize.LinearConstraint(np.ones(len(prior)), 1, 1)] if convex else ()
    found = scipy.optimize.minimize(
        loss, prior, bounds=[(0, None)] * len(prior), constraints=total, tol=1e-10
    )
    return found.x
