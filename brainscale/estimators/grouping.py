"""Groups for samples that come without any, as they do from `cross_val_score`.

A head that validates on people whom it has trained on learns to recognise them, and becomes sure of labels
that it cannot predict. People are recognised by the very features that are clustered here.
"""

from collections.abc import Sequence

import numpy as np
import scipy  # loads a submodule when it is first used
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import pairwise_distances_argmin
from sklearn.metrics.pairwise import cosine_distances
from sklearn.preprocessing import normalize

from brainscale.evaluation.targets import Target

_MOST_UNITS, _MOST_CLUSTERED = 48, 4096
# Of the covariance, as a share of the mean variance.
_RIDGE = 0.01
# Groups merge while their mean cosine is above this many standard deviations of all pairs' cosines. It is
# low, because to join two people costs little, and to part one is the leak.
_LEAST_SIMILARITY = 0.5


def _fingerprint(signal: np.ndarray) -> np.ndarray:
    """Gives some units' means, and the matrix logarithm of their covariance."""
    chosen = np.linspace(0, signal.shape[1] - 1, min(signal.shape[1], _MOST_UNITS)).astype(int)
    series = np.hstack(list(signal[:, chosen]), dtype=float)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(series, bias=True)))
    power = variances.mean() or 1.0
    logarithm = (axes * np.log(variances + _RIDGE * power)) @ axes.T
    return np.r_[series.mean(1) / np.sqrt(power), logarithm[np.triu_indices(len(chosen))]]


def similar_groups(signals: Sequence[np.ndarray], target: Target) -> np.ndarray:
    """Numbers the groups of samples that are more alike than their labels explain.

    Parameters
    ----------
    signals : sequence of ndarray
        Windows × units × time, for each sample.
    target : Target
        Their labels, whose effect is removed first, so that no class becomes a group.
    """
    labels = target.values
    design = np.eye(len(target.classes))[labels.astype(int)] if target.classes else np.vander(labels, 2)
    features = np.stack([_fingerprint(signal) for signal in signals])
    features = normalize(features - design @ np.linalg.lstsq(design, features)[0])
    clustered = features[np.random.default_rng(0).permutation(len(features))[:_MOST_CLUSTERED]]
    distances = cosine_distances(clustered)
    spread = scipy.stats.median_abs_deviation(distances, axis=None, scale="normal")
    clustering = AgglomerativeClustering(
        None, metric="precomputed", linkage="average", distance_threshold=1 - _LEAST_SIMILARITY * spread
    )
    return clustering.fit_predict(distances)[pairwise_distances_argmin(features, clustered)]
