"""BTMamba, the time series encoder (BrainMamba, section 4.2)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.config.model import BrainMambaConfig
from brainscale.models.inputs import Batch
from brainscale.models.sequences import NormedMamba, masked_mean


def patches(series: Tensor, size: int) -> Tensor:
    """From … × time to … × patches × size. The last patch is filled with zeros."""
    return F.pad(series, (0, -series.shape[-1] % size)).unflatten(-1, (-1, size))


def patch_mask(batch: Batch, size: int) -> Tensor:
    """Batch × 1 × 1 × patches × 1; False for the patches that are all padding."""
    return batch.in_time[:, None, None, ::size, None]


class CrossVariateMLP(nn.Module):
    """Eq. 8 through a bottleneck: mixes the units at each time point."""

    def __init__(self, units: int, config: BrainMambaConfig) -> None:
        super().__init__()
        self.residual = config.mixer_residual
        self.down = nn.Linear(units, config.bottleneck)
        self.up = nn.Linear(config.bottleneck, units, bias=False)
        if self.residual:
            nn.init.zeros_(self.up.weight)

    def forward(self, batch: Batch) -> Tensor:
        signal, present = batch.masked_signal().mT, batch.present[:, None, None]
        centred = (signal - masked_mean(signal, present, -1)[..., None]) * present
        normed = centred * torch.rsqrt(masked_mean(centred.square(), present, -1)[..., None] + 1e-5)
        mixed = self.up(F.gelu(self.down(normed))) * present * batch.in_time[:, None, :, None]
        return (mixed + signal if self.residual else mixed).mT


class BTMamba(nn.Module):
    def __init__(self, units: int, patch: int, config: BrainMambaConfig) -> None:
        super().__init__()
        self.patch, self.pooling = patch, config.pooling
        self.mixer = CrossVariateMLP(units, config)
        self.embed = nn.Linear(patch, config.width)
        self.scans = nn.ModuleList(NormedMamba(config) for _ in range(config.layers))

    def forward(self, batch: Batch, identity: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each unit's encoding in each window, and the tokens of its patches."""
        tokens = self.embed(patches(self.mixer(batch), self.patch))
        if identity is not None:
            tokens = tokens + identity[:, None]
        for scan in self.scans:
            tokens = tokens + scan(tokens.flatten(0, 2)).view_as(tokens)
        mask = patch_mask(batch, self.patch)
        if self.pooling == "last":
            mask = mask & (mask.cumsum(3) == mask.sum(3, keepdim=True))
        return masked_mean(tokens, mask, 3), tokens
