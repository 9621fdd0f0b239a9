"""What each worker does: pretraining and each head, from set-up to the exported model."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brainscale import storage
from brainscale.config.job import Stage
from brainscale.evaluation.scores import at_level, prediction_table, score
from brainscale.evaluation.splits import partition
from brainscale.evaluation.targets import Target, read_target
from brainscale.features.components import positions_of
from brainscale.inference.model_folder import load_model, save_model
from brainscale.models.connectivity import profiles
from brainscale.models.heads import Architecture, BrainMambaHead
from brainscale.models.inputs import Anatomy, Shape
from brainscale.recordings.tables import to_tsv
from brainscale.runs import metrics
from brainscale.runs.run import PRETRAIN, Run, Work, is_finished
from brainscale.shards.store import open_store
from brainscale.shards.stream import Stream
from brainscale.training.batches import Layout, deal, derived_seed, evaluation_draws
from brainscale.training.checkpoints import BestWeights, Checkpoints
from brainscale.training.engine import Engine
from brainscale.training.loop import Course, Monitor, train
from brainscale.training.objectives import Objective, self_supervised, supervised
from brainscale.training.ranks import Ranks

log = logging.getLogger(__name__)

# Pretraining's validation loss is only logged, so it need not read a large split whole.
_PRETRAIN_VALIDATION_BATCHES = 16
_TYPICAL_SAMPLES = 256


def run_stages(work: Work, max_steps: int | None, ranks: Ranks, monitor: Monitor) -> None:
    for run, stages in work:
        worker = Worker(run, max_steps, ranks, monitor)
        for stage in stages:
            # Rank 0 decides, after it has finished writing the stage before.
            finished, stopping = zip(
                *ranks.exchange((ranks.rank == 0 and is_finished(run.url(stage)), monitor.stop_requested())),
                strict=True,
            )
            if any(stopping):
                return
            if not any(finished):
                worker.pretrain() if stage == PRETRAIN else worker.finetune(stage)


class Worker:
    def __init__(self, run: Run, max_steps: int | None, ranks: Ranks, monitor: Monitor) -> None:
        self.run, self.job, self.max_steps, self.ranks, self.monitor = run, run.job, max_steps, ranks, monitor
        self.store = store = open_store(run.store_url, run.fingerprint)
        self.stream = Stream(store, self.job.compute.read_ahead, self.job.compute.cache_mb * 2**20)
        self.parts = partition(self.job.split, run.split, store.samples)
        lengths = store.samples.length.iloc[self.parts["train"]]
        self.shape = Shape(
            store.manifest["spec"]["windows"]["per_sample"], int(lengths.min()), int(lengths.max())
        )

    def pretrain(self) -> None:
        stage = self.job.pretrain
        assert stage is not None
        # Shuffled, so that a batch's negatives come from other recordings, as they do in training.
        validation = np.random.default_rng(self.job.seed).permutation(self.parts["validation"])
        parts = self.parts | {"validation": validation[: _PRETRAIN_VALIDATION_BATCHES * stage.batch_size]}
        course = self._course(
            PRETRAIN, stage, self_supervised(self.job.model), parts, stage.steps, stage.validate_every
        )
        architecture = Architecture("brainmamba", self.shape, self.job.model)
        with self._trained(course, architecture, pretrained=False) as engine:
            if engine:
                self._export(course, architecture, engine, {})

    def finetune(self, folder: str) -> None:
        name = folder.removeprefix("finetune/")
        head, store = self.job.finetune[name], self.store
        target = read_target(name, head, store.samples, store.participant_columns)
        parts = {part: target.labelled(indices) for part, indices in self.parts.items()}
        if unlabelled := int(np.isnan(target.values).sum()):
            log.info(f"{folder} leaves out {unlabelled} sample(s) that have no {head.target}")
        pretrained, values = self.job.starts_pretrained(head), target.values[parts["train"]]
        architecture = Architecture(
            head.model,
            self.shape,
            self.job.model if pretrained or head.model == "brainmamba" else None,
            head.fst if head.model == "fst-mamba" else None,
            *((len(target.classes),) if target.classes else (1, float(values.mean()), float(values.std()))),
        )
        objective = supervised(target.values, None if target.classes else architecture.scale)
        epoch = math.ceil(len(values) / head.batch_size)
        course = self._course(folder, head, objective, parts, head.epochs * epoch, epoch)
        with self._trained(course, architecture, pretrained) as engine:
            if engine:
                scores = self._test(course, engine, target, parts["test"]) if len(parts["test"]) else None
                about = {"classes": target.classes, "unlabelled": unlabelled, "scores": scores}
                self._export(course, architecture, engine, about)

    def _layout(self, stage: Stage) -> Layout:
        return Layout.of(stage.batch_size, self.ranks.size, self.job.compute.micro_batch_size)

    def _course(
        self,
        name: str,
        stage: Stage,
        objective: Objective,
        parts: dict[str, np.ndarray],
        steps: int,
        validate_every: int,
    ) -> Course:
        source = partial(deal, stream=self.stream, layout=self._layout(stage), ranks=self.ranks)
        seed, keys = derived_seed(self.job.seed, name), self.store.samples.key.take
        return Course(
            name,
            stage,
            steps,
            seed,
            objective,
            parts["train"],
            parts["validation"],
            validate_every,
            source,
            keys,
        )

    def _model(self, course: Course, architecture: Architecture, pretrained: bool) -> nn.Module:
        units, config = self.store.units, self.job.model
        torch.manual_seed(course.seed)
        model = architecture.build(
            Anatomy.of(positions_of(units), units.system, config.components, config.anchors)
        )
        if pretrained:
            for name, module in load_model(self.run.url(PRETRAIN, "model")).named_children():
                if hasattr(model, name):
                    model.get_submodule(name).load_state_dict(module.state_dict())
        if isinstance(model, BrainMambaHead) and model.input_readout is not None:
            model.input_readout.typical = self._typical_profile(course, model.encoder.anatomy)
        return model

    def _typical_profile(self, course: Course, anatomy: Anatomy) -> Tensor:
        indices = np.random.default_rng(course.seed).permutation(course.train)[:_TYPICAL_SAMPLES]
        total = torch.zeros(anatomy.units, anatomy.components, dtype=torch.float64, device=self.ranks.device)
        anatomy.to(self.ranks.device)
        for _, micro_batches in course.source(evaluation_draws(indices, course.stage.batch_size)):
            for micro in micro_batches:  # a blank's profile is zero
                total += profiles(micro.batch, anatomy).mean(1).sum(0, dtype=torch.float64)
        return (self.ranks.sum(total) / len(indices)).float()

    @contextmanager
    def _trained(
        self, course: Course, architecture: Architecture, pretrained: bool
    ) -> Iterator[Engine | None]:
        """Resumes and trains. Yields the engine with its final or best weights, or None after a stop."""
        stage, url, lease = course.stage, self.run.url(course.name), self.run.lease
        model = self._model(course, architecture, pretrained)
        with closing(Engine(model, stage, self.job.compute, self._layout(stage), self.ranks)) as engine:
            best = BestWeights(engine) if architecture.outputs and len(course.validation) else None
            with Checkpoints(url, stage, self.run.settings(course.name), lease, engine, best) as checkpoints:
                step = checkpoints.restore(lambda: self._model(course, architecture, pretrained))
                if step:
                    log.info(f"{course.name} resumes from step {step}")
                if self.ranks.rank == 0:
                    lease.check()
                    metrics.join_segments(url, step)
                last = min(course.steps, self.max_steps or course.steps)
                step = train(course, engine, checkpoints, self.monitor, range(step + 1, last + 1))
            if step < course.steps:
                log.info(f"{course.name} is checkpointed at step {step} of {course.steps}")
            elif best and best.found:
                best.apply()
                log.info(
                    f"{course.name} validated best after epoch {best.found['step'] // course.validate_every}"
                )
            yield engine if step == course.steps else None

    @torch.no_grad()
    def _test(self, course: Course, engine: Engine, target: Target, indices: np.ndarray) -> dict[str, Any]:
        """The one reading of the test split."""
        batches = []
        for draw, micro_batches in course.source(evaluation_draws(indices, course.stage.batch_size)):
            own = torch.cat([engine(micro.batch) for micro in micro_batches])
            batches.append(self.ranks.concatenate(own)[: len(draw.indices)].double().cpu())
        outputs = torch.cat(batches).softmax(1) if target.classes else torch.cat(batches)
        rows, truth, predicted = at_level(target, self.store.samples, indices, outputs.numpy())
        if self.ranks.rank == 0:
            self.run.lease.check()
            table = prediction_table(target, rows, truth, predicted)
            storage.write(self.run.url(course.name, "predictions.tsv"), to_tsv(table))
        return {"level": target.level, "n": len(rows), "test": score(target, truth, predicted)}

    def _export(
        self, course: Course, architecture: Architecture, engine: Engine, about: dict[str, Any]
    ) -> None:
        weights = engine.weights()
        if self.ranks.rank == 0:
            spec = self.store.manifest["spec"]
            # Not `source`, whose paths and filters can name participants.
            expects = {key: spec[key] for key in ("clean", "windows", "graph")}
            expects["modality"] = self.store.manifest["modality"]
            about = about | {"spec": expects, "settings": self.run.settings(course.name)}
            self.run.lease.check()
            save_model(self.run.url(course.name, "model"), architecture, weights, self.store.units, about)
