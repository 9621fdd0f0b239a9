"""The graph of the regions, which the default BrainMamba's head scans beside that of the sources."""

import math

import torch
from torch import Tensor, nn

from brainscale.config.model import BrainMambaConfig
from brainscale.models.anatomy import Anatomy
from brainscale.models.architecture import InputSpec
from brainscale.models.brainmamba import TwoWayMamba
from brainscale.models.classical import default_regions
from brainscale.models.inputs import Average, Batch
from brainscale.models.sequences import Noise
from brainscale.models.whitening import TangentSpace

# The training noise on an edge, which has a spread of 1: for fMRI, and with frequency bands.
_EDGE_NOISE, _BAND_EDGE_NOISE = 0.5, 2.0
# At the whole rate, the scan learns a few hundred training samples by heart.
_SCAN_RATE = 0.05
# The length of all the nodes' encodings together.
_GAIN = 0.7


class RegionGraph(nn.Module):
    """The regions are the nodes, and an edge says how their covariance departs from the training samples'.

    A few sources hold the strong patterns, but people and states differ as much in the weak connections.
    Each node gathers its neighbours' embeddings along its edges, and a Mamba layer then scans the nodes. Its
    weights belong to one set of regions, so it trains with the head.
    """

    def __init__(self, spec: InputSpec, config: BrainMambaConfig) -> None:
        super().__init__()
        self.anatomy = Anatomy.of(spec.units, regions=config.regions or default_regions(spec.shape))
        regions, width = self.anatomy.regions.count, math.ceil(config.width / 2)
        self.width = regions * width
        self.edges = TangentSpace(regions, spec.shape)
        self.embed = nn.Linear(self.edges.bands * regions, width, bias=False)
        self.layer = TwoWayMamba(width, 1, config)
        self.layer.lr_factor = _SCAN_RATE  # type: ignore[assignment]
        nn.init.normal_(self.embed.weight, std=self.embed.in_features**-0.5)

    def fit(self, average: Average) -> None:
        self.edges.fit(average, self.anatomy)

    def forward(self, batch: Batch, noise: Noise) -> Tensor:
        """Gives batch × `width`."""
        with torch.autocast(batch.signal.device.type, enabled=False):
            edges = self.edges(batch, batch.masked_signal(), self.anatomy).mean(1)
        nodes = self.embed(noise(edges, "regions", _BAND_EDGE_NOISE if self.edges.bins else _EDGE_NOISE))
        return self.layer(nodes).flatten(1) * (_GAIN / math.sqrt(self.width))
