"""Random batches and small models, in float64 on the reference scan unless a test says otherwise."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from brainscale.config.model import FSTMambaConfig, read_model
from brainscale.data.graphs import nearest_neighbours
from brainscale.data.store import Sample
from brainscale.data.units import UnitSet
from brainscale.models.anatomy import Anatomy
from brainscale.models.architecture import Architecture, InputSpec, Shape
from brainscale.models.building import build_model
from brainscale.models.classical import suitable_blocks
from brainscale.models.encoder import encoder_class, sized
from brainscale.models.inputs import Batch, average_over
from tests.support.cohorts import TINY_FST

UNITS = 11
# Every built-in encoder, and one of a user's.
ENCODERS = {
    "sources": {"sources": 4, "graph_width": 4, "patch": 3},
    "paper": {"patch": 4, "bottleneck": 5},
    "per-unit": {"patch": 4, "bottleneck": 5, "regions": 64},
    "tests.support.encoders:Plain": {},
}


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


def batch(samples, seeds=None, seconds=2.0):
    stacked = Batch.of(samples, seeds, seconds)
    return replace(stacked, signal=stacked.signal.double())


def config(encoder="paper", **changes):
    return read_model({"encoder": encoder, "width": 8, "state": 3} | ENCODERS[encoder] | changes)


def randomised(module):
    """In float64, and with no weight left at zero, where it would hide a path."""
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return module.double()


def built(
    kind,
    encoder="paper",
    windows=1,
    rate=None,
    mode="full",
    fst=None,
    members=("network",),
    unit_sets=None,
    **changes,
):
    """An objective or an ensemble, in evaluation mode. kind: pretrained, brainmamba, fst-mamba or
    unit-anomaly."""
    shape, unit_sets = Shape(windows, 9, 20, rate, 1 / rate if rate else 2.0), unit_sets or [unit_set()]
    settings = sized(config(encoder, **changes), shape)
    architecture = Architecture(
        kind,
        shape,
        settings,
        mode,
        fst=FSTMambaConfig(**TINY_FST | (fst or {})),
        outputs={"pretrained": 0, "unit-anomaly": 1}.get(kind, 3),
        objective=encoder_class(settings).objective or "tests.support.encoders:Power",
        other_shapes=(shape,) * (len(unit_sets) - 1),
        members=dict.fromkeys(members, 1 / len(members)),
        blocks=tuple(suitable_blocks(InputSpec(unit_sets[0], shape))),
    )
    return randomised(build_model(architecture, unit_sets)).eval()


def model(kind, *arguments, **changes):
    """What trains: an objective, or a head's network."""
    whole = built(kind, *arguments, **changes)
    return whole if kind == "pretrained" else whole.network


def outputs_of(net, given):
    """What training reads, with a row for each sample: a head's outputs, an objective's loss, or its
    views."""
    if hasattr(net, "views"):  # whose loss couples the samples
        return torch.cat(
            [part.flatten(1).double() if part.ndim > 1 else part[:, None] for part in net.views(given)], 1
        )
    return net.losses(given)["loss"] if hasattr(net, "losses") else net(given)


def average_of(samples):
    return average_over(batch([each]) for each in samples)
