"""The parts of a head that are solved in closed form, and the shares in which they add to the rest."""

import torch
from torch import Tensor, nn

from brainscale.models.architecture import Shape
from brainscale.models.classical import Bins, upper_cells
from brainscale.models.frontend import Frontend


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
