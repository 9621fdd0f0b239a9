"""BNMamba, the brain network encoder (BrainMamba, section 4.1)."""

import torch
from torch import Tensor, nn

from brainscale.config.model import BrainMambaConfig
from brainscale.models.anatomy import Anatomy
from brainscale.models.edges import Edges
from brainscale.models.inputs import Batch
from brainscale.models.sequences import NormedMamba, scan_in_order


class Graphs:
    """The graphs of all samples and windows as one graph, without the edges of missing units."""

    def __init__(self, batch: Batch) -> None:
        _, windows, units, _ = batch.neighbours.shape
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

    def __init__(self, config: BrainMambaConfig) -> None:
        super().__init__()
        self.average = config.messages == "mean"
        self.local = nn.Linear(2 * config.width, config.width, bias=False)

    def forward(self, tokens: Tensor, graphs: Graphs) -> Tensor:
        degree = graphs.degree[..., None]
        summed = torch.cat([degree * tokens, graphs.summed(tokens)], -1)
        return tokens + self.local(summed / degree.clamp(min=1) if self.average else summed)


class BNMamba(nn.Module):
    def __init__(self, config: BrainMambaConfig) -> None:
        super().__init__()
        passes = config.layers * (config.messages != "none")
        self.messages = nn.ModuleList(MessagePassing(config) for _ in range(passes))
        self.scans = nn.ModuleList(NormedMamba(config) for _ in range(config.layers))

    def forward(self, tokens: Tensor, graphs: Graphs, order: Tensor) -> Tensor:
        """Eq. 7, on graphs × units × width."""
        for layer, scan in enumerate(self.scans):
            local = self.messages[layer](tokens, graphs) if self.messages else tokens
            tokens = local + scan_in_order(scan, tokens, order[:, None])
        return tokens
