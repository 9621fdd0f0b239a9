"""What a head is scored against: classical models, and its covariates alone."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy  # loads a submodule when it is first used
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from brainscale.config.job import Finetune
from brainscale.data.cohorts import Cohorts, Stream
from brainscale.data.units import UnitSet
from brainscale.errors import UserError
from brainscale.evaluation.linear import clearly_better, fit_linear, most_samples, subsample
from brainscale.evaluation.targets import Target, label_column
from brainscale.evaluation.trees import Arrays, fit_trees, tree_outputs
from brainscale.models.architecture import InputSpec, Shape
from brainscale.models.classical import ClassicalFeatures, suitable_blocks
from brainscale.models.inputs import Average, Batch, OfSample, affordable_samples, total_of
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


@dataclass(frozen=True)
class Baseline:
    features: str  # its key among the candidates
    name: str
    penalty: float | None  # of a linear model
    losses: pd.Series  # of each held-out training group: log loss, or the absolute error
    outputs: np.ndarray  # the test samples' probabilities or values
    block: str
    arrays: Arrays  # the fitted model, for `_answers`

    @property
    def loss(self) -> float:
        return float(self.losses.mean())


def _answers(arrays: Arrays, x: np.ndarray, confounds: np.ndarray) -> np.ndarray:
    """Gives a fitted baseline's probabilities or values, from samples × features."""
    if "weights" in arrays:
        standardised = (x - arrays["centre"]) / arrays["scale"]
        outputs = standardised @ arrays["weights"] + arrays["bias"] - confounds @ arrays["slopes"]
    else:
        outputs = tree_outputs(arrays, x)
    return scipy.special.softmax(outputs + arrays["priors"], axis=1) if "priors" in arrays else outputs


class SavedBaseline:
    """What `Baselines.saved` wrote, for a model's `units`. Called on a batch, it answers as in its run."""

    def __init__(self, data: bytes, units: UnitSet) -> None:
        self._arrays = dict(np.load(io.BytesIO(data), allow_pickle=False))
        shape, regions, block = json.loads(self._arrays["about"].item())
        self._features = ClassicalFeatures(InputSpec(units, Shape(**shape)), regions, [block])
        state = {
            key: torch.from_numpy(self._arrays[f"features.{key}"]) for key in self._features.state_dict()
        }
        self._features.load_state_dict(state)

    def __call__(self, batch: Batch, confounds: np.ndarray) -> np.ndarray:
        return _answers(self._arrays, self._features(batch).numpy(), confounds)


@dataclass(frozen=True)
class _Problem:
    target: Target
    fit: np.ndarray
    test: np.ndarray
    groups: np.ndarray
    confounds: np.ndarray
    priors: dict[str, np.ndarray]  # empty for numbers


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
        self._regions = _MOST_SENSORS if spec.shape.rate else _MOST_REGIONS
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

        def mean(function: OfSample, most: int | None) -> Tensor:
            chosen = self._reference[:most]
            return total_of(map(function, self._batches(chosen))) / len(chosen)

        fine = ClassicalFeatures(self._spec, self._regions, [name for name in self._names if name != _COARSE])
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

    def _outputs(self, arrays: Arrays, block: str, problem: _Problem) -> np.ndarray:
        test = problem.test
        pieces = np.array_split(test, min(len(test), 1 + len(test) * self._sizes[block] // _MOST_AT_ONCE))
        return np.concatenate(
            [_answers(arrays, self._matrix(block, each), problem.confounds[each]) for each in pieces]
        )

    def _linear(self, block: str, problem: _Problem) -> Baseline:
        target, features = problem.target, self._names[block]
        classes = len(target.classes or [])
        name = f"{'shrunk LDA' if classes else 'ridge regression'} on {features}"
        fit, note = _at_most(most_samples(self._sizes[block], classes), target, problem.fit)
        x = self._matrix(block, fit)
        centre = x.mean(0, dtype=float).astype(np.float32)
        x -= centre
        scale = np.ones_like(centre)
        if block in _STANDARDISED:
            variance = np.einsum("ij,ij->j", x, x, dtype=float) / len(x)
            scale[:] = np.where(variance > 0, np.sqrt(variance), np.inf)
            x /= scale
        model = fit_linear(x, target.values[fit], classes, problem.groups[fit], problem.confounds[fit])
        arrays = {"centre": centre, "scale": scale, **problem.priors}
        arrays |= {"weights": model.weights, "bias": model.bias, "slopes": model.slopes}
        outputs = self._outputs(arrays, block, problem)
        return Baseline(features, name + note, float(model.penalty), model.losses, outputs, block, arrays)

    def _trees(self, problem: _Problem) -> Baseline | None:
        """Gives None where there is no spectrum, or too few samples of it."""
        # Trees would find the confounds again in what a linear regression leaves of them.
        if "spectrum" not in self._names or problem.confounds.size:
            return None
        target, classes = problem.target, len(problem.target.classes or [])
        fit, note = _at_most(
            _MOST_BOOSTED // (self._sizes["spectrum"] * max(classes, 1)), target, problem.fit
        )
        if len(fit) < _FEWEST_BOOSTED * max(classes, 2):
            return None
        x = self._matrix("spectrum", fit)
        with threadpool_limits(1):  # on shared cores, OpenMP's threads spend far longer waiting than working
            trees, losses = fit_trees(x, target.values[fit], classes, problem.groups[fit])
            arrays = {**trees, **problem.priors}
            outputs = self._outputs(arrays, "spectrum", problem)
        return Baseline(_TREES, f"gradient-boosted {_TREES}{note}", None, losses, outputs, "spectrum", arrays)

    def saved(self, baseline: Baseline) -> bytes:
        """Gives all that `SavedBaseline` needs, as a .npz file."""
        features, block = self._blocks[baseline.block]
        regions = _COARSE_REGIONS if baseline.block == _COARSE else self._regions
        state = features.state_dict()
        needed = ClassicalFeatures(self._spec, regions, [block]).state_dict()
        arrays: dict[str, Any] = {f"features.{key}": state[key].numpy() for key in needed}
        arrays["about"] = json.dumps([asdict(self._spec.shape), regions, block])
        arrays.update(baseline.arrays)
        np.savez(file := io.BytesIO(), **arrays)
        return file.getvalue()

    def predict(
        self,
        target: Target,
        fit: np.ndarray,
        test: np.ndarray,
        groups: np.ndarray,
        balanced: bool = True,
        confounds: np.ndarray | None = None,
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
        confounds : ndarray of shape (samples, columns), optional
            They are regressed out of the features.
        """
        priors = {}
        if target.classes:
            sizes = np.bincount(target.values[fit].astype(int), minlength=len(target.classes))
            priors["priors"] = np.zeros(len(sizes)) if balanced else np.log(np.maximum(sizes, 1))
        confounds = np.empty((len(target.values), 0)) if confounds is None else confounds
        problem = _Problem(target, fit, test, groups, confounds, priors)
        found = [*(self._linear(block, problem) for block in self._sizes), self._trees(problem)]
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


def read_covariates(
    name: str, head: Finetune, samples: pd.DataFrame, kind: str = "covariates"
) -> pd.DataFrame:
    """Reads the head's covariates or confounds: numbers, or text for categories. The target is left out."""
    columns, key = {}, f"finetune.{name}.{kind}"
    for wanted in getattr(head, kind):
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
