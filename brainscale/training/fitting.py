"""Fitting a head's members, and weighing them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from brainscale.data.cohorts import Cohorts, same_cleaning
from brainscale.evaluation.confounds import BeyondConfounds, design_matrix, output_slopes
from brainscale.evaluation.linear import (
    UNSEEN_LOGIT,
    Labels,
    LinearFit,
    chances_to_be_best,
    clearly_better,
    fit_bytes,
    fit_linear,
    mixing_weights,
    most_samples,
    subsample,
)
from brainscale.evaluation.targets import Target
from brainscale.evaluation.tasks import Task
from brainscale.inference.data_source import batch_size
from brainscale.inference.model_folder import Trained
from brainscale.inference.transfer import load_pretrained
from brainscale.models.architecture import NETWORK
from brainscale.models.building import build_model
from brainscale.models.classical import FINE_BLOCKS
from brainscale.models.encoder import Transfer
from brainscale.models.ensemble import Ensemble, LinearModel, ProbeFeatures
from brainscale.models.heads import Head
from brainscale.models.inputs import Features
from brainscale.training.loader import Loader, Passes, evaluation_batches
from brainscale.training.loop import Outputs, Supervised
from brainscale.training.paging import placed
from brainscale.training.stages import StagePlan

log = logging.getLogger(__name__)


# Solves a head's linear members, and weighs them and the network by what each says of unseen groups.

_PROBE_VALUES = 2**25
_MOST_TRAINED_OUTPUTS = 2048
# Where the two read the same, choosing between them only adds noise.
_ODDS = {"linear": 4.0, "probe": 1.0}
# Only the validation groups speak for the network, so they must speak clearly. That holds most for classes,
# since an overfitted network's logits spoil a sum, while its numbers are averaged.
_NETWORK_ODDS_FOR_CLASSES, _NETWORK_ODDS_FOR_NUMBERS = 0.25, 1.25


@dataclass(frozen=True)
class _Answers:
    """What one member says of samples that it was not fitted on, less the head's centre."""

    indices: np.ndarray  # sorted
    outputs: np.ndarray  # those samples × outputs


def _side_by_side(*answers: _Answers) -> tuple[np.ndarray, np.ndarray]:
    """Gives the samples that all have answered, and members × those samples × outputs."""
    shared = reduce(np.intersect1d, (each.indices for each in answers))
    return shared, np.stack([each.outputs[np.searchsorted(each.indices, shared)] for each in answers])


def _added(weights: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    return np.where((outputs == UNSEEN_LOGIT).any(0), UNSEEN_LOGIT, np.tensordot(weights, outputs, 1))


def _worth_mixing(fits: dict[str, LinearFit]) -> np.ndarray:
    """Marks the blocks to mix. A fine one must clearly beat the best of the others.

    Where it is only about as good, it says much the same as they do, and a few groups weigh it by chance.
    """
    usual = min((fit for name, fit in fits.items() if name not in FINE_BLOCKS), key=lambda fit: fit.loss)
    return np.array(
        [name not in FINE_BLOCKS or clearly_better(fit.losses, usual.losses) for name, fit in fits.items()]
    )


def _solve(
    member: LinearModel, inputs: np.ndarray, labels: Labels, confounds: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Fits each block, and mixes the blocks by cross-validation.

    It gives the cross-validated answers, and the confounds' slopes.
    """
    log_priors: np.ndarray | float = 0.0
    if labels.classes and not labels.balance:
        log_priors = np.log(np.bincount(labels.values.astype(int), minlength=labels.classes).clip(min=1))

    def finite(outputs: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(outputs), outputs + log_priors, UNSEEN_LOGIT)

    centre = inputs.mean(0, dtype=float)
    edges = np.cumsum([*member.features.sizes.values()])[:-1]
    fits = [
        fit_linear(block - mean.astype(block.dtype), labels.values, labels.classes, labels.groups, confounds)
        for block, mean in zip(np.split(inputs, edges, 1), np.split(centre, edges), strict=True)
    ]
    predictions = np.stack([finite(fit.held_out) for fit in fits])
    used = _worth_mixing(dict(zip(member.features.sizes, fits, strict=True)))
    prior = chances_to_be_best(predictions[used], labels, np.ones(used.sum()))
    shares = np.zeros(len(fits))
    shares[used] = mixing_weights(predictions[used], labels, prior)
    weight = np.concatenate([share * fit.weights for share, fit in zip(shares, fits, strict=True)])
    member.weight.copy_(torch.from_numpy(weight))
    member.bias.copy_(
        torch.from_numpy(shares @ np.stack([finite(fit.bias) for fit in fits]) - centre @ weight)
    )
    return _added(shares, predictions), np.tensordot(shares, [fit.slopes for fit in fits], 1)


def _weights(network: _Answers, linear: dict[str, _Answers], labels: Labels) -> dict[str, float]:
    """The linear members have answered for all groups, and the network only for the validation groups."""
    shared, outputs = _side_by_side(*linear.values())
    chances = chances_to_be_best(outputs, labels[shared], np.array([_ODDS[name] for name in linear]))
    shared, outputs = _side_by_side(_Answers(shared, _added(chances, outputs)), network)
    odds = _NETWORK_ODDS_FOR_CLASSES if labels.classes else _NETWORK_ODDS_FOR_NUMBERS
    prior = chances_to_be_best(outputs, labels[shared], np.array([sum(_ODDS.values()), odds]))
    # Logits need a scale. Numbers have theirs, and a few validation groups would pass on their own bias.
    together, own = mixing_weights(outputs, labels[shared], prior, convex=not labels.classes)
    return {NETWORK: float(own)} | dict(zip(linear, (together * chances).tolist(), strict=True))


def _most_fitted(model: Ensemble, name: str, classes: int) -> int:
    sizes = model.members[name].features.sizes.values()
    most = min(most_samples(size, classes) for size in sizes)
    return min(most, _PROBE_VALUES // sum(sizes)) if name == "probe" else most


def fitted_samples(
    model: Ensemble, name: str, target: Target, labelled: np.ndarray, balance: bool
) -> np.ndarray:
    """Chooses the samples that a linear member is solved on, which are fewer where its features are many."""
    most = _most_fitted(model, name, len(target.classes or []))
    # Without balance, the classes must keep their shares, and so are thinned like numbers.
    return subsample(target if balance else replace(target, classes=None), labelled, most)


def solving_bytes(model: Ensemble, labelled: int, classes: int) -> int:
    """Estimates the host memory that `fit_members` takes, on the rank that solves."""
    sizes = (
        fit_bytes(min(labelled, _most_fitted(model, name, classes)), [*member.features.sizes.values()])
        for name, member in model.members.items()
        if name != NETWORK
    )
    return max(sizes, default=0)


@torch.no_grad()
def fit_members(
    model: Ensemble,
    labels: Labels,
    validated: tuple[np.ndarray, Tensor],
    features: dict[str, tuple[np.ndarray, Tensor]],
    confounds: np.ndarray,
) -> None:
    """Sets the linear members' weights and the ensemble's.

    `labels` and `confounds` are those of all samples. `validated` has the validation samples, sorted, and the
    network's outputs for them. `features` has the same for each linear member, with features for outputs.
    """
    linear = {}
    for name, (chosen, inputs) in features.items():
        answers, slopes = _solve(model.members[name], inputs.numpy(), labels[chosen], confounds[chosen])
        linear[name] = _Answers(chosen, answers)
        if slopes.size:
            model.slopes[name] = slopes.tolist()
    held, outputs = validated
    outputs = model.deconfounded(outputs, confounds[held], NETWORK)
    model.weights |= _weights(
        _Answers(held, outputs.double().numpy() - model.architecture.centre), linear, labels
    )


# The one routine that fine-tunes a head, for jobs, their controls and the scikit-learn estimators.


class HeadTrainer(Protocol):
    """Where a head trains: on a job's workers under DeepSpeed, or in an estimator's own process."""

    @property
    def encodings_bytes(self) -> int: ...

    def building(self) -> AbstractContextManager[None]: ...

    def passes(self, data: Cohorts) -> Passes: ...

    def loader(
        self, plan: StagePlan, model: Any, criterion: Any, features: dict[int, Features] | None
    ) -> Loader: ...

    def trained(
        self, plan: StagePlan, model: Any, criterion: Any, loader: Loader
    ) -> AbstractContextManager[Any]: ...


@dataclass
class FeatureCache:
    """What the heads of a run can share: the newest of each kind of result, with what it was made from."""

    _kept: dict[str, tuple[object, dict[Any, Any]]] = field(default_factory=dict)

    def of(self, kind: str, source: object) -> dict[Any, Any]:
        if kind not in self._kept or self._kept[kind][0] != source:
            self._kept[kind] = source, {}
        return self._kept[kind][1]


@dataclass(frozen=True)
class Fitted:
    """A trained head, whose network still belongs to its engine."""

    model: Ensemble
    engine: Any
    criterion: Supervised
    loader: Loader
    confounds: np.ndarray  # the design matrix of all samples

    @torch.no_grad()
    def network_outputs(self, indices: np.ndarray, batch_size: int) -> Outputs:
        return self.criterion.outputs(
            self.engine, self.loader(evaluation_batches([indices], batch_size)), indices
        )


def _level(plan: StagePlan) -> int:
    return logging.DEBUG if plan.is_scratch else logging.INFO


def initial_head(trainer: HeadTrainer, plan: StagePlan, start: Trained | None) -> tuple[Ensemble, Transfer]:
    """Builds the head, and gives it what it can take from the model that it starts from."""
    with trainer.building():
        model = build_model(plan.architecture, plan.unit_sets, plan.seed)
        assert isinstance(model, Ensemble)
        if start is None:
            return model, Transfer([], fitted=False)
        transfer = load_pretrained(start, model.network, same_cleaning(start.config["spec"], plan.data.spec))
        if plan.control is None:
            log.log(_level(plan), f"{plan.name} {transfer.summary}")
            return model, transfer
        # A control keeps the statistics of the data, and loses only what pretraining has learnt.
        learnt = {f"network.encoder.{name}" for name in (model.encoder.learnt() if model.encoder else [])}
        learnt |= dict(model.named_parameters()).keys()
        random = build_model(plan.architecture, plan.unit_sets, plan.seed).state_dict()
        model.load_state_dict({name: random[name] for name in learnt}, strict=False)
        return model, replace(transfer, loaded=[])


@contextmanager
def fit_head(
    trainer: HeadTrainer,
    plan: StagePlan,
    model: Ensemble,
    transfer: Transfer,
    start: Callable[[], Trained | None],
    groups: np.ndarray,
    cache: FeatureCache,
) -> Iterator[Fitted | None]:
    """Trains the network, fits the other members, and refits the network. It yields None after a stop.

    `model` and `transfer` come from `initial_head`. `start` loads the model that it was given once more, for
    the refit. `groups` has each sample's group.
    """
    with _trained(trainer, plan, model, transfer, cache) as fitted:
        if fitted and fitted.confounds.size:
            _deconfound_network(plan, fitted)
        if fitted and len(model.members) > 1:
            _fit_linear_members(plan, fitted, trainer.passes(plan.data), groups, cache)
        if not (fitted and plan.refits):
            yield fitted
            return
    del fitted  # or the first network would stay beside the second
    plan = plan.trainings[-1]
    alone, transfer = initial_head(trainer, plan, start())
    model.network = alone.network
    with _trained(trainer, plan, alone, transfer, cache) as fitted:
        yield fitted and replace(fitted, model=model)


@contextmanager
def _trained(
    trainer: HeadTrainer, plan: StagePlan, model: Ensemble, transfer: Transfer, cache: FeatureCache
) -> Iterator[Fitted | None]:
    """Trains the network. The probe first takes its copy of the encoder."""
    assert plan.task is not None
    network, passes, train = model.network, trainer.passes(plan.data), plan.parts["train"]
    placed(model, passes.ranks.device).eval()
    average = passes.average(train)
    if network.encoder and not transfer.fitted:
        network.encoder.fit(network.spec, average)
    if network.encoder and model.probe:
        cast(ProbeFeatures, model.probe.features).fit(network.encoder, average)
    network.prepare(average, partial(passes.sample_rows, train, batch_size(network.spec), 0))
    features = _frozen_features(trainer, plan, network, transfer, cache)

    confounds = design_matrix(plan.architecture.confounds, plan.data.samples)
    task = cast(Task, BeyondConfounds(plan.task, plan.data.samples, train)) if confounds.size else plan.task
    plan = replace(plan, task=task)
    criterion = Supervised(network, task, plan.data, plan.parts["validation"])
    loader = trainer.loader(plan, network, criterion, features)
    with trainer.trained(plan, network, criterion, loader) as engine:
        network.forget_samples()
        yield engine and Fitted(model, engine, criterion, loader, confounds)


def _deconfound_network(plan: StagePlan, fitted: Fitted) -> None:
    held = plan.parts["validation"]
    trained = np.random.default_rng(0).permutation(plan.parts["train"])[:_MOST_TRAINED_OUTPUTS]
    found = fitted.network_outputs(np.union1d(held, trained), plan.config.samples_per_step)
    design, outputs = fitted.confounds[found.indices], found.outputs.double().numpy()
    fitted.model.slopes[NETWORK] = output_slopes(design, outputs, np.isin(found.indices, held)).tolist()


def _frozen_features(
    trainer: HeadTrainer, plan: StagePlan, network: Head, transfer: Transfer, cache: FeatureCache
) -> dict[int, Features] | None:
    """Computes each sample's once, unless they would change in training or take too much memory."""
    assert plan.task is not None
    if network.encoder is None or not network.is_frozen or plan.task.changes_samples or plan.neighbours:
        return None
    is_loaded = all(f"encoder.{name}" in transfer.loaded for name, _ in network.encoder.named_parameters())
    # Two heads have the same features if they run the same pretrained encoder in the same way.
    source = (plan.task.head.init, type(network).encode) if transfer.fitted and is_loaded else plan.name
    known, used = cache.of("encodings", source), np.concatenate(list(plan.parts.values()))
    return (
        known
        if trainer.passes(plan.data).add_features(network, used, known, trainer.encodings_bytes)
        else None
    )


def _classical_features(
    plan: StagePlan, model: Ensemble, passes: Passes, chosen: np.ndarray, cache: FeatureCache
) -> Tensor:
    features, train = model.members["linear"].features, plan.parts["train"]
    known = cache.of("classical", (train.tobytes(), chosen.tobytes(), model.config.regions))
    if not known:
        filters = getattr(model.network, "filters", None)
        features.fit(passes.average(train), filters and filters.whitening)
        known |= {
            "state": features.state_dict(),
            "rows": passes.rows(chosen, features, batch_size(model.spec)),
        }
    features.load_state_dict(known["state"])
    return known["rows"]


@torch.no_grad()
def _fit_linear_members(
    plan: StagePlan, fitted: Fitted, passes: Passes, groups: np.ndarray, cache: FeatureCache
) -> None:
    """All ranks read the samples. Rank 0 solves, so that all hold the same values."""
    assert plan.task is not None
    model = fitted.model
    target, balance, ranks, size = (
        plan.task.target,
        plan.task.head.balance,
        passes.ranks,
        batch_size(model.spec),
    )
    held = np.sort(plan.parts["validation"])
    outputs = torch.empty(0, model.architecture.outputs)
    if len(held):
        outputs = fitted.network_outputs(held, plan.config.samples_per_step).outputs
    labelled = np.concatenate([plan.parts["train"], plan.parts["validation"]])
    chosen = fitted_samples(model, "linear", target, labelled, balance) if model.linear else None
    features = (
        {}
        if chosen is None
        else {"linear": (chosen, _classical_features(plan, model, passes, chosen, cache))}
    )
    if model.probe:
        chosen = fitted_samples(model, "probe", target, labelled, balance)
        features["probe"] = chosen, passes.rows(chosen, model.probe.features, size)
    if ranks.rank == 0:
        labels = Labels(target.values - model.architecture.centre, len(target.classes or []), groups, balance)
        fit_members(model, labels, (held, outputs), features, fitted.confounds)
    for name in features:
        for solved in model.members[name].buffers(recurse=False):
            solved.copy_(ranks.sum(solved * (ranks.rank == 0)))
    model.weights, model.slopes = ranks.exchange([model.weights, model.slopes])[0]
    weights = ", ".join(f"{name} {weight:.2f}" for name, weight in model.weights.items())
    log.log(_level(plan), f"{plan.name} weighs its members: {weights}")
