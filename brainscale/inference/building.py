"""A new model, from its architecture and its units."""

from collections.abc import Sequence

import torch

from brainscale.features.unit_sets import UnitSet
from brainscale.models import heads
from brainscale.models.architecture import Architecture, InputSpec
from brainscale.models.encoder import encoder_class
from brainscale.models.heads import Head
from brainscale.models.sources.heads import SourceHead
from brainscale.objectives import objective_class
from brainscale.objectives.base import Objective
from brainscale.tasks import TASKS, task_class

Model = Objective | Head


def _build_head(architecture: Architecture, spec: InputSpec) -> Head:
    on_sources = architecture.config.encoder == "sources"
    if architecture.model == "linear":
        return heads.LinearHead(architecture, spec)
    if architecture.model == "fst-mamba":
        return heads.FSTMambaHead(architecture, spec)
    if architecture.model in TASKS:
        return task_class(architecture.model).build_head(architecture, spec)
    if architecture.mode == "probe":
        return heads.LinearProbe(architecture, spec)
    return (SourceHead if on_sources and architecture.stacked else heads.BrainMambaHead)(architecture, spec)


def build_model(architecture: Architecture, unit_sets: Sequence[UnitSet], seed: int = 0) -> Model:
    """Imports the classes that the architecture names. It leaves torch's generator as it was.

    A pretrained model that names no objective is its encoder alone.
    """
    specs = architecture.specs(unit_sets)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if architecture.model != "pretrained":
            return _build_head(architecture, specs[0])
        encoder = encoder_class(architecture.config)(architecture.config, specs)
        if architecture.objective is None:
            return Objective(encoder)
        objective = objective_class(architecture.objective)
        return objective(encoder, objective.read_options(architecture.options))
