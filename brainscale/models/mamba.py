"""The Mamba block (Gu and Dao 2023), which is Eq. 5 of the BrainMamba paper."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from brainscale import kernels
from brainscale.kernels.reference import Weights

_DT_RANGE = (0.001, 0.1)


class Constant(nn.Module):
    """The same learnt vector at every step, whatever the input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.randn(width) / math.sqrt(width))


class SelectiveSSM(nn.Module):
    """What lies between a Mamba block's two projections: convolution, selective scan and gate.

    It takes the input and the gate side by side along the last axis.
    Unless `selective`, the step size, B and C are learnt constants, which makes the scan time-invariant.
    The layers only hold weights for a fused kernel, so ZeRO-3 must gather them for this module.
    """

    zero3 = "fused"

    def __init__(
        self, d_model: int, d_state: int = 16, d_conv: int = 4, expand: int = 2, *, selective: bool = True
    ) -> None:
        super().__init__()
        channels, rank = expand * d_model, math.ceil(d_model / 16)
        selection = rank + 2 * d_state
        self.conv1d = nn.Conv1d(channels, channels, d_conv, groups=channels)
        self.x_proj = nn.Linear(channels, selection, bias=False) if selective else Constant(selection)
        self.dt_proj = nn.Linear(rank, channels)
        self.A_log = nn.Parameter(torch.arange(1.0, d_state + 1).log().repeat(channels, 1))
        self.D = nn.Parameter(torch.ones(channels))
        with torch.no_grad():
            # The inverse softplus of step sizes that are log-uniform over their range.
            step = torch.empty(channels).uniform_(*map(math.log, _DT_RANGE)).exp()
            self.dt_proj.bias.copy_(step.expm1().log())

    def weights(self) -> Weights:
        return Weights(
            in_proj=None,
            conv_weight=self.conv1d.weight.squeeze(1),
            conv_bias=cast(Tensor, self.conv1d.bias),
            x_proj=self.x_proj.weight if isinstance(self.x_proj, nn.Linear) else None,
            x_bias=self.x_proj.value if isinstance(self.x_proj, Constant) else None,
            dt_weight=self.dt_proj.weight,
            dt_bias=self.dt_proj.bias,
            A=-self.A_log.exp(),
            D=self.D,
            out_proj=None,
        )

    def forward(self, x: Tensor) -> Tensor:
        """Maps `x`, which is batch × length × width, causally."""
        return kernels.block(x, self.weights())


class Mamba(SelectiveSSM):
    """Maps batch × length × d_model to the same shape, causally. The state dict is `mamba_ssm.Mamba`'s.

    Parameters
    ----------
    d_model : int
        The width of a token.
    d_state : int
        The size of the state.
    d_conv : int
        The length of the convolution.
    expand : int
        The inner width, as a multiple of `d_model`.
    selective : bool
        False makes the scan time-invariant.

    Examples
    --------
    >>> brainscale.Mamba(d_model=32)(torch.randn(2, 10, 32)).shape
    torch.Size([2, 10, 32])
    """

    def __init__(
        self, d_model: int, d_state: int = 16, d_conv: int = 4, expand: int = 2, *, selective: bool = True
    ) -> None:
        super().__init__(d_model, d_state, d_conv, expand, selective=selective)
        self.in_proj = nn.Linear(d_model, 2 * expand * d_model, bias=False)
        self.out_proj = nn.Linear(expand * d_model, d_model, bias=False)

    def weights(self) -> Weights:
        """Gives the block's weights as the kernels take them."""
        return super().weights()._replace(in_proj=self.in_proj.weight, out_proj=self.out_proj.weight)


class GatedMLP(nn.Module):
    """A block's projections and gate, around an MLP of each token in place of its convolution and scan.

    The MLP has as many weights as those had, to within one hidden unit.
    """

    zero3 = "fused"

    def __init__(self, block: SelectiveSSM) -> None:
        super().__init__()
        channels = len(block.D)
        self.in_proj, self.out_proj = (
            getattr(block, name, nn.Identity()) for name in ("in_proj", "out_proj")
        )
        replaced = sum(each.numel() for each in block.parameters()) - sum(
            each.numel() for each in self.parameters()
        )
        hidden = max(1, round((replaced - channels) / (2 * channels + 1)))
        self.mlp = nn.Sequential(nn.Linear(channels, hidden), nn.SiLU(), nn.Linear(hidden, channels))
        self.requires_grad_(block.D.requires_grad).train(block.training)

    def forward(self, x: Tensor) -> Tensor:
        values, gate = nn.functional.silu(self.in_proj(x)).chunk(2, -1)
        return self.out_proj((values + self.mlp(values)) * gate)


def remove_scans(model: nn.Module) -> None:
    """Replaces each Mamba block within a model by a `GatedMLP`, through which no token sees another."""
    for name, child in model.named_children():
        if isinstance(child, SelectiveSSM):
            setattr(model, name, GatedMLP(child))
        else:
            remove_scans(child)
