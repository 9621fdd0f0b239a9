"""A new model, from its architecture and its units."""

import pkgutil
from collections.abc import Sequence
from typing import Any

import torch

from brainscale.data.units import UnitSet
from brainscale.migrations.heads import JOINT_HEADS
from brainscale.models.architecture import Architecture, InputSpec
from brainscale.models.classical import ClassicalFeatures
from brainscale.models.encoder import encoder_class
from brainscale.models.ensemble import Ensemble, FrozenEncoder, LinearModel
from brainscale.models.external import ExternalHead
from brainscale.models.heads import BrainHead, FSTMambaHead, Head, LinearHead, UnitHead
from brainscale.models.mamba import remove_scans
from brainscale.models.objective import Objective, objective_class

Model = Objective | Ensemble
_HEADS = {"brainmamba": BrainHead, "fst-mamba": FSTMambaHead, "unit-anomaly": UnitHead}


def _variant(architecture: Architecture, name: str, general: type) -> Any:
    """The class that the encoder has under this name, or else the general one."""
    variants = encoder_class(architecture.config).variants if architecture.has_encoder else {}
    return pkgutil.resolve_name(variants[name]) if name in variants else general


def _network(architecture: Architecture, spec: InputSpec) -> Head:
    if architecture.is_external:
        return ExternalHead(architecture, spec)
    if architecture.joint_readouts:
        return JOINT_HEADS[architecture.model](architecture, spec)
    if architecture.model == "brainmamba" and architecture.mode == "probe":
        return LinearHead(architecture, spec)
    return _variant(architecture, architecture.model, _HEADS[architecture.model])(architecture, spec)


def _ensemble(architecture: Architecture, spec: InputSpec) -> Ensemble:
    network, probe, linear = _network(architecture, spec), None, None
    if architecture.context > 1:
        assert isinstance(network, BrainHead)
        network.add_context()
    if not architecture.scans:
        remove_scans(network)
    if "probe" in architecture.members:
        probe = LinearModel(_variant(architecture, "probe", FrozenEncoder)(network.encoder), architecture)
    if "linear" in architecture.members:
        features = ClassicalFeatures(spec, architecture.config.regions, architecture.blocks)
        linear = LinearModel(features, architecture)
    return Ensemble(network, probe, linear)


def build_model(architecture: Architecture, unit_sets: Sequence[UnitSet], seed: int = 0) -> Model:
    """Builds a model, and imports the classes that its architecture names. torch's generator stays as it was.

    A pretrained model that names no objective is its encoder alone.
    """
    specs = architecture.specs(unit_sets)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if architecture.model != "pretrained":
            return _ensemble(architecture, specs[0])
        encoder = encoder_class(architecture.config)(architecture.config, specs)
        if architecture.objective is None:
            return Objective(encoder)
        objective = _variant(architecture, architecture.objective, objective_class(architecture.objective))
        return objective(encoder, objective.read_options(architecture.options))
