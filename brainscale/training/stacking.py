"""Solves a head's linear members, and weighs them and the network by what each says of unseen groups."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from brainscale.evaluation.linear import (
    LinearFit,
    clearly_better,
    fit_bytes,
    fit_linear,
    most_samples,
    thinned,
)
from brainscale.evaluation.mixing import UNSEEN_LOGIT, Labels, chances_to_be_best, mixing_weights
from brainscale.evaluation.targets import Target
from brainscale.models.architecture import NETWORK
from brainscale.models.classical import FINE_BLOCKS
from brainscale.models.ensemble import Ensemble, LinearModel

_PROBE_VALUES = 2**25
# Where the two read the same, choosing between them only adds noise.
_ODDS = {"linear": 4.0, "probe": 1.0}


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


def _solve(member: LinearModel, inputs: np.ndarray, labels: Labels) -> np.ndarray:
    """Fits each block, and mixes the blocks by cross-validation. It gives the cross-validated answers."""
    log_priors: np.ndarray | float = 0.0
    if labels.classes and not labels.balance:
        log_priors = np.log(np.bincount(labels.values.astype(int), minlength=labels.classes).clip(min=1))

    def finite(outputs: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(outputs), outputs + log_priors, UNSEEN_LOGIT)

    centre = inputs.mean(0, dtype=float)
    edges = np.cumsum([*member.features.sizes.values()])[:-1]
    fits = [
        fit_linear(block - mean.astype(block.dtype), labels.values, labels.classes, labels.groups)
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
    return _added(shares, predictions)


def _weights(network: _Answers, linear: dict[str, _Answers], labels: Labels) -> dict[str, float]:
    """The linear members have answered for all groups, and the network only for the validation groups."""
    shared, outputs = _side_by_side(*linear.values())
    chances = chances_to_be_best(outputs, labels[shared], np.array([_ODDS[name] for name in linear]))
    shared, outputs = _side_by_side(_Answers(shared, _added(chances, outputs)), network)
    together, own = mixing_weights(outputs, labels[shared], np.array([1.0, 0.0]))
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
    return thinned(target if balance else replace(target, classes=None), labelled, most)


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
) -> None:
    """Sets the linear members' weights and the ensemble's.

    `labels` are those of all samples. `validated` has the validation samples, sorted, and the network's
    outputs for them. `features` has the same for each linear member, with its features in place of outputs.
    """
    linear = {
        name: _Answers(chosen, _solve(model.members[name], inputs.numpy(), labels[chosen]))
        for name, (chosen, inputs) in features.items()
    }
    held, outputs = validated
    model.weights |= _weights(
        _Answers(held, outputs.double().numpy() - model.architecture.centre), linear, labels
    )
