"""The models that are fine-tuned. Each maps a batch to batch × outputs: logits, or one regressed value."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from brainscale.config.model import BrainMambaConfig, FSTMambaConfig
from brainscale.models.brainmamba import BrainMamba, Encoder, Readout
from brainscale.models.connectivity import dynamic_connectivity, profiles
from brainscale.models.fst_mamba import FSTMamba
from brainscale.models.inputs import Anatomy, Batch, Shape
from brainscale.models.sequences import dropout

# AdamW moves a weight by about the learning rate per step, which is slow for per-unit weights that start at
# zero. Encodings get no such gain: all samples share most of them, so it would swing all outputs together.
_INPUT_GAIN = 100.0
# Correlations over fewer time points than this count for less.
_RELIABLE_LENGTH = 200


class UnitReadout(nn.Module):
    """A linear readout with weights per unit, of low rank: each output weighs one feature over the units."""

    def __init__(self, units: int, width: int, rank: int) -> None:
        super().__init__()
        self.features = nn.Linear(width, rank, bias=False)
        self.weight = nn.Parameter(torch.zeros(units, rank))

    def forward(self, values: Tensor) -> Tensor:
        return (self.features(values) * self.weight).sum(1) / math.sqrt(values.shape[1])


class InputReadout(nn.Module):
    """A linear path around the encoder, from each unit's mean and from how its profile is unusual."""

    typical: Tensor

    def __init__(self, anatomy: Anatomy, rank: int) -> None:
        super().__init__()
        self.anatomy = anatomy
        self.profile = UnitReadout(anatomy.units, anatomy.components, rank)
        self.mean = nn.Linear(anatomy.units, rank, bias=False)
        nn.init.zeros_(self.mean.weight)
        # The mean profile of the training samples, which fine-tuning sets before its first step.
        self.register_buffer("typical", torch.zeros(anatomy.units, anatomy.components))

    def forward(self, batch: Batch) -> Tensor:
        reliability = batch.present * (batch.lengths / _RELIABLE_LENGTH).clamp(max=1)[:, None]
        unusual = (profiles(batch, self.anatomy).mean(1) - self.typical) * reliability[..., None]
        means = batch.masked_signal().sum(-1).mean(1) / batch.lengths[:, None]
        return self.profile(unusual) + self.mean(means) / math.sqrt(self.anatomy.units)


class Output(nn.Linear):
    """The last layer. A regression head learns a standardised target, and answers in its own scale."""

    centre: Tensor
    scale: Tensor

    def __init__(self, width: int, outputs: int, centre: float, scale: float) -> None:
        super().__init__(width, outputs)
        self.register_buffer("centre", torch.tensor(centre, dtype=torch.float32))
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float32))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features).to(self.scale.dtype) * self.scale + self.centre


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a model again, but for its anatomy and weights."""

    model: str  # brainmamba or fst-mamba
    shape: Shape
    encoder: BrainMambaConfig | None
    fst: FSTMambaConfig | None = None
    outputs: int = 0  # none for the model that is pretrained
    centre: float = 0.0
    scale: float = 1.0

    def build(self, anatomy: Anatomy) -> nn.Module:
        if self.model == "fst-mamba":
            return FSTMambaHead(self, anatomy)
        assert self.encoder is not None
        return (
            BrainMambaHead(self, anatomy) if self.outputs else BrainMamba(self.encoder, anatomy, self.shape)
        )

    def output(self, width: int) -> Output:
        return Output(width, self.outputs, self.centre, self.scale)


class BrainMambaHead(nn.Module):
    def __init__(self, architecture: Architecture, anatomy: Anatomy) -> None:
        super().__init__()
        config = architecture.encoder
        assert config is not None
        width, rank, self.dropout = config.width, config.readout_rank, config.dropout
        self.encoder = Encoder(config, anatomy, architecture.shape)
        self.readout = Readout(config)
        self.fusion = nn.Sequential(nn.Linear(2 * width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.unit_readout = UnitReadout(anatomy.units, 3 * width, rank) if rank else None
        self.input_readout = InputReadout(anatomy, rank) if rank else None
        self.output = architecture.output(width + 2 * rank)

    def forward(self, batch: Batch) -> Tensor:
        encoding = self.encoder(batch)
        views = dropout(torch.cat([encoding.network, encoding.series], -1), self.dropout, batch, "views")
        fused = self.fusion(views) * batch.present[..., None]  # Eq. 9
        features = [self.readout(fused, encoding.order, batch.present)]
        if self.unit_readout is not None and self.input_readout is not None:
            features.append(self.unit_readout(torch.cat([fused, views], -1)))
            features.append(_INPUT_GAIN * self.input_readout(batch))
        return self.output(torch.cat(features, -1))


class FSTMambaHead(nn.Module):
    """FST-Mamba on the dFNC of the pooled units, and on the encoder's pooled encodings if there is one."""

    def __init__(self, architecture: Architecture, anatomy: Anatomy) -> None:
        super().__init__()
        config = architecture.fst
        assert config is not None
        shape, encoder = architecture.shape, architecture.encoder
        self.anatomy = anatomy
        self.window = max(2, min(config.window, shape.shortest // 2))
        self.fst = FSTMamba(config, 2 * encoder.width if encoder else 0)
        self.output = architecture.output(config.widths[-1])
        self.encoder = Encoder(encoder, anatomy, shape) if encoder else None

    def forward(self, batch: Batch) -> Tensor:
        extra = None
        if self.encoder is not None:
            encoding = self.encoder(batch)
            views = torch.cat([encoding.network, encoding.series], -1)
            extra = self.anatomy.pool(views[:, None], batch.present)[0][:, 0]
        return self.output(self.fst(*dynamic_connectivity(batch, self.anatomy, self.window), extra))
