"""A head's answer: the weighted sum of its members, each of which is a model of its own.

network  The encoder and the head's layers, trained by gradient descent
probe    A linear model of the features of the encoder as it was before fine-tuning
linear   A linear model of the classical features
"""

import logging
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from brainscale.errors import UserError
from brainscale.models.architecture import NETWORK, Architecture
from brainscale.models.classical import ClassicalFeatures
from brainscale.models.encoder import Encoder
from brainscale.models.heads import Contribution, Head, Integrate
from brainscale.models.inputs import Average, Batch, require_repetition_times

log = logging.getLogger(__name__)

# A probe reads each unit's encoding where they have no more values than this, and else their mean.
_MOST_UNIT_VALUES = 2**16


class ProbeFeatures(nn.Module):
    """Blocks of features from a copy of an encoder, which fine-tuning then leaves as it is.

    Calling it gives batch × features, with the blocks side by side in the order of `sizes`.
    """

    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__()
        self.sizes = {name: size for name, size in sizes.items() if size}

    def fit(self, encoder: Encoder, average: Average) -> None:
        """Copies what it needs of the encoder, and takes its statistics from the training samples."""
        raise NotImplementedError


class FrozenEncoder(ProbeFeatures):
    """The probe's features for any encoder: the brain's encoding, and the units'."""

    def __init__(self, encoder: Encoder) -> None:
        values = len(encoder.specs[0].units) * encoder.unit_width
        self.averages = values > _MOST_UNIT_VALUES
        super().__init__(
            {"brain": encoder.brain_width, "units": encoder.unit_width if self.averages else values}
        )
        self.encoder = type(encoder)(encoder.config, encoder.specs).requires_grad_(False)

    def fit(self, encoder: Encoder, average: Average) -> None:
        self.encoder.load_state_dict(encoder.state_dict())

    def forward(self, batch: Batch) -> Tensor:
        units, brain, _ = self.encoder(batch)
        units = units.sum(1) / batch.present.sum(1, keepdim=True) if self.averages else units.flatten(1)
        return units if brain is None else torch.cat([brain, units], 1)


class LinearModel(nn.Module):
    """A linear map of features. Nothing in it trains: `training/fitting.py` solves for its buffers."""

    weight: Tensor
    bias: Tensor

    def __init__(self, features: ProbeFeatures | ClassicalFeatures, architecture: Architecture) -> None:
        super().__init__()
        self.features, self.centre = features, architecture.centre
        self.register_buffer("weight", torch.zeros(sum(features.sizes.values()), architecture.outputs))
        self.register_buffer("bias", torch.zeros(architecture.outputs))

    def read(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return features.to(self.weight.dtype) @ self.weight + self.bias + self.centre

    def forward(self, batch: Batch) -> Tensor:
        return self.read(self.features(batch))

    def attribute(self, batch: Batch, integrate: Integrate) -> list[Contribution]:
        """Says what the output for a batch of one rests on."""
        if isinstance(self.features, ClassicalFeatures):
            (found,) = integrate(self.read, (self.features(batch),))
            units, pairs = self.features.by_place(found[0])
            present = batch.present[0]  # they alone share what belongs to all units
            units = (units + units[~present].sum() / present.sum()) * present
            return [Contribution(units), Contribution(pairs, self.features.anatomy.region)]
        (found,) = integrate(lambda signal: self(replace(batch, signal=signal)), (batch.masked_signal(),))
        return [Contribution(found[0].sum((0, 2)))]


class Ensemble(nn.Module):
    """A fine-tuned model. Calling it on a `Batch` gives batch × classes logits, or batch × 1 values.

    Training it leaves the network alone, as `unstack` does.

    Attributes
    ----------
    network : torch.nn.Module
        The member that trains by gradient descent. It is a plain module, which `save_model` takes too.
    probe, linear : torch.nn.Module or None
        The linear members, where the head has them. Each takes a `Batch`, as the ensemble does.
    weights : dict of str to float
        Each member's weight. They scale the logits too, so they need not sum to 1.
    """

    def __init__(
        self, network: Head, probe: LinearModel | None = None, linear: LinearModel | None = None
    ) -> None:
        super().__init__()
        self.network, self.probe, self.linear = network, probe, linear
        self.config, self.spec = network.config, network.spec
        self.weights = {name: network.architecture.members[name] for name in self.members}
        self.slopes = dict(network.architecture.slopes)

    @property
    def members(self) -> dict[str, Any]:
        return dict(self.named_children())

    @property
    def answering(self) -> list[str]:
        """The members that have to be run. One of weight zero need not be, unless all are."""
        return [name for name, weight in self.weights.items() if weight] or [NETWORK]

    @property
    def encoder(self) -> Encoder | None:
        return self.network.encoder

    @property
    def architecture(self) -> Architecture:
        return replace(self.network.architecture, members=dict(self.weights), slopes=dict(self.slopes))

    def unstack(self, member: str = NETWORK) -> Self:
        """Makes the model answer as one member alone does, by changing `weights`."""
        if member not in self.weights:
            raise UserError(f"The model has no member {member}. Name one of {', '.join(self.weights)}.")
        self.weights = {name: float(name == member) for name in self.weights}
        return self

    def combine(self, outputs: dict[str, Tensor]) -> Tensor:
        """Weighs the members' outputs. A member of weight zero may be left out."""
        centre = self.network.architecture.centre
        return (
            torch.stack([self.weights[name] * (each - centre) for name, each in outputs.items()]).sum(0)
            + centre
        )

    def deconfounded(self, outputs: Tensor, confounds: np.ndarray, member: str | None = None) -> Tensor:
        """Subtracts what the `confounds`, a design matrix, add to the ensemble's or a member's outputs."""
        if not self.slopes:
            return outputs
        weights = {member: 1.0} if member else self.weights
        slopes = np.sum([weight * np.array(self.slopes[name]) for name, weight in weights.items()], 0)
        return outputs - torch.from_numpy(confounds @ slopes).to(outputs)

    def forward(self, batch: Batch) -> Tensor:
        require_repetition_times(batch.repetition_time, self.spec.shape.repetition_time)
        if self.training and torch.is_grad_enabled() and self.answering != [NETWORK]:
            # No gradient reaches the other members, and their weights would not suit the changed network.
            log.warning(
                "A model that trains is its network alone from now on: the linear members get no weight."
            )
            self.unstack()
        return self.combine({name: self.members[name](batch) for name in self.answering})

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Gives the network's encoding of the brain (batch × features) and of each unit."""
        return self.network.embed(batch)
