"""All that is needed to build a model again, but for its units and weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from brainscale.config.model import AnyModelConfig, FSTMambaConfig
from brainscale.data.units import UnitSet

_FEWEST_POINTS = 16
# Fewer time points than this fluctuate too little to show the noise's patterns.
_FEWEST_TO_WHITEN = 4
# In seconds. A longer window of fMRI says more by its covariance than by its course.
_LONGEST_BLOCK = 30
NETWORK = "network"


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
    channels: int | None = None  # for EEG and MEG

    @property
    def has_connectivity(self) -> bool:
        """A shorter window says too little about covariance to be worth the time."""
        return self.longest >= _FEWEST_POINTS

    @property
    def is_resting(self) -> bool:
        """Long fMRI that starts at no event says much by its covariance, and little by its course."""
        return self.has_connectivity and not (self.at_events or self.rate)

    @property
    def is_fmri_trial(self) -> bool:
        """A short window of fMRI says most by its pattern, and shows the noise that hides it."""
        seconds = self.longest * (self.repetition_time or math.inf)
        is_short = not self.has_connectivity or (self.at_events and seconds <= _LONGEST_BLOCK)
        return is_short and not self.rate and self.longest >= _FEWEST_TO_WHITEN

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
        The units' names, positions and systems.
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
class Confound:
    """A column's statistics over the training samples: those of a number, or each category's share."""

    name: str
    mean: float = 0.0
    spread: float = 1.0
    shares: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Architecture:
    # `pretrained` is an encoder with its objective. Any other is a head: ours, or a class by its import path.
    model: str
    shape: Shape
    config: AnyModelConfig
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
    # How many windows of a recording the network reads together, and whether only earlier ones.
    context: int = 1
    causal: bool = False
    # False for the control that has an MLP in place of each Mamba block.
    scans: bool = True
    # A head's members, with their weights in its answer.
    members: dict[str, float] = field(default_factory=lambda: {NETWORK: 1.0})
    # The blocks of classical features that the `linear` member reads.
    blocks: tuple[str, ...] = ()
    # What a head's confounds add to each member's outputs, as the design matrix's columns × outputs.
    confounds: tuple[Confound, ...] = ()
    slopes: dict[str, list[list[float]]] = field(default_factory=dict)
    # Whether another library's model takes the samples' graphs. It is None for our own models.
    graphs: bool | None = None
    # Only a head from before version 0.3 has these: see `migrations/heads.py`.
    joint_readouts: tuple[str, ...] = ()

    @property
    def is_external(self) -> bool:
        return self.model not in ("pretrained", "brainmamba", "fst-mamba", "unit-anomaly", "linear")

    @property
    def reads_graphs(self) -> bool:
        return self.config.reads_graphs if self.graphs is None else self.graphs

    def specs(self, unit_sets: Sequence[UnitSet]) -> list[InputSpec]:
        shapes = self.shape, *self.other_shapes
        return [InputSpec(units, shape) for units, shape in zip(unit_sets, shapes, strict=True)]
