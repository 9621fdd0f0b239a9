"""The selective scan in Triton.

A sequence is cut into chunks of `CHUNK` steps, so a short one is a single chunk. A program is one warp. It
keeps the float32 state of a block of channels in registers, and takes a chunk `UNROLL` steps at a time, so
that their loads overlap. A step past the end has a step size of zero, and so changes nothing.

Tensors have a row per step, `BC` has B and then C in each, and tiles are N states × C channels. Offsets of
rows and chunks are 64-bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from brainscale.kernels.triton.launching import launch, rows

CHUNK = tl.constexpr(64)
UNROLL = tl.constexpr(4)
_LOG2E = tl.constexpr(1.4426950408889634)
_LN2 = tl.constexpr(0.6931471805599453)
_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    # log(1 + e) as a series in e / (2 + e), because 1 + e would round small step sizes away.
    e = tl.exp2(-tl.abs(x) * _LOG2E)
    s = e / (2 + e)
    q = s * s
    return tl.maximum(x, 0.0) + s * (
        (((((q * (2 / 13) + 2 / 11) * q + 2 / 9) * q + 2 / 7) * q + 0.4) * q + 2 / 3) * q + 2
    )


@triton.jit
def _place(C: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, STATES: tl.constexpr) -> tuple:
    """This program's chunk or worker, its block of channels, and its state and channel indices."""
    blocks: tl.constexpr = (C + BLOCK - 1) // BLOCK
    block = tl.program_id(0) % blocks
    c = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    return tl.program_id(0) // blocks, block, tl.arange(0, STATES)[:, None], c


@triton.jit
def _chunk(chunk: tl.tensor, length: tl.tensor) -> tuple:
    """A chunk's first row and its number of steps, and whether chunks come before and after it."""
    per_sequence = tl.cdiv(length, CHUNK)
    start = chunk % per_sequence * CHUNK
    first = tl.cast(chunk // per_sequence, tl.int64) * length + start
    return first, tl.minimum(length - start, CHUNK), start > 0, start + CHUNK < length


@triton.jit
def _below(at: tl.tensor, SIZE: tl.constexpr, wanted: tl.tensor) -> tl.tensor:
    """`(at < SIZE) & wanted`, which Triton's interpreter turns into integers if `wanted` is a scalar."""
    return at < tl.where(wanted, SIZE, 0)


@triton.jit
def _read(
    tensor: tl.tensor, row: tl.tensor, STRIDE: tl.constexpr, at: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.load(tensor + row * STRIDE + at, mask, 0.0).to(tl.float32)


@triton.jit
def _prefetch(tensor: tl.tensor, rows: tl.tensor, STRIDE: tl.constexpr, at: tl.tensor) -> None:
    """Too few warps fit on a GPU to hide the wait for its memory, so each asks for its rows early."""
    if _IS_COMPILED:  # the interpreter has no assembly
        instruction: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(instruction, "=r,l", [tensor + rows * STRIDE + at], tl.int32, False, 1)


@triton.jit
def _coming(first: tl.tensor, start: tl.tensor, steps: tl.tensor, c: tl.tensor) -> tl.tensor:
    """A chunk's `UNROLL` rows from step `start` on, dealt out to the threads."""
    return first + tl.minimum(tl.maximum(c % UNROLL + start, 0), steps - 1)


@triton.jit
def _prefetch_inputs(
    dt: tl.tensor,
    x: tl.tensor,
    BC: tl.tensor,
    rows: tl.tensor,
    c: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
) -> None:
    _prefetch(dt, rows, C, c % C)
    _prefetch(x, rows, C, c % C)
    _prefetch(BC, rows, 2 * N, c % (2 * N))


@triton.jit
def _write(
    tensor: tl.tensor, row: tl.tensor, STRIDE: tl.constexpr, at: tl.tensor, mask: tl.tensor, value: tl.tensor
) -> None:
    tl.store(tensor + row * STRIDE + at, value.to(tensor.dtype.element_ty), mask)


@triton.jit
def _step_size(dt: tl.tensor, row: tl.tensor, C: tl.constexpr, c: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(mask, _softplus(_read(dt, row, C, c, mask)), 0.0)


@triton.jit
def _sum_channels(a: tl.tensor, b: tl.tensor, BLOCK: tl.constexpr, STATES: tl.constexpr) -> tuple:
    """The sums of each row of `a` and then of `b`, in one row, with their indices."""
    j = tl.arange(0, 2 * STATES)[None, :]
    if STATES == 16 and BLOCK == 32:
        # A thread holds one channel. Pairs of threads swap the halves that they will not go on with, which
        # takes 31 shuffles, where summing row by row takes 160.
        for level in tl.static_range(5):
            upper = (j & (16 >> level)) != 0
            partner = tl.broadcast_to(j ^ (16 >> level), a.shape)
            sums = tl.where(upper, b, a) + tl.gather(tl.where(upper, a, b), partner, 1)
            if level < 4:
                a, b = tl.split(tl.permute(tl.reshape(sums, (2, 8 >> level, 32)), (1, 2, 0)))
    else:
        sums = tl.reshape(tl.trans(tl.join(tl.sum(a, 1), tl.sum(b, 1))), (1, 2 * STATES))
    return sums, j


# fmt: off
@triton.jit(do_not_specialize=["length"])
def summarise_kernel(
    dt: tl.tensor, A: tl.tensor, x: tl.tensor, BC: tl.tensor, z: tl.tensor, added: tl.tensor,
    elapsed: tl.tensor, length: tl.tensor,
    Z_STRIDE: tl.constexpr, BACKWARD: tl.constexpr,
    C: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, STATES: tl.constexpr,
) -> None:
    """What each chunk adds to a state that starts at zero, and the sum of its step sizes.

    In the backward pass the state is the gradient's, and `x` is the output's gradient.
    """
    chunk, _, n, c = _place(C, N, BLOCK, STATES)
    cell, in_state = n * C + c, (n < N) & (c < C)
    rates = tl.load(A + cell, in_state, 0.0) * _LOG2E
    first, steps, _before, _after = _chunk(chunk, length)
    h, total = tl.zeros((STATES, BLOCK), tl.float32), tl.zeros((1, BLOCK), tl.float32)
    for start in range(0, steps, UNROLL):
        coming = _coming(first, steps - start - 3 * UNROLL if BACKWARD else start + 2 * UNROLL, steps, c)
        _prefetch_inputs(dt, x, BC, coming, c, C, N)
        if BACKWARD:
            _prefetch(z, coming, Z_STRIDE, c % C)
        for k in tl.static_range(UNROLL):
            row = first + (steps - 1 - start - k if BACKWARD else start + k)
            in_c, in_n = _below(c, C, start + k < steps), _below(n, N, start + k < steps)
            delta = _step_size(dt, row, C, c, in_c)
            x_t = _read(x, row, C, c, in_c)
            if BACKWARD:
                z_t = _read(z, row, Z_STRIDE, c, in_c)
                d_y = x_t * z_t * tl.sigmoid(z_t)
                h = tl.exp2(delta * rates) * (h + d_y * _read(BC + N, row, 2 * N, n, in_n))
            else:
                h = tl.exp2(delta * rates) * h + delta * x_t * _read(BC, row, 2 * N, n, in_n)
            total += delta
    _write(added, tl.cast(chunk, tl.int64), N * C, cell, in_state, h)
    _write(elapsed, tl.cast(chunk, tl.int64), C, c, c < C, total)


@triton.jit
def _compose(decay: tl.tensor, added: tl.tensor, next_decay: tl.tensor, next_added: tl.tensor) -> tuple:
    return decay * next_decay, added * next_decay + next_added


@triton.jit(do_not_specialize=["per_sequence"])
def chain_kernel(
    added: tl.tensor, elapsed: tl.tensor, A: tl.tensor, states: tl.tensor, per_sequence: tl.tensor,
    BACKWARD: tl.constexpr, C: tl.constexpr, N: tl.constexpr, CELLS: tl.constexpr, SPAN: tl.constexpr,
) -> None:
    """The state that leaves each chunk, from the summaries of a sequence's chunks, `SPAN` at a time."""
    blocks: tl.constexpr = (N * C + CELLS - 1) // CELLS
    first = (tl.program_id(0) // blocks).to(tl.int64) * per_sequence
    cell, i = tl.program_id(0) % blocks * CELLS + tl.arange(0, CELLS)[None, :], tl.arange(0, SPAN)[:, None]
    rates = tl.load(A + cell, cell < N * C, 0.0) * _LOG2E
    carried = tl.zeros((1, CELLS), tl.float32)
    for start in range(0, per_sequence, SPAN):
        chunk = first + (per_sequence - 1 - start - i if BACKWARD else start + i)
        mask = (start + i < per_sequence) & (cell < N * C)
        decay = tl.exp2(_read(elapsed, chunk, C, cell % C, mask) * rates)
        decay, h = tl.associative_scan((decay, _read(added, chunk, N * C, cell, mask)), 0, _compose)
        h += decay * carried
        _write(states, chunk, N * C, cell, mask, h)
        carried = tl.sum(tl.where(i == SPAN - 1, h, 0.0), 0, keep_dims=True)


@triton.jit(do_not_specialize=["length"])
def forward_kernel(
    x: tl.tensor, dt: tl.tensor, A: tl.tensor, BC: tl.tensor, D: tl.tensor, z: tl.tensor,
    states: tl.tensor, out: tl.tensor, length: tl.tensor,
    Z_STRIDE: tl.constexpr, C: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, STATES: tl.constexpr,
) -> None:
    """`states` holds what leaves each chunk, and is not read for a sequence's first."""
    chunk, _, n, c = _place(C, N, BLOCK, STATES)
    cell, in_state = n * C + c, (n < N) & (c < C)
    rates, skip = tl.load(A + cell, in_state, 0.0) * _LOG2E, tl.load(D + c, c < C, 0.0)
    first, steps, before, _after = _chunk(chunk, length)
    h = _read(states, tl.cast(chunk, tl.int64) - 1, N * C, cell, in_state & _below(n, N, before))
    for start in range(0, steps, UNROLL):
        coming = _coming(first, start + UNROLL, steps, c)
        _prefetch_inputs(dt, x, BC, coming, c, C, N)
        _prefetch(z, coming, Z_STRIDE, c % C)
        # Stores come last, because the compiler may not move a load above one.
        outputs = ()  # type: tuple
        for k in tl.static_range(UNROLL):
            row = first + start + k
            in_c, in_n = _below(c, C, start + k < steps), _below(n, N, start + k < steps)
            delta = _step_size(dt, row, C, c, in_c)
            x_t, z_t = _read(x, row, C, c, in_c), _read(z, row, Z_STRIDE, c, in_c)
            h = tl.exp2(delta * rates) * h + delta * x_t * _read(BC, row, 2 * N, n, in_n)
            y = tl.sum(h * _read(BC + N, row, 2 * N, n, in_n), 0, keep_dims=True) + skip * x_t
            outputs += (y * z_t * tl.sigmoid(z_t),)
        for k in tl.static_range(UNROLL):
            _write(out, first + start + k, C, c, _below(c, C, start + k < steps), outputs[k])


@triton.jit(do_not_specialize=["length", "chunks", "workers"])
def backward_kernel(
    x: tl.tensor, dt: tl.tensor, A: tl.tensor, BC: tl.tensor, D: tl.tensor, z: tl.tensor,
    states: tl.tensor, d_states: tl.tensor, d_out: tl.tensor, scratch: tl.tensor,
    d_x: tl.tensor, d_dt: tl.tensor, d_z: tl.tensor, d_BC: tl.tensor, d_A: tl.tensor, d_D: tl.tensor,
    length: tl.tensor, chunks: tl.tensor, workers: tl.tensor,
    Z_STRIDE: tl.constexpr, C: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, STATES: tl.constexpr,
) -> None:
    """Walks a chunk forward, leaving the state in `scratch` every `UNROLL` steps, and then walks it back.

    A worker takes chunk after chunk, and each writes its own part of a sum: `d_BC` is rows × blocks × 2 ×
    N, and `d_A` and `d_D` have a copy for each worker.
    """
    worker, block, n, c = _place(C, N, BLOCK, STATES)
    cell, in_state = n * C + c, (n < N) & (c < C)
    rates, skip = tl.load(A + cell, in_state, 0.0) * _LOG2E, tl.load(D + c, c < C, 0.0)
    blocks: tl.constexpr = (C + BLOCK - 1) // BLOCK
    slots = worker.to(tl.int64) * tl.cdiv(tl.minimum(length, CHUNK), UNROLL)
    d_rates, d_skip = tl.zeros((STATES, BLOCK), tl.float32), tl.zeros((1, BLOCK), tl.float32)
    for chunk in range(worker, chunks, workers):
        first, steps, before, after = _chunk(chunk, length)
        groups = tl.cdiv(steps, UNROLL)
        h = _read(states, tl.cast(chunk, tl.int64) - 1, N * C, cell, in_state & _below(n, N, before))
        _write(scratch, slots, N * C, cell, in_state, h)
        for group in range(1, groups):
            _prefetch_inputs(dt, x, BC, _coming(first, (group + 1) * UNROLL, steps, c), c, C, N)
            for k in tl.static_range(UNROLL):
                row = first + (group - 1) * UNROLL + k
                delta = _step_size(dt, row, C, c, c < C)
                drive = delta * _read(x, row, C, c, c < C)
                h = tl.exp2(delta * rates) * h + drive * _read(BC, row, 2 * N, n, n < N)
            _write(scratch, slots + group, N * C, cell, in_state, h)
        # A thread may read what another wrote, and later overwrite what another reads.
        tl.debug_barrier()

        d_h = _read(d_states, tl.cast(chunk, tl.int64) + 1, N * C, cell, in_state & _below(n, N, after))
        for countdown in range(groups):
            start = (groups - 1 - countdown) * UNROLL
            coming = _coming(first, start - UNROLL, steps, c)
            _prefetch_inputs(dt, x, BC, coming, c, C, N)
            _prefetch(z, coming, Z_STRIDE, c % C)
            _prefetch(d_out, coming, C, c % C)
            h = _read(scratch, slots + groups - 1 - countdown, N * C, cell, in_state)
            tape = ()  # type: tuple
            for k in tl.static_range(UNROLL):
                row = first + start + k
                in_c, in_n = _below(c, C, start + k < steps), _below(n, N, start + k < steps)
                dt_t, x_t = _read(dt, row, C, c, in_c), _read(x, row, C, c, in_c)
                z_t, d_t = _read(z, row, Z_STRIDE, c, in_c), _read(d_out, row, C, c, in_c)
                delta = tl.where(in_c, _softplus(dt_t), 0.0)
                tape += ((h, dt_t, delta, x_t, z_t, d_t),)
                h = tl.exp2(delta * rates) * h + delta * x_t * _read(BC, row, 2 * N, n, in_n)
            for k in tl.static_range(UNROLL - 1, -1, -1):
                row = first + start + k
                in_c, in_n = _below(c, C, start + k < steps), _below(n, N, start + k < steps)
                previous, dt_t, delta, x_t, z_t, d_t = tape[k]
                C_t = _read(BC + N, row, 2 * N, n, in_n)
                s = tl.sigmoid(z_t)
                d_y = d_t * z_t * s
                y = tl.sum(h * C_t, 0, keep_dims=True) + skip * x_t
                _write(d_z, row, C, c, in_c, d_t * y * s * (1 + z_t * (1 - s)))
                d_h += d_y * C_t
                sums, j = _sum_channels(d_h * (delta * x_t), h * d_y, BLOCK, STATES)
                at = j // STATES * N + j % STATES
                _write(d_BC, row * blocks + block, 2 * N, at, _below(j % STATES, N, start + k < steps), sums)
                d_drive = tl.sum(d_h * _read(BC, row, 2 * N, n, in_n), 0, keep_dims=True)
                d_h *= tl.exp2(delta * rates)
                d_exponent = d_h * previous
                d_rates += d_exponent * delta
                d_skip += d_y * x_t
                d_delta = tl.sum(d_exponent * rates, 0, keep_dims=True) * _LN2 + d_drive * x_t
                _write(d_x, row, C, c, in_c, d_drive * delta + d_y * skip)
                _write(d_dt, row, C, c, in_c, d_delta * tl.sigmoid(dt_t))
                h = previous
        tl.debug_barrier()
    _write(d_A, worker.to(tl.int64), N * C, cell, in_state, d_rates)
    _write(d_D, worker.to(tl.int64), C, c, c < C, d_skip)
# fmt: on


# Autograd, and the buffers around the kernels.

# The backward pass has enough warps to fill a large GPU. That does not depend on the device, and so neither
# does the order of sums.
_PROGRAMS = 4096
# For the other kernels. Left to itself, the compiler takes fewer, and then waits for each step's loads.
_REGISTERS = 128
_TILE = 512  # state values per program, which is 16 per thread
_CHAIN_TILE, _CHAIN_SPAN = 2048, 64  # values per program, and the most chunks among them


class _Grid:
    def __init__(self, x: Tensor, A: Tensor, length: int) -> None:
        (states, channels), self.length = A.shape, length
        padded = triton.next_power_of_2(states)
        block = min(32, _TILE // padded)
        self.blocks = triton.cdiv(channels, block)
        self.per_sequence = triton.cdiv(length, CHUNK.value)
        self.chunks = len(x) // length * self.per_sequence
        self.workers = min(self.chunks, triton.cdiv(_PROGRAMS, self.blocks))
        self.constants = {"C": channels, "N": states, "BLOCK": block, "STATES": padded, "num_warps": 1}

    def launch(self, kernel: Any, *tensors: Tensor, **constants: Any) -> None:
        """With a program for each chunk and block of channels."""
        constants |= self.constants
        launch(kernel, self.chunks * self.blocks, *tensors, self.length, maxnreg=_REGISTERS, **constants)

    def leaving_states(
        self, dt: Tensor, A: Tensor, x: Tensor, BC: Tensor, z: Tensor, backward: bool
    ) -> Tensor:
        """The scan is linear in its state. So chunks are scanned from zero side by side, and then chained."""
        if self.per_sequence == 1:
            return A.new_empty(1)  # never read
        added, states = (A.new_empty(self.chunks, *A.shape) for _ in range(2))
        elapsed = A.new_empty(self.chunks, A.shape[1])
        self.launch(
            summarise_kernel, dt, A, x, BC, z, added, elapsed, Z_STRIDE=z.stride(0), BACKWARD=backward
        )
        span = min(_CHAIN_SPAN, triton.next_power_of_2(self.per_sequence))
        cells = min(_CHAIN_TILE // span, triton.next_power_of_2(A.numel()))
        programs = self.chunks // self.per_sequence * triton.cdiv(A.numel(), cells)
        constants = {"C": A.shape[1], "N": len(A), "CELLS": cells, "SPAN": span}
        launch(chain_kernel, programs, added, elapsed, A, states, self.per_sequence, backward, **constants)
        return states


class _SelectiveScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, length: int, *inputs: Tensor) -> Tensor:
        x, dt, A, BC, _, z = inputs
        ctx.grid = grid = _Grid(x, A, length)
        states, out = grid.leaving_states(dt, A, x, BC, z, backward=False), x.new_empty(x.shape)
        grid.launch(forward_kernel, *inputs, states, out, Z_STRIDE=z.stride(0))
        ctx.save_for_backward(*inputs, states)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, states = ctx.saved_tensors
        (x, dt, A, BC, D, z), grid, d_out = inputs, ctx.grid, d_out.contiguous()
        d_states = grid.leaving_states(dt, A, d_out, BC, z, backward=True)
        slots = triton.cdiv(min(grid.length, CHUNK.value), UNROLL.value)
        scratch = A.new_empty(grid.workers, slots, *A.shape)
        d_x, d_dt, d_z = (each.new_empty(x.shape) for each in (x, dt, z))
        d_BC = A.new_empty(len(x), grid.blocks, BC.shape[1])
        d_A, d_D = (each.new_empty(grid.workers, *each.shape) for each in (A, D))
        results = d_x, d_dt, d_z, d_BC, d_A, d_D
        tensors = *inputs, states, d_states, d_out, scratch, *results
        sizes = grid.length, grid.chunks, grid.workers, z.stride(0)
        launch(backward_kernel, grid.workers * grid.blocks, *tensors, *sizes, **grid.constants)
        return None, d_x, d_dt, d_A.sum(0), d_BC.sum(1), d_D.sum(0), d_z


def selective_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
    # Every thread reads all of B and C, so they are widened once, here.
    inputs = rows(x), rows(dt), A.float().T, rows(torch.cat([B, C], -1)).float(), D.float()
    return _SelectiveScan.apply(x.shape[1], *(each.contiguous() for each in inputs), rows(z)).view(x.shape)
