"""Planning the stages of a run."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from brainscale.config.job import Job, Split, Stage
from brainscale.config.model import ModelConfig, read_model
from brainscale.data.cohorts import Cohorts
from brainscale.data.fingerprints import fingerprints, first_copies
from brainscale.data.units import UnitSet
from brainscale.errors import UserError
from brainscale.evaluation.confounds import fit_confounds, read_confounds
from brainscale.evaluation.splits import head_parts, held_out_part, linked_groups, sample_groups
from brainscale.evaluation.tasks import Parts, Task, read_task
from brainscale.inference.model_config import Config
from brainscale.models.architecture import NETWORK, Architecture, InputSpec, Shape
from brainscale.models.classical import suitable_blocks
from brainscale.models.context import Neighbours
from brainscale.models.encoder import sized
from brainscale.models.external import takes_graphs
from brainscale.recordings.bids import subject_key
from brainscale.recordings.tables import canonical, find_column, label_key, labels
from brainscale.runtime.seeds import derived_seed
from brainscale.training.run_folder import PRETRAIN, REFIT, head_of

log = logging.getLogger(__name__)


# Which samples of `pretrain.extra_data` a run may train on: none of a person whom it tests or validates.


def _in_same_data_set(datasets: pd.Series, values: pd.Series, held: np.ndarray) -> np.ndarray:
    """The rows that share a held row's value and its data set. One without a name may be any other."""
    found = np.zeros(len(values), bool)
    for dataset, theirs in values[held].dropna().groupby(datasets[held]):
        found |= (values.isin(theirs) & (datasets.isin([dataset, ""]) | (dataset == ""))).to_numpy()
    return found


def _copies(data: Cohorts, held: np.ndarray) -> np.ndarray:
    """The samples whose recording has the content of a held sample's. Plans have no content to compare."""
    if sum(len(store.recordings) for store in data.stores) < len(data.recordings):
        return held
    original = first_copies(fingerprints(data.stores))[data.samples.recording]
    return np.isin(original, original[held])


def usable_extra_samples(job: Job, data: Cohorts, pretraining: Cohorts, parts: Parts) -> np.ndarray:
    """Indices into `pretraining`, which is `data` and then the extra data."""
    extra = np.arange(len(data), len(pretraining))
    if job.split is None or not len(extra):
        return extra
    people = pretraining.people()
    datasets, subjects = people.dataset.map(canonical), people.subject.map(subject_key)
    held = np.zeros(len(pretraining), bool)
    held[np.concatenate([parts["validation"], parts["test"]])] = True

    # Groups of whole people, such as families or sites, are held out in the extra data too.
    column = find_column(pretraining.samples, job.split.group)
    groups_of_people = (
        sample_groups(job.split, data.samples).groupby(data.samples.subject).nunique().max() == 1
    )
    if column and column != "subject" and groups_of_people:
        groups = labels(pretraining.samples[column]).map(label_key, na_action="ignore")
        held |= _in_same_data_set(datasets, groups, held)
    # A copy under another id gives that id away, whose other recordings may have copies in turn.
    while True:
        wider = _copies(pretraining, _in_same_data_set(datasets, subjects, held))
        if (wider == held).all():
            break
        held = wider
    if count := int(held[extra].sum()):
        log.info(
            f"pretrain.extra_data leaves out {count} of {len(extra)} sample(s), of people who are held out"
        )
    return extra[~held[extra]]


# What one stage of a run trains: its model, its samples and its schedule.

# Consecutive samples are alike, so a batch needs several runs of them.
_FEWEST_RUNS = 4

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
    keeps_best: bool = False  # rather than its last epoch
    refits: bool = False
    neighbours: Neighbours | None = None  # for a head with context
    is_scratch: bool = False  # whether only its score is kept, as for a permutation or a trial

    @property
    def steps(self) -> int:
        return self.config.schedule(len(self.parts["train"]))[0]

    @property
    def validate_every(self) -> int:
        return self.config.schedule(len(self.parts["train"]))[1]

    @property
    def trainings(self) -> list["StagePlan"]:
        """This one and, where a head refits, its network alone on the validation samples too."""
        if not self.refits:
            return [self]
        train, validation = self.parts["train"], self.parts["validation"]
        parts = self.parts | {"train": np.union1d(train, validation), "validation": validation[:0]}
        name, alone = f"{self.name}/{REFIT}", replace(self.architecture, members={NETWORK: 1.0})
        return [self, replace(self, name=name, architecture=alone, parts=parts, refits=False)]

    @property
    def run_length(self) -> int:
        """How many consecutive samples a batch takes together, so that they share their context."""
        return min(self.architecture.context, -(-self.config.samples_per_step // _FEWEST_RUNS))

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
    """Finds the shape of samples of one kind."""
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
        channels=len(kind.units) if kind.rate else None,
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
        sized(job.model, replace(first, channels=max(each.channels or 0 for each in (first, *others)))),
        objective=stage.objective,
        options=stage.options,
        other_shapes=tuple(others),
    )
    own = {"train": train, "validation": validation[: _PRETRAIN_VALIDATION_BATCHES * stage.samples_per_step]}
    seed, keeps_best = derived_seed(job.training_seed, PRETRAIN), bool(stage.patience and len(validation))
    return StagePlan(PRETRAIN, stage, seed, architecture, pretraining, own, keeps_best=keeps_best)


def head_config(own: ModelConfig, start: Config | None, shape: Shape) -> ModelConfig:
    """The encoder's settings are those of the model that a head starts from, and its own are the job's."""
    if start is None:
        return sized(own, shape)
    theirs = read_model(start["architecture"]["config"])
    return theirs.model_copy(update=own.model_dump(include=theirs.head_keys))


def inherited_settings(job: Job, plan: StagePlan) -> dict[str, dict[str, Any]]:
    """Finds the keys of `model` in which a head differs from one that the job would train from scratch."""
    config = plan.architecture.config
    scratch = sized(job.model, plan.architecture.shape).model_dump(mode="json")
    own = config.model_dump(mode="json", exclude=config.stage_keys)
    differing = (key for key in own if key in scratch and own[key] != scratch[key])
    return {key: {"value": own[key], "scratch": scratch[key]} for key in differing}


def head_architecture(
    task: Task, config: ModelConfig, spec: InputSpec, joint: tuple[str, ...] = ()
) -> Architecture:
    """Lays out a head and its members. `Task.fit` then sets its outputs."""
    head = task.head
    is_fst = head.model == "fst-mamba"
    has_encoder = not (head.is_external or (is_fst and head.init == "scratch"))
    options = head.options
    if head.is_external:
        options = {key: value for key, value in options.items() if key not in task.Options.model_fields}
    is_ensemble = task.suits_linear_models and config.linear_path and not joint
    others = ["probe"] * has_encoder + ["linear"] if is_ensemble else []
    return Architecture(
        head.model,
        spec.shape,
        config,
        mode=head.mode or "full",
        has_encoder=has_encoder,
        fst=head.fst if is_fst else None,
        task=head.task,
        options=options,
        context=head.context,
        causal=head.causal,
        members={NETWORK: 1.0} | dict.fromkeys(others, 0.0),
        blocks=tuple(suitable_blocks(spec)) if is_ensemble else (),
        graphs=takes_graphs(head.model) if head.is_external else None,
        joint_readouts=joint,
    )


def keeps_last_epoch(task: Task, config: ModelConfig) -> bool:
    """Whether a network does so even where it is the only member."""
    return task.suits_linear_models and config.keeps_last_epoch


def head_plan(
    stage: str,
    task: Task,
    architecture: Architecture,
    data: Cohorts,
    parts: Parts,
    groups: np.ndarray,
    seeds: tuple[int, int],
    must_validate: bool = False,
) -> StagePlan:
    """Plans a head on its labelled `parts`. `seeds` are those of the split and of the training."""
    is_ensemble = len(architecture.members) > 1
    if (is_ensemble or must_validate) and not len(parts["validation"]):
        held = held_out_part(task.target, parts["train"], groups, seeds[0])
        parts = parts | {"train": np.setdiff1d(parts["train"], held), "validation": held}
    # The validation groups weigh an ensemble's network, which would be unfair to an epoch chosen on them.
    keeps_last = is_ensemble or task.head.refit or keeps_last_epoch(task, architecture.config)
    plan = StagePlan(stage, task.head, seeds[1], task.fit(architecture, parts["train"]), data, parts, task)
    if not len(parts["validation"]):
        return plan
    refits = bool(task.head.refit) and not must_validate
    return replace(plan, keeps_best=bool(task.head.patience or not keeps_last), refits=refits)


def groups_of(job: Job, data: Cohorts) -> np.ndarray:
    return linked_groups(job.split or Split(), data).to_numpy()


def plan_head(
    job: Job,
    stage: str,
    data: Cohorts,
    parts: Parts,
    start: Config | None,
    joint: tuple[str, ...] = (),
    shuffled: np.ndarray | None = None,
    must_validate: bool = False,
) -> StagePlan:
    """Plans a head or a control, which has its head's seed, samples and schedule.

    `start` describes the model that the head starts from. `joint` is for a head that an earlier release
    began. `shuffled` are labels in place of its own. With `must_validate`, it holds out some of its training
    groups where `parts` has no validation groups, and never trains on them.
    """
    name, control = head_of(stage)
    task = read_task(name, job.head(name), data.samples, data.participant_columns)
    labelled = head_parts(job, name, task.target, parts, data.samples)
    if shuffled is not None:
        task = type(task)(name, task.head, replace(task.target, values=shuffled))
    spec = InputSpec(data.kind_of(parts["train"][0]).units, shape_of(data, parts["train"]))
    architecture = head_architecture(task, head_config(job.model, start, spec.shape), spec, joint)
    seeds = job.split_seed, derived_seed(job.training_seed, f"finetune/{name}")
    fitted = np.concatenate([labelled["train"], labelled["validation"]])
    architecture = replace(architecture, confounds=fit_confounds(read_confounds(task, data.samples), fitted))
    must_validate = must_validate or bool(architecture.confounds)
    plan = head_plan(stage, task, architecture, data, labelled, groups_of(job, data), seeds, must_validate)
    if control == "no_scans":  # it has no members to weigh, so it needs only the head's last training
        alone = replace(plan.architecture, scans=False, members={NETWORK: 1.0})
        plan = replace(plan.trainings[-1], name=stage, architecture=alone)
    if architecture.context > 1:
        # Where a split cuts through a recording, no context reaches across it.
        sides = sum(side * np.isin(np.arange(len(data)), parts[name]) for side, name in enumerate(parts, 1))
        stretches = data.samples.recording.to_numpy() * (len(parts) + 1) + sides
        plan = replace(plan, neighbours=Neighbours(architecture, stretches))
    return replace(plan, control=control)
