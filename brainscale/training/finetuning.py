"""A head or one of its controls as a stage of a job: its plan, its test, and the exported model."""

import logging
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from brainscale import storage
from brainscale.inference import membership
from brainscale.inference.batches import batch_size
from brainscale.inference.model_config import rate_range
from brainscale.inference.model_folder import Trained
from brainscale.jobs.checkpoint_folder import CheckpointFolder
from brainscale.jobs.folders import member_table
from brainscale.jobs.stages import StagePlan, groups_of, inherited_settings, plan_head
from brainscale.migrations.heads import readouts_among
from brainscale.models.architecture import NETWORK
from brainscale.recordings.tables import to_tsv
from brainscale.shards.cohorts import Cohorts
from brainscale.tasks.base import Parts
from brainscale.training.fitting import FeatureCache, Fitted, fit_head, initial_head
from brainscale.training.trainer import Trainer
from brainscale.training.weights_file import Weights

log = logging.getLogger(__name__)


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
    with fit_head(trainer, plan, model, transfer, groups_of(job, data), cache) as fitted:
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
def _test(trainer: Trainer, plan: StagePlan, fitted: Fitted) -> None:
    """The one reading of the test split. It writes the ensemble's predictions, and each member's."""
    if not len(plan.parts["test"]):
        return
    model, criterion = fitted.model, fitted.criterion
    indices = criterion.task.tested(plan.parts["test"], plan.data)
    found = fitted.network_outputs(indices, plan.config.samples_per_step)
    passes, size = trainer.passes(plan.data), batch_size(model.spec)
    members = {
        name: found.outputs if name == NETWORK else passes.rows(found.indices, member, size)
        for name, member in model.members.items()
    }
    tables = {member_table(name): outputs for name, outputs in members.items() if len(members) > 1}
    tables["predictions.tsv"] = model.combine(members)
    if trainer.ranks.rank == 0:
        trainer.run.lease.check()
        for name, outputs in tables.items():
            rows, truth, predictions = criterion.rows(replace(found, outputs=outputs))
            storage.write(
                trainer.run.url(plan.name, name), to_tsv(criterion.task.table(rows, predictions, truth))
            )


def _about(trainer: Trainer, plan: StagePlan, start: Trained | None) -> dict[str, Any]:
    """What the model's config.json says of its target, and of whom it has seen at which rates."""
    assert plan.task is not None
    job, target = trainer.run.job, plan.task.target
    used = np.concatenate([plan.parts["train"], plan.parts["validation"]])
    # An encoder that resamples says nothing of the rates at which this head's linear members hold.
    earlier_rates = start.config["repetition_time"] if start and not start.takes_any_units else None
    seconds = plan.data.repetition_times(np.concatenate([used, plan.parts["test"]]))
    return {
        "seen": membership.record(plan.data, job.split, used, start.seen if start else None),
        "repetition_time": rate_range(seconds, earlier_rates),
        "classes": target.classes,
        "positive": target.positive,
        "level": target.level,
        "names": list(target.names),
        "unlabelled": int((~target.is_labelled).sum()),
        "selected_by": list(plan.task.head.where),
        "where": membership.common_conditions(plan.task.head, plan.data.samples),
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
