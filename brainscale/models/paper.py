"""BrainMamba as in Behrouz and Hashemi (2024): two views of each unit, on one set of units.

BNMamba (section 4.1) encodes the graph, and BTMamba (section 4.2) the time series. Eq. 9 is in `heads.py`,
and Eq. 10 in `contrastive.py`.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.config.job import Finetune
from brainscale.config.model import PaperConfig
from brainscale.data.units import match_units, same_units
from brainscale.errors import UserError
from brainscale.kernels import simulated
from brainscale.models.anatomy import Anatomy
from brainscale.models.architecture import InputSpec
from brainscale.models.edges import Edges
from brainscale.models.encoder import Amount, Encoder, Encoding, TargetKind, Transfer
from brainscale.models.inputs import Batch
from brainscale.models.sequences import NormedMamba, Readout, masked_mean, recomputed, scan_in_order

# In values of tokens: a block of units, and the most whose activations are all kept.
BLOCK_VALUES = {"cpu": 2**19, "cuda": 2**27}
KEPT_VALUES = {"cpu": 2**26, "cuda": 2**26}
# A block's activations take at most this share of a GPU.
_BLOCK_SHARE = 1 / 7
# What a GPU keeps for each value of a token.
_TOKEN_BYTES = 80


def _block_values(device: torch.device) -> int:
    """On a GPU, small blocks would leave it waiting for the host to launch their kernels."""
    most = BLOCK_VALUES[simulated.device.get() or device.type]
    if device.type != "cuda":
        return most
    room = _BLOCK_SHARE * torch.cuda.get_device_properties(device).total_memory
    return min(most, int(room / _TOKEN_BYTES))


def patches(series: Tensor, size: int) -> Tensor:
    """From … × time to … × patches × size. The last patch is filled with zeros."""
    return F.pad(series, (0, -series.shape[-1] % size)).unflatten(-1, (-1, size))


def patch_mask(batch: Batch, size: int) -> Tensor:
    """Batch × 1 × 1 × patches × 1; False for the patches that are all padding."""
    return batch.in_time[:, None, None, ::size, None]


def last_patch(mask: Tensor) -> Tensor:
    return mask & (mask.cumsum(3) == mask.sum(3, keepdim=True))


def standardised_across_units(signal: Tensor, batch: Batch) -> Tensor:
    """Centres and scales the present units at each time point."""
    present = batch.present[:, None, :, None]
    centred = (signal - masked_mean(signal, present, 2)[:, :, None]) * present
    return centred * torch.rsqrt(masked_mean(centred.square(), present, 2)[:, :, None] + 1e-5)


class Tokenizer(nn.Module):
    """The paper's Phi: each unit's positional encoding beside its mean patch."""

    def __init__(self, config: PaperConfig) -> None:
        super().__init__()
        assert config.patch
        self.patch = config.patch
        self.embed = nn.Linear(config.anchors + self.patch, config.width)

    def forward(self, signal: Tensor, batch: Batch, anatomy: Anatomy) -> Tensor:
        mean_patch = masked_mean(patches(signal, self.patch), patch_mask(batch, self.patch), 3)
        position = anatomy.position_code.expand(*mean_patch.shape[:2], -1, -1)
        return self.embed(torch.cat([position, mean_patch], -1))


class Graphs:
    """The graphs of all samples and windows as one graph, without the edges of missing units."""

    def __init__(self, batch: Batch) -> None:
        _, windows, units, places = batch.neighbours.shape
        if not places:
            raise UserError(
                "The paper's encoder reads graphs, and these samples have none. Read them through "
                "store.with_graphs() or Dataset(..., graphs=True), or shard with graph.stored: true."
            )
        self.present = batch.present.repeat_interleave(windows, 0)
        # Places beyond the number of units are empty.
        neighbours = batch.neighbours[..., :units].flatten(0, 1)
        own = torch.arange(units, device=neighbours.device)[:, None]
        # An empty place is a loop of weight zero, so no size depends on the values and no unit is a hub.
        self.sources = torch.where(neighbours >= 0, neighbours, own)
        self.edges = (neighbours >= 0) & self.present[..., None] & self._at_sources(self.present)
        self.degree = self.edges.sum(-1)
        starts = units * torch.arange(len(neighbours), device=neighbours.device)[:, None, None]
        self._joined = Edges((self.sources + starts).flatten(0, 1))
        self._weights = self.edges.flatten(0, 1).to(batch.signal.dtype)

    def summed(self, tokens: Tensor) -> Tensor:
        """Graphs × units × width: the sum of each unit's neighbours."""
        return self._joined.sum(tokens.flatten(0, 1), self._weights).view_as(tokens)

    def _at_sources(self, values: Tensor) -> Tensor:
        return values.gather(1, self.sources.flatten(1)).view_as(self.sources)

    def boundary_edges(self, anatomy: Anatomy) -> Tensor:
        """Graphs × systems: the edges that have just one end in each system."""
        own, theirs = anatomy.system[None, :, None].expand_as(self.sources), anatomy.system[self.sources]
        crossing = (self.edges & (own != theirs)).flatten(1).long()
        counts = crossing.new_zeros(len(crossing), anatomy.systems)
        return counts.scatter_add_(1, own.flatten(1), crossing).scatter_add_(1, theirs.flatten(1), crossing)


def functional_order(batch: Batch, graphs: Graphs, anatomy: Anatomy, shuffle: bool) -> Tensor:
    """Graphs × units: systems by rising number of boundary edges, then the missing units.

    With `shuffle`, the units of a system come in a random order.
    """
    rank = graphs.boundary_edges(anatomy).argsort(dim=-1, stable=True).argsort(-1)
    key = torch.where(graphs.present, rank[:, anatomy.system], anatomy.systems).double()
    if shuffle:
        key = key + batch.uniform("order", *batch.neighbours.shape[1:3]).flatten(0, 1)
    return key.argsort(dim=-1, stable=True)


def random_order(batch: Batch, shuffle: bool) -> Tensor:
    """The ablation of `functional_order`: any order with `shuffle`, and else the units' own."""
    _, windows, units, _ = batch.neighbours.shape
    key = ~batch.present.repeat_interleave(windows, 0)
    if shuffle:
        key = key.double() + batch.uniform("order", windows, units).flatten(0, 1)
    return key.argsort(dim=-1, stable=True)


class MessagePassing(nn.Module):
    """Eq. 6. The messages are linear, so their sum needs one sparse product and no tensor per edge."""

    def __init__(self, config: PaperConfig) -> None:
        super().__init__()
        self.local = nn.Linear(2 * config.width, config.width, bias=False)

    def forward(self, tokens: Tensor, graphs: Graphs) -> Tensor:
        return tokens + self.local(torch.cat([graphs.degree[..., None] * tokens, graphs.summed(tokens)], -1))


class BNMamba(nn.Module):
    def __init__(self, config: PaperConfig, messages: type[MessagePassing] = MessagePassing) -> None:
        super().__init__()
        passes = config.layers * (config.messages != "none")
        self.messages = nn.ModuleList(messages(config) for _ in range(passes))
        self.scans = nn.ModuleList(NormedMamba(config) for _ in range(config.layers))

    def forward(self, tokens: Tensor, graphs: Graphs, order: Tensor) -> Tensor:
        """Eq. 7, on graphs × units × width."""
        for layer, scan in enumerate(self.scans):
            local = self.messages[layer](tokens, graphs) if self.messages else tokens
            tokens = local + scan_in_order(scan, tokens, order[:, None])
        return tokens


class CrossVariateMLP(nn.Module):
    """Eq. 8 through a bottleneck: mixes the standardised units at each time point."""

    def __init__(self, units: int, config: PaperConfig) -> None:
        super().__init__()
        self.down = nn.Linear(units, config.bottleneck)
        self.up = nn.Linear(config.bottleneck, units, bias=False)

    def forward(self, across: Tensor, batch: Batch) -> Tensor:
        hidden = F.gelu(self.down(across.mT)) * batch.in_time[:, None, :, None]
        return self.up(hidden).mT * batch.present[:, None, :, None]


class VariateEncoder(nn.Module):
    """Scans each unit's patches, a block of units at a time. Past a budget, the backward pass computes the
    blocks again, so that memory does not hold the activations of the whole brain."""

    zero3 = "leaf"

    def __init__(self, patch: int, config: PaperConfig) -> None:
        super().__init__()
        self.patch = patch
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

    def forward(self, series: Tensor, mask: Tensor, identity: Tensor | None = None) -> Tensor:
        """Gives the mean of the scan's outputs that `mask` marks. `identity` is added to a unit's tokens."""
        weights = mask / mask.sum(3, keepdim=True).to(series.dtype)
        if torch.compiler.is_exporting():  # for any batch size
            return self._encode(series, identity, weights)
        per_unit = series.shape[:2].numel() * mask.shape[3] * self.token_values
        size = max(1, _block_values(series.device) // per_unit)
        blocks = series.split(size, 2)
        identities = [None] * len(blocks) if identity is None else identity.split(size)
        room = KEPT_VALUES[simulated.device.get() or series.device.type] // per_unit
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
    def __init__(self, units: int, patch: int, config: PaperConfig) -> None:
        super().__init__()
        self.mixer = CrossVariateMLP(units, config) if config.mixer != "none" else None
        self.variates = VariateEncoder(patch, config)

    def forward(self, signal: Tensor, across: Tensor, batch: Batch) -> Tensor:
        """Gives batch × windows × units × width: the scan's last output for each unit."""
        series = self.mixer(across, batch) if self.mixer else signal
        return self.variates(series, last_patch(patch_mask(batch, self.variates.patch)))


class AcrossWindows(nn.Module):
    """Section 4.3: scans each unit's encodings over a sample's windows, and keeps the last."""

    def __init__(self, config: PaperConfig, windows: int) -> None:
        super().__init__()
        self.scan = NormedMamba(config) if windows > 1 else None
        self.norm = nn.LayerNorm(config.width)

    def forward(self, encodings: Tensor) -> Tensor:
        last = encodings[:, -1]
        if self.scan is not None:
            last = last + self.scan(encodings.transpose(1, 2).flatten(0, 1))[:, -1].view_as(last)
        return self.norm(last)


class PaperBrainMamba(Encoder):
    """Everything before Eq. 9. A unit's encoding is the paper's H beside its Upsilon."""

    objective = "contrastive"
    config: PaperConfig
    # The weights with an entry for each unit, and the axis that holds them.
    by_unit: ClassVar = {"bt.mixer.up.weight": 0, "bt.mixer.down.weight": 1}

    def __init__(self, config: PaperConfig, specs: Sequence[InputSpec]) -> None:
        super().__init__(config, specs)
        assert config.patch
        (spec,) = specs
        self.unit_width = config.view_count * config.width
        self.anatomy = Anatomy.of(spec.units, anchors=config.anchors)
        if config.views != "series":
            self.tokenizer = Tokenizer(config)
            self.bn = BNMamba(config)
            self.bn_windows = AcrossWindows(config, spec.shape.windows)
        if config.views != "network":
            self.bt = BTMamba(len(spec.units), config.patch, config)
            self.bt_windows = AcrossWindows(config, spec.shape.windows)

    @classmethod
    def head_defaults(
        cls, config: PaperConfig, head: Finetune, kind: TargetKind, amount: Amount
    ) -> dict[str, Any]:
        loss = {"loss": "cross-entropy"} if head.task == "classification" else {}
        return super().head_defaults(config, head, kind, amount) | loss

    def explained_inputs(self, batch: Batch) -> tuple[Tensor, ...]:
        signal = batch.masked_signal()
        return signal, standardised_across_units(signal, batch)

    def forward(self, batch: Batch, across: Tensor | None = None) -> Encoding:
        batch.require_shape(self.specs[0])
        signal, graphs = batch.masked_signal(), Graphs(batch)
        if self.config.order == "functional":
            order = functional_order(batch, graphs, self.anatomy, shuffle=self.training)
        else:
            order = random_order(batch, shuffle=self.training)
        views = []
        if self.config.views != "series":
            tokens = self.tokens(signal, batch)
            views.append(self.bn_windows(self.bn(tokens.flatten(0, 1), graphs, order).view_as(tokens)))
        if self.config.views != "network":
            across = standardised_across_units(signal, batch) if across is None else across
            views.append(self.bt_windows(self.series(signal, across, batch)))
        last_order = order.view(batch.signal.shape[:3])[:, -1]
        return Encoding(units=torch.cat(views, 2) * batch.present[..., None], order=last_order)

    def tokens(self, signal: Tensor, batch: Batch) -> Tensor:
        return self.tokenizer(signal, batch, self.anatomy)

    def series(self, signal: Tensor, across: Tensor, batch: Batch) -> Tensor:
        return self.bt(signal, across, batch)

    def new_readout(self) -> Readout:
        return Readout(self.config, self.config.readout == "bidirectional", adds_mean=False)

    @torch.no_grad()
    def load_from(self, source: Encoder, same_cleaning: bool) -> Transfer:
        """Weights that belong to a unit follow it to its match."""
        old_units, new_units = source.specs[0].units.table, self.specs[0].units.table
        match, named = match_units(old_units, new_units)
        old, loaded = source.state_dict(), []
        for name, weight in self.named_parameters():
            if name in self.by_unit:
                if copy_matched(old[name], weight, match, len(old_units), self.by_unit[name]):
                    loaded.append(name)
            elif name in old and old[name].shape == weight.shape:
                weight.copy_(old[name])
                loaded.append(name)
        found = int((match >= 0).sum())
        summary = (
            f"Of {len(match)} units, {named} were matched by name and {found - named} by position, and "
            f"{len(match) - found} are new."
        )
        return Transfer(loaded, same_cleaning and same_units(old_units, new_units), summary)


def copy_matched(old: Tensor, new: Tensor, match: np.ndarray, old_count: int, axis: int) -> bool:
    """Copies each place's weights from its match. An axis can hold the places once for each frequency
    band."""
    old, new = old.unflatten(axis, (-1, old_count)), new.unflatten(axis, (-1, len(match)))
    if old.shape[axis] != new.shape[axis] or not (found := torch.from_numpy(match >= 0)).any():
        return False
    values = old.index_select(axis + 1, torch.from_numpy(match)[found])
    # Weights along axis 1 are summed over the places, and that sum should keep its size.
    new.index_copy_(axis + 1, found.nonzero()[:, 0], values * (old_count / int(found.sum()) if axis else 1))
    return True
