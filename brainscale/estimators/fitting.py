"""A head's training in one process: a job's set-up, loss, optimiser and schedule, without its machinery."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from brainscale.config.compute import Compute
from brainscale.errors import BrainscaleError
from brainscale.estimators.arrays import Arrays
from brainscale.evaluation.splits import held_out_part
from brainscale.inference.batches import batch_size
from brainscale.inference.building import build_model
from brainscale.inference.model_folder import Trained
from brainscale.inference.transfer import carry_over
from brainscale.models.architecture import Architecture
from brainscale.models.heads import Head
from brainscale.models.inputs import Batch, Features
from brainscale.models.sources.heads import SourceHead
from brainscale.seeds import derived_seed
from brainscale.tasks.base import Task
from brainscale.training.optimizer import parameter_groups, update
from brainscale.training.sampler import training_batches
from brainscale.training.stacking import draw_backgrounds, fit_stack


@torch.no_grad()
def _frozen_features(model: Head, arrays: Arrays, device: str) -> list[Features] | None:
    """Each sample's, unless they would change in training or take too much memory."""
    if not model.is_frozen:
        return None
    features: list[Features] = []
    for batch in arrays.batches(device):
        found = model.describe(batch).to(torch.device("cpu"))
        features += map(Features._make, zip(*(part.split(1) for part in found), strict=True))
        if len(arrays) * sum(part.nbytes for part in features[0]) > Compute().encodings_mb * 2**20:
            return None
    return features


def _rows(arrays: Arrays, device: str, indices: np.ndarray, function: Callable[[Batch], Tensor]) -> Tensor:
    pieces = np.array_split(indices, -(-len(indices) // batch_size(arrays.spec)))
    return torch.cat([function(arrays.batch(piece).to(device)).cpu() for piece in pieces])


def _initial_head(
    architecture: Architecture, start: Trained | None, arrays: Arrays, seed: int, device: str
) -> Head:
    model = build_model(architecture, [arrays.units], seed)
    assert isinstance(model, Head)
    fitted = start is not None and carry_over(start, model, same_cleaning=True).fitted
    model.to(device).eval()
    average = arrays.average(device, seed)
    model.fit(average, fitted)
    model.standardise(average)
    return model


@torch.enable_grad()
def fit_head(
    architecture: Architecture,
    task: Task,
    start: Trained | None,
    arrays: Arrays,
    groups: np.ndarray,
    seed: int,
    device: str,
) -> tuple[Head, list[float]]:
    """The head after its last epoch, and the loss of each step."""
    head = task.head
    model = _initial_head(architecture, start, arrays, seed, device)
    features = _frozen_features(model, arrays, device)
    train = np.arange(len(arrays))
    held = held_out_part(task.target, train, groups, seed) if architecture.has_stack else train[:0]
    parts = {"train": np.setdiff1d(train, held), "validation": held}
    rows = partial(_rows, arrays, device)
    draw_backgrounds(model, rows, parts["train"])
    optimizer = torch.optim.AdamW(parameter_groups(model, head), fused=True)
    truth = torch.tensor(task.target.truth, dtype=torch.float32)
    steps, _ = head.schedule(len(parts["train"]))
    micro_size = batch_size(arrays.spec, head.samples_per_step)
    batches = training_batches([parts["train"]], head.samples_per_step, seed, range(1, steps + 1))
    losses = []
    model.train()
    for step, drawn in enumerate(batches, 1):
        assert drawn.seed is not None
        total = torch.zeros((), device=device)
        for first in range(0, len(drawn.indices), micro_size):
            indices = drawn.indices[first : first + micro_size]
            seeds = tuple(derived_seed(drawn.seed, first + place) for place in range(len(indices)))
            batch = arrays.batch(indices, seeds).to(device)
            known = None
            if features:
                fields = zip(*(features[index] for index in indices), strict=True)
                known = Features(*map(torch.cat, fields)).to(torch.device(device))
            outputs = model(batch, known)
            loss = task.batch_losses(outputs, truth[indices].to(device), batch).sum() / len(drawn.indices)
            loss.backward()
            total += loss.detach()
        if not total.isfinite():
            raise BrainscaleError(f"The loss is not finite at step {step}. Standardise X, or lower lr.")
        update(optimizer, head, step, steps)
        losses.append(float(total))
    model.eval()
    if isinstance(model, SourceHead):  # or a pickle of the estimator would hold people's signals
        model.backgrounds = model.backgrounds.new_empty(0)
    if architecture.has_stack:
        fit_stack(model, model, rows, task.target, parts, groups, head.balance)
    return model, losses
