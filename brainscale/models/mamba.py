"""The Mamba block (Gu and Dao 2023), which is Eq. 5 of the BrainMamba paper."""

import math

import torch
from torch import Tensor, nn

from brainscale import kernels

_DT_RANGE = (0.001, 0.1)


class CausalConv(nn.Conv1d):
    """A per-channel convolution and SiLU, on batch × length × channels."""

    bias: Tensor

    def __init__(self, channels: int, taps: int) -> None:
        super().__init__(channels, channels, taps, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        return kernels.backend(x.device).causal_conv(x, self.weight[:, 0], self.bias)


class Constant(nn.Module):
    """The same learnt vector at every step, whatever the input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.randn(width) / math.sqrt(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.value.repeat(*x.shape[:-1], 1)


class SelectiveSSM(nn.Module):
    """What lies between a Mamba block's two projections: convolution, selective scan and gate.

    Unless `selective`, the step size, B and C are learnt constants, which makes the scan time-invariant.
    """

    def __init__(
        self, d_model: int, d_state: int = 16, d_conv: int = 4, expand: int = 2, *, selective: bool = True
    ) -> None:
        super().__init__()
        channels, rank = expand * d_model, math.ceil(d_model / 16)
        self.widths = [rank, d_state, d_state]
        self.conv1d = CausalConv(channels, d_conv)
        self.x_proj = (
            nn.Linear(channels, sum(self.widths), bias=False) if selective else Constant(sum(self.widths))
        )
        self.dt_proj = nn.Linear(rank, channels)
        self.A_log = nn.Parameter(torch.arange(1.0, d_state + 1).log().repeat(channels, 1))
        self.D = nn.Parameter(torch.ones(channels))
        with torch.no_grad():
            # The inverse softplus of step sizes that are log-uniform over their range.
            step = torch.empty(channels).uniform_(*map(math.log, _DT_RANGE)).exp()
            self.dt_proj.bias.copy_(step.expm1().log())

    def forward(self, xz: Tensor) -> Tensor:
        """Takes the input and the gate side by side along the last axis."""
        x, z = xz.chunk(2, -1)
        x = self.conv1d(x)
        dt, B, C = self.x_proj(x).split(self.widths, -1)
        # Small step sizes and the decay do not survive bf16.
        with torch.autocast(x.device.type, enabled=False):
            dt = self.dt_proj(dt.to(self.D.dtype))
            return kernels.backend(x.device).selective_scan(x, dt, -self.A_log.exp(), B, C, self.D, z)


class Mamba(SelectiveSSM):
    """Maps batch × length × d_model to the same shape, causally. The state dict is `mamba_ssm.Mamba`'s."""

    def __init__(
        self, d_model: int, d_state: int = 16, d_conv: int = 4, expand: int = 2, *, selective: bool = True
    ) -> None:
        super().__init__(d_model, d_state, d_conv, expand, selective=selective)
        self.in_proj = nn.Linear(d_model, 2 * expand * d_model, bias=False)
        self.out_proj = nn.Linear(expand * d_model, d_model, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.out_proj(super().forward(self.in_proj(x)).to(x.dtype))
