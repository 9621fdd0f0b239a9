"""BTMamba, the time series encoder (BrainMamba, section 4.2)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.config.model import BrainMambaConfig
from brainscale.models.frontend import Inputs
from brainscale.models.inputs import Batch
from brainscale.models.memory import TOKEN_BYTES
from brainscale.models.sequences import NormedMamba, recomputed

# In values of tokens: a block of units, and the most whose activations are all kept.
BLOCK_VALUES = {"cpu": 2**19, "cuda": 2**27}
KEPT_VALUES = {"cpu": 2**26, "cuda": 2**26}
# A block's activations take at most this share of a GPU.
_BLOCK_SHARE = 1 / 7


def _block_values(device: torch.device) -> int:
    """On a GPU, small blocks would leave it waiting for the host to launch their kernels."""
    most = BLOCK_VALUES[device.type]
    if device.type != "cuda":
        return most
    room = _BLOCK_SHARE * torch.cuda.get_device_properties(device).total_memory
    return min(most, int(room / TOKEN_BYTES["cuda"]))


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
        self.residual = config.mixer == "residual"
        self.down = nn.Linear(units, config.bottleneck)
        self.up = nn.Linear(config.bottleneck, units, bias=False)
        if self.residual:
            nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Inputs, batch: Batch) -> Tensor:
        hidden = F.gelu(self.down(inputs.across.mT)) * batch.in_time[:, None, :, None]
        mixed = self.up(hidden).mT * batch.present[:, None, :, None]
        return inputs.signal + mixed if self.residual else mixed


class VariateEncoder(nn.Module):
    """Scans each unit's patches, a block of units at a time. Past a budget, the backward pass computes the
    blocks again, so that memory does not hold the activations of the whole brain."""

    zero3 = "leaf"

    def __init__(self, patch: int, config: BrainMambaConfig) -> None:
        super().__init__()
        self.patch, self.pooling = patch, config.pooling
        self.token_values = config.width * config.layers
        self.embed = nn.Linear(patch, config.width)
        self.scans = nn.ModuleList(NormedMamba(config) for _ in range(config.layers))

    def _encode(self, series: Tensor, identity: Tensor | None, weights: Tensor) -> Tensor:
        tokens = self.embed(patches(series, self.patch))
        if identity is not None:
            tokens = tokens + identity[:, None]
        for scan in self.scans:
            tokens = tokens + scan(tokens.flatten(0, 2)).view_as(tokens)
        return (tokens * weights).sum(3)

    def forward(self, series: Tensor, identity: Tensor | None, mask: Tensor) -> Tensor:
        if self.pooling == "last":
            mask = mask & (mask.cumsum(3) == mask.sum(3, keepdim=True))
        weights = mask / mask.sum(3, keepdim=True).to(series.dtype)
        per_unit = series.shape[:2].numel() * mask.shape[3] * self.token_values
        size = max(1, _block_values(series.device) // per_unit)
        blocks = series.split(size, 2)
        identities = [None] * len(blocks) if identity is None else identity.split(size)
        room = KEPT_VALUES[series.device.type] // per_unit
        encodings = []
        for number, (block, own) in enumerate(zip(blocks, identities, strict=True), 1):
            room -= block.shape[2]
            # The backward pass starts with the last block, so computing that one again would save nothing.
            if room >= 0 or number == len(blocks):
                encodings.append(self._encode(block, own, weights))
            else:
                encodings.append(recomputed(self._encode, block, own, weights))
        return torch.cat(encodings, 2)


class BTMamba(nn.Module):
    def __init__(self, units: int, patch: int, config: BrainMambaConfig) -> None:
        super().__init__()
        self.mixer = CrossVariateMLP(units, config) if config.mixer != "none" else None
        self.variates = VariateEncoder(patch, config)

    def forward(self, inputs: Inputs, batch: Batch, identity: Tensor | None) -> Tensor:
        """Batch × windows × units × width."""
        series = self.mixer(inputs, batch) if self.mixer else inputs.signal
        return self.variates(series, identity, patch_mask(batch, self.variates.patch))
