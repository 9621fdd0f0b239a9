"""The dataset spec: which recordings, which units, and how they become samples."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from brainscale.config.loading import Section, Text, read_yaml, resolve, validate


def _duration(value: Any) -> int | str:
    text = str(value).strip().lower()
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if seconds := re.fullmatch(r"(-?\d*\.?\d+) ?s", text):
        return f"{float(seconds[1])}s"
    raise ValueError(f"cannot read {value!r}. Write whole time points, such as 9, or seconds, such as 22.5s.")


Duration = Annotated[int | str, BeforeValidator(_duration)]
AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
# `where: {included: true}` compares with a table's text.
_Word = Annotated[Text, BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)]
OneOrMore = Annotated[list[_Word], AS_LIST]


def _rate(value: Any) -> Any:
    """Hz, from `250`, `250 Hz`, or a time point's length such as `2s`."""
    text = str(value).strip().lower()
    seconds = re.fullmatch(r"(\d*\.?\d+) ?s", text)
    return 1 / float(seconds[1]) if seconds and float(seconds[1]) else text.removesuffix("hz").strip()


class Source(Section):
    root: Text
    recordings: Text
    participants: OneOrMore | None = None
    id_column: Text | None = None
    repetition_time: float | Text | None = Field(default=None, union_mode="left_to_right")
    dataset: Text | None = None
    space: Text | None = None
    mask: Text | None = None
    events: Text | None = None
    confounds: Text | None = None
    variable: Text | None = None
    transpose: bool = False
    where: dict[Text, OneOrMore] = Field(default_factory=dict)
    allow_failures: NonNegativeInt = 0


class UnitsSpec(Section):
    mask: Text | None = None
    voxel_size: PositiveFloat | None = None
    atlas: OneOrMore | None = None
    table: Text | None = None
    surfaces: Annotated[list[Text], Field(min_length=2, max_length=2)] | None = None
    channels: OneOrMore | None = None
    montage: Text | None = None
    systems: Text | None = None

    @model_validator(mode="after")
    def _one_definition(self) -> Self:
        if self.mask and (self.atlas or self.table):
            raise ValueError("mask makes voxels the units, so atlas and table cannot apply. Keep one.")
        if self.voxel_size and not self.mask:
            raise ValueError("voxel_size needs a mask. Add one.")
        return self


class Clean(Section):
    detrend: bool = True
    standardize: Literal["unit", "recording", True, False] = True
    high_pass: PositiveFloat | None = None
    low_pass: PositiveFloat | None = None
    notch: Annotated[list[PositiveFloat], AS_LIST] | None = None
    confounds: OneOrMore | None = None
    smooth: PositiveFloat | None = None
    reference: OneOrMore | None = None
    resample: Annotated[PositiveFloat, BeforeValidator(_rate)] | None = None

    @field_validator("standardize", mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
        return words.get(str(value).lower(), value)

    @model_validator(mode="after")
    def _band(self) -> Self:
        if self.high_pass and self.low_pass and self.high_pass >= self.low_pass:
            raise ValueError("high_pass must be below low_pass. Both are in Hz.")
        return self


class Windows(Section):
    length: Duration | None = None
    stride: Duration | None = None
    delay: Duration = 0
    at: Literal["grid", "events"] = "grid"
    per_sample: PositiveInt = 1
    max_per_recording: PositiveInt | None = None
    background: Text = "background"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.length is None and (self.per_sample > 1 or self.stride is not None):
            raise ValueError("per_sample and stride need a length. Add it.")
        if self.at == "grid" and str(self.delay).startswith("-"):
            raise ValueError("a negative delay needs `at: events`.")
        return self


class Graph(Section):
    neighbours: PositiveInt = 30
    over: Literal["window", "recording"] | None = None


class Spec(Section):
    store: Text
    source: Source
    units: UnitsSpec = UnitsSpec()
    clean: Clean = Clean()
    windows: Windows = Windows()
    graph: Graph = Graph()
    float16: bool = True
    zarr: bool = True


def load_spec(url: str, overrides: Sequence[str] = ()) -> Spec:
    return validate(Spec, resolve(read_yaml(url), overrides, url), url)
