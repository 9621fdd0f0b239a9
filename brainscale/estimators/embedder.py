"""A trained model's encodings as a scikit-learn transformer."""

import os
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from brainscale.errors import InputError
from brainscale.estimators.arrays import ArrayEstimator, Arrays
from brainscale.inference.adaptation import embedding_model, has_units
from brainscale.inference.model_folder import Trained
from brainscale.inference.sources import check_lengths, check_model_rates


def check_arrays(model: Trained, arrays: Arrays, embeds: bool) -> None:
    """The checks of `predict` or `embed`, but for the units."""
    names = [f"Sample {index} of X" for index in range(len(arrays))]
    check_model_rates(model, ["X"], np.array([arrays.repetition_time], float), embeds)
    check_lengths(model, names, arrays.lengths, embeds)
    windows = model.architecture.shape.windows
    if not (embeds and model.takes_any_units) and arrays.spec.shape.windows != windows:
        raise InputError(f"The model takes {windows} window(s). Give X as samples × windows × units × time.")


class Embedder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ArrayEstimator):
    """Turns samples into a trained model's encodings of the whole brain.

    X is samples × units × time, cleaned as the model's own data were. It may also be a list of samples of
    unequal length, or have an axis of windows before the units. A missing unit is NaN throughout.

    `fit` trains nothing. Only an encoder that is tied to other units than X's fits its whitening there.

    Parameters
    ----------
    model_url : str or path
        A model folder: a pretrained model, or a head.
    units : DataFrame, optional
        The `name`, `x`, `y` and `z` (in mm) of X's units. Unset, they are the model's own, in its order.
    repetition_time : float, optional
        Seconds per time point. Unset, the model's own.
    device : str
        Where the model runs, such as "cuda".
    allow_code : bool
        As for `load_model`.

    Examples
    --------
    >>> store = brainscale.open_store("stores/haxby")
    >>> X = numpy.stack([store[index].signal[0] for index in range(4)])
    >>> features = brainscale.Embedder("runs/haxby/pretrain/model").fit_transform(X)
    >>> len(features)
    4
    """

    def __init__(
        self,
        model_url: str | os.PathLike,
        units: pd.DataFrame | None = None,
        repetition_time: float | None = None,
        device: str = "cpu",
        allow_code: bool = False,
    ) -> None:
        self.model_url = model_url
        self.units = units
        self.repetition_time = repetition_time
        self.device = device
        self.allow_code = allow_code

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _arrays(self, trained: Trained, X: Any, fits: bool = False) -> Arrays:
        arrays = Arrays.for_model(trained, self._read(X, fits), self.units, self.repetition_time)
        check_arrays(trained, arrays, embeds=True)
        return arrays

    def _load(self) -> Trained:
        trained = Trained.load(str(self.model_url), self.allow_code)
        trained.module.to(self.device)
        return trained

    @torch.no_grad()
    def fit(self, X: Any, y: Any = None) -> Self:
        """Loads the model, and checks X against it. `y` is ignored."""
        trained = self._load()
        arrays = self._arrays(trained, X, fits=True)
        self.model_ = embedding_model(trained, arrays.spec, arrays.average(self.device))
        self.trained_ = trained
        self._n_features_out = self.model_.embed(arrays.batch([0]).to(self.device))[0].shape[1]
        return self

    @torch.no_grad()
    def transform(self, X: Any) -> np.ndarray:
        """Samples × features, as float32."""
        trained = self.trained_ if hasattr(self, "trained_") else self._load()
        arrays = self._arrays(trained, X)
        if hasattr(self, "model_"):
            model = self.model_
        elif has_units(trained, arrays.units) or trained.takes_any_units:
            model = embedding_model(trained, arrays.spec, arrays.average(self.device))
        else:
            raise NotFittedError("On other units than its own, this model has a whitening to fit. Call fit.")
        return torch.cat(
            [model.embed(batch)[0].float().cpu() for batch in arrays.batches(self.device)]
        ).numpy()
