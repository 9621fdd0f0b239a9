"""What a head is scored against: classical models, and its covariates alone."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import scipy  # loads a submodule when it is first used
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from brainscale.config.job import Finetune
from brainscale.data.cohorts import Cohorts, Stream
from brainscale.errors import UserError
from brainscale.evaluation.linear import (
    calibrated,
    clearly_better,
    fit_linear,
    group_losses,
    inner_folds,
    inner_groups,
    most_samples,
    subsample,
)
from brainscale.evaluation.targets import Target, label_column
from brainscale.models.architecture import InputSpec
from brainscale.models.classical import ClassicalFeatures, suitable_blocks
from brainscale.models.inputs import Average, Batch, affordable_samples
from brainscale.recordings.tables import canonical, labels, numbers

# The classical models that a head is scored against. The best in the training groups is its baseline.

# What scores.json calls each block of features. The first that suits the data is the usual choice.
_FMRI_AT_EVENTS = {
    "means": "unit means",
    "tangent": "tangent connectivity",
    "correlations": "Pearson connectivity",
    "time course": "the time course",
}
_OTHER_FMRI = {block: _FMRI_AT_EVENTS[block] for block in ("tangent", "correlations", "means")}
_SENSORS = {
    "tangent": "filter-bank tangent covariances",
    "band power": "log band power",
    "spectrum": "the log spectrum",
    "sinusoids": "canonical correlations with sinusoids",
    "time course": "the time course",
}
# Readers expect these simpler features too, wherever the finer ones suit.
_TRIED_WITH = {"correlations": "tangent", "band power": "spectrum"}
# Small regions are noisy where recordings are short, so a few large ones are tried too.
_COARSE, _COARSE_REGIONS = "coarse", 32
_TREES = "trees on the log spectrum"
# The features of any other block share one scale, in which a large variance is a sign of signal.
_STANDARDISED = ("correlations", "band power", "time course")
# More units than this are pooled before their covariance is taken.
_MOST_REGIONS, _MOST_SENSORS = 400, 128
# Feature values that are kept for other heads, and that are held at once for a prediction.
_MOST_KEPT, _MOST_AT_ONCE = 2**27, 2**23
# What Python needs to keep an array, counted as values.
_ENTRY_VALUES = 64
# Samples are read in groups of about this many values, and of at most this many samples.
_READ_VALUES, _READ_SAMPLES = 2**22, 16
# Boosting's time grows with feature values × classes. It needs this many samples of each class to be of use.
_MOST_BOOSTED, _FEWEST_BOOSTED = 2**24, 200
_BOOSTING = {"max_features": 0.1, "max_bins": 32, "early_stopping": False, "random_state": 0}

# From samples × features to samples × outputs.
Predictor = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Baseline:
    features: str  # its key among the candidates
    name: str
    penalty: float | None  # of a linear model
    losses: pd.Series  # of each held-out training group: log loss, or the absolute error
    outputs: np.ndarray  # the test samples' probabilities or values

    @property
    def loss(self) -> float:
        return float(self.losses.mean())


def _best_first(found: list[Baseline]) -> list[Baseline]:
    """Moves the best to the front. The first, the usual choice, gives way only to one that is clearly better.

    Close candidates differ by less than the noise of cross-validation, so the least loss would be a lottery.
    """
    better = [each for each in found[1:] if clearly_better(each.losses, found[0].losses)]
    best = min(better, key=lambda each: each.loss, default=found[0])
    return [best, *(each for each in found if each is not best)]


def _candidate_blocks(spec: InputSpec, store_spec: dict) -> dict[str, str]:
    """Names the blocks of features to try, with the usual choice first."""
    suitable = set(suitable_blocks(spec))
    if spec.shape.rate:
        names = _SENSORS
    elif spec.shape.at_events:
        names = _FMRI_AT_EVENTS
    else:
        names, suitable = _OTHER_FMRI, {"tangent"}
        # Cleaning leaves a whole recording no mean.
        clean = store_spec["clean"]
        if store_spec["windows"]["length"] or not (clean["detrend"] or clean["standardize"]):
            suitable.add("means")
    found = {block: name for block, name in names.items() if _TRIED_WITH.get(block, block) in suitable}
    if "correlations" in found and len(spec.units) > 2 * _COARSE_REGIONS:
        found[_COARSE] = f"tangent connectivity of {_COARSE_REGIONS} regions"
    return found or {"means": "unit means"}


def fit_trees(x: np.ndarray, y: np.ndarray, classes: int, groups: np.ndarray) -> tuple[Predictor, pd.Series]:
    """Fits gradient-boosted trees without each fold of the groups in turn. With no classes, `y` is regressed.

    Returns the mean of those models, which gives values or the logits of classes under equal priors, and each
    group's loss while it was held out.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    def fitted(rows: np.ndarray) -> Predictor:
        if not classes:
            trees = HistGradientBoostingRegressor("absolute_error", max_iter=200, **_BOOSTING)
            trees.fit(x[rows], y[rows])
            return lambda features: trees.predict(features)[:, None]
        trees = HistGradientBoostingClassifier(**_BOOSTING).fit(x[rows], y[rows])
        seen, sizes = np.unique(y[rows].astype(int), return_counts=True)

        def probabilities(features: np.ndarray) -> np.ndarray:
            # Dividing by the sizes balances the classes. Class weights would make the fit ten times slower.
            odds = np.zeros((len(features), classes))
            odds[:, seen] = trees.predict_proba(features)[:, : len(seen)] / sizes  # one class has two columns
            return odds / odds.sum(1, keepdims=True)

        return probabilities

    def outputs(models: list[Predictor], features: np.ndarray) -> np.ndarray:
        mean = np.mean([model(features) for model in models], 0)
        with np.errstate(divide="ignore"):
            return np.log(mean) if classes else mean

    groups = inner_groups(groups)
    folds = inner_folds(y, groups)
    models = [fitted(folds != fold) for fold in np.unique(folds)]
    held_out = np.empty((len(y), max(classes, 1)))
    for fold, model in enumerate(models):
        held_out[folds == fold] = outputs([model], x[folds == fold])
    if classes:
        shares, factor = calibrated(held_out, y.astype(int))
    else:
        shares, factor = np.abs(held_out[:, 0] - y) / len(y), 1.0
    return lambda features: factor * outputs(models, features), group_losses(shares, groups)


class Baselines:
    """The classical models of one fold. Its heads share the features.

    Parameters
    ----------
    data : Cohorts
        The samples.
    spec : InputSpec
        The units and the shape of the training samples.
    reference : ndarray of int
        Training samples that every head may see. The features take their statistics from them.
    """

    def __init__(self, data: Cohorts, spec: InputSpec, reference: np.ndarray) -> None:
        self._data, self._spec = data, spec
        self._names = _candidate_blocks(spec, data.spec)
        self._values = len(spec.units) * spec.shape.windows * spec.shape.longest  # in a sample
        self._reference = np.random.default_rng(0).permutation(reference)[: affordable_samples(self._values)]
        self._kept: dict[int, dict[str, np.ndarray]] = {}
        self._room = _MOST_KEPT

    def _batches(self, indices: np.ndarray) -> Iterator[Batch]:
        """Reads the samples as batches of one, so that none depends on its company."""
        size = int(np.clip(_READ_VALUES // self._values, 1, _READ_SAMPLES))
        groups = (indices[start : start + size].tolist() for start in range(0, len(indices), size))
        for samples in Stream(self._data, read_ahead=1, cache_bytes=0).read(groups):
            yield from (Batch.of([sample]) for sample in samples)

    @cached_property
    def _blocks(self) -> dict[str, tuple[ClassicalFeatures, str]]:
        """Gives the fitted features that hold each block, and its name there."""

        def mean(function: Callable[[Batch], Tensor], most: int | None) -> Tensor:
            chosen = self._reference[:most]
            values = (function(batch).double() for batch in self._batches(chosen))
            return sum(values, torch.zeros(())) / len(chosen)

        regions = _MOST_SENSORS if self._spec.shape.rate else _MOST_REGIONS
        fine = ClassicalFeatures(self._spec, regions, [name for name in self._names if name != _COARSE])
        blocks = {name: (fine, name) for name in fine.sizes}
        if _COARSE in self._names:
            blocks[_COARSE] = ClassicalFeatures(self._spec, _COARSE_REGIONS, ["tangent"]), "tangent"
        for features in {features for features, _ in blocks.values()}:
            features.fit(Average(mean, len(self._reference)))
        return blocks

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {block: features.sizes[name] for block, (features, name) in self._blocks.items()}

    def _matrix(self, block: str, indices: np.ndarray) -> np.ndarray:
        """Gives samples × the block's features. While there is room, a sample's other blocks are kept too."""
        matrix = np.empty((len(indices), self._sizes[block]), np.float32)
        is_kept = np.array([index in self._kept for index in indices])
        for row in np.flatnonzero(is_kept):
            matrix[row] = self._kept[indices[row]][block]
        for row, batch in zip(np.flatnonzero(~is_kept), self._batches(indices[~is_kept]), strict=True):
            wanted = self._blocks if self._room > 0 else {block: self._blocks[block]}
            found = {
                key: features.block(name, batch)[0].numpy().copy() for key, (features, name) in wanted.items()
            }
            matrix[row] = found[block]
            if self._room > 0:
                self._kept[indices[row]] = found
                self._room -= sum(each.size + _ENTRY_VALUES for each in found.values())
        return matrix

    def _outputs(
        self, model: Predictor, block: str, test: np.ndarray, log_priors: np.ndarray | None
    ) -> np.ndarray:
        """Gives the test samples' probabilities or, without `log_priors`, their values."""
        count = min(len(test), 1 + len(test) * self._sizes[block] // _MOST_AT_ONCE)
        outputs = np.concatenate([model(self._matrix(block, each)) for each in np.array_split(test, count)])
        return outputs if log_priors is None else scipy.special.softmax(outputs + log_priors, axis=1)

    def _linear(
        self,
        block: str,
        target: Target,
        fit: np.ndarray,
        test: np.ndarray,
        groups: np.ndarray,
        log_priors: np.ndarray | None,
    ) -> Baseline:
        classes, features = len(target.classes or []), self._names[block]
        name = f"{'shrunk LDA' if classes else 'ridge regression'} on {features}"
        fit, note = _at_most(most_samples(self._sizes[block], classes), target, fit)
        x = self._matrix(block, fit)
        centre = x.mean(0, dtype=float).astype(np.float32)
        x -= centre
        scale = np.ones_like(centre)
        if block in _STANDARDISED:
            variance = np.einsum("ij,ij->j", x, x, dtype=float) / len(x)
            scale[:] = np.where(variance > 0, np.sqrt(variance), np.inf)
            x /= scale
        model = fit_linear(x, target.values[fit], classes, groups[fit])
        outputs = self._outputs(lambda rows: model((rows - centre) / scale), block, test, log_priors)
        return Baseline(features, name + note, float(model.penalty), model.losses, outputs)

    def _trees(
        self,
        target: Target,
        fit: np.ndarray,
        test: np.ndarray,
        groups: np.ndarray,
        log_priors: np.ndarray | None,
    ) -> Baseline | None:
        """Gives None where there is no spectrum, or too few samples of it."""
        if "spectrum" not in self._names:
            return None
        classes = len(target.classes or [])
        fit, note = _at_most(_MOST_BOOSTED // (self._sizes["spectrum"] * max(classes, 1)), target, fit)
        if len(fit) < _FEWEST_BOOSTED * max(classes, 2):
            return None
        x = self._matrix("spectrum", fit)
        with threadpool_limits(1):  # on shared cores, OpenMP's threads spend far longer waiting than working
            model, losses = fit_trees(x, target.values[fit], classes, groups[fit])
            outputs = self._outputs(model, "spectrum", test, log_priors)
        return Baseline(_TREES, f"gradient-boosted {_TREES}{note}", None, losses, outputs)

    def predict(
        self, target: Target, fit: np.ndarray, test: np.ndarray, groups: np.ndarray, balanced: bool = True
    ) -> list[Baseline]:
        """Fits every baseline that suits the data, and gives them with the best first.

        Parameters
        ----------
        target : Target
            The truth of all samples. Only that of `fit` is read.
        fit, test : ndarray of int
            The samples to fit on, and those to predict.
        groups : ndarray
            Each sample's group. The choice among the baselines holds out whole groups of `fit`.
        balanced : bool
            Whether classes count as equally likely, whatever their sizes.
        """
        log_priors = None
        if target.classes:
            sizes = np.bincount(target.values[fit].astype(int), minlength=len(target.classes))
            log_priors = np.zeros(len(sizes)) if balanced else np.log(np.maximum(sizes, 1))
        problem = target, fit, test, groups, log_priors
        found = [*(self._linear(block, *problem) for block in self._sizes), self._trees(*problem)]
        return _best_first([each for each in found if each])


def _at_most(most: int, target: Target, fit: np.ndarray) -> tuple[np.ndarray, str]:
    """Gives at most this many samples, and a note for the model's name if any were left out."""
    return (subsample(target, fit, most), f" of {most} samples") if len(fit) > most else (fit, "")


# What a head's covariates alone can predict. A head that does no better may have learnt just them.

# Such columns are names even where they hold numbers.
_NAMES = re.compile(r"(^|_)(site|scanner|cent(er|re)|cohort|batch|fold)(_?(id|code|name|number))?$")
# Up to this many values, such as 0, 1, 2 and `3+`, do as well as categories.
_MOST_CODES = 5


def _holds_numbers(cells: pd.Series) -> bool:
    """Also where a stray word has made it text. As categories, its numbers would predict next to nothing."""
    if pd.api.types.is_numeric_dtype(cells):
        return True
    distinct = pd.Series(cells.dropna().unique(), dtype="str")
    found = pd.to_numeric(distinct.str.replace(",", "."), errors="coerce").astype(float)
    is_number = np.isfinite(found)
    # Text that is all numbers is codes, such as 007.
    return bool(max(_MOST_CODES, len(distinct) / 2) < is_number.sum() < len(distinct))


def read_covariates(name: str, head: Finetune, samples: pd.DataFrame) -> pd.DataFrame:
    """Numbers, or text for categories. The target itself is left out."""
    columns, key = {}, f"finetune.{name}.covariates"
    for wanted in head.covariates:
        cells = label_column(samples, wanted, key)
        if cells.isna().all():
            raise UserError(f"{key}: {cells.name} is blank throughout. Remove it.")
        if canonical(wanted) != canonical(head.target or ""):
            if _NAMES.search(canonical(wanted)) or not _holds_numbers(cells):
                columns[cells.name] = labels(cells).fillna("n/a")
            else:
                columns[cells.name] = numbers(cells.set_axis(samples.path), f"{key}, for").to_numpy()
    return pd.DataFrame(columns, index=samples.index)


def _design_matrix(covariates: pd.DataFrame, fit: np.ndarray) -> np.ndarray:
    """A column for each number and each category. A blank number gets the mean of the fitted samples."""
    numeric = covariates.select_dtypes("number")
    filled = covariates.fillna(numeric.iloc[fit].mean().fillna(0))
    return pd.get_dummies(filled).to_numpy(float)


def covariate_model(
    covariates: pd.DataFrame, target: Target, fit: np.ndarray, test: np.ndarray
) -> tuple[str, np.ndarray]:
    """The method's name, and its probabilities or values for the test samples."""
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    matrix = _design_matrix(covariates, fit)
    estimator = LogisticRegression(max_iter=1000, class_weight="balanced") if target.classes else Ridge()
    model = make_pipeline(StandardScaler(), estimator).fit(matrix[fit], target.values[fit])
    if target.classes is None:
        return "ridge regression", model.predict(matrix[test])[:, None]
    probabilities = np.zeros((len(test), len(target.classes)))
    probabilities[:, estimator.classes_.astype(int)] = model.predict_proba(matrix[test])
    return "logistic regression", probabilities
