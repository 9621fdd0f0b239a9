"""The keys of a job's `tune` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from brainscale.config.loading import Section, Text

# These decide what is asked and who is tested, so scores that differ in them cannot be compared.
_FIXED = re.compile(
    r"(output|split|tune|fold_settings|track|provenance)(\..*)?|finetune(\.[^.]+)?|"
    r"finetune\.[^.]+\.(task|target|where|merge|positive|labels|covariates|confounds|controls|permutations)"
    r"(\..*)?"
)
# All the runs of a job share these.
_SHARED = re.compile(r"(data|seed|compute|pretrain\.extra_data)(\..*)?|pretrain")


def check_variable(key: str, by_fold: bool) -> None:
    """Raises ValueError for a key that may not vary between trials or, with `by_fold`, between folds."""
    if _FIXED.fullmatch(key):
        raise ValueError(f"{key} says what is tested, or where, and so cannot be tuned. Remove it.")
    if by_fold and _SHARED.fullmatch(key):
        raise ValueError(f"{key} cannot differ between folds. Remove it, or name one fold in split.test.")


class Range(Section):
    """Values that are drawn at random, such as `{low: 0.0001, high: 0.01, log: true}`."""

    low: float
    """The least value."""
    high: float
    """The greatest value."""
    log: bool = False
    """Draws evenly on the scale of logarithms."""
    integer: bool = False
    """Draws whole numbers."""

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be less than high, and above 0 with log. Correct the range.")
        return self


def _list_or_range(values: Any) -> Any:
    if isinstance(values, dict):
        return Range.model_validate(values)
    if not (isinstance(values, Range) or (isinstance(values, list) and values)):
        raise ValueError(f"cannot read {values!r}. Write a list such as [1, 2], or {{low: 1, high: 2}}.")
    return values


class Tune(Section):
    """What `brainscale tune` searches. The other commands ignore it."""

    space: dict[Text, Annotated[list[Any] | Range, BeforeValidator(_list_or_range)]] = Field(min_length=1)
    """Dotted keys of the job, each with a list of values or a [range](#ranges)."""
    trials: PositiveInt | None = None
    """How many settings are drawn. Unset, every combination of the lists, or 16 where there is a range."""
    head: Text | None = None
    """The head whose validation score decides. Unset, the one that the space names, or else the first. A job
    without heads goes by the validation loss of pretraining."""
    metric: Text | None = None
    """Unset, the head's main metric."""
    mode: Literal["max", "min"] | None = None
    """Where the metric is best. Only a task of your own needs it."""
    stop_early: bool = True
    """Stops a trial whose network is in the worse half after a quarter, or half, of its schedule."""
