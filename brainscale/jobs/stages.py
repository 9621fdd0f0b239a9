"""What one stage of a run trains: its model, its samples and its schedule."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from brainscale.config.job import Job, Split, Stage
from brainscale.config.model import BrainMambaConfig
from brainscale.errors import UserError
from brainscale.evaluation.groups import linked_groups
from brainscale.evaluation.splits import head_parts, held_out_part
from brainscale.features.unit_sets import UnitSet
from brainscale.inference.model_config import HEAD_FIELDS, OBJECTIVE_FIELDS, Config
from brainscale.jobs.extra_data import usable_extra_samples
from brainscale.jobs.folders import PRETRAIN, head_of
from brainscale.models.architecture import Architecture, InputSpec, Shape, sized
from brainscale.seeds import derived_seed
from brainscale.shards.cohorts import Cohorts
from brainscale.tasks import read_task
from brainscale.tasks.base import Parts, Task

# Pretraining's validation is only logged, so it need not read a large split whole.
_PRETRAIN_VALIDATION_BATCHES = 16


@dataclass(frozen=True)
class StagePlan:
    name: str  # also its folder within the run
    config: Stage
    seed: int
    architecture: Architecture
    data: Cohorts
    parts: Parts  # indices into `data`
    task: Task | None = None  # of a head
    control: str | None = None

    @property
    def steps(self) -> int:
        return self.config.schedule(len(self.parts["train"]))[0]

    @property
    def validate_every(self) -> int:
        return self.config.schedule(len(self.parts["train"]))[1]

    @property
    def keeps_best(self) -> bool:
        if self.task is None or not len(self.parts["validation"]):
            return False
        # There the validation groups weigh the network, which would be unfair to an epoch chosen on them.
        return bool(self.task.head.patience) or not self.architecture.has_stack

    @property
    def train_by_kind(self) -> list[np.ndarray]:
        """The training samples of each of `specs`."""
        return self.data.by_kind(self.parts["train"])

    @property
    def unit_sets(self) -> list[UnitSet]:
        return [self.data.kind_of(indices[0]).units for indices in self.train_by_kind]

    @property
    def specs(self) -> list[InputSpec]:
        return self.architecture.specs(self.unit_sets)


def shape_of(data: Cohorts, indices: np.ndarray) -> Shape:
    """Of samples of one kind."""
    kind = data.kind_of(indices[0])
    lengths = data.samples.length.iloc[indices]
    seconds = data.repetition_times(indices)
    known = seconds[~np.isnan(seconds)]
    return Shape(
        windows=kind.spec["windows"]["per_sample"],
        shortest=int(lengths.min()),
        longest=int(lengths.max()),
        rate=kind.rate,
        repetition_time=float(np.median(known)) if len(known) else None,
        neighbours=kind.spec["graph"]["neighbours"],
        at_events=kind.spec["windows"]["at"] == "events",
    )


def plan_pretraining(job: Job, data: Cohorts, pretraining: Cohorts, parts: Parts) -> StagePlan:
    """`pretraining` is `data` and then the extra data. `parts` is the split of `data`."""
    stage = job.pretrain
    assert stage is not None
    train = np.concatenate([parts["train"], usable_extra_samples(job, data, pretraining, parts)])
    trained_kinds = np.unique(pretraining.kind_numbers[train])
    if trained_kinds[0] != 0:
        raise UserError(
            "data: the split leaves no sample of the first store to train on. List another first."
        )
    # Shuffled, so that a batch holds several recordings, as it does in training.
    validation = np.random.default_rng(job.training_seed).permutation(parts["validation"])
    validation = validation[np.isin(pretraining.kind_numbers[validation], trained_kinds)]
    first, *others = (shape_of(pretraining, indices) for indices in pretraining.by_kind(train))
    architecture = Architecture(
        "pretrained",
        first,
        sized(job.model, first),
        objective=stage.objective,
        options=stage.options,
        other_shapes=tuple(others),
    )
    own = {"train": train, "validation": validation[: _PRETRAIN_VALIDATION_BATCHES * stage.samples_per_step]}
    return StagePlan(
        PRETRAIN, stage, derived_seed(job.training_seed, PRETRAIN), architecture, pretraining, own
    )


def head_config(own: BrainMambaConfig, start: Config | None, shape: Shape) -> BrainMambaConfig:
    """The encoder's settings are those of the model that a head starts from, and its own are the job's."""
    if start is None:
        return sized(own, shape)
    values = start["architecture"]["config"] | own.model_dump(include=HEAD_FIELDS)
    return BrainMambaConfig(**values | {"linear_path": values["linear_path"] and values["whitening"]})


def inherited_settings(job: Job, plan: StagePlan) -> dict[str, dict[str, Any]]:
    """The keys of `model` in which a head differs from one that the same job would train from scratch."""
    ignored = HEAD_FIELDS | OBJECTIVE_FIELDS
    scratch = sized(job.model, plan.architecture.shape).model_dump(mode="json", exclude=ignored)
    own = plan.architecture.config.model_dump(mode="json", exclude=ignored)
    return {key: {"value": own[key], "scratch": scratch[key]} for key in own if own[key] != scratch[key]}


def head_architecture(task: Task, config: BrainMambaConfig, shape: Shape, train: np.ndarray) -> Architecture:
    """Also fits the task, on the labels of `train` alone."""
    head = task.head
    is_fst = head.model == "fst-mamba"
    has_encoder = not (is_fst and head.init == "scratch")
    architecture = Architecture(
        head.model,
        shape,
        config,
        mode=head.mode or "full",
        has_encoder=has_encoder,
        fst=head.fst if is_fst else None,
        task=head.task,
        options=head.options,
        stacked=task.is_stacked(config),
        has_probe=task.is_stacked(config) and has_encoder,
    )
    return task.fit(architecture, train)


def _controlled(architecture: Architecture, control: str | None) -> Architecture:
    """`random_encoder` differs in its weights alone."""
    if architecture.stacked and control != "random_encoder":
        # The two parts are fitted apart anyway, so each control is the head with one share set to zero.
        linear_path = architecture.config.linear_path or control == "linear_only"
        return replace(
            architecture, config=architecture.config.model_copy(update={"linear_path": linear_path})
        )
    if control == "linear_only":
        return replace(architecture, model="linear", has_encoder=False, fst=None)
    if control == "network_only":
        return replace(architecture, config=architecture.config.model_copy(update={"linear_path": False}))
    return architecture


def groups_of(job: Job, data: Cohorts) -> np.ndarray:
    return linked_groups(job.split or Split(), data).to_numpy()


def plan_head(job: Job, stage: str, data: Cohorts, parts: Parts, start: Config | None) -> StagePlan:
    """`start` describes the model that the head starts from. A control has the seed of its head."""
    name, control = head_of(stage)
    task = read_task(name, job.head(name), data.samples, data.participant_columns)
    labelled = head_parts(job, name, task.target, parts, data.samples)
    shape = shape_of(data, parts["train"])
    architecture = head_architecture(task, head_config(job.model, start, shape), shape, labelled["train"])
    if architecture.has_stack and not len(labelled["validation"]):
        held = held_out_part(task.target, labelled["train"], groups_of(job, data), job.split_seed)
        labelled |= {"train": np.setdiff1d(labelled["train"], held), "validation": held}
        architecture = task.fit(architecture, labelled["train"])
    seed = derived_seed(job.training_seed, f"finetune/{name}")
    return StagePlan(
        stage, task.head, seed, _controlled(architecture, control), data, labelled, task, control
    )
