"""The networks that are fine-tuned. Each maps a batch to logits, or to regressed values."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from brainscale.models.anatomy import Anatomy, ConnectivityMeans, dynamic_connectivity
from brainscale.models.architecture import Architecture, InputSpec
from brainscale.models.context import ContextScan
from brainscale.models.encoder import Encoding, SampleRows, encoder_class
from brainscale.models.fst_mamba import FSTMamba
from brainscale.models.inputs import Average, Batch, Features
from brainscale.models.sequences import Noise, dropout

# Weights per output in a linear readout of the units' encodings. Past this, they are first projected to
# fewer.
_MOST_WEIGHTS = 2**20

# From a function that gives a model's outputs, and its inputs, to each input's attributions.
Integrate = Callable[[Callable[..., Tensor], tuple[Tensor, ...]], list[Tensor]]


class Contribution(NamedTuple):
    """A part of one sample's attributions: a value for each unit, or for each pair of groups of units."""

    values: Tensor  # units, or groups × groups
    groups: Tensor | None = None  # for pairs, each unit's group


class Head(nn.Module):
    """One network, all of which is trained by gradient descent.

    `extract_features` is the part that may be frozen, and `read` the part that always trains. A frozen
    encoder's parameters have `requires_grad` False, and it stays in evaluation mode.
    """

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__()
        config = architecture.config
        self.architecture, self.config, self.spec = architecture, config, spec
        self.encoder = encoder_class(config)(config, [spec]) if architecture.has_encoder else None
        self.unit_width = self.encoder.unit_width if self.encoder else 0
        self.brain_width = self.encoder.brain_width if self.encoder else 0
        if self.encoder and architecture.mode != "full":
            self.encoder.requires_grad_(False).eval()

    @property
    def is_frozen(self) -> bool:
        return self.encoder is None or not any(each.requires_grad for each in self.encoder.parameters())

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.encoder and self.is_frozen:  # so that a sample always has the same encoding
            self.encoder.eval()
        return self

    def prepare(self, average: Average, rows: SampleRows) -> None:
        """Takes what it needs from the training samples, without their labels, once the encoder is fitted."""

    def forget_samples(self) -> None:
        """Drops any signals that `prepare` kept, so that a pickle of the trained head holds nobody's."""

    def encode(self, batch: Batch, *others: Tensor) -> Encoding:
        assert self.encoder is not None
        return self.encoder(batch, *others)

    def extract_features(self, batch: Batch, *others: Tensor) -> Features:
        """Runs the encoder. `others` are those of `Encoder.explained_inputs`."""
        size = len(batch.present)
        # Only the readout scans the units, and an encoder with a brain vector needs none.
        order = (~batch.present[:, : 0 if self.brain_width else None]).argsort(dim=1, stable=True)
        empty = Features(batch.signal.new_zeros(size, 0, 0), order, batch.signal.new_zeros(size, 0))
        if self.encoder is None:
            return empty
        found = self.encode(batch, *others)._asdict()
        return empty._replace(**{name: value for name, value in found.items() if value is not None})

    def read(self, features: Features, batch: Batch) -> Tensor:
        """Gives the outputs for a standardised target."""
        raise NotImplementedError

    def in_target_scale(self, outputs: Tensor, batch: Batch) -> Tensor:
        return outputs.to(batch.signal.dtype) * self.architecture.scale + self.architecture.centre

    def forward(self, batch: Batch, features: Features | None = None) -> Tensor:
        """`features` are what `extract_features` gives for the batch, where they were computed beforehand."""
        return self.in_target_scale(self.read(features or self.extract_features(batch), batch), batch)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Gives the brain's encoding, and each unit's."""
        raise NotImplementedError

    def attribute(self, batch: Batch, integrate: Integrate) -> list[Contribution]:
        """Says what the output for a batch of one rests on."""
        assert self.encoder is not None

        def outputs(signal: Tensor, *others: Tensor) -> Tensor:
            varied = replace(batch, signal=signal)
            return self(varied, self.extract_features(varied, *others))

        found = integrate(outputs, self.encoder.explained_inputs(batch))
        return [Contribution(each[0].sum((0, 2))) for each in found]


def zeroed(layer: nn.Linear) -> nn.Linear:
    """Makes a last layer start at zero, or the first steps would be spent on cancelling its noise."""
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _fusion(views: int, width: int) -> nn.Module:
    """Eq. 9."""
    return nn.Sequential(nn.Linear(views, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


class BrainHead(Head):
    """Reads the encoder's brain vector. Where it has none, Eq. 9 and the Mamba readout make one."""

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__(architecture, spec)
        assert self.encoder is not None
        if not self.brain_width:
            self.fusion = _fusion(self.unit_width, self.config.width)
            self.readout = self.encoder.new_readout().requires_grad_(architecture.mode != "frozen")
        self.output = nn.Linear(self.brain_width or self.config.width, architecture.outputs)
        self.context: ContextScan | None = None

    @property
    def dropout(self) -> float:
        return self.config.dropout

    def _brain_and_units(self, features: Features, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.brain_width:
            return dropout(features.brain, self.dropout, batch, "brain", self.training), features.units
        views = dropout(features.units, self.dropout, batch, "views", self.training)
        units = self.fusion(views) * batch.present[..., None]
        return self.readout(units, features.order, batch.present), units

    def read(self, features: Features, batch: Batch) -> Tensor:
        return self.output(self._brain_and_units(features, batch)[0])

    def add_context(self) -> None:
        """Adds the scan over a window's neighbours, once the other layers are built."""
        self.context = ContextScan(self.architecture, self.output.in_features)

    def forward(self, batch: Batch, features: Features | None = None) -> Tensor:
        if self.context is None:
            return super().forward(batch, features)
        windows, rows = self.context.windows(batch)
        brain, _ = self._brain_and_units(self.extract_features(windows), windows)
        return self.in_target_scale(self.context(brain, self.output(brain), rows), batch)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._brain_and_units(self.extract_features(batch), batch)


class UnitHead(Head):
    """Gives batch × units: the logit that each unit is anomalous."""

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__(architecture, spec)
        linear = architecture.mode == "probe"
        self.fusion = nn.Identity() if linear else _fusion(self.unit_width, self.config.width)
        self.output = nn.Linear(self.unit_width if linear else self.config.width, 1)

    def read(self, features: Features, batch: Batch) -> Tensor:
        return self.output(self.fusion(features.units))[..., 0]

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        units = self.fusion(self.extract_features(batch).units) * batch.present[..., None]
        return units.sum(1) / batch.present.sum(1, keepdim=True), units


class FSTMambaHead(Head):
    """FST-Mamba on the dFNC of the pooled units, and on the encoder's pooled encodings if there is one."""

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__(architecture, spec)
        fst = architecture.fst
        assert fst is not None
        self.window = max(2, min(fst.window, architecture.shape.shortest // 2))
        self.anatomy = Anatomy.of(spec.units, components=self.config.components)
        self.fst = FSTMamba(fst, self.unit_width, self.anatomy.components.count)
        self.output = nn.Linear(self.fst.width, architecture.outputs)
        if fst.preset != "paper" or fst.connections:
            zeroed(self.output)

    def connectivity(self, batch: Batch) -> ConnectivityMeans:
        batch.require_shape(self.spec)
        return ConnectivityMeans.of(batch, self.anatomy, self.window)

    def prepare(self, average: Average, rows: SampleRows) -> None:
        if self.fst.connections:
            self.fst.standardise(average, self.connectivity)

    def _brain(self, units: Tensor, batch: Batch, connectivity: ConnectivityMeans) -> Tensor:
        extra = self.anatomy.components(units[:, None], batch.present)[0][:, 0] if self.encoder else None
        return self.fst(connectivity, extra, Noise(batch, float(self.training)))

    def read(self, features: Features, batch: Batch) -> Tensor:
        return self.output(self._brain(features.units, batch, self.connectivity(batch)))

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        units = self.extract_features(batch).units
        return self._brain(units, batch, self.connectivity(batch)), units

    def attribute(self, batch: Batch, integrate: Integrate) -> list[Contribution]:
        batch.require_shape(self.spec)
        with torch.no_grad():
            dfnc, *masks = dynamic_connectivity(batch, self.anatomy, self.window)
            units = self.extract_features(batch).units

        def outputs(dfnc: Tensor, units: Tensor) -> Tensor:
            means = ConnectivityMeans.of_dfnc(dfnc, *masks)
            return self.in_target_scale(self.output(self._brain(units, batch, means)), batch)

        cells, own = integrate(outputs, (dfnc, units))
        return [Contribution(cells[0].sum(0), self.anatomy.component), Contribution(own[0].sum(1))]


class LinearReadout(nn.Module):
    """A weight for each feature of each row. The input is centred, and scaled to a length of about 1.

    Training steps it by plain momentum. From zero, that finds the solution of least norm, as ridge regression
    does, where Adam's scaling of each weight would favour the noisy features.
    """

    centre: Tensor
    gain: Tensor

    def __init__(self, rows: int, features: int, outputs: int, projected: bool = False) -> None:
        super().__init__()
        rank = min(features, max(1, _MOST_WEIGHTS // rows)) if projected else features
        self.register_buffer("centre", torch.zeros(rows, features))
        self.register_buffer("gain", torch.ones(()))
        self.project = nn.Linear(features, rank, bias=False) if rank < features else None
        self.weight = nn.Parameter(torch.zeros(outputs, rows * rank))

    def forward(self, values: Tensor, present: Tensor) -> Tensor:
        with torch.autocast(values.device.type, enabled=False):
            centred = (values.to(self.centre.dtype) - self.centre) * present[..., None] * self.gain
            return (self.project(centred) if self.project else centred).flatten(1) @ self.weight.T

    def standardise(self, average: Average, inputs: Callable[[Batch], tuple[Tensor, Tensor]]) -> None:
        """Fits the centre and the gain. `inputs` gives the arguments of `forward` for a batch."""

        def moments(batch: Batch) -> Tensor:
            values, present = inputs(batch)
            values, counted = values[0].double(), present[0, :, None].expand_as(values[0])
            return torch.stack([counted, values * counted, values.square() * counted])

        found = average(moments)
        mean, square = found[1:] / found[0].clamp(min=1e-9)
        variance = (square - mean.square()).sum()
        self.centre.copy_(mean)
        self.gain.copy_(variance.rsqrt().where(variance > 1e-6 * square.sum(), 0))


class LinearHead(Head):
    """`mode: probe`: a linear map of the frozen encodings and of nothing else, which measures the encoder."""

    def __init__(self, architecture: Architecture, spec: InputSpec) -> None:
        super().__init__(architecture, spec)
        outputs = architecture.outputs
        self.shortcuts = nn.ModuleDict(
            {"views": LinearReadout(len(spec.units), self.unit_width, outputs, True)}
        )
        if self.brain_width:
            self.shortcuts["brain"] = LinearReadout(1, self.brain_width, outputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def _inputs(self, name: str, batch: Batch, features: Features | None = None) -> tuple[Tensor, Tensor]:
        features = features or self.extract_features(batch)
        if name == "views":
            return features.units, batch.present
        return features.brain[:, None], batch.present.new_ones(len(batch.present), 1)

    def prepare(self, average: Average, rows: SampleRows) -> None:
        for name, readout in self.shortcuts.items():
            assert isinstance(readout, LinearReadout)
            readout.standardise(average, partial(self._inputs, name))

    def read(self, features: Features, batch: Batch) -> Tensor:
        parts = (readout(*self._inputs(name, batch, features)) for name, readout in self.shortcuts.items())
        return sum(parts, self.bias)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        features = self.extract_features(batch)
        mean = features.units.sum(1) / batch.present.sum(1, keepdim=True)
        return features.brain if self.brain_width else mean, features.units
