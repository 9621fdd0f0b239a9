"""A trained model on disk: its weights, architecture, and the units and spec that it expects."""

import io
from typing import Any

import pandas as pd
import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from brainscale import storage
from brainscale.errors import UserError
from brainscale.inference.model_config import FORMAT, FORMAT_VERSION, read_config
from brainscale.models.heads import Architecture
from brainscale.models.inputs import Anatomy

_ARCHITECTURE = TypeAdapter(Architecture)


def save_model(
    url: str,
    architecture: Architecture,
    weights: dict[str, Tensor],
    units: pd.DataFrame,
    about: dict[str, Any],
) -> None:
    files = {
        "model.safetensors": safetensors.torch.save(weights),
        "units.parquet": units.to_parquet(index=False),
    }
    for name, data in files.items():
        storage.write(storage.join(url, name), data)
    config = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "architecture": _ARCHITECTURE.dump_python(architecture, mode="json"),
        "checksums": {name: storage.checksum(data) for name, data in files.items()},
    }
    storage.write_json(storage.join(url, "config.json"), config | about)


def load_model(url: Any) -> nn.Module:
    """The model in a folder, on the CPU. It takes a `brainscale.Batch`, and has `classes` and `units`."""
    url = storage.absolute(str(url))
    if (config := read_config(url)) is None:
        raise UserError(f"There is no model at {url}. Name a folder such as RUN/finetune/NAME/model.")
    files = {
        name: storage.read_checked(storage.join(url, name), sha) for name, sha in config["checksums"].items()
    }
    weights = safetensors.torch.load(files["model.safetensors"])
    anatomy = Anatomy(**{name.split(".")[-1]: value for name, value in weights.items() if "anatomy." in name})
    with torch.random.fork_rng(devices=[]):
        model: Any = _ARCHITECTURE.validate_python(config["architecture"]).build(anatomy)
    model.load_state_dict(weights)
    model.classes, model.units = config.get("classes"), pd.read_parquet(io.BytesIO(files["units.parquet"]))
    return model.eval()
