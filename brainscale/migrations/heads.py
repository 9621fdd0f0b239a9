"""Heads from before version 0.3, in which linear readouts trained beside the layers, on one loss.

Those of `per-unit`, of a user's encoder and of a user's task were such. They cannot be taken apart into
members, so the whole of one counts as its `network`.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from brainscale.migrations.per_unit import Frontend
from brainscale.models.architecture import Architecture, InputSpec
from brainscale.models.encoder import SampleRows
from brainscale.models.heads import BrainHead, Contribution, FSTMambaHead, Head, Integrate, LinearReadout
from brainscale.models.inputs import Average, Batch, Features

# Beside the whitened input, which holds the same information in full.
_VIEWS_BESIDE = 0.7


def readouts_among(parameters: Collection[str]) -> tuple[str, ...]:
    """The joint readouts of a head whose checkpoint holds these parameters."""
    if "output.weight" not in parameters:  # `mode: probe`, which is unchanged
        return ()
    return tuple(name for name in ("views", "means", "tangent") if f"shortcuts.{name}.weight" in parameters)


class _Joint(Head):
    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__(architecture, spec)
        names, outputs, units = architecture.joint_readouts, architecture.outputs, len(spec.units)
        self.own_frontend = None
        self.shortcuts: Any = nn.ModuleDict()
        if "views" in names:
            self.shortcuts["views"] = LinearReadout(units, self.unit_width, outputs, projected=True)
        if "means" in names:
            self.own_frontend = None if hasattr(self.encoder, "frontend") else Frontend(self.config, spec)
            regions, width = self.frontend.anatomy.regions.count, self.frontend.tangent_width
            self.shortcuts["means"] = LinearReadout(units, 1, outputs)
            self.shortcuts["tangent"] = LinearReadout(regions, width, outputs)

    @property
    def frontend(self) -> Frontend:
        return self.own_frontend or getattr(self.encoder, "frontend")  # noqa: B009

    def _whitened(self, batch: Batch) -> dict[str, tuple[Tensor, Tensor]]:
        if "means" not in self.shortcuts:
            return {}
        means, tangent = (each.mean(1) for each in self.frontend(batch))
        everywhere = batch.present.new_ones(tangent.shape[:2])
        return {"means": (means[..., None], batch.present), "tangent": (tangent, everywhere)}

    def _inputs(self, name: str, batch: Batch) -> tuple[Tensor, Tensor]:
        return (
            (self.extract_features(batch).units, batch.present)
            if name == "views"
            else self._whitened(batch)[name]
        )

    def prepare(self, average: Average, rows: SampleRows) -> None:
        if self.own_frontend:
            self.own_frontend.fit(average)
        lengths: dict[str, Any] = {"views": 1.0}
        if "means" in self.shortcuts:  # the whitened inputs count by their reliability
            means, tangent = self.frontend.weights / self.frontend.weights.max()
            lengths = {"views": _VIEWS_BESIDE, "means": means, "tangent": tangent}
        for name, readout in self.shortcuts.items():
            readout.standardise(average, partial(self._inputs, name))
            readout.gain.mul_(lengths[name])

    def read(self, features: Features, batch: Batch) -> Tensor:
        given = self._whitened(batch) | {"views": (features.units, batch.present)}
        parts = (readout(*given[name]) for name, readout in self.shortcuts.items())
        return sum(parts, super().read(features, batch))

    def attribute(self, batch: Batch, integrate: Integrate) -> list[Contribution]:
        found = super().attribute(batch, integrate)
        if not (given := self._whitened(batch)):
            return found

        def outputs(*values: Tensor) -> Tensor:
            parts = [
                self.shortcuts[name](each, given[name][1]) for name, each in zip(given, values, strict=True)
            ]
            return self.in_target_scale(parts[0] + parts[1], batch)

        means, tangent = integrate(outputs, tuple(values for values, _ in given.values()))
        cells = tangent[0].unflatten(1, (-1, tangent.shape[1])).sum(1)
        return [*found, Contribution(means[0, :, 0]), Contribution(cells, self.frontend.anatomy.region)]


class _Constant(Head):
    """What the control `linear_only` had in place of layers."""

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__(architecture, spec)
        self.bias = nn.Parameter(torch.zeros(architecture.outputs))

    def read(self, features: Features, batch: Batch) -> Tensor:
        return self.bias

    def attribute(self, batch: Batch, integrate: Integrate) -> list[Contribution]:
        return []


class JointBrainHead(_Joint, BrainHead):
    pass


class JointFSTMambaHead(_Joint, FSTMambaHead):
    pass


class JointLinearHead(_Joint, _Constant):
    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        brain = torch.cat([values.flatten(1) for values, _ in self._whitened(batch).values()], 1)
        return brain, self.extract_features(batch).units


JOINT_HEADS = {"brainmamba": JointBrainHead, "fst-mamba": JointFSTMambaHead, "linear": JointLinearHead}
