"""The keys of a job."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from brainscale.config.compute import Compute
from brainscale.config.loading import Section, Text, escaped, read_yaml, resolve, validate
from brainscale.config.model import AnyModelConfig, BrainMambaConfig, Fraction, FSTMambaConfig
from brainscale.config.spec import AS_LIST, OneOrMore, Spec
from brainscale.config.tune import Tune, check_variable
from brainscale.errors import UserError
from brainscale.migrations.settings import for_begun_run, upgraded
from brainscale.runtime import storage

# A fold or a class: a value from one of the user's tables.
Label = Annotated[Text, BeforeValidator(lambda value: str(value) if isinstance(value, int) else value)]
# Becomes the name of a folder.
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$")]
Corruption = Literal["shuffle", "shift", "swap", "noise"]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Split(Section):
    """Who trains, validates and tests, in every stage."""

    group: Text = "subject"
    """A column. Samples that share its value are never on two sides."""
    folds: int | Text = Field(default=5, union_mode="left_to_right")
    """A column, or a count. Generated folds are seeded, and stratified by the first head's target."""
    test: Label = "0"
    """A fold, or `all`, which makes a run under `fold-K/` for each and averages their scores."""
    validation: Label | None = None
    """A fold, or `none`. Unset, about a sixth of the training groups. A head that has only a network, on
    another encoder than the default, keeps its epoch of lowest validation loss."""
    seed: Seed | None = None
    """Draws the folds, the validation groups and a head's share of the labels. Unset, the first seed."""

    @property
    def validates(self) -> bool:
        return (self.validation or "").lower() != "none"


class Stage(Section):
    """What pretraining and each head have in common."""

    batch_size: PositiveInt | None = None
    """The most samples in a step, over all workers. Unset, from 16 to 64, by the amount of data."""
    lr: PositiveFloat | None = None
    """AdamW's peak learning rate. Unset, one that suits the model, such as 0.004 to pretrain the default
    encoder and 0.006 for its heads."""
    weight_decay: NonNegativeFloat = 0.05
    """On matrices, but not on Mamba's `A_log` or the linear readouts."""
    warmup: Fraction = 0.05
    """The share of steps that rise to `lr`. A cosine then falls to a hundredth of it."""
    clip: PositiveFloat = 1.0
    """The largest gradient norm."""
    checkpoint_every: PositiveInt = 50
    """Steps between checkpoints."""
    keep_last: int = Field(default=3, ge=1)
    """How many of the newest checkpoints to keep."""
    keep_every: PositiveInt | None = None
    """Checkpoints at multiples of this step are kept for good."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The settings of the stage's objective or task, which its class declares. Any others are the arguments
    of a head's `model`, if that is a class."""
    disjoint: bool = False
    """Declares that the model in `init` saw none of the test subjects, where that [cannot be
    checked](applying.md#whom-a-model-has-seen)."""

    @property
    def samples_per_step(self) -> int:
        """`batch_size`, once the plan has filled it in."""
        assert self.batch_size is not None
        return self.batch_size

    def schedule(self, samples: int) -> tuple[int, int]:
        """The steps in all, and between validations."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """The fields that decide the result, which a resumed run may not change."""
        return self.model_dump(
            mode="json", exclude={"checkpoint_every", "keep_last", "keep_every", "disjoint"}
        )


class Pretrain(Stage):
    """Self-supervised training of BrainMamba's encoder."""

    objective: Text | None = None
    """`masked`, `contrastive`, or your own subclass of `brainscale.Objective`. Unset, `masked`, or
    `contrastive` for the paper's encoder."""
    init: Text | None = None
    """The URL of a model to continue, on this job's data and with a new schedule. The keys of `model` that
    the job leaves out are then that model's."""
    extra_data: Annotated[list[Spec | Text], AS_LIST] = Field(default_factory=list)
    """More specs or stores, for pretraining alone. They change no fold, and their samples of people who
    validate or are tested are left out."""
    steps: PositiveInt | None = None
    """The length of the schedule. Unset, it follows from the preset and the amount of data."""
    validate_every: PositiveInt = 50
    """Steps between validation losses, each on at most 16 batches."""
    patience: PositiveInt | None = None
    """Stops after this many validations without a lower loss, and keeps the weights that had the lowest."""
    decay: float | None = Field(default=None, gt=0, lt=1)
    """In place of the cosine, holds `lr` and lowers it linearly over this last share of the steps. `steps`
    may then be [raised later](resuming.md#lengthening-a-run)."""
    warmup_steps: NonNegativeInt = 50
    """With `decay`, the steps that rise to `lr`, in place of `warmup`."""

    @model_validator(mode="after")
    def _has_one_end(self) -> Self:
        if self.decay and self.patience:
            raise ValueError("patience would stop the run before its decay. Remove one of the two.")
        return self

    @property
    def stable_steps(self) -> int:
        """The steps that a longer run would take in the same way: those before the decay, if there is one."""
        return round((1 - self.decay) * self.steps) if self.decay and self.steps else 0

    def schedule(self, samples: int) -> tuple[int, int]:
        assert self.steps is not None
        return self.steps, self.validate_every

    def settings(self) -> dict[str, Any]:
        """Locations may move, so a run knows its stores and its start by their checksums."""
        settings = super().settings()
        del settings["extra_data"]
        return settings | {"init": "model" if self.init else None}


class Finetune(Stage):
    """A model that is trained on labels, and scored on the test fold."""

    model: Text = "brainmamba"
    """`brainmamba`, `fst-mamba` with its sizes under `fst`, or another library's model as
    `package.module:Class` or `FILE.py:Class`."""
    task: Text = "classification"
    """`classification`, `regression`, your own subclass of `brainscale.Task`, or `unit-anomaly`, which learns
    to find corrupted units and takes no target."""
    target: Text | None = None
    """The column to predict. Samples without a value are left out of this head, and counted."""
    where: dict[Text, OneOrMore] = Field(default_factory=dict)
    """Trains and tests on the samples that meet these conditions, written as in the spec's `source.where`."""
    merge: dict[Label, OneOrMore] = Field(default_factory=dict)
    """Joins labels into classes: `{animate: [face, cat]}`. Other labels stay as they are."""
    positive: Label | None = None
    """The class that AUROC and AUC-PR are for. Unset, the second of two in alphabetical order, or the mean
    over more."""
    balance: bool = True
    """Weights the loss so that each class counts equally."""
    loss: Literal["squared", "cross-entropy"] | None = None
    """For classes. Unset, `cross-entropy`. It is `squared` under `mode: probe`, and for the default
    BrainMamba on trials of fMRI with 4 time points or more."""
    corrupt: float = Field(default=0.05, gt=0, le=0.5)
    """`unit-anomaly`: the share of units that are corrupted."""
    corruptions: Annotated[list[Corruption], AS_LIST] = Field(list(get_args(Corruption)), min_length=1)
    """`unit-anomaly`: shuffle a unit's time points, shift them circularly, swap in another unit's series, or
    add noise."""
    covariates: OneOrMore = Field(default_factory=list)
    """Columns, such as site and age, of which a linear model is scored beside the head."""
    confounds: OneOrMore = Field(default_factory=list)
    """Columns whose linear effect is [taken out](scores.md#confounds) of the head and of its baseline."""
    permutations: NonNegativeInt = 0
    """Trains the head this many more times on shuffled labels, for a p-value."""
    init: Text = "pretrained"
    """`pretrained` (by this job), `scratch`, or the URL of a model. Without a `pretrain` section,
    `pretrained` means `scratch`."""
    mode: Literal["full", "frozen", "probe"] | None = None
    """`full` trains every weight, `frozen` leaves the encoder as it is, and `probe` trains only a linear map
    of its encodings. Unset, `full` from scratch and for a BrainMamba head on the default encoder, unless it
    finds unit anomalies, and else `frozen`."""
    encoder_lr: PositiveFloat | None = None
    """The encoder's share of `lr` under `mode: full`. Unset, 1 for the default encoder and from scratch,
    and else 0.1."""
    context: int = Field(default=1, ge=1, le=1024)
    """How many consecutive samples of a recording the network reads together, to answer for one of them."""
    causal: bool = False
    """The context is the samples before that one. Otherwise half of it lies on each side."""
    labels: float = Field(default=1.0, gt=0, le=1)
    """The share of the training and validation groups whose labels are used."""
    controls: bool = False
    """Also trains the [controls](scores.md#controls) `random_encoder` and `no_scans`."""
    epochs: PositiveInt | None = None
    """Passes over the training samples. Unset, they follow from the preset and the amount of data."""
    patience: PositiveInt | None = None
    """Stops after this many epochs without a lower validation loss."""
    refit: bool | None = None
    """Once the members are weighed, trains the network anew with the validation groups too. Unset, true on
    the default encoder for up to 2,000 samples or a million time points, where that costs little."""
    fst: FSTMambaConfig = FSTMambaConfig()
    """The sizes and switches of FST-Mamba."""

    @model_validator(mode="after")
    def _keys_fit_the_task(self) -> Self:
        if self.task != "classification" and (self.positive or self.merge or self.loss):
            raise ValueError(
                "positive, merge and loss are for classes. Remove them, or use task: classification."
            )
        if self.task in ("classification", "regression") and not self.target:
            raise ValueError("target is required. Name the column to predict.")
        if self.task not in ("classification", "regression") and (self.confounds or self.permutations):
            raise ValueError("confounds and permutations are for classification and regression. Remove them.")
        if self.is_external and not {".", ":"} & set(self.model):
            raise ValueError(
                f"there is no model {self.model}. Use brainmamba or fst-mamba, or name a class as "
                "package.module:Class or FILE.py:Class."
            )
        if self.is_external and (
            self.init_url or self.mode not in (None, "full") or self.controls or self.context > 1
        ):
            raise ValueError(f"init, mode, controls and context are not for {self.model}. Remove them.")
        if self.mode == "probe" and self.model != "brainmamba":
            raise ValueError("a probe has no FST-Mamba layers. Use mode: frozen, or model: brainmamba.")
        if self.context > 1 and (
            self.model != "brainmamba" or self.mode == "probe" or self.task == "unit-anomaly"
        ):
            raise ValueError("context is not for FST-Mamba, mode: probe or unit anomalies. Remove it.")
        if self.refit and (self.patience or self.confounds):
            raise ValueError("patience and confounds need validation groups. Remove refit.")
        if self.causal and self.context == 1:
            raise ValueError("causal needs a context. Set context to the number of samples to read together.")
        return self

    def schedule(self, samples: int) -> tuple[int, int]:
        assert self.epochs is not None
        epoch = -(-samples // self.samples_per_step)
        return self.epochs * epoch, epoch

    @property
    def is_external(self) -> bool:
        """Whether the model is a class of another library, or of the user's."""
        return self.model not in ("brainmamba", "fst-mamba")

    @property
    def init_url(self) -> str | None:
        return None if self.init in ("pretrained", "scratch") else self.init

    def settings(self) -> dict[str, Any]:
        """They are saved with the model, so what may name a participant is hashed."""
        settings = super().settings()
        for key in ("covariates", "controls", "permutations"):  # which change only the scores
            del settings[key]
        where = storage.digest(self.where) if self.where else None
        return settings | {"where": where, "init": "model" if self.init_url else self.init}


class Job(Section):
    """The data, the split, the model, and the two training stages. It needs `pretrain`, `finetune` or
    both."""

    data: Spec | Text | Annotated[list[Spec | Text], Field(min_length=1)]
    """A spec's file, the spec itself, or the URL of a store. A list trains on several together."""
    output: Text
    """The run's folder or URL."""
    seed: Seed | Annotated[list[Seed], Field(min_length=1)] = 0
    """Decides the initial weights and every random draw in training. A list makes a run under `seed-N/` for
    each, all on the same folds."""
    split: Split | None = Split()
    """Null trains on everything, and scores nothing."""
    model: AnyModelConfig = BrainMambaConfig()
    """The encoder, with its sizes and switches."""
    compute: Compute = Compute()
    """Where and how the job trains."""
    pretrain: Pretrain | None = None
    """Unset, there is no pretraining."""
    finetune: dict[Name, Finetune] = Field(default_factory=dict)
    """Any number of heads, by name. A head set to null is removed."""
    tune: Tune | None = None
    """The settings that `brainscale tune` chooses among."""
    fold_settings: dict[Label, dict[Text, Any]] = Field(default_factory=dict)
    """Dotted keys and their values for single test folds, as `tune` chooses them under `split.test: all`."""
    track: Annotated[list[Literal["mlflow", "wandb"]], AS_LIST] = Field(default_factory=list)
    """Also sends each stage's metrics to these. Each needs its extra, and its own environment variables say
    where."""
    provenance: dict[str, Any] | None = None
    """Written into a run's `job.yaml` and otherwise ignored, so that the file runs as it is."""

    @model_validator(mode="before")
    @classmethod
    def _as_it_was_meant(cls, values: Any) -> Any:
        """The job.yaml of a run that an earlier release began keeps its meaning."""
        return upgraded(values) if isinstance(values, dict) and values.get("provenance") else values

    @field_validator("finetune", mode="before", json_schema_input_type=dict[Name, Finetune | None] | None)
    @classmethod
    def _heads(cls, heads: Any, info: ValidationInfo) -> Any:
        """Drops the removed ones, and gives FST-Mamba the size that goes with the model's preset."""
        if not isinstance(heads, dict):
            return {} if heads is None else heads
        size = info.data.get("model", BrainMambaConfig()).preset
        preset = "paper" if size == "paper" else "small" if size in ("tiny", "small", "medium") else "base"
        return {
            name: head | {"fst": {"preset": preset} | head.get("fst", {})}
            if isinstance(head, dict) and isinstance(head.get("fst", {}), dict)
            else head
            for name, head in heads.items()
            if head is not None
        }

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if self.pretrain is None and not self.finetune:
            raise ValueError("there is nothing to train. Add pretrain or finetune.")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seed lists a number twice. Name each seed once.")
        validates = self.split is not None and self.split.validates
        if not validates and (patient := [name for name, head in self.finetune.items() if head.patience]):
            raise ValueError(
                f"finetune.{patient[0]}.patience needs validation groups. Remove it, or change split."
            )
        if not validates and self.pretrain and self.pretrain.patience:
            raise ValueError("pretrain.patience needs validation groups. Remove it, or change split.")
        if not self.split and (tested := [name for name, head in self.finetune.items() if head.permutations]):
            raise ValueError(f"finetune.{tested[0]}.permutations needs test groups. Remove it, or add split.")
        if self.tune and not validates:
            raise ValueError("tune chooses on validation groups, and split has none. Change split.")
        for key in self.tune.space if self.tune else ():
            check_variable(key, self.split is not None and self.split.test == "all")
        for key in (key for settings in self.fold_settings.values() for key in settings):
            check_variable(key, True)
        return self

    @property
    def sources(self) -> list[Spec | str]:
        return self.data if isinstance(self.data, list) else [self.data]

    @property
    def extra_sources(self) -> list[Spec | str]:
        return self.pretrain.extra_data if self.pretrain else []

    @property
    def seeds(self) -> list[int]:
        return self.seed if isinstance(self.seed, list) else [self.seed]

    @property
    def training_seed(self) -> int:
        """Gives the seed of the job of one run, which has one seed."""
        return self.seeds[0]

    @property
    def split_seed(self) -> int:
        """For what all seeds share."""
        return self.seeds[0] if self.split is None or self.split.seed is None else self.split.seed

    def written_keys(self) -> list[str]:
        """The dotted keys of the model and the stages that the user set."""
        sections: dict[str, Section | None] = {"model": self.model, "pretrain": self.pretrain}
        sections |= {f"finetune.{name}": head for name, head in self.finetune.items()}
        return sorted(
            f"{key}.{name}" for key, each in sections.items() if each for name in each.model_fields_set
        )

    def as_written(self) -> dict[str, Any]:
        """For another process to load. The model and the stages have no more keys than the user set."""
        values = self.model_dump(mode="json", exclude={"provenance"})
        values["model"] = self.model.model_dump(mode="json", exclude_unset=True)
        if self.pretrain:
            written = self.pretrain.model_fields_set
            values["pretrain"] = {key: value for key, value in values["pretrain"].items() if key in written}
        for name, head in self.finetune.items():
            values["finetune"][name] = head.model_dump(mode="json", exclude_unset=True)
        return values

    def with_absolute_locations(self) -> Self:
        """Makes absolute the locations of the output, and of the models that stages start from."""
        heads = {
            name: head.model_copy(update={"init": storage.absolute(head.init)}) if head.init_url else head
            for name, head in self.finetune.items()
        }
        pretrain = self.pretrain
        if pretrain and pretrain.init:
            pretrain = pretrain.model_copy(update={"init": storage.absolute(pretrain.init)})
        output = storage.absolute(self.output)
        return self.model_copy(update={"output": output, "pretrain": pretrain, "finetune": heads})

    def head(self, name: str) -> Finetune:
        """With the defaults that depend on the rest of the job filled in."""
        head = self.finetune[name]
        scratch = (
            head.is_external or head.init == "scratch" or (head.init == "pretrained" and not self.pretrain)
        )
        loss = "squared" if head.mode == "probe" else "cross-entropy"
        defaults = {
            "init": "scratch" if scratch else head.init,
            "mode": head.mode or ("full" if scratch else "frozen"),
            "encoder_lr": head.encoder_lr or (1.0 if scratch else 0.1),
            "loss": (head.loss or loss) if head.task == "classification" else None,
        }
        return head.model_copy(update=defaults)


def overridden(job: Job, settings: Mapping[str, Any]) -> Job:
    """Gives the job as it was written, with these values for dotted keys."""
    values = job.as_written()
    # A run's own job.yaml has every key, and those that were defaults must follow the new values.
    if (written := (job.provenance or {}).get("written")) is not None:
        heads = {f"finetune.{name}": head for name, head in values["finetune"].items()}
        for key, section in (
            {"model": values["model"], "pretrain": values["pretrain"] or {}} | heads
        ).items():
            for name in [name for name in section if f"{key}.{name}" not in written]:
                del section[name]
    overrides = [f"{key}={json.dumps(escaped(value), ensure_ascii=False)}" for key, value in settings.items()]
    return validate(Job, resolve(escaped(values), overrides, "the job"), "the job")


def _source(data: Any, overrides: list[str], url: str) -> Any:
    origin = f"{url}: data"
    if isinstance(data, str) and data.lower().endswith((".yaml", ".yml")):
        data, origin = read_yaml(data), data
    elif isinstance(data, dict):
        data = escaped(data)  # it was resolved with the job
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
    if isinstance(pretrain := values.get("pretrain"), dict) and (extra := pretrain.get("extra_data")):
        pretrain["extra_data"] = [
            _source(each, [], url) for each in (extra if isinstance(extra, list) else [extra])
        ]
    return validate(Job, for_begun_run(values), url)
