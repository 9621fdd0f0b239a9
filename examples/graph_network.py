"""A graph convolutional network from PyTorch Geometric, on the graphs of a store.

finetune:
  graph: {target: diagnosis, model: "examples/graph_network.py:GraphNetwork", options: {width: 16}}
"""

import torch
from torch import Tensor, nn
from torch_geometric.nn import SAGEConv


class GraphNetwork(nn.Module):
    """A unit's features are its correlations with all units, so this suits parcels and channels."""

    def __init__(self, n_chans: int, n_outputs: int, n_times: int, width: int = 16, dropout: float = 0.5):
        super().__init__()
        self.first, self.second = SAGEConv(n_chans, width), SAGEConv(width, width)
        self.output = nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(n_chans * width, n_outputs))

    def forward(self, signal: Tensor, neighbours: Tensor) -> Tensor:
        """An argument called `neighbours` gets each unit's: batch × units × k, and -1 where there is none."""
        batch, units, _ = signal.shape
        unit_length = nn.functional.normalize(signal - signal.mean(2, keepdim=True), dim=2)
        nodes = (unit_length @ unit_length.mT).flatten(0, 1)
        # The samples become one graph of batch × units nodes. A node stands in for a neighbour that it lacks.
        own = torch.arange(batch * units, device=signal.device).view(batch, units, 1).expand_as(neighbours)
        others = torch.where(neighbours < 0, own, neighbours + own[:, :1])
        edges = torch.stack([others.flatten(), own.flatten()])
        nodes = self.second(self.first(nodes, edges).relu(), edges).relu()
        return self.output(nodes.view(batch, units, -1))
