"""FST-Mamba's position codes."""

import torch
from torch import Tensor

_BASE = 10_000.0


def _frequencies(count: int, like: Tensor) -> Tensor:
    return _BASE ** -(torch.arange(count, dtype=like.dtype, device=like.device) / count)


def sinusoids(positions: Tensor, like: Tensor) -> Tensor:
    """The absolute code of Vaswani et al. (2017), with as many channels as `like`."""
    like = like.to(torch.promote_types(like.dtype, torch.float32))
    angles = positions[..., None] * _frequencies(like.shape[-1] // 2, like)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)


def rope(tokens: Tensor, positions: Tensor, inverse: bool = False) -> Tensor:
    """Eq. 9 on batch × frames × channels: rotates each pair of channels by the frame's position."""
    tokens = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
    angles = positions[..., None] * _frequencies(tokens.shape[-1] // 2, tokens) * (-1 if inverse else 1)
    a, b = tokens.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack(
        [a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1
    ).flatten(-2)


def sym_rope(cells: Tensor) -> Tensor:
    """Eq. 13 on batch × rows × columns × channels. It is its own inverse, so it is unRope too.

    Of each four channels, two are reflected by the row and two by the column. As the equation is printed,
    (x, y) and (y, x) get different codes, although the paper's text wants them equal.
    """
    cells = cells.to(torch.promote_types(cells.dtype, torch.float32))
    size, channels = cells.shape[-2:]
    grid = torch.stack(torch.meshgrid(*[torch.arange(size, device=cells.device)] * 2, indexing="ij"), -1)
    angles = (grid[:, :, None] * _frequencies(channels // 4, cells)[:, None]).flatten(-2)
    a, b = cells.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack(
        [a * angles.sin() + b * angles.cos(), a * angles.cos() - b * angles.sin()], -1
    ).flatten(-2)
