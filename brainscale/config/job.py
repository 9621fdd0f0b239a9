"""The job: data, split, model, compute and the two training stages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    field_validator,
    model_validator,
)

from brainscale.config.compute import Compute
from brainscale.config.loading import Section, Text, read_yaml, resolve, validate
from brainscale.config.model import BrainMambaConfig, Fraction, FSTMambaConfig
from brainscale.config.spec import Spec
from brainscale.errors import UserError

# A fold or a class: a value from one of the user's tables.
Label = Annotated[Text, BeforeValidator(lambda value: str(value) if isinstance(value, int) else value)]
# Becomes the name of a folder.
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$")]


class Split(Section):
    group: Text = "subject"
    folds: int | Text = Field(default=5, union_mode="left_to_right")
    test: Label = "0"
    validation: Label | None = None


class Stage(Section):
    """What pretraining and fine-tuning have in common."""

    batch_size: PositiveInt = 16
    lr: PositiveFloat = 0.001
    weight_decay: NonNegativeFloat = 0.05
    warmup: Fraction = 0.05
    clip: PositiveFloat = 1.0
    checkpoint_every: PositiveInt = 50
    keep_last: int = Field(default=3, ge=1)
    keep_every: PositiveInt | None = None

    def settings(self) -> dict[str, Any]:
        """The fields that decide the result, which a resumed run may not change."""
        return self.model_dump(mode="json", exclude={"checkpoint_every", "keep_last", "keep_every"})


class Pretrain(Stage):
    steps: PositiveInt = 1000
    validate_every: PositiveInt = 50


class Head(Stage):
    model: Literal["brainmamba", "fst-mamba"] = "brainmamba"
    task: Literal["classification", "regression"] = "classification"
    target: Text
    positive: Label | None = None
    init: Literal["pretrained", "scratch"] = "pretrained"
    epochs: PositiveInt = 20
    fst: FSTMambaConfig = FSTMambaConfig()

    @model_validator(mode="after")
    def _positive_is_a_class(self) -> Self:
        if self.positive is not None and self.task != "classification":
            raise ValueError("positive names a class. Remove it, or use task: classification.")
        return self


class Job(Section):
    data: Spec | Text
    output: Text
    seed: int = Field(default=0, ge=0, lt=2**63)
    split: Split | None = Split()
    model: BrainMambaConfig = BrainMambaConfig()
    compute: Compute = Compute()
    pretrain: Pretrain | None = None
    finetune: dict[Name, Head] = Field(default_factory=dict)
    # Written into a run's job.yaml and otherwise ignored, so that the file runs as it is.
    provenance: dict[str, Any] | None = None

    @field_validator("finetune", mode="before")
    @classmethod
    def _drop_removed_heads(cls, heads: Any) -> Any:
        if isinstance(heads, dict):
            return {name: head for name, head in heads.items() if head is not None}
        return {} if heads is None else heads

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if self.pretrain is None and not self.finetune:
            raise ValueError("there is nothing to train. Add pretrain or finetune.")
        return self

    def starts_pretrained(self, head: Head) -> bool:
        return self.pretrain is not None and head.init == "pretrained"


def load_job(url: str, overrides: Sequence[str] = ()) -> Job:
    """Overrides that start with `data.` go to the dataset spec."""
    for_spec = [override.removeprefix("data.") for override in overrides if override.startswith("data.")]
    values = resolve(read_yaml(url), [item for item in overrides if not item.startswith("data.")], url)
    data: Any = values.get("data")
    origin = f"{url}: data"
    if isinstance(data, str) and data.lower().endswith((".yaml", ".yml")):
        data, origin = read_yaml(data), data
    if isinstance(data, dict):
        values["data"] = validate(Spec, resolve(data, for_spec, origin), origin)
    elif for_spec:
        raise UserError(
            f"{url}: data names a store, so data.{for_spec[0]} cannot apply. Name its spec instead."
        )
    return validate(Job, values, url)
