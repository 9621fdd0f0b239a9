"""A head or one of its controls on a worker, from set-up to its test and the exported model."""

import logging
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brainscale import storage
from brainscale.inference import membership
from brainscale.inference.batches import batch_size
from brainscale.inference.building import build_model
from brainscale.inference.model_config import rate_range
from brainscale.inference.model_folder import Trained
from brainscale.inference.transfer import carry_over
from brainscale.jobs.folders import is_finished
from brainscale.jobs.stages import StagePlan, groups_of, inherited_settings, plan_head
from brainscale.models.encoder import Transfer
from brainscale.models.heads import Head
from brainscale.models.inputs import Features
from brainscale.models.sources.heads import SourceHead
from brainscale.models.steps import Learner
from brainscale.recordings.tables import to_tsv
from brainscale.shards.cohorts import Cohorts, same_cleaning
from brainscale.tasks.base import Parts
from brainscale.training.criteria import Supervised
from brainscale.training.engine import Engine, Unpartitioned
from brainscale.training.loader import Loader
from brainscale.training.paging import placed
from brainscale.training.passes import Passes
from brainscale.training.sampler import evaluation_batches
from brainscale.training.stacking import Rows, draw_backgrounds, fit_stack
from brainscale.training.trainer import Trainer
from brainscale.training.weights_file import Weights

log = logging.getLogger(__name__)


@dataclass
class FeatureCache:
    """The newest frozen features and what gave them, for the heads that can share them."""

    source: object = None
    features: dict[int, Features] = field(default_factory=dict)

    # The newest stacked head's whitening, what it was fitted on, and what it gave for the linear path.
    whitening: tuple[object, dict[str, Tensor]] | None = None
    linear_inputs: dict[bytes, np.ndarray] = field(default_factory=dict)

    def fit_whitening(self, model: Head, passes: Passes, train: np.ndarray) -> None:
        key = train.tobytes(), model.config.regions, model.config.components
        if self.whitening is None or self.whitening[0] != key:
            model.frontend.fit(passes.average(train))
            self.whitening = key, model.frontend.state_dict()
            self.linear_inputs = {}
        model.frontend.load_state_dict(self.whitening[1])

    def of(self, source: object) -> dict[int, Features]:
        if source != self.source:
            self.source, self.features = source, {}
        return self.features


def finetune(trainer: Trainer, stage: str, data: Cohorts, parts: Parts, cache: FeatureCache) -> None:
    job, ranks = trainer.run.job, trainer.ranks
    start = trainer.start(stage)
    plan = plan_head(job, stage, data, parts, start.config if start else None)
    task, train = plan.task, plan.parts["train"]
    assert task is not None
    about = _about(trainer, plan, start)
    _log_notes(plan, about)

    if plan.architecture.stacked and plan.control in ("linear_only", "network_only"):
        _part_of_head(trainer, plan, about)
        return

    with trainer.building():
        model, transfer = _initial_model(plan, start)
    source = _source_of_features(plan, model, start, transfer)
    del start  # or its weights would stay for the whole stage
    placed(model, ranks.device).eval()
    passes = trainer.passes(data)
    if model.stack:
        cache.fit_whitening(model, passes, train)
        if model.encoder and not transfer.fitted:
            model.encoder.fit(model.spec, passes.average(train))
    else:
        model.fit(passes.average(train), transfer.fitted)
    features = None
    if model.is_frozen and not task.changes_samples:
        known = cache.of(source)
        used = np.concatenate(list(plan.parts.values()))
        features = (
            known if passes.add_features(model, used, known, job.compute.encodings_mb * 2**20) else None
        )
    _standardise(model, passes, train, features)

    criterion = Supervised(model, task, data, plan.parts["validation"])
    loader = trainer.loader(plan, model, criterion, features)
    rows = partial(passes.rows, size=batch_size(model.spec))
    draw_backgrounds(model, rows, train)
    with trainer.trained(plan, model, criterion, loader) as engine:
        if engine:
            if plan.architecture.has_stack:
                _fit_stack(trainer, plan, model, engine, rows, cache.linear_inputs)
                loader = replace(loader, features=None)  # which lack what the parts in closed form read
            _test(trainer, plan, criterion, loader, engine)
            trainer.export(plan, engine.weights(), about)


def _fit_stack(
    trainer: Trainer,
    plan: StagePlan,
    model: Head,
    engine: Engine | None,
    rows: Rows,
    known: dict[bytes, np.ndarray],
) -> None:
    """Rank 0 solves, so that all ranks hold the same values."""
    assert plan.task is not None
    ranks, groups = trainer.ranks, groups_of(trainer.run.job, plan.data)
    target, balance = plan.task.target, plan.task.head.balance
    fit_stack(model, engine, rows, target, plan.parts, groups, balance, known, solves=ranks.rank == 0)
    for part in filter(None, (model.probe, model.stack)):
        state = part.state_dict()
        part.load_state_dict({name: ranks.sum(value * (ranks.rank == 0)) for name, value in state.items()})
    if engine:
        linear, network = model.stack.shares.tolist() if model.stack else (0, 1)
        probe, trained = model.probe.shares.tolist() if model.probe else (0, 1)
        log.info(
            f"{plan.name} weighs its linear path by {linear:.2f}, its probe of the encoder by "
            f"{network * probe:.2f}, and its fine-tuned network by {network * trained:.2f}"
        )


def _part_of_head(trainer: Trainer, plan: StagePlan, about: dict[str, Any]) -> None:
    """The control that is the finished head's linear path or its network alone."""
    assert plan.task is not None and plan.control is not None
    job, ranks, passes = trainer.run.job, trainer.ranks, trainer.passes(plan.data)
    folder = trainer.run.url(f"finetune/{plan.task.name}")
    if not ranks.exchange(ranks.rank == 0 and is_finished(folder))[0]:  # as after --max-steps
        return
    head = trainer.load(storage.join(folder, "model")).require_head()
    with trainer.building():
        model = head if head.stack else build_model(plan.architecture, plan.unit_sets, plan.seed)
    assert isinstance(model, Head) and model.stack is not None
    placed(model, ranks.device).eval()
    loader = trainer.loader(plan, model)
    if model is not head:  # which had no linear path
        model.fit(passes.average(plan.parts["train"]))
        _fit_stack(trainer, plan, model, None, partial(passes.rows, size=batch_size(model.spec)), {})
    if plan.control == "linear_only":
        model.stack.set_shares(1, 0)
    else:
        model.network_only()
    criterion = Supervised(model, plan.task, plan.data, plan.parts["validation"])
    _test(trainer, plan, criterion, loader, Unpartitioned(ranks, job.compute.precision == "bf16"))
    trainer.export(plan, Weights.of(model.state_dict()), about)


def _initial_model(plan: StagePlan, start: Trained | None) -> tuple[Head, Transfer]:
    model = build_model(plan.architecture, plan.unit_sets, plan.seed)
    assert isinstance(model, Head)
    if start is None:
        return model, Transfer([], fitted=False)
    transfer = carry_over(start, model, same_cleaning(start.config["spec"], plan.data.spec))
    if plan.control == "random_encoder":  # which keeps the head's whitening, and loses only learnt weights
        learnt = {f"encoder.{name}" for name in (model.encoder.learnt() if model.encoder else [])}
        learnt |= dict(model.named_parameters()).keys()
        random = build_model(plan.architecture, plan.unit_sets, plan.seed).state_dict()
        model.load_state_dict({name: random[name] for name in learnt}, strict=False)
        return model, replace(transfer, loaded=[])
    log.info(f"{plan.name} {transfer.summary}")
    return model, transfer


def _source_of_features(plan: StagePlan, model: Head, start: Trained | None, transfer: Transfer) -> object:
    """Equal for two heads only where nothing in `describe` was made for one of them."""
    if start is None or model.encoder is None or not transfer.fitted:
        return plan.name
    if any(f"encoder.{name}" not in transfer.loaded for name, _ in model.encoder.named_parameters()):
        return plan.name
    fits_whitening = model.own_frontend is not None and model.own_frontend.tangent is not None
    has_units = not isinstance(model, SourceHead)
    return start.url, has_units, plan.parts["train"].tobytes() if fits_whitening else None


def _standardise(
    model: Head, passes: Passes, train: np.ndarray, features: dict[int, Features] | None
) -> None:
    if features is None or not model.shortcuts:
        model.standardise(passes.average(train))
    else:
        device = passes.ranks.device
        moments = passes.mean(train, lambda index, batch: model.moments(features[index].to(device), batch))
        model.standardise_by(moments)


@torch.no_grad()
def _test(trainer: Trainer, plan: StagePlan, criterion: Supervised, loader: Loader, learner: Learner) -> None:
    """The one reading of the test split."""
    if not len(plan.parts["test"]):
        return
    indices = criterion.task.tested(plan.parts["test"], plan.data)
    found = criterion.predict(
        learner, loader(evaluation_batches([indices], plan.config.samples_per_step)), indices
    )
    if trainer.ranks.rank == 0:
        table = criterion.task.table(found.rows, found.outputs, found.truth)
        trainer.run.lease.check()
        storage.write(trainer.run.url(plan.name, "predictions.tsv"), to_tsv(table))


def _about(trainer: Trainer, plan: StagePlan, start: Trained | None) -> dict[str, Any]:
    """What the model's config.json says of its target, and of whom it has seen at which rates."""
    assert plan.task is not None
    job, target = trainer.run.job, plan.task.target
    used = np.concatenate([plan.parts["train"], plan.parts["validation"]])
    # An encoder that resamples says nothing of the rates at which this head's linear path holds.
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
