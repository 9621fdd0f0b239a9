"""The models that are fine-tuned. Each maps a batch to logits, or to regressed values."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from brainscale.models.anatomy import Anatomy
from brainscale.models.architecture import Architecture, InputSpec, with_regions
from brainscale.models.connectivity import dynamic_connectivity
from brainscale.models.encoder import Encoding, encoder_class
from brainscale.models.frontend import Frontend, Inputs
from brainscale.models.fst_mamba import FSTMamba
from brainscale.models.inputs import Average, Batch, Features
from brainscale.models.memory import CELL_BYTES, TOKEN_BYTES, SampleMemory
from brainscale.models.readouts import LinearReadout, Readout, Shortcuts
from brainscale.models.sequences import dropout
from brainscale.models.sources.encoder import SourceEncoder
from brainscale.models.sources.probe import Probe
from brainscale.models.stack import LinearPath


class Head(nn.Module):
    """`describe` is the part that may be frozen, and `read` the part that always trains.

    A frozen encoder's parameters have `requires_grad` False, and it stays in evaluation mode.
    """

    shortcuts: Shortcuts

    def __init__(self, architecture: Architecture, spec: InputSpec, linear_path: bool) -> None:
        super().__init__()
        config = architecture.config
        self.architecture, self.config, self.spec = architecture, config, spec
        self.encoder = encoder_class(config)(config, [spec]) if architecture.has_encoder else None
        self.own_frontend = None
        if self.encoder is None or self.encoder.frontend is None:
            own = with_regions(config, spec.shape).model_copy(update={"whitening": linear_path})
            assert own.regions
            anatomy = Anatomy.of(
                spec.units, components=own.components, regions=own.regions, anchors=own.anchors
            )
            self.own_frontend = Frontend(own, anatomy, spec.shape, False, architecture.stacked)
        self.stack = None
        if architecture.stacked and linear_path:
            self.stack = LinearPath(self.frontend, spec.shape, architecture.outputs)
        self.probe = None
        if architecture.has_probe:
            assert isinstance(self.encoder, SourceEncoder)
            self.probe = Probe(self.encoder, spec, architecture.outputs)
        # Whether the linear path trains in the loop, together with the network.
        self.joint = linear_path and not architecture.stacked
        self.unit_width = self.encoder.unit_width if self.encoder else 0
        self.brain_width = self.encoder.brain_width if self.encoder else 0
        if self.encoder and architecture.mode != "full":
            self.encoder.requires_grad_(False).eval()

    @property
    def frontend(self) -> Frontend:
        """The anatomy, and the whitening of the linear path. It is the encoder's, where that has one."""
        frontend = self.own_frontend or (self.encoder.frontend if self.encoder else None)
        assert frontend is not None
        return frontend

    @property
    def is_frozen(self) -> bool:
        return self.encoder is None or not any(each.requires_grad for each in self.encoder.parameters())

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.encoder and self.is_frozen:  # so that a sample always has the same encoding
            self.encoder.eval()
        return self

    def network_only(self) -> Self:
        """Switches off a linear path that was solved in closed form."""
        if self.stack:
            self.stack.set_shares(0, 1)
        if self.probe:
            self.probe.set_shares(*self.probe.shares_alone.tolist())
        return self

    def unstack(self) -> Self:
        """Switches off the parts that were solved in closed form, which leaves the layers that train."""
        for part in filter(None, (self.probe, self.stack)):
            part.set_shares(0, 1)
        return self

    def encode(self, batch: Batch) -> Encoding:
        assert self.encoder is not None
        return self.encoder(batch)

    def probe_inputs(self, batch: Batch) -> Tensor:
        assert self.probe is not None and isinstance(self.encoder, SourceEncoder)
        return self.probe.inputs(self.encoder, batch)

    def describe(self, batch: Batch, inputs: Inputs | None = None) -> Features:
        """`inputs` stand in for the batch's own, for attributions."""
        size = len(batch.present)
        stack = self.stack if self.stack and self.stack.is_used else None
        inputs = inputs or self.frontend(batch, whiten=self.stack is None or stack is not None)
        features = Features(
            units=inputs.signal.new_zeros(size, 0, 0),
            order=batch.lengths.new_zeros(size, 0),
            means=inputs.means.mean(1),
            tangent=inputs.tangent.mean(1),
            brain=inputs.signal.new_zeros(size, 0),
            course=stack.course(inputs.signal) if stack else inputs.signal.new_zeros(size, 0, 0),
            probed=inputs.signal.new_zeros(size, 0),
        )
        if self.probe and self.probe.is_used:
            features = features._replace(probed=self.probe_inputs(replace(batch, signal=inputs.signal)))
        if self.encoder is None:
            return features
        if self.own_frontend:
            encoding = self.encode(replace(batch, signal=inputs.signal))
        else:
            encoding = self.encoder(batch, inputs)
        order = (~batch.present).argsort(dim=1, stable=True) if encoding.order is None else encoding.order
        brain = features.brain if encoding.brain is None else encoding.brain
        return features._replace(units=encoding.units, order=order, brain=brain)

    def read(self, features: Features, batch: Batch) -> Tensor:
        raise NotImplementedError

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The brain's encoding, and each unit's."""
        raise NotImplementedError

    def forward(self, batch: Batch, features: Features | None = None) -> Tensor:
        """`features` are what `describe` gives for the batch, where they were computed beforehand."""
        return self.read(features or self.describe(batch), batch)

    def _answer(self, output: Tensor, features: Features, batch: Batch) -> Tensor:
        total = sum(self.shortcuts(features, batch.present), output.to(features.means.dtype))
        total = total * self.architecture.scale
        if self.probe:
            total = self.probe(features.probed, total)
        if self.stack:
            blocks = features.means, features.tangent, features.course
            total = self.stack(self.stack.inputs(*blocks) if self.stack.is_used else None, total)
        return total + self.architecture.centre

    def _output(self, width: int) -> nn.Linear:
        output = nn.Linear(width, self.architecture.outputs)
        # The first steps would otherwise be spent on cancelling its noise.
        if self.shortcuts or self.architecture.stacked:
            nn.init.zeros_(output.weight)
            nn.init.zeros_(output.bias)
        return output

    def fit(self, average: Average, fitted: bool = False) -> None:
        """Fits the encoder's statistics, unless it came with them, and the linear path's whitening."""
        if self.encoder and not fitted:
            self.encoder.fit(self.spec, average)
        if self.own_frontend and not (fitted and self.encoder is None):
            self.own_frontend.fit(average)

    def moments(self, features: Features, batch: Batch) -> Tensor:
        """The count, sum and sum of squares of what the linear readouts read, for a batch of one."""
        given = self.shortcuts.inputs(features, batch.present).values()
        values = torch.cat([each.flatten() for each, _ in given]).double()
        counted = torch.cat([rows[..., None].expand_as(each).flatten() for each, rows in given])
        return torch.stack([counted, values * counted, values.square() * counted])

    def standardise(self, average: Average) -> None:
        """Fits the centre and scale of the linear readouts. Call it after `fit`, in evaluation mode."""
        if self.probe and isinstance(self.encoder, SourceEncoder):
            self.probe.fit(self.encoder, average)
        if self.shortcuts:
            self.standardise_by(average(lambda batch: self.moments(self.describe(batch), batch)))

    def standardise_by(self, moments: Tensor) -> None:
        """`standardise`, from the mean of `moments` over the training samples."""
        readouts = {name: each for name, each in self.shortcuts.items() if isinstance(each, LinearReadout)}
        parts = moments.split([each.centre.numel() for each in readouts.values()], 1)
        for (name, readout), part in zip(readouts.items(), parts, strict=True):
            mean, square = (part[1:] / part[0].clamp(min=1e-9)).view(2, *readout.centre.shape)
            readout.standardise(mean, square, self.shortcuts.lengths(self.frontend)[name])

    def memory(self, spec: InputSpec, device: str) -> SampleMemory:
        memory = self.encoder.memory(spec, device, not self.is_frozen) if self.encoder else SampleMemory(0)
        return memory.plus(self.own_frontend.sample_bytes() if self.own_frontend else 0)


def _fusion(views: int, width: int) -> nn.Module:
    """Eq. 9."""
    return nn.Sequential(nn.Linear(views, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


class BrainMambaHead(Head):
    """Reads the encoder's brain vector. Where it has none, Eq. 9 and the Mamba readout make one."""

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        config = architecture.config
        super().__init__(architecture, spec, config.linear_path)
        unit_width = self.unit_width if config.unit_readout and not architecture.stacked else 0
        self.shortcuts = Shortcuts(self.frontend, architecture.outputs, unit_width, 0, self.joint)
        if not self.brain_width:
            self.fusion = _fusion(self.unit_width, config.width)
            self.readout = Readout(config)
            self.readout.requires_grad_(architecture.mode != "frozen")
        self.output = self._output(self.brain_width or config.width)

    def _brain_and_units(self, features: Features, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.brain_width:
            return dropout(features.brain, self.config.dropout, batch, "brain", self.training), features.units
        views = dropout(features.units, self.config.dropout, batch, "views", self.training)
        units = self.fusion(views) * batch.present[..., None]
        return self.readout(units, features.order, batch.present), units

    def read(self, features: Features, batch: Batch) -> Tensor:
        brain, _ = self._brain_and_units(features, batch)
        return self._answer(self.output(brain), features, batch)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._brain_and_units(self.describe(batch), batch)


class LinearProbe(Head):
    """A linear map of the frozen encodings and of nothing else, which measures the encoder."""

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__(architecture, spec, linear_path=False)
        self.shortcuts = Shortcuts(self.frontend, architecture.outputs, self.unit_width, self.brain_width)
        self.bias = nn.Parameter(torch.zeros(architecture.outputs))

    def read(self, features: Features, batch: Batch) -> Tensor:
        return self._answer(self.bias, features, batch)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        features = self.describe(batch)
        mean = features.units.sum(1) / batch.present.sum(1, keepdim=True)
        return features.brain if self.brain_width else mean, features.units


class LinearHead(Head):
    """The linear path alone: a linear map of the whitened input, with no encoder."""

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__(architecture, spec, linear_path=True)
        self.shortcuts = Shortcuts(self.frontend, architecture.outputs, whitened=True)
        self.bias = nn.Parameter(torch.zeros(architecture.outputs))

    def read(self, features: Features, batch: Batch) -> Tensor:
        return self._answer(self.bias, features, batch)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        features = self.describe(batch)
        return torch.cat([features.means, features.tangent.flatten(1)], 1), features.units


class UnitAnomalyHead(Head):
    """Batch × units: the logit that each unit is anomalous."""

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__(architecture, spec, linear_path=False)
        self.shortcuts = Shortcuts(self.frontend, 1)
        linear = architecture.mode == "probe"
        self.fusion = nn.Identity() if linear else _fusion(self.unit_width, self.config.width)
        self.output = self._output(self.unit_width if linear else self.config.width)

    def read(self, features: Features, batch: Batch) -> Tensor:
        return self._answer(self.output(self.fusion(features.units))[..., 0], features, batch)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        units = self.fusion(self.describe(batch).units) * batch.present[..., None]
        return units.sum(1) / batch.present.sum(1, keepdim=True), units


class FSTMambaHead(Head):
    """FST-Mamba on the dFNC of the pooled units, and on the encoder's pooled encodings if there is one."""

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        linear_path = architecture.config.linear_path
        super().__init__(architecture, spec, linear_path)
        fst = architecture.fst
        assert fst is not None
        self.window = max(2, min(fst.window, architecture.shape.shortest // 2))
        self.shortcuts = Shortcuts(self.frontend, architecture.outputs, whitened=self.joint)
        self.fst = FSTMamba(fst, self.unit_width)
        self.output = self._output(fst.widths[-1])

    def connectivity(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        return dynamic_connectivity(batch, self.frontend.anatomy, self.window)

    def _brain(self, features: Features, batch: Batch, connectivity: tuple[Tensor, ...] | None) -> Tensor:
        pool = self.frontend.anatomy.components
        extra = pool(features.units[:, None], batch.present)[0][:, 0] if self.encoder else None
        return self.fst(*connectivity or self.connectivity(batch), extra)

    def read(
        self, features: Features, batch: Batch, connectivity: tuple[Tensor, ...] | None = None
    ) -> Tensor:
        return self._answer(self.output(self._brain(features, batch, connectivity)), features, batch)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        features = self.describe(batch)
        return self._brain(features, batch, None), features.units

    def memory(self, spec: InputSpec, device: str) -> SampleMemory:
        fst = self.architecture.fst
        assert fst is not None
        cells = self.frontend.anatomy.components.count**2
        frames = spec.shape.windows * spec.shape.longest
        stages = enumerate(zip(fst.depths, fst.widths, strict=True))
        values = sum(depth * width * (cells / 4**stage + frames) for stage, (depth, width) in stages)
        per_value = CELL_BYTES * TOKEN_BYTES[device] / TOKEN_BYTES["cpu"] * fst.expand
        return super().memory(spec, device).plus(int(per_value * values) + 12 * cells * frames)
