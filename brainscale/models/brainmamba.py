"""BrainMamba as it is pretrained: the encoder, and what it has to predict."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from brainscale.config.model import BrainMambaConfig
from brainscale.models.encoder import Encoder, Encoding, Readout
from brainscale.models.frontend import Frontend, Inputs
from brainscale.models.inputs import Batch
from brainscale.models.sequences import masked_mean, take, valid_first

# A window's mean varies about half as much as the signal does.
_MEAN_GAIN = 2.0


class Views(NamedTuple):
    """What pretraining needs from a batch."""

    units: Tensor  # batch × views × chosen units × width
    summaries: Tensor  # batch × views × width
    chosen: Tensor  # batch × chosen units; False where too few are present
    reconstruction: Tensor  # batch: the mean squared error


class BrainMamba(nn.Module):
    """`frontend`, `encoder` and `readout` carry over to the heads."""

    def __init__(self, config: BrainMambaConfig, frontend: Frontend) -> None:
        super().__init__()
        self.config, self.frontend = config, frontend
        self.encoder, self.readout = Encoder(config, frontend), Readout(config)
        self.decoders = nn.ModuleList(
            nn.Linear(config.width, 1 + frontend.tangent_width)
            for _ in range(config.view_count if config.reconstruction else 0)
        )

    def encode(self, batch: Batch) -> Encoding:
        return self.encoder(self.frontend(batch), batch, self.frontend.anatomy)

    def summaries(self, encoding: Encoding, batch: Batch) -> Tensor:
        """Batch × views × width."""
        return torch.stack(
            [self.readout(view, encoding.order, batch.present) for view in encoding.views.unbind(2)], 1
        )

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The brain's encoding, and each unit's."""
        encoding = self.encode(batch)
        return self.summaries(encoding, batch).flatten(1), encoding.views.flatten(2)

    def _chosen(self, batch: Batch) -> Tensor:
        """The units that the losses are taken on: random in training, and else evenly spread."""
        size, units = batch.present.shape
        if batch.seeds is None:
            key = torch.arange(units, device=batch.signal.device) % -(-units // self.config.sampled_units)
        else:
            key = batch.uniform("choose", units)
        order = key.expand(size, -1).argsort(dim=1, stable=True)
        return valid_first(order, batch.present)[:, : self.config.sampled_units]

    def forward(self, batch: Batch) -> Views:
        inputs, chosen = self.frontend(batch), self._chosen(batch)
        encoding = self.encoder(inputs, batch, self.frontend.anatomy)
        units = take(encoding.views.flatten(2), chosen).unflatten(2, (-1, self.config.width))
        real = batch.present.gather(1, chosen)
        errors = self._errors(units, chosen, inputs, batch) if self.decoders else units.new_zeros(real.shape)
        summaries = self.summaries(encoding, batch)
        return Views(units.transpose(1, 2).float(), summaries.float(), real, masked_mean(errors, real, 1))

    def _errors(self, units: Tensor, chosen: Tensor, inputs: Inputs, batch: Batch) -> Tensor:
        """Each view must give back the unit's whitened mean and its region's row of the tangent.

        It has to do so through noise. Otherwise a few of its channels would do, and a head would have to
        find them among the rest.
        """
        if batch.seeds is not None:
            units = units + (batch.uniform("noise", *units.shape[1:]) - 0.5) * 12**0.5 * self.config.noise
        means = _MEAN_GAIN * inputs.means.mean(1).gather(1, chosen)[:, :, None]
        rows = take(inputs.tangent.mean(1), self.frontend.anatomy.region[chosen])[:, :, None]
        decoded = torch.stack(
            [decode(view) for decode, view in zip(self.decoders, units.unbind(2), strict=True)], 2
        )
        return ((decoded[..., 0] - means).square() + (decoded[..., 1:] - rows).square().mean(-1)).mean(-1)
