"""The models that are fine-tuned. Each maps a batch to logits, or to one regressed value."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from brainscale.models.anatomy import Anatomy
from brainscale.models.architecture import Architecture
from brainscale.models.brainmamba import BrainMamba
from brainscale.models.connectivity import dynamic_connectivity
from brainscale.models.encoder import Encoder, Readout
from brainscale.models.frontend import Frontend, Inputs
from brainscale.models.fst_mamba import FSTMamba
from brainscale.models.inputs import Batch, Encoded
from brainscale.models.readouts import LinearReadout, Shortcuts
from brainscale.models.sequences import dropout
from brainscale.models.whitening import Average


def freeze(module: nn.Module) -> None:
    """Turns weights into buffers. They keep their names, and ZeRO, AdamW and checkpoints pass them by."""
    for part in module.modules():
        for name, parameter in list(part.named_parameters(recurse=False)):
            delattr(part, name)
            part.register_buffer(name, parameter.detach())


class Head(nn.Module):
    """`describe` is the part that may be frozen, and `read` the part that always trains."""

    shortcuts: Shortcuts

    def __init__(self, architecture: Architecture, frontend: Frontend) -> None:
        super().__init__()
        self.architecture, self.config, self.frontend = architecture, architecture.config, frontend
        self.encoder = Encoder(self.config, frontend) if architecture.has_encoder else None
        self.view_width = self.config.view_count * self.config.width
        if self.encoder and architecture.mode != "full":
            freeze(self.encoder)

    @property
    def is_frozen(self) -> bool:
        return self.encoder is None or self.architecture.mode != "full"

    def describe(self, batch: Batch, inputs: Inputs | None = None) -> Encoded:
        if batch.encoded is not None:
            return batch.encoded
        if self.is_frozen:  # not shuffled, so that a sample always has the same encoding
            batch = replace(batch, seeds=None)
        inputs = inputs or self.frontend(batch, self.encoder is not None)
        views, order = (
            inputs.signal.new_zeros(len(batch.lengths), 0, 0, 0),
            batch.neighbours[:, 0, :0, 0].long(),
        )
        if self.encoder:
            views, order = self.encoder(inputs, batch, self.frontend.anatomy)
        return Encoded(views.flatten(2), order, inputs.means.mean(1), inputs.tangent.mean(1))

    def read(self, encoded: Encoded, batch: Batch) -> Tensor:
        raise NotImplementedError

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The brain's encoding, and each unit's."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        return self.read(self.describe(batch), batch)

    def _answer(self, output: Tensor, encoded: Encoded, batch: Batch) -> Tensor:
        total = sum(self.shortcuts(encoded, batch.present), output.to(encoded.means.dtype))
        return total * self.architecture.scale + self.architecture.centre

    def _output(self, width: int) -> nn.Linear:
        output = nn.Linear(width, self.architecture.outputs)
        if self.shortcuts:  # which would otherwise spend their first steps on cancelling its noise
            nn.init.zeros_(output.weight), nn.init.zeros_(output.bias)
        return output

    def standardise(self, average: Average) -> None:
        """Fits the centre and scale of the linear readouts."""

        def moments(batch: Batch) -> Tensor:
            given = self.shortcuts.inputs(self.describe(batch), batch.present).values()
            values = torch.cat([each.flatten() for each, _ in given]).double()
            counted = torch.cat([rows[..., None].expand_as(each).flatten() for each, rows in given])
            return torch.stack([counted, values * counted, values.square() * counted])

        if not self.shortcuts:
            return
        readouts = {name: each for name, each in self.shortcuts.items() if isinstance(each, LinearReadout)}
        parts = average(moments).split([each.centre.numel() for each in readouts.values()], 1)
        for (name, readout), part in zip(readouts.items(), parts, strict=True):
            mean, square = (part[1:] / part[0].clamp(min=1e-9)).view(2, *readout.centre.shape)
            readout.standardise(mean, square, self.shortcuts.lengths(self.frontend)[name])


def _fusion(views: int, width: int) -> nn.Module:
    """Eq. 9."""
    return nn.Sequential(nn.Linear(views, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


class BrainMambaHead(Head):
    def __init__(self, architecture: Architecture, frontend: Frontend) -> None:
        super().__init__(architecture, frontend)
        config = self.config
        self.shortcuts = Shortcuts(
            frontend, config, architecture.outputs, config.unit_readout, config.linear_path
        )
        self.fusion, self.readout = _fusion(self.view_width, config.width), Readout(config)
        self.output = self._output(config.width)
        if architecture.mode == "frozen":
            freeze(self.readout)

    def _fused(self, encoded: Encoded, batch: Batch) -> tuple[Tensor, Tensor]:
        views = dropout(encoded.views, self.config.dropout, batch, "views")
        units = self.fusion(views) * batch.present[..., None]
        return self.readout(units, encoded.order, batch.present), units

    def read(self, encoded: Encoded, batch: Batch) -> Tensor:
        return self._answer(self.output(self._fused(encoded, batch)[0]), encoded, batch)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._fused(self.describe(batch), batch)


class LinearProbe(Head):
    """A linear map of the frozen encodings and of nothing else, which measures the encoder."""

    def __init__(self, architecture: Architecture, frontend: Frontend) -> None:
        super().__init__(architecture, frontend)
        self.shortcuts = Shortcuts(frontend, self.config, architecture.outputs, views=True, inputs=False)
        self.bias = nn.Parameter(torch.zeros(architecture.outputs))

    def read(self, encoded: Encoded, batch: Batch) -> Tensor:
        return self._answer(self.bias, encoded, batch)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        views = self.describe(batch).views
        return views.sum(1) / batch.present.sum(1, keepdim=True), views


class UnitAnomalyHead(Head):
    """Batch × units: the logit that each unit is anomalous."""

    def __init__(self, architecture: Architecture, frontend: Frontend) -> None:
        super().__init__(architecture, frontend)
        self.shortcuts = Shortcuts(frontend, self.config, 1, views=False, inputs=False)
        linear = architecture.mode == "probe"
        self.fusion = nn.Identity() if linear else _fusion(self.view_width, self.config.width)
        self.output = self._output(self.view_width if linear else self.config.width)

    def read(self, encoded: Encoded, batch: Batch) -> Tensor:
        return self._answer(self.output(self.fusion(encoded.views))[..., 0], encoded, batch)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        units = self.fusion(self.describe(batch).views) * batch.present[..., None]
        return units.sum(1) / batch.present.sum(1, keepdim=True), units


class FSTMambaHead(Head):
    """FST-Mamba on the dFNC of the pooled units, and on the encoder's pooled encodings if there is one."""

    def __init__(self, architecture: Architecture, frontend: Frontend) -> None:
        super().__init__(architecture, frontend)
        fst = architecture.fst
        assert fst is not None
        self.window = max(2, min(fst.window, architecture.shape.shortest // 2))
        self.shortcuts = Shortcuts(
            frontend, self.config, architecture.outputs, False, self.config.linear_path
        )
        self.fst = FSTMamba(fst, self.view_width if self.encoder else 0)
        self.output = self._output(fst.widths[-1])

    def connectivity(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        return dynamic_connectivity(batch, self.frontend.anatomy, self.window)

    def _brain(self, encoded: Encoded, batch: Batch, connectivity: tuple[Tensor, ...] | None) -> Tensor:
        pool = self.frontend.anatomy.components
        extra = pool(encoded.views[:, None], batch.present)[0][:, 0] if self.encoder else None
        return self.fst(*connectivity or self.connectivity(batch), extra)

    def read(self, encoded: Encoded, batch: Batch, connectivity: tuple[Tensor, ...] | None = None) -> Tensor:
        return self._answer(self.output(self._brain(encoded, batch, connectivity)), encoded, batch)

    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        encoded = self.describe(batch)
        return self._brain(encoded, batch, None), encoded.views


def build(architecture: Architecture, anatomy: Anatomy) -> BrainMamba | Head:
    frontend = Frontend(architecture.config, anatomy, architecture.shape)
    if architecture.model == "pretrained":
        return BrainMamba(architecture.config, frontend)
    brainmamba = LinearProbe if architecture.mode == "probe" else BrainMambaHead
    heads = {"brainmamba": brainmamba, "fst-mamba": FSTMambaHead, "unit-anomaly": UnitAnomalyHead}
    return heads[architecture.model](architecture, frontend)
