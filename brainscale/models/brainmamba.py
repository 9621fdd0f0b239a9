"""BrainMamba (Behrouz and Hashemi 2024): two views of each unit, and a readout of the whole brain."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from brainscale.config.model import BrainMambaConfig
from brainscale.models.bnmamba import BNMamba, Graphs, functional_order
from brainscale.models.btmamba import BTMamba, patch_mask, patches
from brainscale.models.connectivity import profiles
from brainscale.models.inputs import Anatomy, Batch, Shape
from brainscale.models.sequences import NormedMamba, masked_mean, take, valid_first

# Unless the patch size is set, the longest window is cut into about this many patches.
_PATCHES, _SMALLEST_PATCH, _LARGEST_PATCH = 16, 3, 64


class Encoding(NamedTuple):
    network: Tensor  # the paper's H: batch × units × width, zero for missing units
    series: Tensor  # the paper's Upsilon, likewise
    order: Tensor  # batch × units: the functional order in the last window
    network_tokens: Tensor  # batch × windows × units × width
    series_tokens: Tensor  # batch × windows × units × patches × width


class AcrossWindows(nn.Module):
    """Section 4.3: scans each unit's encodings over a sample's windows, and keeps the last."""

    def __init__(self, config: BrainMambaConfig, windows: int) -> None:
        super().__init__()
        self.scan = NormedMamba(config) if windows > 1 else None
        self.norm = nn.LayerNorm(config.width)

    def forward(self, encodings: Tensor) -> Tensor:
        last = encodings[:, -1]
        if self.scan is not None:
            last = last + self.scan(encodings.transpose(1, 2).flatten(0, 1))[:, -1].view_as(last)
        return self.norm(last)


class Encoder(nn.Module):
    """Everything before Eq. 9."""

    def __init__(self, config: BrainMambaConfig, anatomy: Anatomy, shape: Shape) -> None:
        super().__init__()
        self.anatomy, self.width, self.windows = anatomy, config.width, shape.windows
        self.patch = config.patch or min(
            max(math.ceil(shape.longest / _PATCHES), _SMALLEST_PATCH), _LARGEST_PATCH
        )
        self.embed = nn.Linear(config.anchors + self.patch, config.width)
        self.embed_profile = (
            nn.Linear(anatomy.components, config.width, bias=False) if config.profiles else None
        )
        identity = nn.Parameter(0.3 * torch.randn(anatomy.units, config.width))
        self.identity = identity if config.unit_embeddings else None
        self.bn = BNMamba(config)
        self.bt = BTMamba(anatomy.units, self.patch, config)
        self.bn_windows = AcrossWindows(config, shape.windows)
        self.bt_windows = AcrossWindows(config, shape.windows)

    def tokenize(self, batch: Batch) -> Tensor:
        """The paper's Phi: each unit's positional encoding beside its mean patch."""
        mean_patch = masked_mean(patches(batch.masked_signal(), self.patch), patch_mask(batch, self.patch), 3)
        position = self.anatomy.position_code.expand(*mean_patch.shape[:2], -1, -1)
        tokens = self.embed(torch.cat([position, mean_patch], -1))
        if self.embed_profile is not None:
            tokens = tokens + self.embed_profile(profiles(batch, self.anatomy))
        return tokens if self.identity is None else tokens + self.identity

    def forward(self, batch: Batch) -> Encoding:
        if batch.signal.shape[1:3] != (self.windows, self.anatomy.units):
            raise ValueError(
                f"This model takes {self.windows} window(s) of {self.anatomy.units} units per sample, "
                f"not {batch.signal.shape[1]} of {batch.signal.shape[2]}."
            )
        graphs = Graphs(batch)
        order = functional_order(batch, graphs, self.anatomy)
        tokens = self.tokenize(batch)
        network_tokens = self.bn(tokens.flatten(0, 1), graphs, order).view_as(tokens)
        series, series_tokens = self.bt(batch, self.identity)
        present = batch.present[..., None]
        return Encoding(
            self.bn_windows(network_tokens) * present,
            self.bt_windows(series) * present,
            order.view(tokens.shape[:3])[:, -1],
            network_tokens,
            series_tokens,
        )


class Readout(nn.Module):
    """The bidirectional Mamba readout: the last output of a scan each way along the functional order."""

    def __init__(self, config: BrainMambaConfig) -> None:
        super().__init__()
        self.pooling = config.pooling
        self.forwards, self.backwards = NormedMamba(config), NormedMamba(config)

    def forward(self, encodings: Tensor, order: Tensor, present: Tensor) -> Tensor:
        last = (present.sum(1, keepdim=True) - 1).clamp(min=0)
        summary = take(self.forwards(take(encodings, order)), last)[:, 0]
        summary = (
            summary + take(self.backwards(take(encodings, valid_first(order.flip(1), present))), last)[:, 0]
        )
        return summary + masked_mean(encodings, present[..., None], 1) if self.pooling == "mean" else summary


class Views(NamedTuple):
    """What pretraining needs from a batch."""

    units: Tensor  # batch × 2 views × chosen units × width
    summaries: Tensor  # batch × 2 views × width
    chosen: Tensor  # batch × chosen units; False where too few are present
    reconstruction: Tensor  # batch: the mean squared error of signal and profile


class BrainMamba(nn.Module):
    """The model that is pretrained. `encoder` and `readout` carry over to the heads."""

    def __init__(self, config: BrainMambaConfig, anatomy: Anatomy, shape: Shape) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config, anatomy, shape)
        self.readout = Readout(config)
        if config.reconstruction:
            self.decode_signal = nn.Linear(config.width, self.encoder.patch)
            self.decode_profile = nn.Linear(config.width, anatomy.components)

    def forward(self, batch: Batch) -> Views:
        """With seeds, some units' signals are hidden and a random subset is chosen; without, all are."""
        shown, (size, units) = batch, batch.present.shape
        chosen = torch.arange(units, device=batch.signal.device).expand(size, -1)
        if batch.seeds is not None:
            hidden = batch.uniform("hide", 1, units, 1) < self.config.hidden_units
            shown = replace(batch, signal=batch.signal.masked_fill(hidden, 0))
            shuffled = batch.uniform("choose", units).argsort(dim=1, stable=True)
            chosen = valid_first(shuffled, batch.present)[:, : self.config.contrastive_units]
        encoding = self.encoder(shown)
        both = torch.cat([encoding.network, encoding.series])
        summaries = self.readout(both, encoding.order.repeat(2, 1), batch.present.repeat(2, 1))
        return Views(
            torch.stack(take(both, chosen.repeat(2, 1)).chunk(2), 1).float(),
            torch.stack(summaries.chunk(2), 1).float(),
            batch.present.gather(1, chosen),
            self._reconstruction(batch, encoding) if self.config.reconstruction else both.new_zeros(size),
        )

    def _reconstruction(self, batch: Batch, encoding: Encoding) -> Tensor:
        signal, present = batch.masked_signal(), batch.present[:, None, :, None]
        observed = (present & batch.in_time[:, None, None]).expand_as(signal)
        decoded = self.decode_signal(encoding.series_tokens).flatten(-2)[..., : signal.shape[-1]]
        target = profiles(batch, self.encoder.anatomy)
        profile_error = (self.decode_profile(encoding.network_tokens) - target).square()
        return masked_mean((decoded - signal).square(), observed, (1, 2, 3)) + masked_mean(
            profile_error, present.expand_as(target), (1, 2, 3)
        )
