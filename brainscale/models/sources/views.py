"""The two views of the sources: their course in time, and their graph."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from brainscale.config.model import BrainMambaConfig
from brainscale.models.mamba import Mamba
from brainscale.models.sequences import masked_mean, take
from brainscale.models.sources.series import Series, resample, resampled_lengths
from brainscale.models.whitening import soft_log

# Wider layers step their matrices more slowly in proportion, so that one rate suits every size.
_BASE_WIDTH = 96
_TIME_WAVES, _SHORTEST_PERIOD, _LONGEST_PERIOD = 16, 3, 160
# New layers start small, so that the first steps train a nearly linear model.
_SMALL = 0.3
# A covariance is shrunk as if it had this many more time points of silence, and then gets this ridge.
_PRIOR_POINTS, _RIDGE = 16, 0.3
_READ_CHANNELS = 16


def lr_factor(width: int) -> float:
    return min(1.0, _BASE_WIDTH / width)


class TwoWayMamba(nn.Module):
    """A residual layer that scans forwards and backwards with one Mamba block."""

    zero3 = "fused"

    def __init__(self, width: int, layers: int, config: BrainMambaConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mamba = Mamba(width, config.state, expand=config.expand, selective=config.selective)
        # Half of the channels start with the directions' difference, or the layer could not tell them apart.
        self.backward_gain = nn.Parameter(1 - 2.0 * (torch.arange(width) % 2))
        with torch.no_grad():
            self.mamba.out_proj.weight.mul_(_SMALL / math.sqrt(layers))

    def forward(self, tokens: Tensor, reverse: Tensor) -> Tensor:
        """`reverse` (rows × tokens) turns each row's tokens round, and leaves its padding last."""
        normed = self.norm(tokens)
        forwards, backwards = self.mamba(torch.cat([normed, take(normed, reverse)])).chunk(2)
        return (tokens + forwards).addcmul(take(backwards, reverse), self.backward_gain)


class SeriesView(NamedTuple):
    tokens: Tensor  # rows × patches × width
    counts: Tensor  # rows: the patches before the padding
    summary: Tensor  # rows × width


class SeriesEncoder(nn.Module):
    """Brings the sources to the model's rate, and scans patches of all of them in time."""

    def __init__(self, config: BrainMambaConfig) -> None:
        super().__init__()
        assert config.patch
        self.patch, width = config.patch, config.width
        self.lr_factor = lr_factor(width)
        self.embed = nn.Linear(self.patch * config.sources, width, bias=False)
        self.embed_hidden = nn.Linear(self.patch, width, bias=False)
        self.embed_time = nn.Linear(2 * _TIME_WAVES, 2 * width)
        self.layers = nn.ModuleList(TwoWayMamba(width, config.layers, config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(width)
        nn.init.orthogonal_(self.embed.weight)
        nn.init.zeros_(self.embed_hidden.weight)
        nn.init.zeros_(self.embed_time.bias)
        with torch.no_grad():
            self.embed_time.weight.mul_(_SMALL)

    def forward(self, sources: Tensor, series: Series, windows: int) -> SeriesView:
        steps = resampled_lengths(series.lengths, series.ratio)
        counts = (steps + (self.patch - 1)) // self.patch
        patches = math.ceil((int((sources.shape[-1] - 1) / series.ratio.min()) + 1) / self.patch)
        channels = torch.cat([sources, series.visible.mean(1, keepdim=True)], 1).mT
        channels = resample(channels, series.lengths, series.ratio, patches * self.patch)
        inside = torch.arange(patches * self.patch, device=steps.device) < steps[:, None]
        channels = (channels * inside[..., None]).unflatten(1, (patches, self.patch))
        values, seen = channels.split([sources.shape[1], 1], -1)

        index = torch.arange(patches, device=steps.device)
        real = index < counts[:, None]
        # A sample's later windows continue its clock.
        clock = index[None]
        if windows > 1:
            clock = clock + (torch.arange(len(counts), device=steps.device) % windows * counts)[:, None]
        fastest, slowest = (math.log10(2 * math.pi / each) for each in (_SHORTEST_PERIOD, _LONGEST_PERIOD))
        speeds = torch.logspace(fastest, slowest, _TIME_WAVES, device=steps.device, dtype=sources.dtype)
        angles = clock[..., None] * speeds
        shift, gain = self.embed_time(torch.cat([angles.sin(), angles.cos()], -1)).chunk(2, -1)

        tokens = self.embed(values.flatten(2)) + self.embed_hidden(1 - seen.detach().squeeze(-1)) + shift
        reverse = torch.where(real, counts[:, None] - 1 - index, index)
        for layer in self.layers:
            tokens = layer(tokens, reverse)
        tokens = self.norm(tokens)
        # With a gain for each moment, the mean can weigh what happens by when it does.
        return SeriesView(tokens, counts, masked_mean(tokens * (1 + gain), real[..., None], 1))


class GraphView(NamedTuple):
    nodes: Tensor  # rows × sources × the graph's width
    summary: Tensor  # rows × `summary_width`


class GraphEncoder(nn.Module):
    """The sources are the nodes, and the window's own covariance weighs the edges.

    Each layer passes messages along the edges and then scans the nodes.
    """

    def __init__(self, config: BrainMambaConfig) -> None:
        super().__init__()
        width, layers = config.graph_width, math.ceil(config.layers / 4)
        self.lr_factor = lr_factor(width)
        self.read = min(width, _READ_CHANNELS)
        self.summary_width = config.sources * self.read
        # As long as the series' summary, so that neither view learns faster.
        self.gain = math.sqrt(config.width / self.summary_width)
        self.embed = nn.Linear(config.sources + 1, width, bias=False)
        self.identity = nn.Parameter(torch.zeros(config.sources, width))
        self.messages = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(layers))
        self.layers = nn.ModuleList(TwoWayMamba(width, layers, config) for _ in range(layers))
        nn.init.orthogonal_(self.embed.weight, 3.0)

    def forward(self, sources: Tensor, series: Series) -> GraphView:
        # The graph is so small that the casts to bf16 would cost more than they save.
        with torch.autocast(sources.device.type, enabled=False):
            return self._view(sources, series)

    def _view(self, sources: Tensor, series: Series) -> GraphView:
        seen = series.visible.amax(1, keepdim=True)
        means = masked_mean(sources, seen, 2)[..., None]
        centred = (sources - means) * seen
        covariance = centred @ centred.mT / (seen.sum(2, keepdim=True) + _PRIOR_POINTS)
        power = covariance.diagonal(0, 1, 2).mean(1)[:, None, None]
        identity = torch.eye(sources.shape[1], device=sources.device)
        edges = soft_log((covariance / (power + _RIDGE) * (1 + _RIDGE)).add(identity, alpha=_RIDGE))
        nodes = self.embed(torch.cat([edges, means], 2)) + self.identity
        reverse = torch.arange(nodes.shape[1] - 1, -1, -1, device=nodes.device).expand(len(nodes), -1)
        for message, layer in zip(self.messages, self.layers, strict=True):
            nodes = layer(nodes.add(message(edges @ nodes), alpha=_SMALL), reverse)
        return GraphView(nodes, self.gain * nodes[..., : self.read].flatten(1))
