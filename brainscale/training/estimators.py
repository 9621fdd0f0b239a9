"""The scikit-learn estimators that train a head on arrays, without Ray or DeepSpeed."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import scipy  # loads a submodule when it is first used
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import pairwise_distances_argmin
from sklearn.metrics.pairwise import cosine_distances
from sklearn.preprocessing import normalize
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import assert_all_finite, check_is_fitted
from torch import Tensor, nn

from brainscale.config.compute import Compute
from brainscale.config.job import Finetune, Job
from brainscale.config.loading import validate
from brainscale.config.model import BrainMambaConfig, ModelConfig, validate_model
from brainscale.config.spec import Spec
from brainscale.data.cohorts import Cohorts, Kind, Stream
from brainscale.data.store import Sample
from brainscale.errors import InputError
from brainscale.evaluation.targets import Target
from brainscale.evaluation.tasks import task_class
from brainscale.inference.data_source import batch_size
from brainscale.inference.estimators import ArrayEstimator, Arrays, check_arrays
from brainscale.inference.model_config import check_rates
from brainscale.inference.model_folder import Description, Trained, described
from brainscale.inference.provenance import Provenance
from brainscale.inference.transfer import check_other_units, has_units
from brainscale.models.blocks import fixed_weights
from brainscale.models.brainmamba import BrainMamba
from brainscale.models.encoder import Amount
from brainscale.models.inputs import Features
from brainscale.recordings.formats import Units
from brainscale.training.defaults import head_defaults
from brainscale.training.fitting import FeatureCache, fit_head, initial_head
from brainscale.training.loader import Layout, Loader, Passes
from brainscale.training.loop import Criterion, train
from brainscale.training.optimizer import parameter_groups
from brainscale.training.ranks import Ranks
from brainscale.training.run_folder import Line
from brainscale.training.stages import StagePlan, head_architecture, head_config, head_plan

# Groups for samples that come without any, as they do from `cross_val_score`.
#
# A head that validates on people whom it has trained on learns to recognise them, and becomes sure of labels
# that it cannot predict. People are recognised by the very features that are clustered here.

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


# Runs the jobs' fine-tuning routine on arrays in the calling process, without DeepSpeed or checkpoints.

# The default encoder finds its units' weights for each micro-batch, so one of fewer frames saves little.
_FEWEST_FRAMES = 128


class ArrayCohort(Cohorts):
    """Samples in memory, in place of a store. `spec` says how they are taken to have been made."""

    def __init__(self, arrays: Arrays, spec: dict[str, Any]) -> None:
        self._arrays, keys = arrays, [sample.key for sample in arrays.samples]
        self.spec, self.modality, self.units = spec, arrays.units.modality, arrays.units.table
        self.kinds = [Kind("X", spec, arrays.units, arrays.spec.shape.rate, [0])]
        self.kind_numbers = self.blocks = self.stored_bytes = np.zeros(len(arrays), int)
        self.samples = pd.DataFrame({"subject": keys, "key": keys, "length": arrays.lengths})
        self._seconds = np.full(len(arrays), arrays.repetition_time, float)

    def __getitem__(self, index: int) -> Sample:
        return self._arrays.samples[index]

    def bundles(self, indices: Iterable[int]) -> list[list[int]]:
        return [list(indices)]

    def read_bundle(self, bundle: list[int]) -> list[Sample]:
        return [self[index] for index in bundle]


class _OneRank(Ranks):
    def sum(self, values: Tensor) -> Tensor:
        return values.detach().to(self.device)

    def concatenate(self, values: Tensor) -> Tensor:
        return values.detach()

    def exchange(self, value: Any, background: bool = False) -> list[Any]:
        return [value]


class _PlainEngine:
    """Does with torch's own AdamW what DeepSpeed does for a job."""

    def __init__(self, model: nn.Module, plan: StagePlan, layout: Layout, ranks: Ranks) -> None:
        self.model, self.ranks = model, ranks
        self._clip, self._accumulation, self._passes = plan.config.clip, layout.accumulation, 0
        self._optimizer = torch.optim.AdamW(parameter_groups(model, plan.config), fused=True)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def set_learning_rate(self, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["lr_factor"]

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        self._passes += 1
        if self._passes % self._accumulation == 0:
            self._norm = nn.utils.clip_grad_norm_(self.model.parameters(), self._clip)
            self._optimizer.step()
            self._optimizer.zero_grad()

    def gradient_norm(self) -> float:
        return float(self._norm)


@dataclass
class LocalTrainer:
    """A `HeadTrainer`, and the loop's monitor too, which keeps the losses of the last training."""

    device: torch.device
    seed: int
    encodings_bytes: int = Compute().encodings_mb * 2**20
    losses: list[float] = field(default_factory=list)

    def building(self) -> AbstractContextManager[None]:
        return nullcontext()

    def passes(self, data: Cohorts) -> Passes:
        return Passes(
            data, Stream(data, 0, 0), _OneRank(0, 1, self.device, None, None), self.seed, bf16=False
        )

    def loader(
        self, plan: StagePlan, model: Any, criterion: Any, features: dict[int, Features] | None
    ) -> Loader:
        size, passes = plan.config.samples_per_step, self.passes(plan.data)
        shape, largest = plan.specs[0].shape, batch_size(plan.specs[0], size)
        if isinstance(model.encoder, BrainMamba):
            largest = max(largest, _FEWEST_FRAMES // (shape.windows * shape.longest))
        layout = Layout.of(size, 1, largest)
        return Loader(plan.data, passes.stream, layout, passes.ranks, self.seed, plan.task, features)

    @contextmanager
    def trained(
        self, plan: StagePlan, model: Any, criterion: Criterion, loader: Loader
    ) -> Iterator[_PlainEngine]:
        engine, self.losses = _PlainEngine(model, plan, loader.layout, loader.ranks), []
        # The last epoch is kept, and nobody would read the others' scores.
        plan = replace(plan, parts=plan.parts | {"validation": np.arange(0)})
        # The loop seeds torch's generator, which here is the user's.
        with torch.enable_grad(), torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            train(plan, criterion, loader, engine, None, self, plan.name, range(1, plan.steps + 1))
        model.eval()
        yield engine

    def report(self, stage: str, steps: int, line: Line) -> None:
        self.losses.append(line["loss"])

    def stop_requested(self) -> bool:
        return False


# Heads as scikit-learn's classifier and regressor.

_PARAMETERS = """

    X is samples × units × time, cleaned as a store's samples are: for fMRI, each unit standardised over its
    recording. It may also be a list of samples of unequal length, or have an axis of windows before the
    units. A missing unit is NaN throughout.

    The last epoch is kept. By default, about a sixth of X is held out from the network, to weigh it against
    the linear members. On a small X, the network then trains anew on all of it. `groups` in `fit` keeps a
    subject's samples on one side. Without it, samples that look alike stay together, as one person's do.

    Parameters
    ----------
    init : str or path, optional
        A model folder to start from. Unset, the head trains from scratch. Arrays say nothing of whose they
        are, so it is for you to test on people whom that model has not seen.
    preset : str
        The size of a model from scratch, as a job's `model.preset`.
    epochs, batch_size, lr, mode : optional
        As the keys of a job's head. Unset, they are what a job would choose.
    units : DataFrame, optional
        The `name`, `x`, `y` and `z` (in mm) of X's units. Unset, they are those of `init`, or have no place.
    repetition_time : float, optional
        Seconds per time point. Unset, that of `init`. From scratch, over 20 Hz is taken for EEG or MEG.
    model, head : dict, optional
        Any other keys of a job's `model` and of its head, such as `{"linear_path": False}`.
    random_state : int, RandomState or None
        Decides the initial weights and the order of the samples.
    device : str
        Where the model runs, such as "cuda".
    allow_code : bool
        As for `load_model`.

    Attributes
    ----------
    model_ : torch.nn.Module
        The trained head, as `load_model` gives one.
    loss_curve_ : list of float
        The training loss of each step.
    n_features_in_ : int
        The number of units.
    amplitude_ : float
        The median root mean square of the training samples. X on another scale is refused.
"""


def _series_spec(arrays: Arrays) -> dict[str, Any]:
    """What a model from scratch expects: time series, cleaned by the defaults."""
    shape = arrays.spec.shape
    spec = _default_spec().model_dump(mode="json")
    return {key: spec[key] for key in ("clean", "graph", "float16")} | {
        "modality": arrays.units.modality,
        "family": "series" if arrays.units.modality == "fmri" else "sensors",
        "space": None,
        "windows": spec["windows"] | {"per_sample": shape.windows},
        "source": {"recordings": "**/*.npy" if arrays.units.modality == "fmri" else "**/*.edf"},
        "lengths": [None],
        "units": [],
    }


def _default_spec() -> Spec:
    return Spec.model_validate({"store": "none", "source": {"root": "none", "recordings": "none"}})


class _HeadEstimator(ArrayEstimator):
    _task: str
    # With scikit-learn's metadata routing, `fit` gets the groups without a call of `set_fit_request`.
    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self,
        init: str | os.PathLike | None = None,
        preset: str = BrainMambaConfig().preset,
        epochs: int | None = None,
        *,
        batch_size: int | None = None,
        lr: float | None = None,
        mode: str | None = None,
        units: pd.DataFrame | None = None,
        repetition_time: float | None = None,
        model: dict[str, Any] | None = None,
        head: dict[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        device: str = "cpu",
        allow_code: bool = False,
    ) -> None:
        self.init = init
        self.preset = preset
        self.epochs = epochs
        self.batch_size = batch_size
        self.lr = lr
        self.mode = mode
        self.units = units
        self.repetition_time = repetition_time
        self.model = model
        self.head = head
        self.random_state = random_state
        self.device = device
        self.allow_code = allow_code

    def _settings(
        self, arrays: Arrays, target: Target, start: Trained | None
    ) -> tuple[ModelConfig, Finetune]:
        """Those of a job with this one head."""
        given = {"epochs": self.epochs, "batch_size": self.batch_size, "lr": self.lr, "mode": self.mode}
        head = (self.head or {}) | {key: value for key, value in given.items() if value is not None}
        if unusable := head.keys() & {
            "where",
            "merge",
            "labels",
            "covariates",
            "confounds",
            "permutations",
            "controls",
            "patience",
            "context",
        }:
            raise InputError(f"head: {min(unusable)} needs the tables and the split of a job. Remove it.")
        if self.init and (fixed := (self.model or {}).keys() - ModelConfig.head_keys):
            raise InputError(f"model: {min(fixed)} belongs to the encoder, which init decides. Remove it.")
        head |= {"task": self._task, "target": "y", "init": str(self.init or "scratch")}
        values = {"data": "none", "output": "none", "split": None, "finetune": {"head": head}}
        job = validate(
            Job, values | {"model": {"preset": self.preset} | (self.model or {})}, type(self).__name__
        )
        if job.finetune["head"].is_external:
            raise InputError("head: another library's model trains in a job. Remove model.")
        model = start.architecture.config if start else job.model
        task = task_class(self._task)("head", job.head("head"), target)
        counts, are_trials = (len(arrays), int(arrays.lengths.sum())), arrays.spec.shape.is_fmri_trial
        defaults = head_defaults(
            model, task, Amount(*counts, arrays.units.modality, are_fmri_trials=are_trials)
        )
        unset = {key: value for key, value in defaults.items() if head.get(key) is None}
        return job.model, task.head.model_copy(update=unset)

    def _training_arrays(self, X: Any, start: Trained | None) -> Arrays:
        signals = self._read(X, fits=True)
        if start is None:
            model = validate_model({"preset": self.preset} | (self.model or {}), type(self).__name__)
            neighbours = _default_spec().graph.neighbours * model.reads_graphs
            return Arrays.alone(signals, self.units, self.repetition_time, neighbours)
        arrays = Arrays.for_model(start, signals, self.units, self.repetition_time)
        if start.module.encoder is None or not has_units(start, arrays.units):
            check_other_units(start, arrays.units)
        if not start.takes_any_units:
            check_rates(start.config, start.url, ["X"], np.array([arrays.repetition_time], float))
        return arrays

    def _fit(self, X: Any, target: Target, groups: Any) -> Self:
        start = Trained.load(str(self.init), self.allow_code) if self.init else None
        arrays = self._training_arrays(X, start)
        check_consistent_length(arrays.samples, target.values, groups)
        if groups is None:
            groups = similar_groups([sample.signal for sample in arrays.samples], target)
        groups = pd.factorize(column_or_1d(groups))[0]
        model_settings, head = self._settings(arrays, target, start)
        task = task_class(self._task)("head", head, target)
        shape = arrays.spec.shape
        config = head_config(model_settings, start.config if start else None, shape)
        seed = int(check_random_state(self.random_state).randint(2**31))

        on_its_units = start is not None and has_units(start, arrays.units)
        units = start.units if start and on_its_units else Units(arrays.units.table, arrays.units.modality)
        spec = _series_spec(arrays)
        if start:  # X is cleaned as that model's data were, and on its units is read as they were too
            theirs = dict(start.config["spec"])
            kept = theirs if on_its_units else ("clean", "graph", "float16")
            spec |= {key: theirs[key] for key in kept} | {"lengths": [None]}
            spec["windows"] = spec["windows"] | {"per_sample": shape.windows}
        data, trainer = ArrayCohort(arrays, spec), LocalTrainer(torch.device(self.device), seed)
        parts = {"train": np.arange(len(arrays)), "validation": np.arange(0)}
        plan = head_plan(
            "The head", task, head_architecture(task, config, arrays.spec), data, parts, groups, (seed, seed)
        )
        initial = initial_head(trainer, plan, start)
        with fit_head(trainer, plan, *initial, lambda: start, groups, FeatureCache()) as fitted:
            assert fitted is not None
        module, architecture, self.loss_curve_ = fitted.model, fitted.model.architecture, trainer.losses
        about: Any = {  # a config without the keys that writing a folder adds
            "spec": spec,
            "settings": {"seed": seed, "finetune": {"head": head.settings()}},
            "repetition_time": arrays.repetition_time and [arrays.repetition_time] * 2,
            "amplitude": self.amplitude_,
            "classes": target.classes,
            "positive": target.positive,
            "level": "sample",
            "names": [],
            "selected_by": [],
        }
        earlier = start.seen.without_ids() if start else Provenance()
        seen = Provenance(earlier.recordings, unlisted=earlier.unlisted | {""}, sizes=earlier.sizes)
        self.model_ = described(module, Description(architecture, units, (), seen, about))
        self.trained_ = Trained(type(self).__name__, about, architecture, units, module)
        return self

    @torch.no_grad()
    @fixed_weights()
    def _outputs(self, X: Any) -> torch.Tensor:
        check_is_fitted(self, "trained_")
        arrays = Arrays.for_model(self.trained_, self._read(X), self.units, self.repetition_time)
        check_arrays(self.trained_, arrays, embeds=False)
        return torch.cat([self.model_(batch).double().cpu() for batch in arrays.batches(self.device)])


class Classifier(ClassifierMixin, _HeadEstimator):
    __doc__ = f"""Trains a head to tell classes apart. Each counts equally, however rare.{_PARAMETERS}\
    classes_ : ndarray of shape (classes,)
        In sorted order.

    Examples
    --------
    >>> X = numpy.random.default_rng(0).standard_normal((12, 6, 20))
    >>> classifier = brainscale.Classifier(preset="tiny", epochs=2).fit(X, ["rest", "task"] * 6)
    >>> classifier.predict_proba(X).shape
    (12, 2)
    """
    _task = "classification"

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Trains the head, and returns the estimator.

        Parameters
        ----------
        X : array-like of shape (samples, units, time)
            The cleaned signal.
        y : array-like of shape (samples,)
            Each sample's class.
        groups : array-like of shape (samples,), optional
            Such as subjects. The head holds out whole groups to weigh its members.
        """
        labels = column_or_1d(y, warn=True)
        if pd.isna(labels).any():
            raise InputError("y has missing labels. Leave those samples out.")
        check_classification_targets(labels)
        classes, codes = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise InputError("y has one class, and a classifier needs two or more.")
        positive = 1 if len(classes) == 2 else None
        self._fit(X, Target(codes.astype(float), list(map(str, classes)), "sample", positive), groups)
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Gives samples × classes probabilities for `X`, in the order of `classes_`."""
        return self._outputs(X).softmax(1).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """Gives the most probable class of each sample of `X`."""
        chosen = self.predict_proba(X).argmax(1)
        return self.classes_[chosen]


class Regressor(RegressorMixin, _HeadEstimator):
    __doc__ = f"""Trains a head to predict a number, which it scales on the training samples.{_PARAMETERS}
    Examples
    --------
    >>> X = numpy.random.default_rng(0).standard_normal((12, 6, 20))
    >>> brainscale.Regressor(preset="tiny", epochs=2).fit(X, numpy.arange(12)).predict(X).shape
    (12,)
    """
    _task = "regression"

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Trains the head, and returns the estimator.

        Parameters
        ----------
        X : array-like of shape (samples, units, time)
            The cleaned signal.
        y : array-like of shape (samples,)
            Each sample's value.
        groups : array-like of shape (samples,), optional
            Such as subjects. The head holds out whole groups to weigh its members.
        """
        values = column_or_1d(y, dtype=float, warn=True)
        assert_all_finite(values, input_name="y")
        if len(np.unique(values)) < 2:
            raise InputError(f"y has one value in {len(values)} sample(s), so there is nothing to learn.")
        return self._fit(X, Target(values, None, "sample"), groups)

    def predict(self, X: Any) -> np.ndarray:
        """Gives a value for each sample of `X`, on the scale of the training values."""
        return self._outputs(X)[:, 0].numpy()
