"""The sizes and switches of the two models."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from brainscale.config.loading import Section, Text

Fraction = Annotated[float, Field(ge=0, lt=1)]


class _WithPresets(Section):
    presets: ClassVar[dict[str, dict[str, Any]]]

    @classmethod
    def preset_values(cls, written: dict[str, Any]) -> dict[str, Any]:
        return cls.presets.get(str(written.get("preset")), {})

    @model_validator(mode="wrap")
    @classmethod
    def _from_preset(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(values, dict):
            return handler(values)
        section = handler(cls.preset_values(values) | values)
        # A run that has begun keeps its own values for the keys that the user did not write.
        object.__setattr__(section, "__pydantic_fields_set__", set(values))
        return section


_PER_UNIT_PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {"width": 16, "bottleneck": 8},
    "small": {"width": 32},
    "base": {"width": 128, "layers": 4, "bottleneck": 128},
    "large": {"width": 256, "layers": 8, "bottleneck": 512},
    "paper": {
        "width": 64,
        "bottleneck": 64,
        "profiles": False,
        "whitening": False,
        "unit_embeddings": False,
        "unit_readout": False,
        "linear_path": False,
        "mixer": "replace",
        "messages": "sum",
        "pooling": "last",
        "reconstruction": 0,
        "contrastive": 1,
        "dropout": 0,
    },
}
_PER_UNIT_KEYS = {
    *("anchors", "bottleneck", "messages", "order", "mixer", "readout", "pooling", "profiles", "whitening"),
    *("unit_embeddings", "contrastive", "temperature", "reconstruction", "sampled_units", "noise"),
}


class BrainMambaConfig(_WithPresets):
    """BrainMamba. The defaults are the `small` preset of the `sources` encoder. The keys from `anchors` on
    belong to the `per-unit` encoder, and writing one of them selects it."""

    presets: ClassVar = {
        "tiny": {"width": 32, "sources": 16},
        "medium": {"width": 128, "sources": 96, "graph_width": 32, "layers": 3},
        "base": {"width": 384, "sources": 128, "graph_width": 64, "layers": 8, "state": 16, "expand": 2},
        "large": {"width": 768, "sources": 192, "graph_width": 128, "layers": 16, "state": 16, "expand": 2},
        "huge": {"width": 1536, "sources": 256, "graph_width": 256, "layers": 24, "state": 16, "expand": 2},
    }

    @classmethod
    def preset_values(cls, written: dict[str, Any]) -> dict[str, Any]:
        preset = str(written.get("preset", "small"))
        implied = preset == "paper" or bool(written.keys() & {*_PER_UNIT_KEYS, "unit_readout"})
        if written.get("encoder", "per-unit" if implied else "sources") != "per-unit":
            return cls.presets.get(preset, {})
        return {"encoder": "per-unit", "state": 16, "expand": 2} | _PER_UNIT_PRESETS.get(preset, {})

    preset: Literal["tiny", "small", "medium", "base", "large", "huge", "paper"] = "small"
    """Sets other keys, any of which can be overridden beside it. `paper` is the `per-unit` encoder with none
    of our additions."""
    encoder: Text = "sources"
    """`sources` takes any units and rates. `per-unit` has a token for each unit of one set, as in the paper.
    Or your own subclass of `brainscale.Encoder`, as `package.module:Class` or `FILE.py:Class`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The settings of your own encoder."""
    width: PositiveInt = 96
    """The size of a token of the series encoder. For `per-unit`, of a unit's encoding in each view."""
    sources: PositiveInt = 48
    """How many sources explain the units. They are the series encoder's channels and the graph's nodes."""
    graph_width: PositiveInt = 16
    """The size of a node's encoding in the graph of the sources."""
    layers: PositiveInt = 1
    """Mamba layers in the series encoder. The graph has a quarter as many, or for `per-unit` as many."""
    state: PositiveInt = 8
    """The size of a Mamba block's state."""
    expand: PositiveInt = 1
    """A Mamba block's inner width, as a multiple of its outer."""
    time_step: PositiveFloat | None = None
    """The seconds between the time points that `sources` scans. Other rates are resampled to it. Unset, the
    first store's median, and at least 4 ms."""
    patch: PositiveInt | None = None
    """Time steps in a patch. Unset, about 4.5 s of fMRI, or 0.1 s of EEG or MEG. For `per-unit`, the longest
    training window makes about 16 patches, of 3 to 64 points."""
    states: NonNegativeInt | None = None
    """The most states that pretraining looks for in windows at events. It takes one for every 40 samples.
    Unset, 256."""
    components: PositiveInt = 56
    """The clusters that systems are split into by position, for profiles and FST-Mamba. Up to 64 units are
    components already."""
    regions: PositiveInt | None = None
    """The most clusters whose covariance the linear path takes. Unset, 400 for EEG and MEG, and for fMRI
    twice the longest training window, from 64 to 400."""
    views: Literal["both", "network", "series"] = "both"
    """The encoders: `network` reads the graph, and `series` the time series."""
    selective: bool = True
    """False makes the scan's step, B and C independent of its input."""
    linear_path: bool = True
    """Gives a head a linear model of the whitened input, to which the network adds."""
    dropout: Fraction = 0.1
    """On the encodings that a BrainMamba head reads."""
    anchors: PositiveInt = 8
    """A unit's position is its distance to this many anchors of its system."""
    bottleneck: PositiveInt = 16
    """The hidden size of the MLP that mixes units (Eq. 8). Its weights grow with the units."""
    messages: Literal["mean", "sum", "none"] = "mean"
    """How a unit gathers from its neighbours (Eq. 6)."""
    order: Literal["functional", "random"] = "functional"
    """The order in which units are scanned."""
    mixer: Literal["residual", "replace", "none"] = "residual"
    """Whether Eq. 8 adds to the signal, replaces it, or is left out."""
    readout: Literal["bidirectional", "unidirectional"] = "bidirectional"
    """Whether the readout scans the units both ways."""
    pooling: Literal["mean", "last"] = "mean"
    """With `mean`, a series is the mean of its patches, and the readout adds the mean of the units. `last`
    takes only a scan's last output."""
    profiles: bool = True
    """Makes each unit's correlation with the components an input."""
    whitening: bool = True
    """Makes each unit's whitened mean, and the regions' covariance in tangent space, inputs. Both are fitted
    on training samples."""
    unit_embeddings: bool = True
    """Gives each unit a learnt vector."""
    unit_readout: bool = True
    """Gives a BrainMamba head a linear readout of the encodings, with weights for each unit."""
    contrastive: float = Field(default=0.1, ge=0)
    """In pretraining, the weight of the contrastive loss (Eq. 10)."""
    temperature: float = Field(default=0.2, gt=0)
    """Divides the cosine similarities of the contrastive loss."""
    reconstruction: float = Field(default=5.0, ge=0)
    """In pretraining, the weight of giving back the whitened inputs from each unit's encoding. It needs
    `whitening`."""
    sampled_units: PositiveInt = 256
    """How many of a sample's units the pretraining losses are taken on."""
    noise: float = Field(default=0.7, ge=0)
    """The standard deviation of the noise that is added to the encodings before reconstruction."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.encoder == "per-unit" and self.preset not in _PER_UNIT_PRESETS:
            raise ValueError(f"the per-unit encoder has no preset {self.preset}. Use base or large.")
        if self.encoder == "sources":
            defaults = type(self).model_fields
            foreign = sorted(key for key in _PER_UNIT_KEYS if getattr(self, key) != defaults[key].default)
            if self.preset == "paper" or foreign:
                key = foreign[0] if foreign else "preset: paper"
                raise ValueError(f"{key} is for the per-unit encoder. Remove it, or use encoder: per-unit.")
        if not (self.contrastive or self.reconstruction):
            raise ValueError("contrastive and reconstruction are both 0. Give one of them a weight.")
        if (self.linear_path or self.reconstruction) and not self.whitening:
            raise ValueError("linear_path and reconstruction need whitening. Switch it on, or them off.")
        return self

    @property
    def reads_graphs(self) -> bool:
        """Whether the encoder may read the samples' stored graphs. `sources` makes its own."""
        return self.encoder != "sources"

    @property
    def view_count(self) -> int:
        return 2 if self.views == "both" else 1


class FSTMambaConfig(_WithPresets):
    """FST-Mamba. The defaults are the paper's."""

    presets: ClassVar = {"small": {"depths": (2, 2), "widths": (8, 16), "steps": (4, 2), "state": 8}}

    preset: Literal["small", "paper"] = "paper"
    """Sets other keys, any of which can be overridden beside it. Unset, `small` where `model.preset` is
    `tiny`, `small` or `medium`."""
    depths: tuple[PositiveInt, ...] = Field(default=(2, 2, 6, 2), min_length=1)
    """Blocks in each stage."""
    widths: tuple[PositiveInt, ...] = (24, 48, 96, 192)
    """Channels in each stage, in multiples of 4."""
    steps: tuple[PositiveInt, ...] = (4, 4, 2, 1)
    """The step of CVA and CVR in each stage."""
    state: PositiveInt = 16
    """The size of a Mamba block's state."""
    expand: PositiveInt = 1
    """A Mamba block's inner width, as a multiple of the stage's."""
    window: Annotated[int, Field(ge=2)] = 10
    """Time points in the sliding window of dFNC, or half the shortest training sample if that is less."""
    branches: Literal["both", "connectivity", "temporal"] = "both"
    """Whether blocks scan the connectivity matrix, time, or both."""
    cva: bool = True
    """In every second block, sends row r of the matrix to group r mod the step before scanning."""
    cvr: bool = True
    """In every second block, rolls the matrix by the step before scanning."""
    component_scan: bool = True
    """Scans each component's row, beside the forward and backward scans."""
    merging: Literal["components", "convolution"] = "components"
    """Between stages, `components` joins four cells that are half the matrix apart (Eq. 7), and `convolution`
    four adjacent ones."""
    positions: Literal["symrope", "absolute", "none"] = "symrope"
    """The positional encoding."""
    unrope: bool = True
    """Undoes SymRope before a stage's last product."""

    @model_validator(mode="after")
    def _stages(self) -> Self:
        if not len(self.depths) == len(self.widths) == len(self.steps):
            raise ValueError("depths, widths and steps need one entry per stage each.")
        if any(width % 4 for width in self.widths):
            raise ValueError("SymRope rotates channels in fours. Use widths that are multiples of 4.")
        return self
