"""The job: data, split, model, compute and the two training stages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from brainscale import storage
from brainscale.config.compute import Compute
from brainscale.config.loading import Section, Text, read_yaml, resolve, validate
from brainscale.config.model import BrainMambaConfig, Fraction, FSTMambaConfig
from brainscale.config.spec import AS_LIST, OneOrMore, Spec
from brainscale.errors import UserError

# A fold or a class: a value from one of the user's tables.
Label = Annotated[Text, BeforeValidator(lambda value: str(value) if isinstance(value, int) else value)]
# Becomes the name of a folder.
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$")]
Corruption = Literal["shuffle", "shift", "swap", "noise"]


class Split(Section):
    group: Text = "subject"
    folds: int | Text = Field(default=5, union_mode="left_to_right")
    test: Label = "0"
    validation: Label | None = None

    @property
    def validates(self) -> bool:
        return (self.validation or "").lower() != "none"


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

    def schedule(self, samples: int) -> tuple[int, int]:
        """The steps in all, and between validations."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """The fields that decide the result, which a resumed run may not change."""
        return self.model_dump(mode="json", exclude={"checkpoint_every", "keep_last", "keep_every"})


class Pretrain(Stage):
    steps: PositiveInt = 1000
    validate_every: PositiveInt = 50

    def schedule(self, samples: int) -> tuple[int, int]:
        return self.steps, self.validate_every


class Head(Stage):
    model: Literal["brainmamba", "fst-mamba"] = "brainmamba"
    task: Literal["classification", "regression", "unit-anomaly"] = "classification"
    target: Text | None = None
    where: dict[Text, OneOrMore] = Field(default_factory=dict)
    merge: dict[Label, OneOrMore] = Field(default_factory=dict)
    positive: Label | None = None
    balance: bool = True
    loss: Literal["squared", "cross-entropy"] | None = None
    corrupt: float = Field(default=0.05, gt=0, le=0.5)
    corruptions: Annotated[list[Corruption], AS_LIST] = Field(list(get_args(Corruption)), min_length=1)
    covariates: OneOrMore = Field(default_factory=list)
    init: Text = "pretrained"
    mode: Literal["full", "frozen", "probe"] | None = None
    encoder_lr: PositiveFloat | None = None
    labels: float = Field(default=1.0, gt=0, le=1)
    epochs: PositiveInt = 20
    patience: PositiveInt | None = None
    fst: FSTMambaConfig = FSTMambaConfig()

    @model_validator(mode="after")
    def _keys_fit_the_task(self) -> Self:
        if self.task != "classification" and (self.positive or self.merge or self.loss):
            raise ValueError(
                "positive, merge and loss are for classes. Remove them, or use task: classification."
            )
        if self.task != "unit-anomaly" and not self.target:
            raise ValueError("target is required. Name the column to predict.")
        if self.task == "unit-anomaly" and (self.target or self.covariates or self.model != "brainmamba"):
            raise ValueError(
                "unit-anomaly makes its own labels, for BrainMamba. Remove target, covariates and model."
            )
        if self.mode == "probe" and self.model != "brainmamba":
            raise ValueError("a probe has no FST-Mamba layers. Use mode: frozen, or model: brainmamba.")
        return self

    def schedule(self, samples: int) -> tuple[int, int]:
        epoch = -(-samples // self.batch_size)
        return self.epochs * epoch, epoch

    @property
    def init_url(self) -> str | None:
        return None if self.init in ("pretrained", "scratch") else self.init

    def settings(self) -> dict[str, Any]:
        """They are saved with the model, so what may name a participant is hashed."""
        settings = super().settings()
        del settings["covariates"]  # which change only the scores
        where = storage.digest(self.where) if self.where else None
        return settings | {"where": where, "init": "model" if self.init_url else self.init}


class Job(Section):
    data: Spec | Text | Annotated[list[Spec | Text], Field(min_length=1)]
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
    def _heads(cls, heads: Any, info: ValidationInfo) -> Any:
        """Drops the removed ones, and gives FST-Mamba the size that goes with the model's preset."""
        if not isinstance(heads, dict):
            return {} if heads is None else heads
        small = info.data.get("model", BrainMambaConfig()).preset in ("tiny", "small")
        return {
            name: head | {"fst": {"preset": "small" if small else "paper"} | head.get("fst", {})}
            if isinstance(head, dict) and isinstance(head.get("fst", {}), dict)
            else head
            for name, head in heads.items()
            if head is not None
        }

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if self.pretrain is None and not self.finetune:
            raise ValueError("there is nothing to train. Add pretrain or finetune.")
        validates = self.split is not None and self.split.validates
        if not validates and (patient := [name for name, head in self.finetune.items() if head.patience]):
            raise ValueError(
                f"finetune.{patient[0]}.patience needs validation groups. Remove it, or change split."
            )
        return self

    @property
    def sources(self) -> list[Spec | str]:
        return self.data if isinstance(self.data, list) else [self.data]

    def head(self, name: str) -> Head:
        """With the defaults that depend on the rest of the job filled in."""
        head = self.finetune[name]
        scratch = head.init == "scratch" or (head.init == "pretrained" and self.pretrain is None)
        loss = "cross-entropy" if self.model.preset == "paper" else "squared"
        defaults = {
            "init": "scratch" if scratch else head.init,
            "mode": head.mode or ("full" if scratch else "frozen"),
            "encoder_lr": head.encoder_lr or (1.0 if scratch else 0.1),
            "loss": (head.loss or loss) if head.task == "classification" else None,
        }
        return head.model_copy(update=defaults)


def _source(data: Any, overrides: list[str], url: str) -> Any:
    origin = f"{url}: data"
    if isinstance(data, str) and data.lower().endswith((".yaml", ".yml")):
        data, origin = read_yaml(data), data
    if isinstance(data, dict):
        return validate(Spec, resolve(data, overrides, origin), origin)
    if overrides:
        raise UserError(
            f"{url}: data names a store, so data.{overrides[0]} cannot apply. Name its spec instead."
        )
    return data


def load_job(url: str, overrides: Sequence[str] = ()) -> Job:
    """Overrides that start with `data.` go to each spec, and with `data.0.` to the first of a list."""
    for_specs = [override.removeprefix("data.") for override in overrides if override.startswith("data.")]
    values = resolve(read_yaml(url), [item for item in overrides if not item.startswith("data.")], url)
    if isinstance(data := values.get("data"), list):
        others = tuple(f"{index}." for index in range(len(data)))
        values["data"] = [
            _source(
                each,
                [o.removeprefix(own) for o in for_specs if o.startswith(own) or not o.startswith(others)],
                url,
            )
            for own, each in zip(others, data, strict=True)
        ]
    elif data is not None:
        values["data"] = _source(data, for_specs, url)
    return validate(Job, values, url)
