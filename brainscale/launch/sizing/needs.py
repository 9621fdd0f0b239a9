"""The storage and memory that a job needs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import torch

from brainscale.config.job import Job
from brainscale.config.spec import Spec
from brainscale.data.planning import Entry, Plan, plan_store
from brainscale.data.sharding import ShardTask, task_of
from brainscale.data.store import Store, open_store
from brainscale.errors import UserError
from brainscale.evaluation.splits import partition
from brainscale.inference.model_config import require_config
from brainscale.launch.sizing import described
from brainscale.launch.sizing.described import Cohort
from brainscale.launch.sizing.fake_step import FakeStep
from brainscale.models.building import Model, build_model
from brainscale.models.ensemble import Ensemble
from brainscale.runtime import storage
from brainscale.training.fitting import solving_bytes
from brainscale.training.loader import Layout
from brainscale.training.memory import Footprint, footprint, worker_memory
from brainscale.training.plan import plan_job
from brainscale.training.record import labelled_data, read_record
from brainscale.training.run import stage_names
from brainscale.training.run_folder import PRETRAIN, head_of
from brainscale.training.stages import StagePlan, plan_head, plan_pretraining

# The size of a store, and the work of sharding it.

# Seconds of one core, fitted to runs such as those of `benchmarks/estimates.py`.
_PER_RECORDING, _PER_SAMPLE, _PER_BYTE = 0.007, 0.001, 2e-9
_PER_VALUE, _PER_FILTERED_VALUE = 2e-8, 1.3e-7
# An image is decompressed whole, whatever its units. One that is only described is on MNI's 2 mm grid.
_PER_VOXEL, _USUAL_GRID = 5e-9, (91, 109, 91)
# The exact graph takes a product for each pair and time point. An edge is replaced each time that a better
# one turns up, which is about as often as the logarithm of the candidates for each edge.
_PER_PRODUCT, _PER_PAIR, _PER_EDGE = 1e-11, 4e-10, 1e-7
# The approximate one, for each unit and time point, and for each unit.
_PER_SEARCHED_VALUE, _PER_SEARCHED_UNIT = 2e-7, 2e-5


@dataclass(frozen=True)
class StoreNeeds:
    recordings: int
    samples: int
    sample_bytes: int  # of all samples, which training reads
    total_bytes: int
    # Unknown for a store that is there already.
    files: int | None = None
    core_seconds: float | None = None


def _graph_seconds(task: ShardTask, time_points: int) -> float:
    units, graph = len(task.units.table), task.spec.graph
    edges = units * graph.neighbours * math.log1p(units / graph.neighbours)
    exact = units**2 * (_PER_PRODUCT * time_points + _PER_PAIR) + _PER_EDGE * edges
    approximate = units * (_PER_SEARCHED_VALUE * time_points + _PER_SEARCHED_UNIT)
    return exact if graph.search == "exact" else min(exact, approximate)


def _core_seconds(task: ShardTask, entry: Entry) -> float:
    recording, clean = entry.recording, task.spec.clean
    is_filtered = clean.high_pass or clean.low_pass or clean.notch or clean.resample
    reading = (
        (_PER_FILTERED_VALUE if is_filtered else _PER_VALUE)
        * len(task.units.table)
        * recording.header.time_points
    )
    if recording.family == "volumes":
        voxels = math.prod(task.units.lookup.get("shape", _USUAL_GRID))
        reading += _PER_VOXEL * voxels * recording.header.time_points
    if not task.spec.graph.stored:
        graphs = 0.0
    elif task.graph_over == "recording":
        graphs = _graph_seconds(task, recording.time_points)
    else:
        graphs = sum(span.count * _graph_seconds(task, span.length) for span in entry.spans)
    writing = _PER_SAMPLE * len(entry.spans) + _PER_BYTE * sum(task.expected_bytes(entry))
    return _PER_RECORDING + reading + graphs + writing


def store_needs(part: Plan | Store) -> StoreNeeds:
    samples = part.tables.narrow_samples
    recordings = len(part.tables.narrow_recordings)
    if isinstance(part, Store):
        size = int(samples["size"].sum())
        return StoreNeeds(recordings, len(samples), size, size)
    task = task_of(part)
    # A described cohort has one entry many times.
    entries = part.entries[:1] if part.entries[0] is part.entries[-1] else part.entries
    copies = recordings // len(entries)
    sizes = [task.expected_bytes(entry) for entry in entries]
    return StoreNeeds(
        recordings,
        len(samples),
        copies * sum(tars for _, tars in sizes),
        copies * sum(map(sum, sizes)),
        copies * sum(map(task.expected_files, entries)),
        copies * sum(_core_seconds(task, entry) for entry in entries),
    )


# A job's stages, planned as a run plans them, and what each needs of a worker.

# Of a step, the share that its forward pass takes.
_FORWARD = 1 / 3


def _opened(source: Spec | str) -> Plan | Store:
    try:
        return plan_store(source) if isinstance(source, Spec) else open_store(source)
    except UserError as error:
        if storage.exists(storage.absolute(source.source.root if isinstance(source, Spec) else source)):
            raise
        raise UserError(
            f"{error} To size the job without its data, add cohort.people=N cohort.units=N "
            "cohort.time_points=N."
        ) from error


@dataclass(frozen=True)
class SizedStage:
    plan: StagePlan
    job: Job  # of its run
    device: str

    @property
    def workers(self) -> int:
        return self.job.compute.worker_range[1]

    @property
    def share(self) -> int:
        """A worker's samples in a step."""
        return -(-self.plan.config.samples_per_step // self.workers)

    @property
    def effective_steps(self) -> float:
        """With any refit, and the validations as so many steps."""
        plan = self.plan
        validations = -(-plan.steps // plan.validate_every)
        batches = len(plan.parts["validation"]) / plan.config.samples_per_step
        return sum(each.steps for each in plan.trainings) + _FORWARD * validations * batches

    @cached_property
    def _model(self) -> Model:
        with torch.device("meta"):
            return build_model(self.plan.architecture, self.plan.unit_sets)

    @property
    def _network(self) -> torch.nn.Module:
        """What takes the steps."""
        return self._model.network if isinstance(self._model, Ensemble) else self._model

    @cached_property
    def footprint(self) -> Footprint:
        return footprint(self._network, self.plan, self.job.compute, self.workers)

    @cached_property
    def _peak(self) -> Callable[[int], int]:
        bf16 = self.job.compute.precision == "bf16"
        run, graphs = self.plan.run_length, self.plan.architecture.reads_graphs
        step = FakeStep(self._network, self.plan.specs, self.device, bf16, graphs)
        # With context, each run of samples brings the windows around it.
        return cache(lambda size: step.peak(size + -(-size // run) * (self.plan.architecture.context - 1)))

    @cached_property
    def micro_batch_size(self) -> int:
        size = self.job.compute.micro_batch_size
        if size == "auto" and (self.device == "cpu" or torch.cuda.is_available()):
            memory = worker_memory(torch.device(self.device), self.workers)
            size = self.footprint.largest_micro_batch(self.share, memory, self.device, self._peak)
        elif size == "auto":  # the GPU's size is unknown here, so this is the least that it needs
            size = 1
        return Layout.of(self.plan.config.samples_per_step, self.workers, size).micro_batch_size

    @property
    def _solving_bytes(self) -> int:
        plan, model = self.plan, self._model
        if plan.task is None or not isinstance(model, Ensemble):
            return 0
        labelled = len(plan.parts["train"]) + len(plan.parts["validation"])
        return solving_bytes(model, labelled, len(plan.task.target.classes or []))

    @property
    def host_memory(self) -> int:
        """The memory of a GPU worker's process."""
        return self.footprint.host + self._solving_bytes

    def memory(self, samples: int) -> int:
        """Measures the bytes of a GPU, or of a CPU worker's process, with micro-batches of `samples`."""
        needs, step = self.footprint, self._peak(samples)
        if self.device != "cpu":
            return needs.state + step
        return needs.state + max(needs.host + step, self.host_memory)

    @property
    def kept_bytes(self) -> int:
        """The checkpoints that stay, and the model."""
        config, lengths = self.plan.config, [each.steps for each in self.plan.trainings]
        milestones = sum(steps // config.keep_every for steps in lengths) if config.keep_every else 0
        newest = sum(min(config.keep_last, -(-steps // config.checkpoint_every)) for steps in lengths)
        weights = sum(each.nbytes for each in self._model.state_dict().values())
        return (milestones + newest) * self.footprint.checkpoint + weights


class SizedJob:
    """A described `cohort` stands for the first entry of the job's `data`."""

    def __init__(self, job: Job, cohort: Cohort | None) -> None:
        job = job.with_absolute_locations()
        named = job.sources + job.extra_sources
        self.sources: list[Plan | Store] = []
        if cohort:
            self.sources.append(described.plan_described(described.spec_of(job), cohort))
            job = described.without_own_columns(job)
        self.sources += map(_opened, named[len(self.sources) :])
        self.data = labelled_data(job, self.sources[: len(job.sources)])
        self.pretraining = labelled_data(job, self.sources) if job.extra_sources else self.data
        self.runs = plan_job(job, self.data, self.pretraining, read_record(job.output)).runs
        self.job = self.runs[0].job
        self.device = job.compute.device
        if self.device == "auto":
            self.device = "cuda" if torch.cuda.is_available() else "cpu"

    def stages(self) -> Iterator[SizedStage]:
        """Plans the stages of the first seed and fold."""
        job = self.job
        parts = partition(job.split, self.runs[0].split, self.data.samples)
        for name in stage_names(job):
            if name == PRETRAIN:
                plan = plan_pretraining(job, self.data, self.pretraining, parts)
            else:
                url = job.head(head_of(name)[0]).init_url
                plan = plan_head(job, name, self.data, parts, require_config(url) if url else None)
            yield SizedStage(plan, job, self.device)
