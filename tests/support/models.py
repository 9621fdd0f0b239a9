"""Random batches and small models, in float64 on the reference scan unless a test says otherwise."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from brainscale.config.model import BrainMambaConfig, FSTMambaConfig
from brainscale.features.graphs import nearest_neighbours
from brainscale.features.unit_sets import UnitSet
from brainscale.models.anatomy import Anatomy
from brainscale.models.architecture import Architecture, Shape
from brainscale.models.building import build_model
from brainscale.models.inputs import Batch, average_over
from brainscale.shards.sample import Sample
from tests.support.cohorts import TINY_FST

UNITS = 11


def unit_set(units=UNITS):
    table = pd.DataFrame(np.random.default_rng(0).uniform(-50, 50, (units, 3)), columns=["x", "y", "z"])
    return UnitSet(
        table.assign(name=[f"u{i}" for i in range(units)], system=[f"s{i % 3}" for i in range(units)])
    )


def anatomy(units=UNITS):
    return Anatomy.of(unit_set(units))


def sample(seed, length=12, windows=1, missing=()):
    signal = np.random.default_rng(seed).standard_normal((windows, UNITS, length)).astype(np.float32)
    present = ~np.isin(np.arange(UNITS), missing)
    signal[:, ~present] = 0
    graphs = np.stack([nearest_neighbours(window, 3) for window in signal])
    return Sample(str(seed), signal, graphs, present, repetition_time=2.0)


def batch(samples, seeds=None):
    stacked = Batch.of(samples, seeds)
    return replace(stacked, signal=stacked.signal.double())


def config(preset="small", **changes):
    sizes = {"width": 8, "state": 3, "patch": 4, "bottleneck": 5, "regions": 64}
    return BrainMambaConfig(**{"preset": preset, "encoder": "per-unit"} | sizes | changes)


def randomised(module):
    """In float64, and with no weight left at zero, where it would hide a path."""
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return module.double()


def model(kind, preset="small", windows=1, rate=None, mode="full", fst=None, **changes):
    """kind: pretrained, brainmamba, fst-mamba or unit-anomaly. It is in evaluation mode."""
    shape, sizes = Shape(windows, 9, 20, rate), FSTMambaConfig(**TINY_FST | (fst or {}))
    outputs = {"pretrained": 0, "unit-anomaly": 1}.get(kind, 3)
    settings = config(preset, **changes)
    architecture = Architecture(kind, shape, settings, mode, True, sizes, outputs, objective="contrastive")
    return randomised(build_model(architecture, [unit_set()])).eval()


def outputs_of(net, given):
    """What training reads: a head's outputs, or the views of the contrastive objective."""
    return net.views(given) if hasattr(net, "views") else net(given)


def average_of(samples):
    return average_over(batch([each]) for each in samples)
