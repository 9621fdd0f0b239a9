"""What a stacked head needs of its samples before and after the network trains, in a job or outside one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brainscale.evaluation.linear import fit_bytes, fit_linear, most_samples, thinned
from brainscale.evaluation.mixing import UNSEEN_LOGIT, Labels, chances_to_be_best, mixing_weights
from brainscale.evaluation.targets import Target
from brainscale.models.heads import Head
from brainscale.models.inputs import Batch
from brainscale.models.sources.heads import SourceHead
from brainscale.models.sources.probe import Probe
from brainscale.models.stack import ClosedForm

# Gives a function's row for each of these samples, on the CPU.
Rows = Callable[[np.ndarray, Callable[[Batch], Tensor]], Tensor]
_BACKGROUND_VALUES, _FEWEST_BACKGROUNDS = 2**23, 8
_PROBE_VALUES = 2**25
# Of the linear path and the probe. Where the two read the same, choosing between them only adds noise.
_ODDS = np.array([4.0, 1.0])


def draw_backgrounds(model: Head, rows: Rows, train: np.ndarray) -> None:
    """Gives a head that adds other samples as noise some training samples to draw from."""
    if not (isinstance(model, SourceHead) and model.wants_backgrounds):
        return
    shape = model.spec.shape
    most = max(
        _FEWEST_BACKGROUNDS, _BACKGROUND_VALUES // (shape.windows * len(model.spec.units) * shape.longest)
    )
    chosen = np.sort(np.random.default_rng(0).permutation(train)[:most])
    found = rows(
        chosen, lambda batch: F.pad(batch.masked_signal(), (0, shape.longest - batch.signal.shape[-1]))
    )
    model.backgrounds = found.to(model.backgrounds.device)


@dataclass(frozen=True)
class _Answers:
    """What one part of a head says of samples that it was not fitted on, less the head's centre."""

    indices: np.ndarray  # sorted
    outputs: np.ndarray  # those samples × outputs


def _side_by_side(*answers: _Answers) -> tuple[np.ndarray, np.ndarray]:
    """The samples that all have answered, and parts × those samples × outputs."""
    shared = reduce(np.intersect1d, (each.indices for each in answers))
    return shared, np.stack([each.outputs[np.searchsorted(each.indices, shared)] for each in answers])


def _added(shares: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    return np.where((outputs == UNSEEN_LOGIT).any(0), UNSEEN_LOGIT, np.tensordot(shares, outputs, 1))


def _solve(part: ClosedForm, inputs: np.ndarray, labels: Labels) -> np.ndarray:
    """Fits each block, and mixes the blocks by cross-validation. It gives the cross-validated answers."""
    log_priors: np.ndarray | float = 0.0
    if labels.classes and not labels.balance:
        log_priors = np.log(np.bincount(labels.values.astype(int), minlength=labels.classes).clip(min=1))

    def finite(outputs: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(outputs), outputs + log_priors, UNSEEN_LOGIT)

    centre = inputs.mean(0, dtype=float)
    edges = np.cumsum([*part.sizes.values()])[:-1]
    fits = [
        fit_linear(block - mean.astype(block.dtype), labels.values, labels.classes, labels.groups)
        for block, mean in zip(np.split(inputs, edges, 1), np.split(centre, edges), strict=True)
    ]
    predictions = np.stack([finite(fit.held_out) for fit in fits])
    shares = mixing_weights(predictions, labels, chances_to_be_best(predictions, labels, np.ones(len(fits))))
    weight = np.concatenate([share * fit.weights for share, fit in zip(shares, fits, strict=True)])
    part.weight.copy_(torch.from_numpy(weight))
    part.bias.copy_(torch.from_numpy(shares @ np.stack([finite(fit.bias) for fit in fits]) - centre @ weight))
    return _added(shares, predictions)


def _most_fitted(part: ClosedForm, classes: int) -> int:
    most = min(most_samples(size, classes) for size in part.sizes.values())
    return min(most, _PROBE_VALUES // len(part.weight)) if isinstance(part, Probe) else most


def solving_bytes(model: Head, labelled: int, classes: int) -> int:
    """An estimate of the host memory that `fit_stack` adds, on the rank that solves."""
    parts = filter(None, (model.probe, model.stack))
    sizes = (fit_bytes(min(labelled, _most_fitted(each, classes)), [*each.sizes.values()]) for each in parts)
    return max(sizes, default=0)


@torch.no_grad()
def fit_stack(
    model: Head,
    network: Callable[[Batch], Tensor] | None,
    rows: Rows,
    target: Target,
    parts: dict[str, np.ndarray],
    groups: np.ndarray,
    balance: bool,
    known: dict[bytes, np.ndarray] | None = None,
    solves: bool = True,
) -> None:
    """Solves the probe and the linear path on all labelled samples, and weighs them and the trained layers.

    `network` calls the trained model, and is None for the linear path alone. `groups` has all samples'.
    `known` keeps the linear path's inputs for other heads with the same whitening. A rank that helps to read
    the samples, and leaves the model as it is, has `solves` False.
    """
    stack, centre = model.stack, model.architecture.centre
    probe = model.probe if network else None
    labels = Labels(target.values - centre, len(target.classes or []), groups, balance)
    labelled = np.concatenate([parts["train"], parts["validation"]])

    def chosen_for(part: ClosedForm) -> np.ndarray:
        most = _most_fitted(part, labels.classes)
        # Without balance, the classes must keep their shares, and so are thinned like numbers.
        return thinned(target if balance else replace(target, classes=None), labelled, most)

    def solved(part: ClosedForm, chosen: np.ndarray, inputs: np.ndarray) -> _Answers | None:
        return _Answers(chosen, _solve(part, inputs, labels[chosen])) if solves else None

    trained = _Answers(labelled[:0], np.empty((0, model.architecture.outputs)))
    if network and len(parts["validation"]):
        held = np.sort(parts["validation"])
        trained = _Answers(held, rows(held, network).double().numpy() - centre)
    probed = linear = None
    if probe:
        chosen = chosen_for(probe)
        probed = solved(probe, chosen, rows(chosen, model.probe_inputs).numpy())
    if stack:
        chosen = chosen_for(stack)
        known = {} if known is None else known
        if chosen.tobytes() not in known:
            known.clear()
            known[chosen.tobytes()] = rows(chosen, partial(_linear_inputs, model)).numpy()
        linear = solved(stack, chosen, known[chosen.tobytes()])

    if solves:
        _weigh(model, linear, probed, trained, labels)


def _weigh(
    model: Head, linear: _Answers | None, probed: _Answers | None, trained: _Answers, labels: Labels
) -> None:
    """The parts in closed form have answered for all groups, and the trained layers only for a few."""

    def with_trained(closed: _Answers) -> np.ndarray:
        shared, outputs = _side_by_side(closed, trained)
        return mixing_weights(outputs, labels[shared], np.array([1.0, 0.0]))

    if model.probe and probed:
        model.probe.set_shares(*with_trained(probed))
        model.probe.shares_alone.copy_(model.probe.shares)
    if model.stack and linear and model.probe and probed:
        shared, outputs = _side_by_side(linear, probed)
        chances = chances_to_be_best(outputs, labels[shared], _ODDS)
        closed, layers = with_trained(_Answers(shared, _added(chances, outputs)))
        model.stack.set_shares(closed * chances[0], 1)
        model.probe.set_shares(closed * chances[1], layers)
    elif model.stack and linear:
        model.stack.set_shares(*with_trained(linear))


def _linear_inputs(model: Head, batch: Batch) -> Tensor:
    assert model.stack is not None
    inputs = model.frontend(batch)
    return model.stack.inputs(inputs.means.mean(1), inputs.tangent.mean(1), model.stack.course(inputs.signal))
