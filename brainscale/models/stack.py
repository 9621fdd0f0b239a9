"""The parts of a head that are solved in closed form, and the shares in which they add to the rest."""

import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brainscale.models.architecture import Shape
from brainscale.models.frontend import Frontend

_MOST_BINS, _MOST_COURSE_VALUES = 20, 2**16


@dataclass(frozen=True)
class Bins:
    """Equal stretches that cover the shortest training window."""

    count: int  # in each window; 0 where the channels are too many for even one
    points: int

    @classmethod
    def of(cls, shape: Shape, channels: int) -> Self:
        most = min(shape.shortest, _MOST_BINS, _MOST_COURSE_VALUES // (channels * shape.windows))
        points = math.ceil(shape.shortest / max(most, 1))
        return cls(math.ceil(shape.shortest / points) if most else 0, points)

    @classmethod
    def of_course(cls, shape: Shape, channels: int) -> Self:
        """None, unless the windows start at events and there is more than their mean to tell."""
        bins = cls.of(shape, channels)
        return bins if shape.at_events and bins.count * shape.windows > 1 else cls(0, bins.points)

    def __call__(self, signal: Tensor) -> Tensor:
        """Batch × channels × bins of all windows, from batch × windows × channels × time."""
        fitted = F.pad(signal, (0, self.count * self.points - signal.shape[-1]))
        return fitted.unflatten(-1, (self.count, self.points)).mean(-1).transpose(1, 2).flatten(2)


def upper_cells(matrices: Tensor) -> Tensor:
    """Of symmetric matrices, in which a cell above the diagonal stands for two."""
    size = matrices.shape[-1]
    rows, columns = torch.triu_indices(size, size, device=matrices.device)
    return matrices[..., rows, columns] * torch.where(rows == columns, 1, math.sqrt(2))


class ClosedForm(nn.Module):
    """A linear map of blocks of features, which is added to another part's answer.

    It has only buffers, which `training/stacking.py` fits once the network has trained. Until then it passes
    on the other answer.
    """

    weight: Tensor
    bias: Tensor
    shares: Tensor

    def __init__(self, sizes: dict[str, int], outputs: int) -> None:
        super().__init__()
        self.sizes = {name: size for name, size in sizes.items() if size}
        self.register_buffer("weight", torch.zeros(sum(sizes.values()), outputs))
        self.register_buffer("bias", torch.zeros(outputs))
        self.register_buffer("shares", torch.tensor([0.0, 1.0]))
        # It mirrors `shares` on the host, so that a step never waits to read it.
        self.is_used = False
        self.register_load_state_dict_post_hook(_use_as_loaded)

    def set_shares(self, own: float, other: float) -> None:
        self.shares.copy_(torch.tensor([own, other]))
        self.is_used = own > 0

    def forward(self, inputs: Tensor | None, other: Tensor) -> Tensor:
        """`inputs` are the blocks side by side, in the order of `sizes`. They may be None if unused."""
        answer = self.shares[1] * other
        if not self.is_used:
            return answer
        assert inputs is not None
        with torch.autocast(other.device.type, enabled=False):
            return answer + self.shares[0] * (inputs @ self.weight + self.bias)


def _use_as_loaded(part: ClosedForm, _: object) -> None:
    part.is_used = bool(part.shares[0] > 0)


class LinearPath(ClosedForm):
    """It reads the whitened means, the tangent, and for windows at events the time course."""

    def __init__(self, frontend: Frontend, shape: Shape, outputs: int) -> None:
        units, regions = frontend.anatomy.units, frontend.anatomy.regions.count
        course = Bins.of_course(shape, units)
        sizes = {
            "means": units if frontend.evoked else 0,
            "tangent": frontend.tangent_width * (regions + 1) // 2,
            "time course": units * shape.windows * course.count,
        }
        super().__init__(sizes, outputs)
        self.regions, self.course = regions, course

    def inputs(self, means: Tensor, tangent: Tensor, course: Tensor) -> Tensor:
        if tangent.numel():
            tangent = upper_cells(tangent.unflatten(2, (-1, self.regions)).transpose(1, 2))
        return torch.cat([means, tangent.flatten(1), course.flatten(1)], 1)
