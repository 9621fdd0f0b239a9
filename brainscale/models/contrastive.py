"""The paper's way to pretrain BrainMamba (Eq. 10)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from brainscale.config.model import PaperConfig
from brainscale.errors import UserError
from brainscale.models.encoder import Encoder, Encoding
from brainscale.models.inputs import Batch
from brainscale.models.objective import Learner, MicroBatch, Objective, Terms
from brainscale.models.paper import PaperBrainMamba
from brainscale.models.sequences import masked_mean, take, valid_first


class Views(NamedTuple):
    """What pretraining needs from a batch."""

    units: Tensor  # batch × views × chosen units × width
    summaries: Tensor  # batch × views × width
    chosen: Tensor  # batch × chosen units; False where too few are present
    own_loss: Tensor  # batch: any loss that does not depend on the other samples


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


class Contrastive(Objective):
    """Sets each view's units against the other view's summary. `readout` goes on to heads."""

    encoder: PaperBrainMamba
    config: PaperConfig
    # Of Eq. 10 and of `Views.own_loss`.
    loss_weights = (1.0, 0.0)

    @classmethod
    def check(cls, encoder: type[Encoder]) -> None:
        if encoder.objective != "contrastive":
            raise UserError(
                "pretrain.objective: contrastive compares the views of the paper's encoder. Use "
                "model.preset: paper, or another objective."
            )

    def __init__(self, encoder: Encoder, options: object = None) -> None:
        super().__init__(encoder, options)
        self.readout = encoder.new_readout()

    def _summaries(self, encoding: Encoding, batch: Batch) -> Tensor:
        """Batch × views × width."""
        views = encoding.units.split(self.config.width, 2)
        return torch.stack([self.readout(view, encoding.order, batch.present) for view in views], 1)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        encoding = self.encoder(batch)
        return self._summaries(encoding, batch).flatten(1), encoding.units

    def _chosen(self, batch: Batch) -> Tensor:
        """The units that the losses are taken on: random in training, and else evenly spread."""
        size, units = batch.present.shape
        if not self.training:
            key = torch.arange(units, device=batch.signal.device) % -(-units // self.config.sampled_units)
        else:
            key = batch.uniform("choose", units)
        order = key.expand(size, -1).argsort(dim=1, stable=True)
        return valid_first(order, batch.present)[:, : self.config.sampled_units]

    def views(self, batch: Batch) -> Views:
        chosen, encoding = self._chosen(batch), self.encoder(batch)
        units = take(encoding.units, chosen).unflatten(2, (-1, self.config.width))
        real, summaries = batch.present.gather(1, chosen), self._summaries(encoding, batch)
        own_loss = masked_mean(self.unit_losses(units, chosen, batch), real, 1)
        return Views(units.transpose(1, 2).float(), summaries.float(), real, own_loss.float())

    def unit_losses(self, units: Tensor, chosen: Tensor, batch: Batch) -> Tensor:
        """Gives batch × chosen units, for a subclass that adds a loss. The paper has none."""
        return units.new_zeros(chosen.shape)

    def terms(self, contrastive: Tensor, own_loss: Tensor) -> Terms:
        return {"loss": contrastive}

    def losses(self, batch: Batch) -> Terms:
        """With the batch's other samples as the negatives."""
        views = self.views(batch)
        own = torch.arange(len(batch.lengths), device=batch.signal.device)
        contrastive = contrastive_losses(
            views.units, views.chosen, views.summaries, own >= 0, own, self.config.temperature
        )
        return self.terms(contrastive, views.own_loss)

    def step(self, learner: Learner, micro_batches: list[MicroBatch]) -> Terms:
        """The negatives are the whole global batch. So the loss is taken on detached encodings, and its
        gradients are then sent back through each micro-batch (Gao et al. 2021)."""
        config, ranks = self.config, learner.ranks
        training = torch.is_grad_enabled()
        replay = len(micro_batches) > 1
        with torch.set_grad_enabled(training and not replay):
            encoded = [learner.run(self.views, micro.batch) for micro in micro_batches]
        units, summaries, chosen, errors = (torch.cat(parts).detach() for parts in zip(*encoded, strict=True))
        weights = torch.cat([micro.weights for micro in micro_batches])
        own = torch.arange(len(weights), device=ranks.device) + ranks.rank * len(weights)
        summaries = ranks.concatenate(summaries).requires_grad_(training)
        real = ranks.concatenate(weights) > 0
        units.requires_grad_(training)
        contrastive = contrastive_losses(units, chosen, summaries, real, own, config.temperature) @ weights
        if training:
            d_units, d_summaries = torch.autograd.grad(self.loss_weights[0] * contrastive, [units, summaries])
            # A summary is a negative for the other ranks' samples too.
            gradients = (each.chunk(len(micro_batches)) for each in (d_units, ranks.sum(d_summaries)[own]))
            for micro, views, d_unit, d_summary in zip(micro_batches, encoded, *gradients, strict=True):
                views = learner.run(self.views, micro.batch) if replay else views
                carried = (views.units * d_unit).sum() + (views.summaries * d_summary).sum()
                learner.backward(carried + self.loss_weights[1] * views.own_loss @ micro.weights)
        return self.terms(contrastive.detach(), errors @ weights)
