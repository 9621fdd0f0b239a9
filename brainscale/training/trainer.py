"""Taking one stage of a run from its last checkpoint to its end."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from brainscale.config.job import Job
from brainscale.config.model import read_model
from brainscale.data.cohorts import Cohorts, Stream
from brainscale.evaluation.tasks import TASKS
from brainscale.inference.model_config import read_config
from brainscale.inference.model_folder import Trained, export_model
from brainscale.models.external import reads_graphs
from brainscale.models.inputs import Features
from brainscale.models.objective import OBJECTIVES
from brainscale.runtime import storage
from brainscale.runtime.storage.disk_cache import DiskCache
from brainscale.training import run_folder
from brainscale.training.checkpoints import Checkpoints
from brainscale.training.engine import Engine
from brainscale.training.loader import Layout, Loader, Passes
from brainscale.training.loop import Criterion, Monitor, is_over, train
from brainscale.training.memory import noting_lack_of_memory, sized
from brainscale.training.meter import Meter
from brainscale.training.paging import Weights, paged_weights, write_weights
from brainscale.training.ranks import Ranks
from brainscale.training.run import Run
from brainscale.training.stages import StagePlan

log = logging.getLogger(__name__)


def _wants_graphs(job: Job) -> bool | None:
    """A user's objective or task may read graphs, so it gets those that are stored, which None stands for."""
    starts = (read_config(url) for name in job.finetune if (url := job.head(name).init_url))
    models = (read_model(config["architecture"]["config"]) for config in starts if config)
    if reads_graphs(job) or any(model.reads_graphs for model in models):
        return True
    has_own_objective = job.pretrain is not None and job.pretrain.objective not in (None, *OBJECTIVES)
    has_own_task = any(head.task not in TASKS for head in job.finetune.values())
    return None if has_own_objective or has_own_task else False


@dataclass
class Trainer:
    run: Run
    ranks: Ranks
    monitor: Monitor
    max_steps: int | None
    _stream: tuple[Cohorts, Stream] | None = None

    def stream(self, data: Cohorts) -> Stream:
        """Stages on the same data share its cache."""
        if self._stream is None or self._stream[0] is not data:
            compute, samples = self.run.job.compute, data.with_graphs(_wants_graphs(self.run.job))
            samples = samples.cached_in(DiskCache(compute.disk_cache_mb * 2**20))
            self._stream = data, Stream(samples, compute.read_ahead, compute.cache_mb * 2**20)
        return self._stream[1]

    def passes(self, data: Cohorts) -> Passes:
        job = self.run.job
        return Passes(data, self.stream(data), self.ranks, job.training_seed, job.compute.precision == "bf16")

    @property
    def encodings_bytes(self) -> int:
        return self.run.job.compute.encodings_mb * 2**20

    def building(self) -> AbstractContextManager[None]:
        """Models are built inside this, so that a rank that is to hold a partition does not hold it all."""
        return paged_weights() if self.run.job.compute.splits_weights(self.ranks.size) else nullcontext()

    def load(self, url: str) -> Trained:
        """The model may need only the classes that the job names itself."""
        job = self.run.job
        objective = [job.pretrain.objective] if job.pretrain and job.pretrain.objective else []
        with self.building():
            return Trained.load(url, [job.model.encoder, *objective])

    def start(self, stage: str) -> Trained | None:
        """The model that a stage starts from."""
        url = self.run.start_url(stage)
        return self.load(url) if url else None

    def loader(
        self,
        plan: StagePlan,
        model: Any,
        criterion: Criterion,
        features: dict[int, Features] | None = None,
    ) -> Loader:
        """Makes the stage's loader, with micro-batches that fit in memory."""
        job = self.run.job
        whole = Layout.of(plan.config.samples_per_step, self.ranks.size, None)
        loader = Loader(
            plan.data,
            self.stream(plan.data),
            whole,
            self.ranks,
            job.split_seed,
            plan.task,
            features,
            plan.neighbours,
        )
        return sized(loader, plan, model, criterion, job.compute, self.run.url(plan.name))

    @contextmanager
    def trained(
        self, plan: StagePlan, model: Any, criterion: Criterion, loader: Loader
    ) -> Iterator[Engine | None]:
        """Resumes and trains. Yields the engine with its final or best weights, or None after a stop."""
        run, url = self.run, self.run.url(plan.name)
        title = run.title(plan.name)
        settings = run.checkpoint_settings(plan.name)
        with (
            noting_lack_of_memory(loader, run.job.compute, url),
            closing(Engine(model, plan.config, run.job.compute, loader.layout, self.ranks)) as engine,
        ):
            with Checkpoints(url, plan.config, settings, run.lease, engine, plan.keeps_best) as checkpoints:
                step = checkpoints.restore()
                if step:
                    log.info(f"{title} resumes from step {step}")
                if self.ranks.rank == 0:
                    run.lease.check()
                    run_folder.join_segments(url, step)
                    if step:
                        run_folder.note_resume(url, step)
                if not is_over(plan, step, checkpoints.best_step):
                    steps = range(step + 1, min(plan.steps, self.max_steps or plan.steps) + 1)
                    compute = run.job.compute
                    meter = Meter(self.ranks, compute.precision == "bf16", url, compute.trace_steps)
                    step = train(
                        plan, criterion, loader, engine, checkpoints, self.monitor, title, steps, meter
                    )
            over, best = is_over(plan, step, checkpoints.best_step), checkpoints.best
            if not over:
                log.info(f"{title} is checkpointed at step {step} of {plan.steps}")
            elif best and best.found:
                best.apply()
                epoch, epochs = best.found.step // plan.validate_every, step // plan.validate_every
                log.info(f"{title} validated best after epoch {epoch} of {epochs}")
            checkpoints.buffers.synchronise()
            model.eval()
            yield engine if over else None

    def export(self, plan: StagePlan, weights: Weights, about: dict[str, Any]) -> None:
        if self.ranks.rank:
            for _ in weights.values:  # each needs this rank's partition
                pass
            return
        url = self.run.url(plan.name, "model")
        about = about | {"settings": self.run.settings(plan.name)}
        stores = [plan.data.stores[number] for number in plan.data.kinds[0].parts]
        self.run.lease.check()
        checksum = write_weights(storage.join(url, "model.safetensors"), weights)
        export_model(url, plan.architecture, checksum, stores, about, plan.unit_sets[1:])
