"""Random batches and small models, in float64 on the reference scan unless a test says otherwise."""

from dataclasses import replace

import numpy as np
import torch

from brainscale.config.model import BrainMambaConfig, FSTMambaConfig
from brainscale.features.graphs import nearest_neighbours
from brainscale.models.anatomy import Anatomy
from brainscale.models.architecture import Architecture, Shape
from brainscale.models.heads import build
from brainscale.models.inputs import Batch
from brainscale.shards.sample import Sample
from tests.support.cohorts import TINY_FST

UNITS = 11


def anatomy(units=UNITS):
    positions = np.random.default_rng(0).uniform(-50, 50, (units, 3))
    return Anatomy.of(positions, [f"s{i % 3}" for i in range(units)], 56, 64, 8)


def sample(seed, length=12, windows=1, missing=()):
    signal = np.random.default_rng(seed).standard_normal((windows, UNITS, length)).astype(np.float32)
    present = ~np.isin(np.arange(UNITS), missing)
    signal[:, ~present] = 0
    return Sample(str(seed), signal, np.stack([nearest_neighbours(window, 3) for window in signal]), present)


def batch(samples, seeds=None):
    stacked = Batch.of(samples, seeds)
    return replace(stacked, signal=stacked.signal.double())


def config(preset="small", **changes):
    return BrainMambaConfig(
        **{"preset": preset, "width": 8, "state": 3, "patch": 4, "bottleneck": 5} | changes
    )


def randomised(module):
    """In float64, and with no weight left at zero, where it would hide a path."""
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return module.double()


def model(kind, preset="small", windows=1, rate=None, mode="full", fst=None, **changes):
    """kind: pretrained, brainmamba, fst-mamba or unit-anomaly."""
    torch.manual_seed(0)
    shape, sizes = Shape(windows, 9, 20, rate), FSTMambaConfig(**TINY_FST | (fst or {}))
    outputs = {"pretrained": 0, "unit-anomaly": 1}.get(kind, 3)
    architecture = Architecture(kind, shape, config(preset, **changes), mode, True, sizes, outputs)
    return randomised(build(architecture, anatomy()))


def average_over(samples):
    return lambda function: sum(function(batch([each])).double() for each in samples) / len(samples)
