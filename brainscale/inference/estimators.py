"""The scikit-learn estimators that apply a trained model to arrays, without Ray or DeepSpeed."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from brainscale.data.cohorts import RATE_TOLERANCE
from brainscale.data.graphs import nearest_neighbours
from brainscale.data.store import Sample
from brainscale.data.units import UnitSet, complete_systems
from brainscale.errors import InputError
from brainscale.inference.data_source import (
    amplitudes,
    batch_size,
    check_amplitudes,
    check_lengths,
    check_model_rates,
    sample_average,
)
from brainscale.inference.model_config import spelled_rates
from brainscale.inference.model_folder import Trained
from brainscale.inference.raw import rows_by_name
from brainscale.inference.transfer import embedding_model, has_units
from brainscale.models.architecture import InputSpec, Shape
from brainscale.models.blocks import fixed_weights
from brainscale.models.inputs import Average, Batch
from brainscale.models.masked import Masked
from brainscale.models.objective import Objective
from brainscale.recordings.formats import AXES, unit_table

# From the arrays that a user gives an estimator to samples and batches.

# No fMRI is sampled faster than this many seconds per time point.
_FASTEST_FMRI = 0.05
_RESCALE = "Give it in the same physical unit, and standardise it if they were."


class ArrayEstimator(BaseEstimator):
    """An estimator whose X is samples × units × time. Its features, to scikit-learn, are the units."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags

    def _read(self, X: Any, fits: bool = False) -> list[np.ndarray]:
        """Gives the samples of X. `fit` notes their number of units and scale, which later X must have."""
        signals = read_signals(X, self.__sklearn_tags__().input_tags.allow_nan)
        validate_data(self, signals[0][0].T, reset=fits, skip_check_array=True)
        found = amplitudes(signals)
        if fits:
            self.amplitude_ = float(pd.Series(found).median())
        if hasattr(self, "amplitude_"):
            check_amplitudes(found, self.amplitude_, "X", _RESCALE)
        return signals


def read_signals(X: Any, allow_gaps: bool) -> list[np.ndarray]:
    """Windows × units × time for each sample. NaN marks a missing unit or, with `allow_gaps`, any value."""
    signals = [np.asarray(sample, np.float32) for sample in X]
    if not signals or any(signal.ndim not in (2, 3) or not signal.size for signal in signals):
        shape = f"{len(signals)} sample(s) of shape {signals[0].shape}" if signals else "no samples"
        raise InputError(f"X must be samples × units × time, and has {shape}.")
    signals = [signal.reshape(-1, *signal.shape[-2:]) for signal in signals]
    for index, signal in enumerate(signals):
        if signal.shape[:2] != signals[0].shape[:2]:
            raise InputError(f"Samples 0 and {index} of X differ in their units or windows. Only time may.")
        if np.isfinite(signal).all():
            continue
        unknown = np.isnan(signal)
        if np.isinf(signal).any() or not (allow_gaps or (unknown.any((0, 2)) == unknown.all((0, 2))).all()):
            raise InputError(
                f"Sample {index} of X has gaps or infinite values. Only a whole unit may be NaN. "
                "brainscale.Imputer fills gaps."
            )
    return signals


def read_units(units: Any, modality: str) -> UnitSet:
    """From a table of name and, where they are known, x, y, z, system and type."""
    given = pd.DataFrame(units).reset_index(drop=True)
    if "name" not in given or given.name.isna().any() or given.name.duplicated().any():
        raise InputError("units must be a table with a column `name`, which differs for each unit.")
    table = unit_table(given.name.astype("str"), given.reindex(columns=AXES).to_numpy(float))
    systems = given.system.astype("str") if "system" in given else table.system
    table["system"] = complete_systems(table, systems)
    if modality != "fmri":
        table["type"] = given.type.astype("str") if "type" in given else modality
    return UnitSet(table, modality)


def _trained_amplitude(model: Trained, units: UnitSet) -> float | None:
    """Gives the rough root mean square of a model's training data, where its folder shows it."""
    if "amplitude" in model.config:
        return model.config["amplitude"]
    if model.module.encoder and (known := model.module.encoder.amplitude(units)):
        return known
    return 1.0 if model.config["spec"]["clean"]["standardize"] else None


def _own_repetition_time(model: Trained, has_its_units: bool) -> float | None:
    """Gives the rate of arrays that are like the model's own, and refuses where that names no one rate."""
    if model.config["repetition_time"] is None:
        return None
    shortest, longest = model.config["repetition_time"]
    if longest > RATE_TOLERANCE * shortest or not has_its_units:
        raise InputError(
            f"The model at {model.url} saw {spelled_rates(model.config)}, which does not tell the rate of "
            "these arrays. Give repetition_time, in seconds."
        )
    return model.architecture.shape.repetition_time or shortest


@dataclass(frozen=True)
class Arrays:
    """Samples in memory, with what a store would know of them."""

    samples: list[Sample]  # with zeros in place of NaN
    units: UnitSet
    repetition_time: float | None
    # For each of `units`, its row in the user's arrays. They differ for a model's units in another order.
    rows: np.ndarray

    @classmethod
    def of(
        cls,
        signals: list[np.ndarray],
        units: UnitSet,
        repetition_time: float | None,
        neighbours: int,
        rows: np.ndarray | None = None,
    ) -> "Arrays":
        if signals[0].shape[1] != len(units):
            raise InputError(
                f"X has {signals[0].shape[1]} units, and there should be {len(units)}. Give X as samples × "
                "units × time, and describe other units than the model's with units=."
            )
        if repetition_time is not None and not 0 < repetition_time < np.inf:
            raise InputError(f"repetition_time is {repetition_time}. Give the seconds per time point.")
        samples = []
        for index, given in enumerate(signals):
            signal = given if rows is None else given[:, rows]
            signal = np.nan_to_num(signal) if np.isnan(signal).any() else signal
            present = np.einsum("wut->u", signal != 0)  # `any` is slow along a short axis
            if not present.any():
                raise InputError(f"Sample {index} of X has no signal in any unit. Leave it out.")
            graphs = np.stack([nearest_neighbours(window, neighbours) for window in signal])
            samples.append(Sample(str(index), signal, graphs, present))
        return cls(samples, units, repetition_time, np.arange(len(units)) if rows is None else rows)

    @classmethod
    def for_model(
        cls,
        model: Trained,
        signals: list[np.ndarray],
        units: Any = None,
        repetition_time: float | None = None,
    ) -> "Arrays":
        """Unset, the units and the rate are the model's own. Its own units are put into its own order."""
        own, rows = model.unit_set, None
        if units is not None:
            given = read_units(units, own.modality)
            found = rows_by_name(own.table, given.table)
            moved = np.abs(given.positions[found] - own.positions) > 1
            is_own = len(given) == len(own) and (found >= 0).all()
            # Sensors are where each head put them.
            if is_own and (own.modality != "fmri" or not moved.any()):
                rows = found
            else:
                own = given
        if repetition_time is None:
            repetition_time = _own_repetition_time(model, has_its_units=units is None or rows is not None)
        neighbours = model.config["spec"]["graph"]["neighbours"] * model.architecture.reads_graphs
        if expected := _trained_amplitude(model, own):
            check_amplitudes(amplitudes(signals), expected, "X", _RESCALE)
        return cls.of(signals, own, repetition_time, neighbours, rows)

    @classmethod
    def alone(cls, signals: list[np.ndarray], units: Any, repetition_time: float | None, k: int) -> "Arrays":
        """With no model to go by, units are numbered, and a rate beyond any fMRI's is taken for EEG."""
        modality = "eeg" if repetition_time and repetition_time < _FASTEST_FMRI else "fmri"
        numbered = {"name": np.arange(1, signals[0].shape[1] + 1)}
        return cls.of(signals, read_units(numbered if units is None else units, modality), repetition_time, k)

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def lengths(self) -> np.ndarray:
        return np.array([sample.signal.shape[-1] for sample in self.samples])

    @property
    def spec(self) -> InputSpec:
        windows, _, neighbours = self.samples[0].neighbours.shape
        seconds, lengths = self.repetition_time, self.lengths
        rate = 1 / seconds if seconds and self.units.modality != "fmri" else None
        shortest, longest = int(lengths.min()), int(lengths.max())
        # Samples of one length may be trials. If they are not, their time course gets no weight.
        at_events, channels = shortest == longest, len(self.units) if rate else None
        shape = Shape(windows, shortest, longest, rate, seconds, neighbours, at_events, channels)
        return InputSpec(self.units, shape)

    def batch(self, indices: Sequence[int] | np.ndarray, seeds: tuple[int, ...] | None = None) -> Batch:
        seconds = np.nan if self.repetition_time is None else self.repetition_time
        return Batch.of([self.samples[index] for index in indices], seeds, seconds, self.units)

    def batches(self, device: torch.device | str) -> Iterator[Batch]:
        """All samples in order, as many at a time as take little memory."""
        size = batch_size(self.spec)
        for start in range(0, len(self), size):
            yield self.batch(range(start, min(start + size, len(self)))).to(device)

    def average(self, device: torch.device | str, seed: int = 0) -> Average:
        return sample_average(len(self), lambda indices: (self.batch([i]).to(device) for i in indices), seed)


# A trained model's encodings as a scikit-learn transformer.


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
        """Loads the model, checks `X` against it, and returns the estimator. `y` is ignored."""
        trained = self._load()
        arrays = self._arrays(trained, X, fits=True)
        self.model_ = embedding_model(trained, arrays.spec, arrays.average(self.device))
        self.trained_ = trained
        self._n_features_out = self.model_.embed(arrays.batch([0]).to(self.device))[0].shape[1]
        return self

    @torch.no_grad()
    @fixed_weights()
    def transform(self, X: Any) -> np.ndarray:
        """Gives the encodings of `X`, as samples × features in float32."""
        trained = self.trained_ if hasattr(self, "trained_") else self._load()
        arrays = self._arrays(trained, X)
        if hasattr(self, "model_"):
            model = self.model_
        elif has_units(trained, arrays.units) or trained.takes_any_units:
            model = embedding_model(trained, arrays.spec, arrays.average(self.device))
        else:
            raise NotFittedError("On other units than its own, this model has a whitening to fit. Call fit.")
        encode = model if isinstance(model, Objective) else lambda batch: model.embed(batch)[0]
        return torch.cat([encode(batch).float().cpu() for batch in arrays.batches(self.device)]).numpy()


# A pretrained model's predictions of missing values, as a scikit-learn transformer.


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
        """Ignores `transform`, as no data frame has three axes, but lets a pipeline's later steps take it."""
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
        """Loads the model, notes the units and scale of `X`, and returns the estimator. `y` is ignored."""
        self.trained_ = self._load()
        self._read(X, fits=True)
        return self

    @torch.no_grad()
    @fixed_weights()
    def transform(self, X: Any) -> np.ndarray | list[np.ndarray]:
        """Gives `X` with its NaNs predicted: an array, or a list where the samples differ in length."""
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
