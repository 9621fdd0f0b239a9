"""What each worker does: pretraining, and then each head."""

import logging
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from brainscale import kernels
from brainscale.data.cohorts import Cohorts, same_cleaning
from brainscale.errors import UserError
from brainscale.evaluation.permutations import shuffle_of
from brainscale.evaluation.splits import partition
from brainscale.evaluation.tasks import Parts, read_task
from brainscale.inference import provenance
from brainscale.inference.data_source import batch_size
from brainscale.inference.model_config import rate_range
from brainscale.inference.model_folder import Trained
from brainscale.inference.transfer import load_pretrained
from brainscale.migrations.heads import readouts_among
from brainscale.models.architecture import NETWORK, InputSpec
from brainscale.models.building import build_model
from brainscale.models.inputs import Batch
from brainscale.models.objective import Objective
from brainscale.recordings.tables import to_tsv
from brainscale.runtime import storage
from brainscale.runtime.seeds import derived_seed
from brainscale.runtime.storage import disk_cache
from brainscale.training import logs
from brainscale.training.engine import Engine
from brainscale.training.fitting import FeatureCache, Fitted, fit_head, initial_head
from brainscale.training.loader import Passes
from brainscale.training.loop import Monitor, SelfSupervised
from brainscale.training.paging import Weights, placed
from brainscale.training.ranks import Ranks, watched
from brainscale.training.record import record_backend
from brainscale.training.run import Work
from brainscale.training.run_folder import (
    PRETRAIN,
    CheckpointFolder,
    Line,
    head_of,
    member_table,
    permutation_stage,
    read_permutations,
)
from brainscale.training.stages import StagePlan, groups_of, inherited_settings, plan_head, plan_pretraining
from brainscale.training.trainer import Trainer

log = logging.getLogger(__name__)

# The names, the truth and the predictions of the rows that are scored.
Rows = tuple[pd.DataFrame, np.ndarray, np.ndarray]


# The pretraining stage on a worker, from set-up to the exported model.


def pretrain(trainer: Trainer, data: Cohorts, parts: Parts) -> None:
    job, ranks = trainer.run.job, trainer.ranks
    plan = plan_pretraining(job, data, trainer.run.pretraining_data(data), parts)
    start = trainer.start(PRETRAIN)
    with trainer.building():
        model, fitted = _initial_model(plan, start)
    history = _history(trainer, plan, data, start)
    del start  # or its weights would stay for the whole stage
    placed(model, ranks.device).eval()
    passes = trainer.passes(plan.data)
    averages = [passes.average(indices) for indices in plan.train_by_kind]
    for spec, average in zip(plan.specs, averages, strict=True):
        if not fitted:
            model.encoder.fit(spec, average)
        model.prepare(spec, average)
    criterion = SelfSupervised(model)
    with trainer.trained(plan, model, criterion, trainer.loader(plan, model, criterion)) as engine:
        if engine:
            for spec, indices in zip(plan.specs, plan.train_by_kind, strict=True):
                model.encoder.finish(spec, partial(_rows, passes, engine, spec, indices))
            trainer.export(plan, engine.weights(), history)


def _rows(
    passes: Passes,
    engine: Engine,
    spec: InputSpec,
    indices: np.ndarray,
    function: Callable[[Batch], Tensor],
    most: int,
) -> Tensor:
    return passes.sample_rows(indices, batch_size(spec), passes.seed, partial(engine.run, function), most)


def _initial_model(plan: StagePlan, start: Trained | None) -> tuple[Objective, bool]:
    """The model, and whether its encoder's statistics are fitted already."""
    model = build_model(plan.architecture, plan.unit_sets, plan.seed)
    assert isinstance(model, Objective)
    if start is None:
        return model, False
    transfer = load_pretrained(start, model, same_cleaning(start.config["spec"], plan.data.spec))
    log.info(f"{plan.name} {transfer.summary}")
    return model, transfer.fitted


def _history(trainer: Trainer, plan: StagePlan, data: Cohorts, start: Trained | None) -> dict[str, Any]:
    """Whom the model has seen, and at which rates, with what it started from."""
    train = plan.parts["train"]
    seen = provenance.record(
        data, trainer.run.job.split, train[train < len(data)], start.seen if start else None
    )
    if (train >= len(data)).any():
        seen = provenance.record(plan.data, None, train[train >= len(data)], seen)
    rates = rate_range(plan.data.repetition_times(train), start.config["repetition_time"] if start else None)
    return {"seen": seen, "repetition_time": rates}


# A head or one of its controls as a stage of a job: its plan, its test, and the exported model.


def finetune(trainer: Trainer, stage: str, data: Cohorts, parts: Parts, cache: FeatureCache) -> None:
    """Trains, tests and exports a head or a control, unless it is stopped first."""
    job, start = trainer.run.job, trainer.start(stage)
    # Rank 0 decides, since the ranks must build the same model even if one cannot see the checkpoints.
    saved = CheckpointFolder(trainer.run.url(stage)).newest_manifest() if trainer.ranks.rank == 0 else None
    joint = tuple(trainer.ranks.exchange(readouts_among(saved.shapes if saved else ()))[0])
    plan = plan_head(job, stage, data, parts, start.config if start else None, joint)
    about = _about(trainer, plan, start)
    _log_notes(plan, about)
    model, transfer = initial_head(trainer, plan, start)
    del start  # or its weights would stay for the whole stage
    again = partial(trainer.start, stage)
    with fit_head(trainer, plan, model, transfer, again, groups_of(job, data), cache) as fitted:
        if fitted:
            _test(trainer, plan, fitted)
            trainer.export(replace(plan, architecture=model.architecture), _weights(fitted), about)


def _weights(fitted: Fitted) -> Weights:
    """The ensemble's state dict. The network's part is fetched from the engine as it is written."""
    network = fitted.engine.weights()
    others = {
        name: each for name, each in fitted.model.state_dict().items() if not name.startswith("network.")
    }
    like = {f"network.{name}": each for name, each in network.like.items()}
    return Weights(like | others, chain(network.values, others.values()))


@torch.no_grad()
def _tested(trainer: Trainer, plan: StagePlan, fitted: Fitted) -> dict[str | None, Rows]:
    """The one reading of the test samples. It gives each member's rows, and under None the head's."""
    model, criterion = fitted.model, fitted.criterion
    indices = criterion.task.tested(plan.parts["test"], plan.data)
    found = fitted.network_outputs(indices, plan.config.samples_per_step)
    passes, size = trainer.passes(plan.data), batch_size(model.spec)
    members = {}
    for name, member in model.members.items():
        outputs = found.outputs if name == NETWORK else passes.rows(found.indices, member, size)
        members[name] = model.deconfounded(outputs, fitted.confounds[found.indices], name)
    answers = [*members.items(), (None, model.combine(members))]
    return {name: criterion.rows(replace(found, outputs=outputs)) for name, outputs in answers}


def _test(trainer: Trainer, plan: StagePlan, fitted: Fitted) -> None:
    """Writes the head's predictions, and those of each member of an ensemble."""
    tested = _tested(trainer, plan, fitted) if len(plan.parts["test"]) else {}
    for name, (rows, truth, predictions) in tested.items():
        if trainer.ranks.rank == 0 and (name is None or len(fitted.model.members) > 1):
            trainer.run.lease.check()
            url = trainer.run.url(plan.name, member_table(name) if name else "predictions.tsv")
            storage.write(url, to_tsv(fitted.criterion.task.table(rows, predictions, truth)))


def score_head(
    trainer: Trainer, stage: str, data: Cohorts, parts: Parts, cache: FeatureCache, **planning: Any
) -> dict[str, Any] | None:
    """Trains a head only for its scores, as `test` and `members`. It gives None if it is stopped first."""
    job, start = trainer.run.job, trainer.start(stage)
    plan = plan_head(job, stage, data, parts, start.config if start else None, **planning)
    plan = replace(plan, is_scratch=True)
    model, transfer = initial_head(trainer, plan, start)
    del start
    again = partial(trainer.start, stage)
    with fit_head(trainer, plan, model, transfer, again, groups_of(job, data), cache) as fitted:
        if not fitted:
            return None
        scores = {
            name: fitted.criterion.task.score(truth, predictions)
            for name, (_, truth, predictions) in _tested(trainer, plan, fitted).items()
        }
        return {"test": scores.pop(None), "members": scores}


@dataclass(frozen=True)
class _OneOfMany:
    """Shows a permutation's steps as a part of the steps of them all."""

    monitor: Monitor
    number: int
    count: int

    def report(self, stage: str, steps: int, line: Line) -> None:
        step = (self.number - 1) * steps + line["step"]
        title = stage.replace(f"/permutations/{self.number}", "/permutations")
        self.monitor.report(title, self.count * steps, line | {"step": step})

    def stop_requested(self) -> bool:
        return self.monitor.stop_requested()


def permute(trainer: Trainer, stage: str, data: Cohorts, parts: Parts, cache: FeatureCache) -> None:
    """Trains and scores a head on each permutation that is missing. All folds and seeds get the same ones."""
    run, ranks, (name, _) = trainer.run, trainer.ranks, head_of(stage)
    task = read_task(name, run.job.head(name), data.samples, data.participant_columns)
    shuffle, count = shuffle_of(run.job, run.split, task, data), task.head.permutations
    finished = ranks.exchange(read_permutations(run.url(stage)) if ranks.rank == 0 else None)[0]
    log.info(f"{run.title(stage)} shuffles the labels {shuffle.name}, {count} times")
    trainer.stream(data)  # so that the copies below share its cache
    for number in range(len(finished) + 1, count + 1):
        own = replace(trainer, monitor=_OneOfMany(trainer.monitor, number, count))
        labels = shuffle.drawn(derived_seed(run.job.split_seed, "permutation", number))
        if not (scores := score_head(own, f"{stage}/{number}", data, parts, cache, shuffled=labels)):
            return
        finished.append(scores)
        if ranks.rank == 0:
            run.lease.check()
            storage.write_json(f"{run.url(stage)}.json", finished)
            storage.remove_folder(run.url(stage, str(number)))
        if any(ranks.exchange(trainer.monitor.stop_requested())):
            return


def _about(trainer: Trainer, plan: StagePlan, start: Trained | None) -> dict[str, Any]:
    """What the model's config.json says of its target, and of whom it has seen at which rates."""
    assert plan.task is not None
    job, target = trainer.run.job, plan.task.target
    used = np.concatenate([plan.parts["train"], plan.parts["validation"]])
    # An encoder that resamples says nothing of the rates at which this head's linear members hold.
    earlier_rates = start.config["repetition_time"] if start and not start.takes_any_units else None
    seconds = plan.data.repetition_times(np.concatenate([used, plan.parts["test"]]))
    return {
        "seen": provenance.record(plan.data, job.split, used, start.seen if start else None),
        "repetition_time": rate_range(seconds, earlier_rates),
        "classes": target.classes,
        "positive": target.positive,
        "level": target.level,
        "names": list(target.names),
        "unlabelled": int((~target.is_labelled).sum()),
        "selected_by": list(plan.task.head.where),
        "where": provenance.common_conditions(plan.task.head, plan.data.samples),
        "inherited": inherited_settings(job, plan),
    }


def _log_notes(plan: StagePlan, about: dict[str, Any]) -> None:
    if plan.control:
        return
    if about["unlabelled"]:
        log.info(
            f"{plan.name} leaves out {about['unlabelled']} sample(s) that have no label or are not selected"
        )
    if about["inherited"]:
        settings = [
            f"{key} {each['value']}, not {each['scratch']}" for key, each in about["inherited"].items()
        ]
        log.warning(
            f"{plan.name} takes these settings from the model that it starts from: {'; '.join(settings)}. "
            "A head from scratch differs in them too. `controls: true` measures the weights alone."
        )


# What each worker does: the stages of each run in turn.


def agreed_backend(ranks: Ranks, states: int) -> str:
    """The scan's back end on all ranks: the last in order of preference that any of them has chosen."""

    def own_choice() -> str:
        try:
            return kernels.backend_name(ranks.device, states)
        except UserError as error:
            raise UserError(f"Rank {ranks.rank} on {socket.gethostname()}: {error}") from error

    choices = ranks.together(own_choice)
    backend = max(choices, key=list(kernels.BACKENDS).index)
    if len(set(choices)) > 1:
        able = ranks.exchange(kernels.works(backend, ranks.device, states))
        chooser = choices.index(backend)
        if not all(able):
            raise UserError(
                f"Rank {chooser} takes the {backend} scan, which rank {able.index(False)} cannot use. "
                "Give the nodes the same software and BRAINSCALE_SCAN, and see `brainscale doctor`."
            )
        log.warning(f"Rank {chooser} takes the {backend} scan, so all ranks do. See `brainscale doctor`.")
        os.environ["BRAINSCALE_SCAN"] = backend
    return backend


def run_stages(work: Work, max_steps: int | None, ranks: Ranks, monitor: Monitor) -> None:
    job = work[0][0].job
    with watched(job.compute.collective_seconds), disk_cache.emptied_afterwards():
        backend = agreed_backend(ranks, job.model.state)
        log.info(f"The scan's back end is {backend}, on {ranks.device.type}")
        _run_stages(work, max_steps, ranks, monitor, backend)


def _run_stages(work: Work, max_steps: int | None, ranks: Ranks, monitor: Monitor, backend: str) -> None:
    for run, stages in work:
        if ranks.rank == 0:
            run.lease.check()
            record_backend(run.job.output, backend)
        trainer = Trainer(run, ranks, monitor, max_steps)
        data = run.data()
        parts = partition(run.job.split, run.split, data.samples)
        cache = FeatureCache()
        for stage in stages:
            # Rank 0 decides, after it has finished writing the stage before.
            finished = ranks.rank == 0 and run.has_finished(stage)
            states = ranks.exchange({"finished": finished, "stopping": monitor.stop_requested()})
            if any(state["stopping"] for state in states):
                return
            if states[0]["finished"]:
                continue
            with logs.collected(run.job.output, None if ranks.rank else stage.replace("/", "-")):
                if stage == PRETRAIN:
                    pretrain(trainer, data, parts)
                elif stage == permutation_stage(head_of(stage)[0]):
                    permute(trainer, stage, data, parts, cache)
                else:
                    finetune(trainer, stage, data, parts, cache)
