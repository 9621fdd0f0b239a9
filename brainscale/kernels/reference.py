"""The slow, obvious form of each kernel. Runs on any device."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor


class Weights(NamedTuple):
    """A Mamba block's weights. A projection is outputs × inputs, and the outer two are absent together."""

    in_proj: Tensor | None
    conv_weight: Tensor
    conv_bias: Tensor
    x_proj: Tensor | None
    x_bias: Tensor | None  # stands in for the result of an absent x_proj
    dt_weight: Tensor
    dt_bias: Tensor
    A: Tensor
    D: Tensor
    out_proj: Tensor | None


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """SiLU of a per-channel convolution over past steps.

    x: batch × length × channels; weight: channels × taps, oldest tap first; bias: channels.
    """
    channels, taps = weight.shape
    padded = F.pad(x.transpose(1, 2), (taps - 1, 0))
    return F.silu(F.conv1d(padded, weight[:, None], bias, groups=channels)).transpose(1, 2)


def selective_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
    """The gated selective state space model, discretised as in mamba-ssm.

    With Δ = softplus(dt): h_t = exp(Δ_t A) h_(t-1) + Δ_t B_t x_t, and y_t = (C_t h_t + D x_t) silu(z_t).
    x, dt, z: batch × length × channels; A: channels × state; B, C: batch × length × state; D: channels.
    """
    x, dt, B, C, z = (tensor.to(A.dtype) for tensor in (x, dt, B, C, z))
    state = x.new_zeros(len(x), *A.shape)
    outputs = []
    for x_t, delta_t, B_t, C_t in zip(*(t.unbind(1) for t in (x, F.softplus(dt), B, C)), strict=True):
        state = torch.exp(delta_t[..., None] * A) * state + (delta_t * x_t)[..., None] * B_t[:, None]
        outputs.append((state * C_t[:, None]).sum(-1))
    return (torch.stack(outputs, 1) + D * x) * F.silu(z)


def parallel_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
    """`selective_scan` in log2(length) steps (Hillis and Steele), which keeps an exported graph small."""
    delta, length = F.softplus(dt), x.shape[1]
    decay, states = torch.exp(delta[..., None] * A), (delta * x)[..., None] * B[:, :, None]
    for level in range((length - 1).bit_length()):
        delay = (0, 0, 0, 0, 2**level, -(2**level))
        states, decay = states + decay * F.pad(states, delay), decay * F.pad(decay, delay)
    return ((states * C[:, :, None]).sum(-1) + D * x) * F.silu(z)


def block(
    x: Tensor,
    weights: Weights,
    conv: Callable[..., Tensor] = causal_conv,
    scan: Callable[..., Tensor] = selective_scan,
) -> Tensor:
    """A block on batch × length × width. Without `in_proj`, `x` is the input and the gate side by side."""
    x, z = (x if weights.in_proj is None else F.linear(x, weights.in_proj)).chunk(2, -1)
    x = conv(x, weights.conv_weight, weights.conv_bias)
    if weights.x_proj is not None:
        selection = F.linear(x, weights.x_proj)
    else:
        selection = cast(Tensor, weights.x_bias).repeat(*x.shape[:-1], 1)
    states = weights.A.shape[1]
    dt, B, C = selection.split([weights.dt_weight.shape[1], states, states], -1)
    # Small step sizes and the decay do not survive bf16.
    with torch.autocast(x.device.type, enabled=False):
        dt = F.linear(dt.to(weights.dt_weight.dtype), weights.dt_weight, weights.dt_bias)
        y = scan(x, dt, weights.A, B, C, weights.D, z).to(z.dtype)
    return y if weights.out_proj is None else F.linear(y, weights.out_proj)
