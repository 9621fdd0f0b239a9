"""Simulated batches and whole training steps, for the benchmarks that need no store."""

import numpy as np
import torch

from brainscale.config.job import Pretrain
from brainscale.config.model import BrainMambaConfig
from brainscale.models.anatomy import Anatomy
from brainscale.models.architecture import Architecture, Shape, sized
from brainscale.models.heads import build
from brainscale.models.inputs import Batch
from brainscale.training.objectives import contrastive_losses
from brainscale.training.optimizer import parameter_groups


def anatomy(units, config):
    positions = np.random.default_rng(0).uniform(-70, 70, (units, 3))
    systems = (np.arange(units) * 7 // units).astype(str)
    return Anatomy.of(positions, systems, config.components, config.regions, config.anchors)


def batch(samples, units, time_points, neighbours=30):
    """Neighbours are mostly near in index, as those of voxels are."""
    generator = torch.Generator().manual_seed(0)
    offsets = torch.randint(
        1, min(units, 2000), (samples, 1, units, neighbours), generator=generator, dtype=torch.int32
    )
    return Batch(
        torch.randn(samples, 1, units, time_points, generator=generator),
        offsets.add_(torch.arange(units, dtype=torch.int32)[:, None]).remainder_(units),
        torch.ones(samples, units, dtype=torch.bool),
        torch.full((samples,), time_points),
        tuple(range(samples)),
    )


def brainmamba(units, time_points, **settings):
    shape = Shape(1, time_points, time_points)
    config = sized(BrainMambaConfig(**settings), shape)
    torch.manual_seed(0)
    return build(Architecture("pretrained", shape, config), anatomy(units, config))


def pretraining_loss(model, given):
    views, config, own = (
        model(given),
        model.config,
        torch.arange(len(given.lengths), device=given.lengths.device),
    )
    contrastive = contrastive_losses(
        views.units, views.chosen, views.summaries, own >= 0, own, config.temperature
    )
    return (config.contrastive * contrastive + config.reconstruction * views.reconstruction).mean()


def stepper(model, loss):
    """A function that takes one step: forward, backward, clipping and AdamW. It returns the loss."""
    optimizer = torch.optim.AdamW(parameter_groups(model, Pretrain()), fused=True)

    def step():
        optimizer.zero_grad()
        (value := loss()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        return value.item()

    return step
