"""The interface of an encoder, and the ones that are built in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from brainscale import plugins
from brainscale.config.model import BrainMambaConfig
from brainscale.models.architecture import InputSpec
from brainscale.models.frontend import Frontend
from brainscale.models.inputs import Average, Batch
from brainscale.models.memory import TOKEN_BYTES, UNIT_BYTES, SampleMemory

ENCODERS = {
    "sources": "brainscale.models.sources.encoder:SourceEncoder",
    "per-unit": "brainscale.models.per_unit:PerUnitEncoder",
}

# Gives a function's row, on the CPU, for each of at most this many training samples.
SampleRows = Callable[[Callable[[Batch], Tensor], int], Tensor]


class Encoding(NamedTuple):
    """What an encoder gives.

    Examples
    --------
    >>> brainscale.Encoding(units=torch.zeros(2, 5, 8), brain=torch.zeros(2, 16)).brain.shape[1]
    16
    """

    units: Tensor  # batch × units × `unit_width`; zero for missing units
    brain: Tensor | None = None  # batch × `brain_width`
    order: Tensor | None = None  # batch × units: where to scan the units, with the missing ones last


@dataclass(frozen=True)
class Transfer:
    """What an encoder took from a trained one."""

    loaded: list[str]  # the names of its parameters
    fitted: bool  # whether it also has what `fit` would give it
    summary: str = ""


class Encoder(nn.Module, plugins.Configurable):
    """Maps a `Batch` to an `Encoding`. Name a subclass in a job's `model.encoder`.

    A subclass sets `unit_width` and writes `forward`. If it also gives a vector for the whole brain, it sets
    `brain_width`; otherwise a head reads the units' encodings with the paper's Mamba readout. Random draws
    come from `batch.uniform`, and only while `self.training`.

    Under ZeRO-3, a module's weights are gathered for its own `forward`. A module with `zero3 = "fused"` gets
    its children's too, and one with `zero3 = "leaf"` is gathered whole and may be called only once in a pass.

    Parameters
    ----------
    config : BrainMambaConfig
        The job's `model`. Its `options` are checked against the class's `Options`, and become `self.options`.
    specs : sequence of InputSpec
        The units and shape of each kind of input that it trains on: just one, unless `takes_any_units`.

    Examples
    --------
    >>> class Power(brainscale.Encoder):
    ...     unit_width = 8
    ...     def __init__(self, config, specs):
    ...         super().__init__(config, specs)
    ...         self.embed = torch.nn.Linear(1, 8)
    ...     def forward(self, batch):
    ...         power = batch.masked_signal().square().sum((1, 3)) / batch.lengths[:, None]
    ...         return brainscale.Encoding(self.embed(power[..., None]) * batch.present[..., None])
    """

    # Whether one set of weights serves any units and rates, which it then reads from each batch.
    takes_any_units: ClassVar[bool] = False
    unit_width: int
    brain_width: int = 0

    def __init__(self, config: BrainMambaConfig, specs: Sequence[InputSpec]) -> None:
        super().__init__()
        self.config = config
        self.specs = list(specs)
        self.options = self.read_options(config.options, "model.options")
        # An encoder that reads the whitened input keeps its Frontend here, and takes its `Inputs` as a second
        # argument of `forward`. A head's linear path then shares them.
        self.frontend: Frontend | None = None

    def forward(self, batch: Batch) -> Encoding:
        raise NotImplementedError

    def fit(self, spec: InputSpec, average: Average) -> None:
        """Fits buffers in closed form on the training samples of one of `specs`, before the first step.

        Checkpoints hold only the buffers that the steps change, so it is called again after a resume.
        """

    def finish(self, spec: InputSpec, rows: SampleRows) -> None:
        """Fits buffers that depend on the trained weights, for one of `specs`, when pretraining ends."""

    def learnt(self) -> list[str]:
        """The names, in the state dict, of all that pretraining learns. A random control has none of it."""
        return [name for name, _ in self.named_parameters()]

    @torch.no_grad()
    def load_from(self, source: "Encoder", same_cleaning: bool) -> Transfer:
        """Starts from a trained encoder of this class, whose units may be others.

        By default it takes each parameter of the same name and shape, and on the same inputs the buffers too.
        """
        old = source.state_dict()
        loaded = []
        for name, weight in self.named_parameters():
            if name in old and old[name].shape == weight.shape:
                weight.copy_(old[name])
                loaded.append(name)
        own = self.state_dict()
        fitted = (
            same_cleaning
            and [spec.units for spec in self.specs] == [spec.units for spec in source.specs]
            and all(name in old and old[name].shape == value.shape for name, value in own.items())
        )
        if fitted:
            self.load_state_dict({name: old[name] for name in own})
        return Transfer(loaded, fitted)

    def memory(self, spec: InputSpec, device: str, trains: bool) -> SampleMemory:
        """An estimate, beyond the sample itself. By default, of Mamba layers with a token for each unit."""
        rows = spec.shape.windows * len(spec.units)
        layers = TOKEN_BYTES[device] * self.config.layers * trains
        return SampleMemory(rows * self.unit_width * (UNIT_BYTES + layers))


def encoder_class(config: BrainMambaConfig) -> type[Encoder]:
    return plugins.find_class(config.encoder, ENCODERS, Encoder, "model.encoder")
