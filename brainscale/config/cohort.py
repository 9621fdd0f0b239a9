"""A cohort that is only described, so that a job can be sized before its recordings are there."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from brainscale.config.loading import Section, resolve, validate


class Cohort(Section):
    """The `cohort.KEY=VALUE` arguments of `inspect JOB` and `doctor JOB`."""

    people: PositiveInt
    """How many there are."""
    units: int = Field(ge=2)
    """Voxels, vertices, parcels, components or channels."""
    time_points: int = Field(ge=2)
    """Of a recording, after any resampling."""
    recordings: PositiveInt = 1
    """Of each person."""
    events: PositiveInt | None = None
    """In each recording. It is needed where `windows.at` is `events`."""
    classes: int = Field(default=2, ge=2, le=100_000)
    """Of each head that classifies."""
    repetition_time: PositiveFloat | None = None
    """In seconds. Unset, it follows from `rate`, or from the spec."""
    rate: PositiveFloat | None = None
    """In Hz, after any resampling."""
    modality: Literal["fmri", "eeg", "meg"] | None = None
    """Unset, `eeg` where the spec names sensor files, and else `fmri`."""

    @model_validator(mode="after")
    def _one_rate(self) -> Self:
        if self.rate and self.repetition_time:
            raise ValueError("rate and repetition_time say the same thing. Keep one.")
        return self


class _Arguments(Section):
    cohort: Cohort | None = None


def split_cohort(overrides: Sequence[str]) -> tuple[list[str], Cohort | None]:
    """The job's own overrides, and the cohort that the others describe."""
    described = [each for each in overrides if each.startswith("cohort.")]
    arguments = validate(_Arguments, resolve({}, described, "the arguments"), "the arguments")
    return [each for each in overrides if each not in described], arguments.cohort
