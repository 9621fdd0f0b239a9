"""The classical model that a head is scored beside. Its settings are fixed, so it needs no validation."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import scipy  # loads a submodule when it is first used

from brainscale.evaluation.targets import Target
from brainscale.features.components import components_of, summing_matrix
from brainscale.shards.cohorts import Cohorts
from brainscale.shards.sample import Sample

_MOST_COMPONENTS = 400
# The fitted features are held in memory. Past this many values, the samples are thinned evenly.
_MOST_VALUES = 2**29
_READ_THREADS = 4
# Delta, theta, alpha, beta and gamma, in Hz.
_BAND_EDGES = (1, 4, 8, 13, 30, 45)


def _unit_means(sample: Sample) -> np.ndarray:
    return sample.signal.mean((0, 2), dtype=np.float32)


def _connectivity(store: Cohorts) -> Callable[[Sample], np.ndarray]:
    pooling = summing_matrix(components_of(store.units, _MOST_COMPONENTS))
    upper = np.triu_indices(pooling.shape[0], 1)

    def features(sample: Sample) -> np.ndarray:
        pooled = pooling @ np.concatenate(sample.signal, 1).astype(float)
        with np.errstate(invalid="ignore", divide="ignore"):  # a missing component has no connections
            return np.nan_to_num(np.corrcoef(pooled)[upper]).astype(np.float32)

    return features


def _band_power(store: Cohorts) -> Callable[[Sample], np.ndarray]:
    rate = 1 / store.recordings.repetition_time.iloc[0]

    def features(sample: Sample) -> np.ndarray:
        length = min(sample.signal.shape[-1], round(2 * rate))
        hertz, power = scipy.signal.welch(sample.signal.astype(float), rate, nperseg=length)
        bands = [
            power[..., (low <= hertz) & (hertz < high)].sum(-1).mean(0) for low, high in pairwise(_BAND_EDGES)
        ]
        return np.log(np.concatenate(bands) + np.finfo(np.float32).tiny).astype(np.float32) * np.tile(
            sample.present, len(bands)
        )

    return features


def _features(store: Cohorts) -> tuple[Callable[[Sample], np.ndarray], str]:
    if store.modality != "fmri":
        return _band_power(store), "log band power"
    if store.spec["windows"]["at"] == "events" or len(store.units) == 1:
        return _unit_means, "unit means"
    return _connectivity(store), "Pearson connectivity"


def baseline(store: Cohorts, target: Target, fit: np.ndarray, test: np.ndarray) -> tuple[str, np.ndarray]:
    """The baseline's name, and its probabilities or values for the test samples."""
    features, name = _features(store)
    width = len(features(store[fit[0]]))
    most = max(2, _MOST_VALUES // width)

    def matrix(indices: np.ndarray) -> np.ndarray:
        with ThreadPoolExecutor(_READ_THREADS) as pool:
            return np.stack(list(pool.map(lambda index: features(store[index]), indices)))

    if len(fit) > most:
        by_label = fit[np.argsort(target.values[fit], kind="stable")]
        name, fit = f"{name} of {most} samples", by_label[np.linspace(0, len(fit) - 1, most).astype(int)]
    pieces = (matrix(test[start : start + most]) for start in range(0, len(test), most))
    method, outputs = linear_model(target, fit, matrix(fit), pieces, 1000.0)
    return f"{method} on {name}", outputs


def linear_model(
    target: Target, fit: np.ndarray, features: np.ndarray, tests: Iterable[np.ndarray], ridge: float
) -> tuple[str, np.ndarray]:
    """The method's name, and its probabilities or values for the rows of `tests`."""
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    estimator = LogisticRegression(max_iter=1000, class_weight="balanced") if target.classes else Ridge(ridge)
    model = make_pipeline(StandardScaler(), estimator).fit(features, target.values[fit])
    outputs = np.concatenate(list(map(model.predict_proba if target.classes else model.predict, tests)))
    if target.classes is None:
        return "ridge regression", outputs[:, None]
    probabilities = np.zeros((len(outputs), len(target.classes)))
    probabilities[:, estimator.classes_.astype(int)] = outputs
    return "logistic regression", probabilities
