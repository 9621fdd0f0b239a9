"""The sizes and switches of the two models."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from brainscale.config.loading import Section

Fraction = Annotated[float, Field(ge=0, lt=1)]


class _WithPresets(Section):
    _presets: ClassVar[dict[str, dict[str, Any]]]

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, values: Any) -> Any:
        return (
            cls._presets.get(str(values.get("preset")), {}) | values if isinstance(values, dict) else values
        )


class BrainMambaConfig(_WithPresets):
    """The defaults are the `small` preset."""

    _presets: ClassVar = {
        "tiny": {"width": 16, "bottleneck": 8},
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

    preset: Literal["tiny", "small", "base", "large", "paper"] = "small"
    width: PositiveInt = 32
    layers: PositiveInt = 1
    state: PositiveInt = 16
    expand: PositiveInt = 2
    patch: PositiveInt | None = None
    anchors: PositiveInt = 8
    bottleneck: PositiveInt = 16
    components: PositiveInt = 56
    regions: PositiveInt | None = None
    views: Literal["both", "network", "series"] = "both"
    messages: Literal["mean", "sum", "none"] = "mean"
    order: Literal["functional", "random"] = "functional"
    mixer: Literal["residual", "replace", "none"] = "residual"
    readout: Literal["bidirectional", "unidirectional"] = "bidirectional"
    selective: bool = True
    pooling: Literal["mean", "last"] = "mean"
    profiles: bool = True
    whitening: bool = True
    unit_embeddings: bool = True
    unit_readout: bool = True
    linear_path: bool = True
    dropout: Fraction = 0.1
    contrastive: float = Field(default=0.1, ge=0)
    temperature: float = Field(default=0.2, gt=0)
    reconstruction: float = Field(default=5.0, ge=0)
    sampled_units: PositiveInt = 256
    noise: float = Field(default=0.7, ge=0)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.contrastive or self.reconstruction):
            raise ValueError("contrastive and reconstruction are both 0. Give one of them a weight.")
        if (self.linear_path or self.reconstruction) and not self.whitening:
            raise ValueError("linear_path and reconstruction need whitening. Switch it on, or them off.")
        return self

    @property
    def view_count(self) -> int:
        return 2 if self.views == "both" else 1


class FSTMambaConfig(_WithPresets):
    """The defaults are the paper's."""

    _presets: ClassVar = {"small": {"depths": (2, 2), "widths": (8, 16), "steps": (4, 2), "state": 8}}

    preset: Literal["small", "paper"] = "paper"
    depths: tuple[PositiveInt, ...] = Field(default=(2, 2, 6, 2), min_length=1)
    widths: tuple[PositiveInt, ...] = (24, 48, 96, 192)
    steps: tuple[PositiveInt, ...] = (4, 4, 2, 1)
    state: PositiveInt = 16
    expand: PositiveInt = 1
    window: Annotated[int, Field(ge=2)] = 10
    branches: Literal["both", "connectivity", "temporal"] = "both"
    cva: bool = True
    cvr: bool = True
    component_scan: bool = True
    merging: Literal["components", "convolution"] = "components"
    positions: Literal["symrope", "absolute", "none"] = "symrope"
    unrope: bool = True

    @model_validator(mode="after")
    def _stages(self) -> Self:
        if not len(self.depths) == len(self.widths) == len(self.steps):
            raise ValueError("depths, widths and steps need one entry per stage each.")
        if any(width % 4 for width in self.widths):
            raise ValueError("SymRope rotates channels in fours. Use widths that are multiples of 4.")
        return self
