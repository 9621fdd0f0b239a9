"""The interface of an encoder, and the ones that are built in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from brainscale.config import plugins
from brainscale.config.job import Finetune, Pretrain
from brainscale.config.model import ModelConfig
from brainscale.data.units import UnitSet
from brainscale.models.architecture import InputSpec, Shape
from brainscale.models.inputs import Average, Batch
from brainscale.models.sequences import Readout

ENCODERS = {
    "sources": "brainscale.models.brainmamba:BrainMamba",
    "paper": "brainscale.models.paper:PaperBrainMamba",
    "per-unit": "brainscale.migrations.per_unit:PerUnitEncoder",
}
# Unless the patch size is set, the longest window is cut into about this many patches.
_PATCHES, _SMALLEST_PATCH, _LARGEST_PATCH = 16, 3, 64

# Gives a function's row, on the CPU, for each of at most this many training samples.
SampleRows = Callable[[Callable[[Batch], Tensor], int], Tensor]
# What a head predicts.
TargetKind = Literal["classes", "numbers", "units"]


@dataclass(frozen=True)
class Amount:
    """How much a stage has to train on. It is counted over all folds, so that they get the same settings."""

    samples: int
    time_points: int  # of all samples together
    modality: str
    units: int = 0  # of the largest set, in pretraining
    are_fmri_trials: bool = False  # of a head's samples


class Encoding(NamedTuple):
    """What an encoder gives.

    Attributes
    ----------
    units : Tensor of shape (batch, units, unit_width)
        Each unit's encoding, which is zero for a missing unit.
    brain : Tensor of shape (batch, brain_width), optional
        The encoding of the whole brain.
    order : Tensor of shape (batch, units), optional
        The order in which a head scans the units, with the missing ones last.

    Examples
    --------
    >>> brainscale.Encoding(units=torch.zeros(2, 5, 8), brain=torch.zeros(2, 16)).brain.shape[1]
    16
    """

    units: Tensor
    brain: Tensor | None = None
    order: Tensor | None = None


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
    config : ModelConfig
        The job's `model`. Its `options` are checked against the class's `Options`, and become `self.options`.
    specs : sequence of InputSpec
        The units and shape of each kind of input that it trains on: just one, unless `takes_any_units`.

    Attributes
    ----------
    takes_any_units : bool
        Set it if one set of weights serves any units and rates. They are then read from `batch.units` and
        `batch.repetition_time`.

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

    takes_any_units: ClassVar[bool] = False
    # The objective that was written for it, which is also its default.
    objective: ClassVar[str | None] = None
    # The classes that it has in place of the general ones: by the name of a head or an objective, or `probe`.
    variants: ClassVar[dict[str, str]] = {}
    unit_width: int
    brain_width: int = 0

    def __init__(self, config: ModelConfig, specs: Sequence[InputSpec]) -> None:
        super().__init__()
        self.config = config
        self.specs = list(specs)
        self.options = self.read_options(config.options, "model.options")

    @classmethod
    def sized(cls, config: Any, shape: Shape) -> Any:
        """Gives `config` with the keys filled in that depend on the `shape` of the training samples."""
        patch = min(max(math.ceil(shape.longest / _PATCHES), _SMALLEST_PATCH), _LARGEST_PATCH)
        return config.model_copy(update={"patch": config.patch or patch})

    @classmethod
    def pretrain_defaults(cls, config: Any, stage: Pretrain, amount: Amount) -> dict[str, Any]:
        """Gives the values of the keys that a job's `pretrain` may leave unset.

        `config` is the job's `model`, `stage` its `pretrain`, and `amount` counts the training data.
        """
        return {"steps": 1000, "lr": 0.001, "batch_size": 16}

    @classmethod
    def head_defaults(cls, config: Any, head: Finetune, kind: TargetKind, amount: Amount) -> dict[str, Any]:
        """Gives the values of the keys that a `head` may leave unset.

        `config` is the job's `model`, `kind` is "classes", "numbers" or "units", and `amount` counts the
        labelled data.
        """
        return {"epochs": 20, "lr": 0.001, "batch_size": 16}

    def forward(self, batch: Batch) -> Encoding:
        """Gives the `Encoding` of each unit, and perhaps of the whole brain, for each sample of `batch`."""
        raise NotImplementedError

    def explained_inputs(self, batch: Batch) -> tuple[Tensor, ...]:
        """Gives the signal of `batch`, and any further arguments of `forward` to take attributions on.

        Each is batch × windows × units × time. A step that ignores the signal's scale belongs here, since no
        gradient would show what it contributes.
        """
        return (batch.masked_signal(),)

    def new_readout(self) -> Readout:
        """Makes the layer that sums up the units' encodings, where there is no `brain_width`."""
        return Readout(self.config, bidirectional=True, adds_mean=True)

    def fit(self, spec: InputSpec, average: Average) -> None:
        """Fits buffers in closed form on the training samples, before the first step.

        Checkpoints hold only the buffers that the steps change, so it is called again after a resume.

        Parameters
        ----------
        spec : InputSpec
            The kind of input, which is one of the encoder's `specs`.
        average : callable
            `average(function)` is the mean over training samples of the function's value on a batch of one.
        """

    def amplitude(self, units: UnitSet) -> float | None:
        """Gives the rough root mean square of its training signals on `units`, if `fit` has kept it."""
        return None

    def finish(self, spec: InputSpec, rows: SampleRows) -> None:
        """Fits buffers that depend on the trained weights, when pretraining ends.

        Parameters
        ----------
        spec : InputSpec
            The kind of input, which is one of the encoder's `specs`.
        rows : callable
            `rows(function, most)` stacks the function's values for at most that many training samples.
        """

    def learnt(self) -> list[str]:
        """The names, in the state dict, of all that pretraining learns. A random control has none of it."""
        return [name for name, _ in self.named_parameters()]

    @torch.no_grad()
    def load_from(self, source: "Encoder", same_cleaning: bool) -> Transfer:
        """Starts from a trained encoder of this class, whose units may be others.

        By default it takes each parameter of the same name and shape, and on the same inputs the buffers too.

        Parameters
        ----------
        source : Encoder
            The trained encoder.
        same_cleaning : bool
            Whether its data were cleaned as this encoder's are.

        Returns
        -------
        Transfer
            The names of the parameters that were `loaded`, and whether the encoder is `fitted` already.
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


def encoder_class(config: ModelConfig) -> type[Encoder]:
    """Finds the class that `config` names, and imports it if it is a user's."""
    return plugins.find_class(config.encoder, ENCODERS, Encoder, "model.encoder")


def sized(config: ModelConfig, shape: Shape) -> ModelConfig:
    """Fills in the keys of `config` that its encoder derives from the training samples' shape."""
    return encoder_class(config).sized(config, shape)
