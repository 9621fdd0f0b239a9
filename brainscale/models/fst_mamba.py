"""FST-Mamba (Wei et al. 2024) on dynamic connectivity.

A block reads only the time mean and the space mean of its input (Eq. 5), and puts out a product of a map and
a gate (Eq. 6). Embedding and merging are linear. So the two means are carried from block to block, and the
components × components × frames × channels tensor is never formed.

The paper shares every weight among the cells and ends with their mean, which cannot tell one connection from
another. `connections` adds what it takes to learn which of them matter.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.config.model import FSTMambaConfig
from brainscale.models.anatomy import ConnectivityMeans
from brainscale.models.inputs import Average, Batch
from brainscale.models.mamba import SelectiveSSM
from brainscale.models.rope import rope, sinusoids, sym_rope
from brainscale.models.sequences import NO_NOISE, Noise, masked_mean, scan_in_order, valid_first

# A correlation that varies less than this between samples is not magnified further.
_LEAST_SPREAD = 0.02
# The training noise on a standardised cell, and the length of all the cells' tokens together.
_CELL_NOISE, _READOUT_GAIN = 0.5, 4.0
# The scans start small and step slowly. Else they scramble the cells faster than the readout can follow.
_FIRST_SCALE, _SCAN_RATE = 0.1, 0.1


class Masks(NamedTuple):
    cells: Tensor  # batch × rows × columns
    frames: Tensor  # batch × frames

    def over_cells(self, values: Tensor) -> Tensor:
        """The space mean, as batch × 1 × channels."""
        return masked_mean(values, self.cells[..., None], (1, 2))[:, None]

    def over_frames(self, values: Tensor) -> Tensor:
        """The time mean, as batch × 1 × 1 × channels."""
        return masked_mean(values, self.frames[..., None], 1)[:, None, None]


def _compact(order: Tensor, valid: Tensor) -> Tensor:
    """Each sample's copy of `order` (sequences × length), with its masked tokens last."""
    return valid_first(order.expand(len(valid), -1, -1), valid[:, None].expand(-1, len(order), -1))


def connectivity_orders(cells: Tensor, step: int | None, config: FSTMambaConfig) -> list[Tensor]:
    """The forward, backward and component-specific scans, as indices of the flattened matrix.

    With a step, CVR rolls the matrix by it, and CVA makes a sequence of the rows r that share r mod step.
    """
    size = cells.shape[1]
    rows = torch.arange(size * size, device=cells.device).view(size, size)
    if step and config.cvr:
        rows = rows.roll((step, step), (0, 1))
    groups = rows.view(-1, step if step and config.cva else 1, size).transpose(0, 1).flatten(1)
    orders = [groups, groups.flip(1), rows][: 2 + config.component_scan]
    return [_compact(order, cells.flatten(1)) for order in orders]


def temporal_orders(frames: Tensor) -> list[Tensor]:
    forward = torch.arange(frames.shape[1], device=frames.device)[None]
    return [_compact(order, frames) for order in (forward, forward.flip(1))]


class MultiScanMamba(nn.Module):
    """Figure 2c: one pair of projections around a selective scan for each order."""

    def __init__(self, width: int, orders: int, config: FSTMambaConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.in_proj = nn.Linear(width, 2 * config.expand * width, bias=False)
        self.scans = nn.ModuleList(
            SelectiveSSM(width, config.state, expand=config.expand) for _ in range(orders)
        )
        self.out_proj = nn.Linear(config.expand * width, width, bias=False)
        if config.connections:
            with torch.no_grad():
                self.out_proj.weight.mul_(_FIRST_SCALE)

    def forward(self, tokens: Tensor, orders: list[Tensor]) -> Tensor:
        xz = self.in_proj(self.norm(tokens))
        first, *others = (
            scan_in_order(scan, xz, order) for scan, order in zip(self.scans, orders, strict=True)
        )
        return self.out_proj(sum(others, first))


class Block(nn.Module):
    """Eq. 5."""

    zero3 = "leaf"

    def __init__(self, width: int, config: FSTMambaConfig) -> None:
        super().__init__()
        self.connectivity = (
            MultiScanMamba(width, 2 + config.component_scan, config)
            if config.branches != "temporal"
            else None
        )
        self.temporal = MultiScanMamba(width, 2, config) if config.branches != "connectivity" else None

    def forward(
        self, cells: Tensor, frames: Tensor, cell_orders: list[Tensor], frame_orders: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        if self.connectivity:
            cells = cells + self.connectivity(cells.flatten(1, 2), cell_orders).view(cells.shape)
        return cells, frames + self.temporal(frames, frame_orders) if self.temporal else frames


class Stage(nn.Module):
    def __init__(self, depth: int, width: int, step: int, config: FSTMambaConfig) -> None:
        super().__init__()
        self.step, self.config = step, config
        self.blocks = nn.ModuleList(Block(width, config) for _ in range(depth))

    def forward(self, cells: Tensor, frames: Tensor, masks: Masks) -> tuple[Tensor, Tensor]:
        """From the input's time mean and space mean to the map and the gate whose product is the output."""
        # CVA and CVR apply to every second block.
        cell_orders = [connectivity_orders(masks.cells, step, self.config) for step in (None, self.step)]
        frame_orders, positions = temporal_orders(masks.frames), masks.frames.cumsum(1) - 1
        if self.config.positions == "symrope":
            cells, frames = sym_rope(cells), rope(frames, positions)
        elif self.config.positions == "absolute":
            places = torch.arange(cells.shape[1] ** 2, device=cells.device).view(cells.shape[1:3])
            cells, frames = cells + sinusoids(places, cells), frames + sinusoids(positions, frames)
        for index, block in enumerate(self.blocks):
            if index:
                gate = frames.sigmoid()
                cells, frames = cells * masks.over_frames(gate), gate * masks.over_cells(cells)
            cells, frames = block(cells, frames, cell_orders[index % 2], frame_orders)
        if self.config.positions == "symrope" and self.config.unrope:
            cells, frames = sym_rope(cells), rope(frames, positions, inverse=True)
        return cells, frames.sigmoid()


def quadrants(cells: Tensor) -> Tensor:
    """Puts the cells (i, j), (i, j + N/2), (i + N/2, j) and (i + N/2, j + N/2) side by side."""
    return torch.cat([part for half in cells.chunk(2, 1) for part in half.chunk(2, 2)], -1)


def neighbours(cells: Tensor) -> Tensor:
    """Puts each 2 × 2 patch side by side, so that a linear map of them is a strided convolution."""
    return torch.cat([cells[:, row::2, column::2] for row in (0, 1) for column in (0, 1)], -1)


class ComponentMerging(nn.Linear):
    """Eq. 7, from a stage's map and gate to the two means of the next stage's input."""

    def __init__(self, width: int, next_width: int, config: FSTMambaConfig) -> None:
        super().__init__(4 * width, next_width, bias=False)
        self.gather = quadrants if config.merging == "components" else neighbours

    def forward(self, cells: Tensor, gate: Tensor, masks: Masks) -> tuple[Tensor, Tensor, Masks]:  # type: ignore[override]
        merged, gate = self.gather(cells * masks.cells[..., None]), gate.repeat(1, 1, 4)
        masks = Masks(self.gather(masks.cells[..., None]).any(-1), masks.frames)
        project = super().forward
        return project(merged * masks.over_frames(gate)), project(gate * masks.over_cells(merged)), masks


class FSTMamba(nn.Module):
    """Maps dFNC to one vector of `width` for each sample.

    Parameters
    ----------
    config : FSTMambaConfig
    extra_channels : int
        How many values of each component stand beside the correlations.
    components : int
        The size of the matrix. Only `config.connections` ties the model to one.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, config: FSTMambaConfig, extra_channels: int = 0, components: int = 0) -> None:
        super().__init__()
        widths = config.widths
        self.multiple = math.lcm(*(step << stage for stage, step in enumerate(config.steps)))
        self.embed = nn.Linear(1, widths[0])
        self.stages = nn.ModuleList(
            Stage(*sizes, config) for sizes in zip(config.depths, widths, config.steps, strict=True)
        )
        self.merges = nn.ModuleList(ComponentMerging(*pair, config) for pair in pairwise(widths))
        self.norm = nn.LayerNorm(widths[-1])
        self.connections, self.width = config.connections, widths[-1]
        if config.connections:
            self.register_buffer("centre", torch.zeros(components, components))
            self.register_buffer("spread", torch.ones(components, components))
            self.width *= ((components + -components % self.multiple) >> len(self.merges)) ** 2
            self.lr_factor = _SCAN_RATE
        if extra_channels:
            # At zero, training starts from the paper's model.
            self.embed_extra = nn.Linear(extra_channels, widths[0], bias=False)
            nn.init.zeros_(self.embed_extra.weight)

    def standardise(self, average: Average, connectivity: Callable[[Batch], ConnectivityMeans]) -> None:
        """Fits each cell's centre and spread."""

        def moments(batch: Batch) -> Tensor:
            cells, _, _, present = (each[0] for each in connectivity(batch))
            return torch.stack([torch.ones_like(cells), cells, cells.square()]) * present.outer(present)

        found = average(moments)
        mean, square = found[1:] / found[0].clamp(min=1e-9)
        self.centre.copy_(mean)
        self.spread.copy_((square - mean.square()).clamp(min=_LEAST_SPREAD**2).sqrt())

    def forward(
        self, dfnc: ConnectivityMeans, extra: Tensor | None = None, noise: Noise = NO_NOISE
    ) -> Tensor:
        """`extra` is batch × components × channels."""
        cells, frames, in_time, present = dfnc
        pairs = present[:, :, None] & present[:, None]
        if self.connections:
            cells = noise((cells - self.centre) / self.spread, "cells", _CELL_NOISE)
        cells, frames = self.embed(cells[..., None]), self.embed(frames[..., None])
        if extra is not None:
            ends = self.embed_extra(extra)
            beside = ends[:, :, None] + ends[:, None]
            cells, frames = cells + beside, frames + Masks(pairs, in_time).over_cells(beside)
        padding = (0, -present.shape[1] % self.multiple) * 2
        cells, masks = F.pad(cells, (0, 0, *padding)), Masks(F.pad(pairs, padding), in_time)
        cells, gate = self.stages[0](cells, frames, masks)
        for merge, stage in zip(self.merges, self.stages[1:], strict=True):
            cells, frames, masks = merge(cells, gate, masks)
            cells, gate = stage(cells, frames, masks)
        if self.connections:  # every token goes to the output layer, which has weights for each
            tokens = self.norm(cells * masks.over_frames(gate)) * masks.cells[..., None]
            return tokens.flatten(1) * (_READOUT_GAIN / math.sqrt(self.width))
        return self.norm((masks.over_cells(cells) * masks.over_frames(gate)[:, 0])[:, 0])
