"""All that is needed to build a model again, but for its units and weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from brainscale.config.model import BrainMambaConfig, FSTMambaConfig
from brainscale.features.unit_sets import UnitSet

# Unless the patch size is set, the longest window is cut into about this many patches.
_PATCHES, _SMALLEST_PATCH, _LARGEST_PATCH = 16, 3, 64
_FEWEST_REGIONS, _MOST_REGIONS = 64, 400
_FEWEST_POINTS, _STATES = 16, 256
# For the `sources` encoder, in seconds. fMRI without a repetition time is taken to have the typical one.
_FMRI_PATCH, _SENSOR_PATCH, _SHORTEST_STEP, _TYPICAL_STEP = 4.5, 0.1, 0.004, 2.0


@dataclass(frozen=True)
class Shape:
    """What a model needs to know of its training samples on one set of units."""

    windows: int
    shortest: int  # in time points
    longest: int
    rate: float | None = None  # in Hz, for EEG and MEG
    repetition_time: float | None = None  # the median, in seconds, where any is known
    neighbours: int = 0
    at_events: bool = False  # whether a window starts at an event, so that its moments mean something

    @property
    def has_connectivity(self) -> bool:
        """A shorter window says too little about covariance to be worth the time."""
        return self.longest >= _FEWEST_POINTS

    @property
    def has_means(self) -> bool:
        """Long windows of unequal length that start at no event are whole recordings, which have no mean."""
        return self.at_events or self.shortest == self.longest or not self.has_connectivity


@dataclass(frozen=True)
class InputSpec:
    """One kind of input that a model trains on. A batch is always of one kind.

    Attributes
    ----------
    units : UnitSet
    shape : Shape
        The windows in a sample, their `shortest` and `longest` length, and the `repetition_time` in seconds.

    Examples
    --------
    >>> (spec,) = brainscale.load_model("runs/haxby/pretrain/model").encoder.specs
    >>> len(spec.units), spec.shape.longest
    (530, 9)
    """

    units: UnitSet
    shape: Shape


@dataclass(frozen=True)
class Architecture:
    # `pretrained` is an encoder with its objective. The others are heads.
    model: Literal["pretrained", "brainmamba", "fst-mamba", "unit-anomaly", "linear"]
    shape: Shape
    config: BrainMambaConfig
    mode: Literal["full", "frozen", "probe"] = "full"
    has_encoder: bool = True
    fst: FSTMambaConfig | None = None
    outputs: int = 0
    # A head learns a standardised target, and answers in its own scale.
    centre: float = 0.0
    scale: float = 1.0
    # A pretrained model has an objective and a head has a task, by name or import path, with its options.
    objective: str | None = None
    task: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    # Of a model that was pretrained on several sets of units, those after the first.
    other_shapes: tuple[Shape, ...] = ()
    # Whether a head trains its network alone, and then gets its linear path in closed form.
    stacked: bool = False
    # Whether its network also gets a readout, in closed form, of the encoder that it started from.
    has_probe: bool = False

    @property
    def has_stack(self) -> bool:
        """Whether the part that trains is added to parts in closed form."""
        return self.has_probe or (self.stacked and self.config.linear_path)

    def specs(self, unit_sets: Sequence[UnitSet]) -> list[InputSpec]:
        shapes = self.shape, *self.other_shapes
        return [InputSpec(units, shape) for units, shape in zip(unit_sets, shapes, strict=True)]


def with_regions(config: BrainMambaConfig, shape: Shape) -> BrainMambaConfig:
    # A short stretch of fMRI says little of the covariance of many regions. Sensors are best left unpooled.
    regions = _MOST_REGIONS if shape.rate else min(max(2 * shape.longest, _FEWEST_REGIONS), _MOST_REGIONS)
    return config.model_copy(update={"regions": config.regions or regions})


def sized(config: BrainMambaConfig, shape: Shape) -> BrainMambaConfig:
    """With the encoder's sizes that were left to the data filled in."""
    if config.encoder != "sources":
        patch = min(max(math.ceil(shape.longest / _PATCHES), _SMALLEST_PATCH), _LARGEST_PATCH)
        return with_regions(config, shape).model_copy(update={"patch": config.patch or patch})
    step = config.time_step or (shape.repetition_time and max(shape.repetition_time, _SHORTEST_STEP))
    patch = max(1, round((_SENSOR_PATCH if shape.rate else _FMRI_PATCH) / (step or _TYPICAL_STEP)))
    states = _STATES if config.states is None else config.states
    return config.model_copy(update={"time_step": step, "patch": config.patch or patch, "states": states})
