"""Distributed pretraining and fine-tuning of Mamba models on voxel-level brain data.

- Data: `open_store`, `Dataset`, `Batch`, `UnitSet`
- Models: `load_model`, `save_model`, `Mamba`
- scikit-learn estimators on arrays: `Embedder`, `Imputer`, `Classifier`, `Regressor`
- The commands as functions: `shard`, `run`, `predict`, `evaluate`, `explain`, `export`
- Classes of your own: `Encoder`, `Encoding`, `InputSpec`, `Objective`, `Task`, `Target`, `Options`
- A mistake in the input raises `UserError`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from brainscale.commands import evaluate, explain, export, predict, run, shard
    from brainscale.config.plugins import Options
    from brainscale.data.store import open_store
    from brainscale.data.units import UnitSet
    from brainscale.errors import UserError
    from brainscale.evaluation.targets import Target
    from brainscale.evaluation.tasks import Task
    from brainscale.inference.dataset import Dataset
    from brainscale.inference.estimators import Embedder, Imputer
    from brainscale.inference.model_folder import load_model, save_model
    from brainscale.models.architecture import InputSpec
    from brainscale.models.encoder import Encoder, Encoding
    from brainscale.models.inputs import Batch
    from brainscale.models.mamba import Mamba
    from brainscale.models.objective import Objective
    from brainscale.training.estimators import Classifier, Regressor

__all__ = [
    "Batch",
    "Classifier",
    "Dataset",
    "Embedder",
    "Encoder",
    "Encoding",
    "Imputer",
    "InputSpec",
    "Mamba",
    "Objective",
    "Options",
    "Regressor",
    "Target",
    "Task",
    "UnitSet",
    "UserError",
    "evaluate",
    "explain",
    "export",
    "load_model",
    "open_store",
    "predict",
    "run",
    "save_model",
    "shard",
]

# Imported on first use, so that the command line and sharding tasks start without torch.
_MODULES = {
    "Batch": "models.inputs",
    "Classifier": "training.estimators",
    "Dataset": "inference.dataset",
    "Embedder": "inference.estimators",
    "Encoder": "models.encoder",
    "Encoding": "models.encoder",
    "Imputer": "inference.estimators",
    "InputSpec": "models.architecture",
    "Mamba": "models.mamba",
    "Objective": "models.objective",
    "Options": "config.plugins",
    "Regressor": "training.estimators",
    "Target": "evaluation.targets",
    "Task": "evaluation.tasks",
    "UnitSet": "data.units",
    "UserError": "errors",
    "evaluate": "commands",
    "explain": "commands",
    "export": "commands",
    "load_model": "inference.model_folder",
    "open_store": "data.store",
    "predict": "commands",
    "run": "commands",
    "save_model": "inference.model_folder",
    "shard": "commands",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'brainscale' has no attribute {name!r}")
    return getattr(import_module(f"brainscale.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
