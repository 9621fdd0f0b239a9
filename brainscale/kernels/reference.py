"""The slow, obvious form of each kernel. Runs on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor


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
