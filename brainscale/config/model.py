"""The sizes and switches of the models. Each encoder has a class of its own, with its own keys."""

import pkgutil
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    model_validator,
)

from brainscale.config.loading import Section, Text, validate

Fraction = Annotated[float, Field(ge=0, lt=1)]


class _WithPresets(Section):
    presets: ClassVar[dict[str, dict[str, Any]]]

    @model_validator(mode="wrap")
    @classmethod
    def _from_preset(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(values, dict):
            return handler(values)
        section = handler(cls.presets.get(str(values.get("preset")), {}) | values)
        # A run that has begun keeps its own values for the keys that the user did not write.
        object.__setattr__(section, "__pydantic_fields_set__", set(values))
        return section


class ModelConfig(_WithPresets):
    """The keys that every encoder has. An encoder of your own has these alone, and its `options`."""

    presets: ClassVar = {
        "tiny": {"width": 32},
        "medium": {"width": 128, "layers": 3},
        "base": {"width": 384, "layers": 8, "state": 16, "expand": 2},
        "large": {"width": 768, "layers": 16, "state": 16, "expand": 2},
        "huge": {"width": 1536, "layers": 24, "state": 16, "expand": 2},
    }
    # Whether the encoder may read the samples' stored graphs.
    reads_graphs: ClassVar[bool] = True
    # Whether a head keeps its last epoch even where it is the only member, rather than the best one.
    keeps_last_epoch: ClassVar[bool] = False
    # The keys that concern only a head, and only the objective. They may differ from a pretrained model's.
    head_keys: ClassVar[set[str]] = {"linear_path", "dropout"}
    objective_keys: ClassVar[set[str]] = set()

    preset: Literal["tiny", "small", "medium", "base", "large", "huge", "paper"] = "small"
    """Sets other keys, any of which can be overridden beside it. `paper` selects the paper's encoder."""
    encoder: Text = "sources"
    """`sources` is the default BrainMamba, and `paper` is the paper's. You may also name your own subclass
    of `brainscale.Encoder`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The settings of your own encoder."""
    width: PositiveInt = 96
    """The size of a token."""
    layers: PositiveInt = 1
    """How many Mamba layers follow one another."""
    state: PositiveInt = 8
    """The size of a Mamba block's state."""
    expand: PositiveInt = 1
    """A Mamba block's inner width, as a multiple of its outer."""
    selective: bool = True
    """False makes the scan's step, B and C independent of its input."""
    patch: PositiveInt | None = None
    """Time steps in a patch. Unset, the longest training window makes about 16 patches, of 3 to 64 points."""
    components: PositiveInt = 56
    """The clusters that systems are split into by position, for FST-Mamba. Up to 64 units are components
    already."""
    regions: PositiveInt | None = None
    """The most clusters whose covariance a head takes. Unset, 400 for EEG and MEG, and for fMRI
    twice the longest training window, from 64 to 400."""
    linear_path: bool = True
    """Gives a head the members `probe` and `linear` beside its network. False leaves the network alone."""
    dropout: Fraction = 0.1
    """On the encodings that a BrainMamba head reads."""

    @property
    def needs_repetition_time(self) -> bool:
        return False

    @property
    def stage_keys(self) -> set[str]:
        """The keys that do not shape the encoder."""
        return self.head_keys | self.objective_keys


class BrainMambaConfig(ModelConfig):
    """The default encoder, `sources`, which takes any units and rates. The defaults are `small`."""

    presets: ClassVar = {
        "tiny": ModelConfig.presets["tiny"] | {"sources": 16},
        "medium": ModelConfig.presets["medium"] | {"sources": 96, "graph_width": 32},
        "base": ModelConfig.presets["base"] | {"sources": 128, "graph_width": 64},
        "large": ModelConfig.presets["large"] | {"sources": 192, "graph_width": 128},
        "huge": ModelConfig.presets["huge"] | {"sources": 256, "graph_width": 256},
    }
    reads_graphs: ClassVar[bool] = False
    keeps_last_epoch: ClassVar[bool] = True
    head_keys: ClassVar[set[str]] = ModelConfig.head_keys | {
        "feature_noise",
        "unit_lr",
        "spatial_filters",
        "region_graph",
    }

    preset: Literal["tiny", "small", "medium", "base", "large", "huge"] = "small"
    """The size. The graph encoder has a quarter as many layers as the series encoder."""
    sources: PositiveInt = 48
    """How many sources explain the units. Where `spectra` is unset, EEG and MEG have at most twice as many as
    channels."""
    graph_width: PositiveInt = 16
    """The size of a node's encoding in the graph of the sources."""
    time_step: PositiveFloat | None = None
    """The seconds between the time points that are scanned. Other rates are resampled to it. Unset, the first
    store's median, and at least 4 ms."""
    patch: PositiveInt | None = None
    """Time steps in a patch. Unset, about 4.5 s of fMRI, or 0.5 s of EEG or MEG (0.1 s without `spectra`)."""
    instance_norm: bool = True
    """Describes and predicts the units relative to each window's own amplitude. Without it, a loud artefact
    can make a prediction explode."""
    spectra: bool | None = None
    """Reads log spectra and slow waves in place of raw values. Unset, true for EEG and MEG."""
    feature_noise: NonNegativeFloat = 1.0
    """The strength of the noise on what a head's layers read in training. 0 adds none."""
    spatial_filters: bool = True
    """Gives a head [filters of the whitened units](models.md#heads), in trials of fMRI."""
    region_graph: bool = True
    """Gives a head [a scan over the `regions`](models.md#heads), outside trials."""
    unit_lr: PositiveFloat | None = None
    """The multiple of a head's rate at which the units' weights step. Unset, from 0.1 to 4, by the data."""
    states: NonNegativeInt | None = None
    """The most prototypes that pretraining looks for in windows at events. Unset, 256."""
    most_offsets: PositiveInt | None = None
    """A set of more units than this has learnt weights only at 4,096 places, which saves memory but hides
    any finer pattern. Unset, every unit has its own."""
    views: Literal["both", "network", "series"] = "both"
    """The encoders: `network` reads the graph, and `series` the time series."""

    @property
    def needs_repetition_time(self) -> bool:
        return self.time_step is not None


class PaperConfig(ModelConfig):
    """BrainMamba as its paper has it, with a token for each unit of one set. `preset: paper` selects it."""

    presets: ClassVar = {}
    objective_keys: ClassVar[set[str]] = {"temperature", "sampled_units"}

    preset: Literal["paper"] = "paper"
    """It has one size."""
    encoder: Text = "paper"
    """Its name."""
    width: PositiveInt = 64
    """The size of a unit's encoding in each view."""
    state: PositiveInt = 16
    """The size of a Mamba block's state."""
    expand: PositiveInt = 2
    """A Mamba block's inner width, as a multiple of its outer."""
    linear_path: bool = False
    """True gives a head the members `probe` and `linear`, which the paper does not have."""
    dropout: Fraction = 0.0
    """On the encodings that a BrainMamba head reads."""
    views: Literal["both", "network", "series"] = "both"
    """The encoders: `network` is BNMamba, and `series` is BTMamba."""
    anchors: PositiveInt = 8
    """A unit's position is its distance to this many anchors of its system."""
    bottleneck: PositiveInt = 64
    """The hidden size of the MLP that mixes units (Eq. 8). Its weights grow with the units."""
    messages: Literal["sum", "none"] = "sum"
    """How a unit gathers from its neighbours (Eq. 6)."""
    order: Literal["functional", "random"] = "functional"
    """The order in which units are scanned."""
    mixer: Literal["replace", "none"] = "replace"
    """Whether Eq. 8 replaces the signal, or is left out."""
    readout: Literal["bidirectional", "unidirectional"] = "bidirectional"
    """Whether the readout scans the units both ways."""
    temperature: float = Field(default=0.2, gt=0)
    """Divides the cosine similarities of the contrastive loss (Eq. 10)."""
    sampled_units: PositiveInt = 256
    """How many of a sample's units the contrastive loss is taken on."""

    @property
    def view_count(self) -> int:
        return 2 if self.views == "both" else 1


# They are named here, and not by the encoders' classes, so that a job can be read without torch.
_CONFIGS = {
    "sources": "brainscale.config.model:BrainMambaConfig",
    "paper": "brainscale.config.model:PaperConfig",
    "per-unit": "brainscale.migrations.settings:PerUnitConfig",
}


def read_model(values: Any) -> ModelConfig:
    """Reads a job's `model` with the class of the encoder that it names."""
    if not isinstance(values, dict):
        return ModelConfig.model_validate(values)
    name = str(values.get("encoder", "paper" if values.get("preset") == "paper" else "sources")).strip()
    config = pkgutil.resolve_name(_CONFIGS[name]) if name in _CONFIGS else ModelConfig
    for key in sorted(values.keys() - config.model_fields.keys(), key=str):
        for other, path in _CONFIGS.items():
            if key in pkgutil.resolve_name(path).model_fields:
                raise ValueError(
                    f"{key} is a key of the encoder {other}, and not of {name}. Remove it, or write "
                    f"model.encoder: {other}."
                )
    return config.model_validate(values)


AnyModelConfig = Annotated[
    SerializeAsAny[ModelConfig],
    BeforeValidator(read_model, json_schema_input_type=BrainMambaConfig | PaperConfig | ModelConfig),
]


class _WithModel(Section):
    model: AnyModelConfig


def validate_model(values: dict[str, Any], origin: str) -> ModelConfig:
    """As `read_model`, with a mistake explained to the user."""
    return validate(_WithModel, {"model": values}, origin).model


class FSTMambaConfig(_WithPresets):
    """FST-Mamba. These defaults are the paper's, and in a job the `preset` replaces some of them."""

    presets: ClassVar = {
        "small": {"depths": (2, 2), "widths": (8, 16), "steps": (4, 2), "state": 8, "connections": True},
        "base": {"connections": True},
    }

    preset: Literal["small", "base", "paper"] = "paper"
    """Sets other keys. Unset, `small` up to a `model.preset` of `medium`, `base` above, and `paper` for
    `paper`."""
    connections: bool = False
    """Gives each connection weights of its own in the last layer. False takes their mean."""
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
