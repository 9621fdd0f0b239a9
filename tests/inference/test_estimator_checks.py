"""scikit-learn's own checks. They give only matrices, so each cell becomes the level of a unit's series."""

import numpy as np
import pytest
from sklearn.utils import check_array
from sklearn.utils.estimator_checks import estimator_checks_generator

import brainscale

UNITS = 13  # of the reference model
# These fit several times, or on hundreds of samples.
SLOW = (
    "_train",
    "_classes",
    "_dtypes",
    "_not_an_array",
    "_idempotent",
    "_contiguous",
    "_consistency",
    "_int",
)
# A whole unit may be NaN; float32 rounds by the batch; and only NumPy's arrays are taken.
UNSUITED = ("_nan_inf", "_subset_invariance", "_array_api")


class OnMatrices:
    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = True
        return tags

    def series(self, X):
        X = check_array(X, ensure_all_finite=False)
        if hasattr(self, "model_url"):
            X = np.tanh(X[:, np.arange(UNITS) % X.shape[1]])
        return X[..., None] + np.random.default_rng(0).standard_normal((X.shape[1], 20))

    def _read(self, X, fits=False):
        return super()._read(X if np.asarray(X).ndim == 3 else self.series(X), fits)


class Classifier(OnMatrices, brainscale.Classifier): ...


class Regressor(OnMatrices, brainscale.Regressor): ...


class Embedder(OnMatrices, brainscale.Embedder): ...


class Imputer(OnMatrices, brainscale.Imputer):
    def transform(self, X):
        return super().transform(self.series(X))[..., 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", [Classifier, Regressor, Embedder, Imputer])
def test_an_estimator_passes_scikit_learns_checks(kind, reference):
    if kind in (Embedder, Imputer):  # whose model sets the number of features
        estimator, left_out = kind(str(reference / "pretrain/model")), (*UNSUITED, "_n_features_in")
    else:
        estimator, left_out = kind(preset="tiny", epochs=1, batch_size=64), UNSUITED + SLOW
    ran = 0
    for each, check in estimator_checks_generator(estimator):
        if not any(part in check.func.__name__ for part in left_out):
            check(each)
            ran += 1
    assert ran > 25
