"""A trained model on disk: its weights, architecture, and the units and spec that it expects."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from brainscale import storage
from brainscale.errors import UserError
from brainscale.inference.model_config import FORMAT, FORMAT_VERSION, Config, expectations, require_config
from brainscale.models.anatomy import Anatomy
from brainscale.models.architecture import Architecture
from brainscale.models.brainmamba import BrainMamba
from brainscale.models.heads import Head, build
from brainscale.recordings.formats.common import Units
from brainscale.shards.store import Store

_ARCHITECTURE = TypeAdapter(Architecture)
_ANATOMY = "frontend.anatomy."


def save_model(
    url: str,
    architecture: Architecture,
    weights: dict[str, Tensor],
    stores: list[Store],
    about: dict[str, Any],
) -> None:
    files = {
        "model.safetensors": safetensors.torch.save(weights),
        "units.parquet": stores[0].table_bytes("units"),
        "lookup.npz": stores[0].table_bytes("lookup"),
    }
    for name, data in files.items():
        storage.write(storage.join(url, name), data)
    config = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "architecture": _ARCHITECTURE.dump_python(architecture, mode="json"),
        "checksums": {name: storage.checksum(data) for name, data in files.items()},
        "spec": expectations(stores),
    }
    storage.write_json(storage.join(url, "config.json"), config | about)


@dataclass(frozen=True)
class Trained:
    url: str
    config: Config
    architecture: Architecture
    units: Units
    module: BrainMamba | Head

    @property
    def device(self) -> torch.device:
        return self.module.frontend.anatomy.system.device

    def require_head(self) -> Head:
        if not isinstance(self.module, Head):
            raise UserError(
                f"{self.url} is a pretrained encoder, which predicts nothing. Name RUN/finetune/NAME/model, "
                "or use `brainscale embed`."
            )
        return self.module

    @classmethod
    def load(cls, url: str) -> "Trained":
        config = require_config(url := storage.absolute(url))
        weights, table, lookup = (
            storage.read_checked(storage.join(url, name), config["checksums"][name])
            for name in ("model.safetensors", "units.parquet", "lookup.npz")
        )
        state, spec = safetensors.torch.load(weights), config["spec"]
        architecture = _ARCHITECTURE.validate_python(config["architecture"])
        anatomy = Anatomy(**{name.removeprefix(_ANATOMY): state[name] for name in state if _ANATOMY in name})
        with torch.random.fork_rng(devices=[]):
            module = build(architecture, anatomy)
        module.load_state_dict(state)
        arrays = dict(np.load(io.BytesIO(lookup), allow_pickle=False))
        units = Units(pd.read_parquet(io.BytesIO(table)), spec["modality"], arrays, spec["space"])
        return cls(url, config, architecture, units, module.eval())


def load_model(url: Any) -> nn.Module:
    """The model in a folder, on the CPU. It takes a `brainscale.Batch`, and has `classes` and `units`."""
    trained = Trained.load(str(url))
    model: Any = trained.module
    model.classes, model.units = trained.config.get("classes"), trained.units.table
    return model
