"""From a batch to what the learnt layers read. Nothing here has a gradient to follow in training."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from brainscale.config.model import BrainMambaConfig
from brainscale.models.anatomy import Anatomy
from brainscale.models.architecture import Shape
from brainscale.models.connectivity import unit_length
from brainscale.models.inputs import Average, Batch
from brainscale.models.memory import TANGENT_BYTES
from brainscale.models.sequences import masked_mean
from brainscale.models.whitening import EvokedResponse, TangentSpace

_LEAST_RELIABILITY = 0.02


class Inputs(NamedTuple):
    """Each starts with batch × windows, is zero for missing units, and is empty if the model has no use for
    it. The layers are smooth in these, as they are not in the signal, so attributions are taken here."""

    signal: Tensor  # units × time
    across: Tensor  # the signal, standardised over the units at each time point
    shapes: Tensor  # the signal, centred and of length 1, so that dot products are correlations
    means: Tensor  # units
    tangent: Tensor  # regions × (bands · regions)
    components: Tensor  # components × time, like `shapes`


class Frontend(nn.Module):
    """The whitening of one set of units and, with `for_encoder`, what only the per-unit encoder reads."""

    weights: Tensor

    def __init__(
        self,
        config: BrainMambaConfig,
        anatomy: Anatomy,
        shape: Shape,
        for_encoder: bool = True,
        stacked: bool = False,
    ) -> None:
        """A `stacked` head weighs the parts by cross-validation, and has only those that suit its windows."""
        super().__init__()
        self.anatomy, self.windows = anatomy, shape.windows
        self.mixes = for_encoder and config.mixer != "none" and config.views != "network"
        self.profiles = for_encoder and config.profiles and config.views != "series"
        self.stacked = stacked
        has_tangent = shape.has_connectivity or not stacked
        has_means = shape.has_means or not stacked
        self.tangent = (
            TangentSpace(anatomy.regions.count, shape) if config.whitening and has_tangent else None
        )
        self.evoked = EvokedResponse(anatomy.units) if config.whitening and has_means else None
        self.tangent_width = self.tangent.bands * anatomy.regions.count if self.tangent else 0
        self.register_buffer("weights", torch.ones(2))

    def fit(self, average: Average) -> None:
        if self.tangent:
            self.tangent.fit(average, self.anatomy)
        if self.evoked:
            self.evoked.fit(average)
        if self.tangent and not self.stacked:
            self.weights.fill_(1)
            self.weights.copy_(self._reliabilities(average))

    @torch.no_grad()
    def adopt(self, other: "Frontend") -> bool:
        """Takes what another has fitted on the same units, unless its regions or frequency bands differ."""
        own, theirs = self.state_dict(), other.state_dict()
        if any(name not in theirs or theirs[name].shape != value.shape for name, value in own.items()):
            return False
        if self.tangent and other.tangent and self.tangent.frame != other.tangent.frame:
            return False
        if not torch.equal(self.anatomy.region, other.anatomy.region):
            return False
        for name, value in own.items():
            if not name.startswith("anatomy."):
                value.copy_(theirs[name])
        return True

    def sample_bytes(self) -> int:
        return TANGENT_BYTES * self.windows * self.tangent_width * self.anatomy.regions.count

    def _reliabilities(self, average: Average) -> Tensor:
        """How well a sample's two halves agree on its means and on its tangent (Spearman and Brown)."""

        def moments(batch: Batch) -> Tensor:
            half = max(1, int(batch.lengths[0]) // 2)
            parts = (batch.masked_signal()[..., start : start + half] for start in (0, half))
            halved = replace(batch, lengths=batch.lengths.clamp(max=half))
            first, second = (
                torch.cat(
                    [each[0].flatten(1) for each in self._whitened(replace(halved, signal=part), part)], 1
                )
                for part in parts
            )
            return torch.stack([first, second, first * second, (first.square() + second.square()) / 2]).mean(
                1
            )

        first, second, product, square = average(moments)
        spreads = torch.stack([product - first * second, square - (first.square() + second.square()) / 2])
        sizes = [self.anatomy.units, spreads.shape[1] - self.anatomy.units]
        shared, total = torch.stack([each.mean(1) for each in spreads.split(sizes, 1)], 1)
        found = 2 * shared.clamp(min=0) / (total + shared.clamp(min=0)).clamp(min=1e-12)
        # An estimate of zero may be the luck of a few samples, so the tangent is never shut out.
        return found.maximum(found.new_tensor([0, _LEAST_RELIABILITY]))

    def _whitened(self, batch: Batch, signal: Tensor, whiten: bool = True) -> tuple[Tensor, Tensor]:
        """The means and the tangent, weighted by their reliability, so that noise counts for little."""
        means, tangent = signal.new_zeros(*signal.shape[:2], 0), signal.new_zeros(*signal.shape[:2], 0, 0)
        with torch.autocast(signal.device.type, enabled=False):
            if self.evoked and whiten:
                means = self.evoked(batch, signal)
            if self.tangent and whiten:
                tangent = self.tangent(batch, signal, self.anatomy)
        return means * self.weights[0], tangent * self.weights[1]

    def forward(self, batch: Batch, whiten: bool = True) -> Inputs:
        if batch.signal.shape[1:3] != (self.windows, self.anatomy.units):
            raise ValueError(
                f"This model takes {self.windows} window(s) of {self.anatomy.units} units per sample, "
                f"not {batch.signal.shape[1]} of {batch.signal.shape[2]}."
            )
        signal, in_time = batch.masked_signal(), batch.in_time[:, None, None]
        across = shapes = components = signal[:, :, :0]
        if self.mixes:
            present = batch.present[:, None, :, None]
            centred = (signal - masked_mean(signal, present, 2)[:, :, None]) * present
            across = centred * torch.rsqrt(masked_mean(centred.square(), present, 2)[:, :, None] + 1e-5)
        if self.profiles:
            shapes = unit_length(signal, in_time)
            components = unit_length(self.anatomy.components(signal, batch.present)[0], in_time)
        return Inputs(signal, across, shapes, *self._whitened(batch, signal, whiten), components)
