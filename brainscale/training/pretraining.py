"""The pretraining stage on a worker, from set-up to the exported model."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from brainscale.inference import membership
from brainscale.inference.batches import batch_size
from brainscale.inference.model_config import rate_range
from brainscale.inference.model_folder import Trained
from brainscale.inference.transfer import load_pretrained
from brainscale.jobs.folders import PRETRAIN
from brainscale.jobs.stages import StagePlan, plan_pretraining
from brainscale.models.architecture import InputSpec
from brainscale.models.building import build_model
from brainscale.models.inputs import Batch
from brainscale.models.objective import Objective
from brainscale.shards.cohorts import Cohorts, same_cleaning
from brainscale.tasks.base import Parts
from brainscale.training.criteria import SelfSupervised
from brainscale.training.engine import Engine
from brainscale.training.paging import placed
from brainscale.training.passes import Passes
from brainscale.training.trainer import Trainer

log = logging.getLogger(__name__)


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
    seen = membership.record(
        data, trainer.run.job.split, train[train < len(data)], start.seen if start else None
    )
    if (train >= len(data)).any():
        seen = membership.record(plan.data, None, train[train >= len(data)], seen)
    rates = rate_range(plan.data.repetition_times(train), start.config["repetition_time"] if start else None)
    return {"seen": seen, "repetition_time": rates}
