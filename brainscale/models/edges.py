"""Sparse products that repeat bitwise on a GPU, and whose backward pass sorts nothing.

Each result is one sum, taken in a fixed order. The gradient is such a sum too, over the edges turned round.
"""

from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def weighted_rows(table: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Row i is the sum of `weights[i, j] * table[index[i, j]]` over j. The terms are never held in memory."""
    if torch.compiler.is_exporting():  # ONNX would loop over the rows
        return (table[index] * weights.to(table.dtype)[..., None]).sum(1)
    with torch.autocast(table.device.type, enabled=False):
        table = table.to(torch.promote_types(table.dtype, torch.float32))
        return F.embedding_bag(index, table, per_sample_weights=weights.to(table.dtype), mode="sum")


class _BySource(NamedTuple):
    edges: Tensor  # their numbers, sorted by source
    targets: Tensor  # the unit that each of those leads to
    starts: Tensor  # where each source's edges begin


class _ToSources(torch.autograd.Function):
    """Passes on what was read from a detached table, and gives the table its gradient."""

    @staticmethod
    def forward(ctx: Any, read: Tensor, table: Tensor, weights: Tensor | None, *by_source: Tensor) -> Tensor:
        ctx.save_for_backward(weights, *by_source)
        return read.view_as(read)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weights, rows, targets, starts = ctx.saved_tensors
        if weights is not None:  # a row of the gradient then serves all edges of its unit
            rows, weights = targets, weights.take(rows).to(upstream.dtype)
        by_row = upstream.flatten(0, -2).contiguous()
        gradient = F.embedding_bag(rows, by_row, starts, mode="sum", per_sample_weights=weights)
        return upstream, gradient, None, None, None, None


class Edges:
    """A graph in which every unit reads from as many others. `sources` is units × that many."""

    def __init__(self, sources: Tensor) -> None:
        self.sources = sources

    @cached_property
    def _by_source(self) -> _BySource:
        ordered, edges = self.sources.flatten().sort(stable=True)
        units = torch.arange(len(self.sources), device=edges.device)
        return _BySource(edges, edges // self.sources.shape[1], torch.searchsorted(ordered, units))

    def _with_gradient(self, read: Tensor, table: Tensor, weights: Tensor | None) -> Tensor:
        if not (table.requires_grad and torch.is_grad_enabled()):
            return read
        return _ToSources.apply(read, table, weights, *self._by_source)

    def gather(self, table: Tensor) -> Tensor:
        """Units × edges × features: the row of `table` at each edge's source."""
        return self._with_gradient(F.embedding(self.sources, table.detach()), table, None)

    def sum(self, table: Tensor, weights: Tensor) -> Tensor:
        """Units × features: those rows, summed with `weights` (units × edges), in at least float32."""
        summed = weighted_rows(table.detach(), self.sources, weights)
        return self._with_gradient(summed, table, weights.detach())
