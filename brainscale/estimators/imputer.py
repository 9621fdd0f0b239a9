"""A pretrained model's predictions of missing values, as a scikit-learn transformer."""

import os
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import TransformerMixin
from sklearn.utils import Tags

from brainscale.errors import InputError
from brainscale.estimators.arrays import ArrayEstimator, Arrays
from brainscale.inference.model_folder import Trained
from brainscale.models.masked import Masked


class Imputer(TransformerMixin, ArrayEstimator):
    """Predicts missing channels, parcels and frames from the rest of each sample.

    X is samples × units × time, cleaned as the model's own data were, with NaN for each missing value. It may
    also be a list of samples of unequal length, or have an axis of windows before the units. The result has
    the same form, as float32, and the values that were given are unchanged.

    A prediction is an expected value, so it varies less than a recorded one. Far inside a gap of all units it
    tends to zero.

    Parameters
    ----------
    model_url : str or path
        A model that was pretrained with the `masked` objective, which is the default.
    units : DataFrame, optional
        The `name`, `x`, `y` and `z` (in mm) of X's units. Unset, they are the model's own, in its order.
    repetition_time : float, optional
        Seconds per time point. Unset, the model's own.
    device : str
        Where the model runs, such as "cuda".

    Examples
    --------
    >>> X = brainscale.open_store("stores/haxby")[0].signal.astype("float32")
    >>> X[0, 5] = numpy.nan
    >>> bool(numpy.isnan(brainscale.Imputer("runs/haxby/pretrain/model").fit_transform(X)).any())
    False
    """

    def __init__(
        self,
        model_url: str | os.PathLike,
        units: pd.DataFrame | None = None,
        repetition_time: float | None = None,
        device: str = "cpu",
    ) -> None:
        self.model_url = model_url
        self.units = units
        self.repetition_time = repetition_time
        self.device = device

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.requires_fit = False
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def set_output(self, *, transform: str | None = None) -> Self:
        """Changes nothing, as no data frame has three axes, but lets a pipeline's later steps give one."""
        return self

    def _load(self) -> Trained:
        trained = Trained.load(str(self.model_url))
        if not isinstance(trained.module, Masked):
            raise InputError(
                f"{trained.url} has not learnt to predict hidden values. Name RUN/pretrain/model of a job "
                "with pretrain.objective: masked."
            )
        trained.module.to(self.device)
        return trained

    def fit(self, X: Any, y: Any = None) -> Self:
        """Loads the model. Of X it notes only the number of units and the scale. `y` is ignored."""
        self.trained_ = self._load()
        self._read(X, fits=True)
        return self

    @torch.no_grad()
    def transform(self, X: Any) -> np.ndarray | list[np.ndarray]:
        """X with its NaNs predicted: an array, or a list where the samples differ in length."""
        trained = self.trained_ if hasattr(self, "trained_") else self._load()
        assert isinstance(trained.module, Masked)
        signals = self._read(X)
        arrays = Arrays.for_model(trained, signals, self.units, self.repetition_time)
        filled = []
        for index, (signal, given) in enumerate(zip(signals, X, strict=True)):
            result = signal.copy()
            missing = np.isnan(signal[:, arrays.rows])
            if missing.any():
                batch = arrays.batch([index]).to(self.device)
                hidden = torch.from_numpy(missing)[None].to(self.device)
                predicted = trained.module.predict(batch, hidden)[0].float().cpu().numpy()
                result[:, arrays.rows] = np.where(missing, predicted, signal[:, arrays.rows])
            filled.append(result.reshape(np.shape(given)))
        return np.stack(filled) if len({each.shape for each in filled}) == 1 else filled
