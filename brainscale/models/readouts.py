"""The last layers of the heads."""

import torch
from torch import Tensor, nn

from brainscale.config.model import BrainMambaConfig
from brainscale.models.frontend import Frontend
from brainscale.models.inputs import Encoded

# Weights per output in the readout of the units' encodings. Past this, they are first projected to fewer.
_MOST_WEIGHTS = 2**20
# Beside the linear path, which holds the same information in full.
_VIEWS_BESIDE = 0.7


class LinearReadout(nn.Module):
    """A weight for each feature of each row. The input is centred, and scaled to a length of about 1.

    Training steps it by plain momentum. From zero, that finds the solution of least norm, as ridge regression
    does, where Adam's scaling of each weight would favour the noisy features.
    """

    centre: Tensor
    gain: Tensor

    def __init__(self, rows: int, features: int, outputs: int, rank: int | None = None) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(rows, features))
        self.register_buffer("gain", torch.ones(()))
        self.project = nn.Linear(features, rank, bias=False) if rank else None
        self.weight = nn.Parameter(torch.zeros(outputs, rows * (rank or features)))

    def forward(self, values: Tensor, present: Tensor) -> Tensor:
        with torch.autocast(values.device.type, enabled=False):
            centred = (values.to(self.centre.dtype) - self.centre) * present[..., None] * self.gain
            return (self.project(centred) if self.project else centred).flatten(1) @ self.weight.T

    def standardise(self, mean: Tensor, square: Tensor, length: Tensor | float) -> None:
        self.centre.copy_(mean)
        variance = (square - mean.square()).sum()
        self.gain.copy_((length / variance.sqrt()).where(variance > 1e-6 * square.sum(), 0))


class Shortcuts(nn.ModuleDict):
    """The linear readouts beside a head's Mamba layers: of the encodings, and of the whitened input."""

    def __init__(
        self, frontend: Frontend, config: BrainMambaConfig, outputs: int, views: bool, inputs: bool
    ) -> None:
        super().__init__()
        units, width = frontend.anatomy.units, config.view_count * config.width
        if views:
            rank = max(1, _MOST_WEIGHTS // units)
            self["views"] = LinearReadout(units, width, outputs, rank if rank < width else None)
        if inputs:
            self["means"] = LinearReadout(units, 1, outputs)
            self["tangent"] = LinearReadout(frontend.anatomy.regions.count, frontend.tangent_width, outputs)

    def inputs(self, encoded: Encoded, present: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Each readout's values, and which of their rows count."""
        available = {
            "views": (encoded.views, present),
            "means": (encoded.means[..., None], present),
            "tangent": (encoded.tangent, present.new_ones(encoded.tangent.shape[:2])),
        }
        return {name: available[name] for name in self}

    def forward(self, encoded: Encoded, present: Tensor) -> list[Tensor]:
        return [self[name](*given) for name, given in self.inputs(encoded, present).items()]

    def lengths(self, frontend: Frontend) -> dict[str, Tensor | float]:
        """How much each readout counts. The inputs count by their reliability."""
        means, tangent = frontend.weights / frontend.weights.max()
        return {"views": _VIEWS_BESIDE if "means" in self else 1.0, "means": means, "tangent": tangent}
