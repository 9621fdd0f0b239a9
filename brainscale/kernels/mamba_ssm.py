"""The back end that calls mamba-ssm's CUDA scan, in pieces that stay within that kernel's limits."""

import torch
from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
from torch import Tensor

from brainscale.kernels import reference

# It finds its saved states with 32-bit offsets, and some releases do so for every tensor.
_MAX_VALUES = 2**31 - 1
_MAX_CHANNELS = 65_535  # they are the second axis of its grid
_CHUNK = 2048  # it saves two values per state for each chunk of this many steps


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
    # It wants steps last and one type for all five, so the step size, which must stay float32, decides.
    x, dt, B, C, z = (each.transpose(1, 2).contiguous().to(dt.dtype) for each in (x, dt, B, C, z))
    return selective_scan_fn(x, dt, A.contiguous(), B, C, D, z, delta_softplus=True).transpose(1, 2)


def selective_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
    length, (channels, states) = x.shape[1], A.shape
    if states * length > _MAX_VALUES:
        raise ValueError(f"mamba-ssm cannot index {states} states over {length} steps. Use the triton scan.")
    per_channel = max(length, 2 * states * -(-length // _CHUNK))
    width = min(channels, _MAX_CHANNELS, _MAX_VALUES // per_channel)
    count = _MAX_VALUES // max(width * per_channel, states * length)
    outputs = []
    for x_, dt_, B_, C_, z_ in zip(*(each.split(count) for each in (x, dt, B, C, z)), strict=True):
        pieces = zip(*(each.split(width, -1) for each in (x_, dt_, A.float().T, D.float(), z_)), strict=True)
        outputs.append(
            _joined([_scan(u, step, A_.T, B_, C_, D_, gate) for u, step, A_, D_, gate in pieces], 2)
        )
    return _joined(outputs, 0)


def block(x: Tensor, weights: reference.Weights) -> Tensor:
    return reference.block(x, weights, scan=selective_scan)
