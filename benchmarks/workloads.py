"""Simulated batches and whole training steps, for the benchmarks that need no store."""

import math

import numpy as np
import pandas as pd
import torch

from brainscale.config.job import Pretrain
from brainscale.config.model import BrainMambaConfig, PaperConfig
from brainscale.data.units import UnitSet
from brainscale.models.architecture import Architecture, Shape
from brainscale.models.building import build_model
from brainscale.models.encoder import sized
from brainscale.models.inputs import Batch
from brainscale.training.optimizer import parameter_groups


def unit_set(units):
    """Voxels that fill a cube, in the order in which an image stores them."""
    side = math.ceil(units ** (1 / 3))
    grid = np.stack(np.unravel_index(np.arange(units), (side,) * 3), 1)
    table = pd.DataFrame(140 * grid / side - 70, columns=["x", "y", "z"])
    numbers = np.arange(units)
    return UnitSet(table.assign(name=numbers.astype(str), system=(numbers * 7 // units).astype(str)))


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
        np.full(samples, 2.0),
        step_seed=0,
    )


def brainmamba(units, time_points, seed=0, **settings):
    """The paper's encoder with the contrastive objective."""
    shape = Shape(1, time_points, time_points, neighbours=30)
    config = sized(PaperConfig(**settings), shape)
    return build_model(
        Architecture("pretrained", shape, config, objective="contrastive"), [unit_set(units)], seed
    )


def default_model(units, time_points):
    """`units` is a set, or a number of voxels."""
    units = unit_set(units) if isinstance(units, int) else units
    shape = Shape(1, time_points, time_points, repetition_time=2.0, neighbours=30)
    config = sized(BrainMambaConfig(), shape)
    return build_model(Architecture("pretrained", shape, config, objective="masked"), [units])


def head(pretrained):
    """A classifier of two classes with that model's encoder, all of whose weights train."""
    (spec,), config = pretrained.encoder.specs, pretrained.config
    return build_model(Architecture("brainmamba", spec.shape, config, outputs=2), [spec.units]).network


def pretraining_loss(model, given):
    return model.losses(given)["loss"].mean()


def stepper(model, loss):
    """A function that takes one step: forward, backward, clipping and AdamW. It returns the loss."""
    optimizer = torch.optim.AdamW(parameter_groups(model, Pretrain(batch_size=16)), fused=True)

    def step():
        optimizer.zero_grad()
        (value := loss()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        return value.item()

    return step
