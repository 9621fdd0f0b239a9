"""The sizes and switches of the two models."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from brainscale.config.loading import Section

Fraction = Annotated[float, Field(ge=0, lt=1)]

_PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {"width": 16, "bottleneck": 8, "readout_rank": 16},
    "small": {},
    "base": {"width": 128, "layers": 4, "bottleneck": 128, "readout_rank": 64},
    "large": {"width": 256, "layers": 8, "bottleneck": 512, "readout_rank": 128},
    "paper": {
        "width": 64,
        "bottleneck": 64,
        "profiles": False,
        "unit_embeddings": False,
        "readout_rank": 0,
        "mixer_residual": False,
        "messages": "sum",
        "pooling": "last",
        "reconstruction": 0,
        "hidden_units": 0,
        "dropout": 0,
    },
}


class BrainMambaConfig(Section):
    """The defaults are the `small` preset."""

    preset: Literal["tiny", "small", "base", "large", "paper"] = "small"
    width: PositiveInt = 32
    layers: PositiveInt = 1
    state: PositiveInt = 16
    expand: PositiveInt = 2
    patch: PositiveInt | None = None
    anchors: PositiveInt = 8
    bottleneck: PositiveInt = 16
    components: PositiveInt = 56
    profiles: bool = True
    unit_embeddings: bool = True
    readout_rank: NonNegativeInt = 32
    mixer_residual: bool = True
    messages: Literal["mean", "sum"] = "mean"
    pooling: Literal["mean", "last"] = "mean"
    dropout: Fraction = 0.1
    contrastive: float = Field(default=1.0, ge=0)
    contrastive_units: PositiveInt = 64
    temperature: float = Field(default=0.2, gt=0)
    reconstruction: float = Field(default=5.0, ge=0)
    hidden_units: Fraction = 0.25

    @model_validator(mode="before")
    @classmethod
    def _from_preset(cls, values: Any) -> Any:
        return (
            {**_PRESETS.get(str(values.get("preset")), {}), **values} if isinstance(values, dict) else values
        )

    @model_validator(mode="after")
    def _has_a_loss(self) -> Self:
        if not (self.contrastive or self.reconstruction):
            raise ValueError("contrastive and reconstruction are both 0. Give one of them a weight.")
        return self


class FSTMambaConfig(Section):
    """The defaults are the paper's."""

    depths: tuple[PositiveInt, ...] = Field(default=(2, 2, 6, 2), min_length=1)
    widths: tuple[PositiveInt, ...] = (24, 48, 96, 192)
    steps: tuple[PositiveInt, ...] = (4, 4, 2, 1)
    state: PositiveInt = 16
    expand: PositiveInt = 1
    window: Annotated[int, Field(ge=2)] = 10

    @model_validator(mode="after")
    def _stages(self) -> Self:
        if not len(self.depths) == len(self.widths) == len(self.steps):
            raise ValueError("depths, widths and steps need one entry per stage each.")
        if any(width % 4 for width in self.widths):
            raise ValueError("SymRope rotates channels in fours. Use widths that are multiples of 4.")
        return self
