"""`explain`: what a head's decisions rest on."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from brainscale.errors import UserError
from brainscale.evaluation.confounds import design_matrix
from brainscale.evaluation.targets import merged_labels
from brainscale.inference.data_source import DataSource
from brainscale.inference.model_folder import Trained
from brainscale.models.blocks import fixed_weights
from brainscale.models.context import Neighbours
from brainscale.models.ensemble import Ensemble
from brainscale.models.heads import Contribution, FSTMambaHead
from brainscale.models.inputs import Batch
from brainscale.recordings.tables import find_column, from_tsv, label_key
from brainscale.runtime import storage
from brainscale.runtime.progress import ProgressBar

log = logging.getLogger(__name__)


# When in a trial a head finds its evidence: the fall in its decision when a stretch is set to zero.
#
# Integrated gradients cannot say, since the means and covariances that they are taken on have no time axis.

_MOST_STRETCHES = 20


def stretch_edges(time_points: int) -> np.ndarray:
    return np.linspace(0, time_points, min(time_points, _MOST_STRETCHES) + 1).round().astype(int)


@torch.no_grad()
def occlusion(decide: Callable[[Batch], Tensor], batch: Batch, edges: np.ndarray) -> np.ndarray:
    """A value for each stretch, of a batch of one."""
    without = []
    for start, stop in pairwise(edges):
        signal = batch.signal.clone()
        signal[..., start:stop] = 0
        without.append(decide(replace(batch, signal=signal)))
    return (decide(batch) - torch.cat(without)).double().cpu().numpy()


def time_table(edges: np.ndarray, values: np.ndarray, seconds: float) -> pd.DataFrame:
    """`start` and `end` are in seconds from the start of the window."""
    return pd.DataFrame({"start": edges[:-1] * seconds, "end": edges[1:] * seconds, "attribution": values})


# Integrated gradients (Sundararajan et al. 2017) of a head's decision, by Captum.
#
# The path starts from no signal, no connectivity and the training samples' typical covariance. The graph and
# the scan order stay the sample's own.


class Connections(NamedTuple):
    values: np.ndarray  # groups × groups. A connection has a cell on each side of the diagonal.
    groups: np.ndarray  # each unit's


@dataclass(frozen=True)
class Attribution:
    values: np.ndarray  # units, or components × components for FST-Mamba
    change: float  # in the output along the path, which the values sum to
    members: dict[str, np.ndarray]  # each one's own values, before its weight
    connections: dict[str, Connections]  # of the members that read any
    over_time: pd.DataFrame | None = None  # for windows at events


def components_of(model: Trained) -> np.ndarray | None:
    """Gives each unit's component, for a head whose map is one of connections."""
    network = model.require_head().network
    return network.anatomy.component.cpu().numpy() if isinstance(network, FSTMambaHead) else None


def _decision(head: Ensemble, outputs: Tensor, chosen: int) -> Tensor:
    """The lead of the chosen class over the mean of the others, or for any other task the chosen output."""
    classes = outputs.shape[1]
    if classes == 1 or head.architecture.task not in (None, "classification"):
        return outputs[:, chosen]
    return (classes * outputs[:, chosen] - outputs.sum(1)) / (classes - 1)


def _decide(head: Ensemble, chosen: int, batch: Batch) -> Tensor:
    return _decision(head, head(batch), chosen)


def _integrate(
    function: Callable[..., Tensor], inputs: tuple[Tensor, ...], steps: int
) -> tuple[list[Tensor], float]:
    from captum.attr import IntegratedGradients

    def touching_all(
        *values: Tensor,
    ) -> Tensor:  # Captum wants a gradient for inputs that a model ignores too
        return function(*values) + sum(0 * each.sum() for each in values)

    def filled(values: tuple[Tensor, ...]) -> list[Tensor]:
        given = iter(values)
        return [next(given) if each.numel() else torch.zeros_like(each) for each in inputs]

    def along_path(*shares: Tensor) -> Tensor:
        # The path is straight, but its points crowd at the start, where logarithms and whitening change most.
        return touching_all(*(share**3 * each for share, each in zip(filled(shares), inputs, strict=True)))

    found = IntegratedGradients(along_path).attribute(
        tuple(torch.ones_like(each) for each in inputs if each.numel()), n_steps=steps, internal_batch_size=1
    )
    with torch.no_grad():
        change = function(*inputs) - function(*map(torch.zeros_like, inputs))
    return [each.detach().double() for each in filled(found)], float(change)


def _shares(groups: Tensor, present: Tensor) -> Tensor:
    """Gives each unit's share of its group."""
    return present / torch.bincount(groups, present).clamp(min=1)[groups]


def _on_units(part: Contribution, present: Tensor) -> Tensor:
    if part.groups is None:
        return part.values
    ends = (part.values.sum(0) + part.values.sum(1)) / 2  # a connection counts half for each end
    return ends[part.groups] * _shares(part.groups, present)


def _on_connections(part: Contribution, present: Tensor, component: Tensor) -> Tensor:
    count = int(component.max()) + 1
    if part.groups is None:  # what belongs to one unit goes on its component's diagonal
        return torch.bincount(component, part.values, count).diag()
    pairs, size = component * len(part.values) + part.groups, count * len(part.values)
    overlap = torch.bincount(pairs, _shares(part.groups, present), size).view(count, -1)
    return overlap @ ((part.values + part.values.T) / 2) @ overlap.T


def attribute(
    head: Ensemble, batch: Batch, chosen: int, steps: int, members: Sequence[str] = ()
) -> Attribution:
    """Attributes one sample's decision. An ensemble's attributions are the weighted sum of its members'.

    A member of weight zero gets a map only if it is among `members`.
    """
    changes, present = [], batch.present[0].double()

    def integrate(weight: float, outputs: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> list[Tensor]:
        found, change = _integrate(lambda *values: _decision(head, outputs(*values), chosen), inputs, steps)
        changes.append(weight * change)
        return found

    def on_map(part: Contribution) -> np.ndarray:
        if isinstance(head.network, FSTMambaHead):
            return _on_connections(part, present, head.network.anatomy.component).cpu().numpy()
        return _on_units(part, present).cpu().numpy()

    maps, connections = {}, dict[str, Connections]()
    for name in dict.fromkeys([*members, *head.answering]):
        parts = head.members[name].attribute(batch, partial(integrate, head.weights[name]))
        parts = [part for part in parts if part.values.numel()]
        maps[name] = np.sum([on_map(part) for part in parts], 0)
        for values, groups in parts:
            if groups is not None:
                connections.setdefault(name, Connections(values.cpu().numpy(), groups.cpu().numpy()))
    values = np.sum([head.weights[name] * each for name, each in maps.items()], 0)
    return Attribution(values, sum(changes), maps, connections)


def _added(total: Attribution | None, found: Attribution, factor: float) -> Attribution:
    """Gives `total + factor * found`, where None is zero."""
    before = total or Attribution(np.zeros(()), 0, {}, {})
    return Attribution(
        before.values + factor * found.values,
        before.change + factor * found.change,
        {name: before.members.get(name, 0) + factor * each for name, each in found.members.items()},
        {
            name: Connections((total.connections[name].values if total else 0) + factor * values, groups)
            for name, (values, groups) in found.connections.items()
        },
    )


def tested_by(head: str, samples: pd.DataFrame) -> np.ndarray:
    """Finds the samples that were the test of the head in this folder of a run."""
    tested = from_tsv(storage.read(storage.join(head, "predictions.tsv")))
    column = "key" if "key" in tested else "subject"
    return np.flatnonzero(samples[column].isin(tested[column]))


def _known_classes(model: Trained, source: DataSource) -> list[str | None]:
    (head,) = model.config["settings"]["finetune"].values()
    column = head["target"] and find_column(source.samples, head["target"])
    if not model.config["classes"] or not column:
        return [None] * len(source.samples)
    keys = {label_key(name): name for name in model.config["classes"]}
    return [keys.get(label_key(label)) for label in merged_labels(source.samples[column], head["merge"])]


@fixed_weights()
def mean_attribution(
    model: Trained,
    source: DataSource,
    indices: np.ndarray,
    only: str | None,
    steps: int,
    members: Sequence[str] = (),
) -> Attribution:
    """The mean evidence for each sample's predicted class, or for its value's distance from the typical one.

    As in FST-Mamba's Figure 4, samples that are known to be classified wrongly are left out.
    """
    head, classes = model.require_head(), model.config["classes"] or []
    if model.config["level"] == "unit":
        raise UserError(f"{model.url} scores each unit already. Use `brainscale predict`.")
    names = classes or model.config["names"]
    keys = list(map(label_key, names))
    if only is not None and label_key(only) not in keys:
        raise UserError(f"--class: {only} is not one of the model's classes ({', '.join(names) or 'none'}).")
    if only is None and not classes and len(names) > 1:
        raise UserError(f"{model.url} has the outputs {', '.join(names)}. Name one with --class.")
    known, total, count = _known_classes(model, source), None, 0
    shape, confounds = source.spec.shape, design_matrix(model.architecture.confounds, source.samples)
    are_trials = model.config["spec"]["windows"]["at"] == "events" and shape.windows == 1
    edges, courses = stretch_edges(shape.shortest), []
    batches = source.singly(indices, Neighbours.of(model.architecture, source.samples))
    with ProgressBar("explain", len(indices)) as bar:
        for done, (index, single) in enumerate(zip(indices, batches, strict=True), 1):
            batch = single.to(model.device)
            chosen = 0 if only is None else keys.index(label_key(only))
            if classes:
                with torch.no_grad():
                    chosen = int(head.deconfounded(head(batch), confounds[[index]]).argmax())
            wanted = (each for each in (known[index], only) if each is not None)
            if all(label_key(each) == keys[chosen] for each in wanted):
                found = attribute(head, batch, chosen, steps, members)
                sign = 1 if classes else np.sign(found.change)
                total, count = _added(total, found, sign), count + 1
                if are_trials:
                    courses.append(sign * occlusion(partial(_decide, head, chosen), batch, edges))
            bar.show(done)
    if total is None:
        raise UserError(
            f"None of the {len(indices)} samples is rightly predicted as {only or 'its class'}. "
            "Use more samples."
        )
    mean = _added(None, total, 1 / count)
    log.info(
        f"Over {count} sample(s), attributions sum to {mean.values.sum():.4g}, "
        f"and the output changes by {mean.change:.4g}"
    )
    over_time = time_table(edges, np.mean(courses, 0), shape.repetition_time or 1) if courses else None
    return replace(mean, over_time=over_time)
