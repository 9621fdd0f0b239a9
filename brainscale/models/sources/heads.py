"""The heads that are particular to the `sources` encoder."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.models.architecture import Architecture, InputSpec
from brainscale.models.encoder import Encoding
from brainscale.models.heads import BrainMambaHead, Head
from brainscale.models.inputs import Average, Batch, Features
from brainscale.models.readouts import Shortcuts
from brainscale.models.sequences import masked_mean
from brainscale.models.sources.decoder import Decoder, predict
from brainscale.models.sources.encoder import SourceEncoder

# A background is up to this many times as strong as the sample that it is added to.
_BACKGROUND_GAIN = 1.4
# Long fMRI that starts at no event trains on a stretch of this many time points, which is new at each step.
_RESTING_CROP = 96
_ROUNDS, _STATISTICS, _HIDDEN_WIDTH, _CLEAN_SAMPLES = 5, 16, 32, 128


class SourceHead(BrainMambaHead):
    """A linear map of the brain's encoding. It varies its training samples in one of two ways.

    A window that is too short for connectivity has its class in a pattern, and gets another sample added as
    noise. The network then learns to look past what people share, as a discriminant does by whitening. Any
    other window loses some units.
    """

    encoder: SourceEncoder
    backgrounds: Tensor

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__(architecture, spec)
        self.encoder.unit_view.requires_grad_(False)  # the answer does not depend on it
        self.register_buffer("backgrounds", torch.empty(0), persistent=False)
        # Trained on a state as well, the layers learn less beside it. The probe reads the state.
        self.output = self._output(self.brain_width - self.encoder.state_width)

    @property
    def wants_backgrounds(self) -> bool:
        return not (self.is_frozen or self.spec.shape.has_connectivity)

    def _varied(self, batch: Batch) -> Tensor:
        if not len(self.backgrounds):
            kept = batch.uniform("units", 1, batch.signal.shape[2], 1) >= self.config.dropout
            return batch.signal * kept / (1 - self.config.dropout)
        which, gain = batch.uniform("background", 2).unbind(1)
        chosen = self.backgrounds[(which.double() * len(self.backgrounds)).long()]
        background = F.pad(chosen, (0, batch.signal.shape[-1] - chosen.shape[-1]))
        gain = _BACKGROUND_GAIN * (2 * gain - 1)[:, None, None, None]
        return (batch.signal + gain * background) / (1 + gain.square()).sqrt()

    def encode(self, batch: Batch) -> Encoding:
        if self.encoder.training:
            shape = self.spec.shape
            if not (shape.at_events or shape.rate) and shape.longest > _RESTING_CROP:
                batch = batch.cropped(_RESTING_CROP)
            batch = replace(batch, signal=self._varied(batch))
        return self.encoder(batch, views_only=True)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        units, brain, _ = self.encoder(batch)
        return brain, units


def _comparison(actual: Tensor, predicted: Tensor, mask: Tensor) -> list[Tensor]:
    """Of each unit: the log power of the signal, the prediction and the error, and how well they agree."""
    powers = [masked_mean(each.square(), mask, (1, 3)) for each in (actual, predicted, actual - predicted)]
    powers = [each + 1e-4 for each in powers]
    correlation = masked_mean(actual * predicted, mask, (1, 3)) / (powers[0] * powers[1]).sqrt()
    return [*(each.log() for each in powers), (0.995 * correlation).atanh()]


class PredictionErrorHead(Head):
    """Batch × units: the logit that each unit is anomalous, from how well the other units predict it."""

    encoder: SourceEncoder
    usual: Tensor
    spread: Tensor

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__(architecture, spec, linear_path=False)
        self.shortcuts = Shortcuts(self.frontend, 1)
        self.decoder = Decoder(self.encoder).requires_grad_(architecture.mode == "full")
        self.register_buffer("usual", torch.zeros(len(spec.units), _STATISTICS))
        self.register_buffer("spread", torch.ones(len(spec.units), _STATISTICS))
        self.output: nn.Module = nn.Linear(_STATISTICS, 1)
        if architecture.mode != "probe":
            hidden = nn.Linear(_STATISTICS, _HIDDEN_WIDTH)
            self.output = nn.Sequential(hidden, nn.GELU(), nn.Linear(_HIDDEN_WIDTH, 1))

    def statistics(self, batch: Batch) -> Tensor:
        """Batch × units × statistics. The units are hidden in turns, each with a share of the others."""
        turn = torch.arange(batch.signal.shape[2], device=batch.signal.device)[:, None] % _ROUNDS
        actual = batch.masked_signal()
        predicted = torch.zeros_like(actual)
        for each in range(_ROUNDS):
            predicted = predicted.where(
                turn != each, predict(self.encoder, self.decoder, batch, turn == each)
            )
        actual, predicted = actual / self.encoder.scales[0], predicted / self.encoder.scales[0]
        mask = batch.in_time[:, None, None].expand(-1, actual.shape[1], -1, -1)
        changes = _comparison(actual.diff(), predicted.diff(), mask[..., 1:])
        own = torch.stack([*_comparison(actual, predicted, mask), *changes], -1)
        # A noisy recording is not anomalous in every unit.
        return torch.cat([own, own - masked_mean(own, batch.present[..., None], 1)[:, None]], -1)

    def standardise(self, average: Average) -> None:
        """Fits each unit's usual statistics on clean samples."""

        def moments(batch: Batch) -> Tensor:
            found = self.statistics(batch)[0]
            return torch.stack([torch.ones_like(found), found, found.square()]) * batch.present[0, :, None]

        count, first, second = average(moments, _CLEAN_SAMPLES)
        mean, square = first / count.clamp(min=1e-9), second / count.clamp(min=1e-9)
        self.usual.copy_(mean)
        self.spread.copy_((square - mean.square()).clamp(min=0.01).sqrt())

    def forward(self, batch: Batch, features: Features | None = None) -> Tensor:
        logits = self.output((self.statistics(batch) - self.usual) / self.spread)[..., 0]
        return logits.to(self.usual.dtype) + self.architecture.centre

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        units, brain, _ = self.encoder(batch)
        return brain, units
