"""The losses. Each is a sum over the global batch's samples, so it does not depend on how they are dealt."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from brainscale.config.model import BrainMambaConfig
from brainscale.models.brainmamba import Views
from brainscale.models.inputs import Batch, sent
from brainscale.models.sequences import masked_mean
from brainscale.training.batches import MicroBatch
from brainscale.training.ranks import Ranks


class Learner(Protocol):
    ranks: Ranks

    def __call__(self, batch: Batch) -> Tensor | Views: ...

    def backward(self, loss: Tensor) -> None: ...


# Returns this rank's part of `loss` and of its terms, after a backward pass if gradients are enabled.
Objective = Callable[[Learner, list[MicroBatch]], dict[str, Tensor]]


def supervised(losses_of: Callable[[Tensor, MicroBatch], Tensor]) -> Objective:
    def objective(learner: Learner, micro_batches: list[MicroBatch]) -> dict[str, Tensor]:
        total = torch.zeros((), device=learner.ranks.device)
        for micro in micro_batches:
            outputs = learner(micro.batch)
            assert isinstance(outputs, Tensor)
            loss = losses_of(outputs, micro) @ micro.weights
            if torch.is_grad_enabled():
                learner.backward(loss)
            total += loss.detach()
        return {"loss": total}

    return objective


def _of_samples(values: np.ndarray, micro: MicroBatch, like: Tensor) -> Tensor:
    return sent(
        torch.from_numpy(np.where(micro.indices >= 0, values[micro.indices], 0)).to(like.dtype), like.device
    )


def regression(values: np.ndarray, scale: float) -> Objective:
    """The squared error of the standardised target."""
    return supervised(
        lambda outputs, micro: ((outputs[:, 0] - _of_samples(values, micro, outputs)) / scale).square()
    )


def classification(values: np.ndarray, weights: np.ndarray, margin: float | None) -> Objective:
    """Cross-entropy, or the squared distance from logits in which the right class leads by `margin`.

    With far more features than samples, cross-entropy heeds only the samples nearest the boundary.
    """

    def losses_of(logits: Tensor, micro: MicroBatch) -> Tensor:
        truth, classes = _of_samples(values, micro, logits).long(), logits.shape[1]
        if margin is None:
            losses = F.cross_entropy(logits, truth, reduction="none")
        else:
            wanted = (truth[:, None] == torch.arange(classes, device=truth.device)).to(
                logits.dtype
            ) - 1 / classes
            losses = (logits / margin - wanted).square().sum(1)
        return losses * _of_samples(weights, micro, logits)

    return supervised(losses_of)


def unit_anomalies() -> Objective:
    def losses_of(logits: Tensor, micro: MicroBatch) -> Tensor:
        assert micro.anomalous is not None
        losses = F.binary_cross_entropy_with_logits(
            logits, micro.anomalous.to(logits.dtype), reduction="none"
        )
        return masked_mean(losses, micro.batch.present, 1)

    return supervised(losses_of)


def contrastive_losses(
    units: Tensor, chosen: Tensor, summaries: Tensor, real: Tensor, own: Tensor, temperature: float
) -> Tensor:
    """Eq. 10 for each sample: its units in one view must pick its summary in the other from the batch's.

    units, chosen: as in `Views`. summaries, real: of the global batch. own: each sample's place in it.
    """
    similarity = torch.einsum(
        "bvud,nvd->bnvu", F.normalize(units, dim=-1), F.normalize(summaries.flip(1), dim=-1)
    )
    logits = (similarity / temperature).masked_fill(~real[:, None, None], torch.finfo(units.dtype).min)
    picked = logits.log_softmax(1)[torch.arange(len(own), device=own.device), own].where(
        real[own, None, None], 0
    )
    return -masked_mean(picked, chosen[:, None], 2).sum(1)


def self_supervised(config: BrainMambaConfig) -> Objective:
    """The contrastive loss needs the whole global batch at once. So it is taken on detached encodings, and
    its gradients are then sent back through each micro-batch (Gao et al. 2021)."""

    def objective(learner: Learner, micro_batches: list[MicroBatch]) -> dict[str, Tensor]:
        ranks, training = learner.ranks, torch.is_grad_enabled()
        replay = len(micro_batches) > 1
        with torch.set_grad_enabled(training and not replay):
            encoded = [learner(micro.batch) for micro in micro_batches]
        units, summaries, chosen, errors = (torch.cat(parts).detach() for parts in zip(*encoded, strict=True))
        weights = torch.cat([micro.weights for micro in micro_batches])
        own = torch.arange(len(weights), device=ranks.device) + ranks.rank * len(weights)
        summaries, real = ranks.concatenate(summaries), ranks.concatenate(weights) > 0
        units.requires_grad_(training), summaries.requires_grad_(training)
        contrastive = contrastive_losses(units, chosen, summaries, real, own, config.temperature) @ weights
        if training:
            d_units, d_summaries = torch.autograd.grad(config.contrastive * contrastive, [units, summaries])
            # A summary is a negative for the other ranks' samples too.
            gradients = (each.chunk(len(micro_batches)) for each in (d_units, ranks.sum(d_summaries)[own]))
            for micro, views, d_unit, d_summary in zip(micro_batches, encoded, *gradients, strict=True):
                views = learner(micro.batch) if replay else views
                assert isinstance(views, Views)
                carried = (views.units * d_unit).sum() + (views.summaries * d_summary).sum()
                learner.backward(carried + config.reconstruction * views.reconstruction @ micro.weights)
        contrastive, reconstruction = contrastive.detach(), errors @ weights
        loss = config.contrastive * contrastive + config.reconstruction * reconstruction
        return {"loss": loss, "contrastive": contrastive, "reconstruction": reconstruction}

    return objective
