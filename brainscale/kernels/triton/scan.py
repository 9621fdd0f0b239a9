"""The selective scan: autograd and buffers around `scan_kernels.py`."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from brainscale.kernels.triton import scan_kernels as kernels
from brainscale.kernels.triton.launching import launch, rows

# Enough warps to fill a large GPU. It does not depend on the device, and so neither does the order of sums.
_PROGRAMS = 4096
_TILE = 512  # state values per program, which is 16 per thread
_CHAIN_TILE, _CHAIN_SPAN = 2048, 64  # values per program, and the most chunks among them


class _Grid:
    def __init__(self, x: Tensor, A: Tensor, length: int) -> None:
        (states, channels), self.length = A.shape, length
        padded = triton.next_power_of_2(states)
        block = min(32, _TILE // padded)
        self.blocks = triton.cdiv(channels, block)
        self.per_sequence = triton.cdiv(length, kernels.CHUNK.value)
        self.chunks = len(x) // length * self.per_sequence
        self.workers = min(self.chunks, triton.cdiv(_PROGRAMS, self.blocks))
        self._constants = {"C": channels, "N": states, "BLOCK": block, "STATES": padded, "num_warps": 1}

    def launch(self, kernel: Any, *tensors: Tensor, **constants: Any) -> None:
        sizes = self.length, self.chunks, self.workers
        launch(kernel, self.workers * self.blocks, *tensors, *sizes, **constants, **self._constants)

    def leaving_states(
        self, dt: Tensor, A: Tensor, x: Tensor, BC: Tensor, z: Tensor, backward: bool
    ) -> Tensor:
        """The scan is linear in its state. So chunks are scanned from zero side by side, and then chained."""
        if self.per_sequence == 1:
            return A.new_empty(1)  # never read
        added, states = (A.new_empty(self.chunks, *A.shape) for _ in range(2))
        elapsed = A.new_empty(self.chunks, A.shape[1])
        self.launch(
            kernels.summarise, dt, A, x, BC, z, added, elapsed, Z_STRIDE=z.stride(0), BACKWARD=backward
        )
        span = min(_CHAIN_SPAN, triton.next_power_of_2(self.per_sequence))
        cells = min(_CHAIN_TILE // span, triton.next_power_of_2(A.numel()))
        programs = self.chunks // self.per_sequence * triton.cdiv(A.numel(), cells)
        constants = {"C": A.shape[1], "N": len(A), "CELLS": cells, "SPAN": span}
        launch(kernels.chain, programs, added, elapsed, A, states, self.per_sequence, backward, **constants)
        return states


class _SelectiveScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, length: int, *inputs: Tensor) -> Tensor:
        x, dt, A, BC, _, z = inputs
        ctx.grid = grid = _Grid(x, A, length)
        states, out = grid.leaving_states(dt, A, x, BC, z, backward=False), x.new_empty(x.shape)
        grid.launch(kernels.forward, *inputs, states, out, Z_STRIDE=z.stride(0))
        ctx.save_for_backward(*inputs, states)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, states = ctx.saved_tensors
        (x, dt, A, BC, D, z), grid, d_out = inputs, ctx.grid, d_out.contiguous()
        d_states = grid.leaving_states(dt, A, d_out, BC, z, backward=True)
        slots = triton.cdiv(min(grid.length, kernels.CHUNK.value), kernels.UNROLL.value)
        scratch = A.new_empty(grid.workers, slots, *A.shape)
        d_x, d_dt, d_z = (each.new_empty(x.shape) for each in (x, dt, z))
        d_BC = A.new_empty(len(x), grid.blocks, BC.shape[1])
        d_A, d_D = (each.new_empty(grid.workers, *each.shape) for each in (A, D))
        results = d_x, d_dt, d_z, d_BC, d_A, d_D
        grid.launch(
            kernels.backward, *inputs, states, d_states, d_out, scratch, *results, Z_STRIDE=z.stride(0)
        )
        return None, d_x, d_dt, d_A.sum(0), d_BC.sum(1), d_D.sum(0), d_z


def selective_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
    # Every thread reads all of B and C, so they are widened once, here.
    inputs = rows(x), rows(dt), A.float().T, rows(torch.cat([B, C], -1)).float(), D.float()
    return _SelectiveScan.apply(x.shape[1], *(each.contiguous() for each in inputs), rows(z)).view(x.shape)
