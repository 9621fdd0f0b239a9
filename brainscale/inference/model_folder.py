"""Loading and saving model folders."""

import io
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
import safetensors
import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn
from torch.utils.data import Subset

from brainscale.config.job import Finetune
from brainscale.data.cohorts import Cohorts
from brainscale.data.store import Store
from brainscale.data.units import UnitSet
from brainscale.errors import UserError
from brainscale.evaluation.targets import Target
from brainscale.evaluation.tasks import TASKS, Task, task_class
from brainscale.inference import provenance
from brainscale.inference.card import model_card
from brainscale.inference.dataset import Dataset
from brainscale.inference.model_config import (
    FORMAT,
    FORMAT_VERSION,
    Config,
    Expectations,
    expectations,
    read_config,
    require_config,
    shared_settings,
    write_private,
)
from brainscale.inference.provenance import Provenance
from brainscale.migrations.model_folders import earlier_names, member_weights, stored_blocks
from brainscale.models.architecture import NETWORK, Architecture
from brainscale.models.building import Model, build_model
from brainscale.models.encoder import ENCODERS
from brainscale.models.ensemble import Ensemble
from brainscale.models.heads import Head
from brainscale.models.objective import OBJECTIVES
from brainscale.recordings.formats import Units
from brainscale.runtime import storage

# A trained model on disk: its weights, architecture, and the units and spec that it expects.

_WEIGHTS = "model.safetensors"
_ARCHITECTURE = TypeAdapter(Architecture)
# Whether a user's classes may be imported, or the import paths that may.
Allowed = bool | Collection[str]


@dataclass(frozen=True)
class Description:
    """All of a model folder but its weights. A loaded model carries one, so that it can be saved again."""

    architecture: Architecture
    units: Units
    other_units: Sequence[UnitSet]  # these go with `architecture.other_shapes`
    seen: Provenance
    config: Mapping[str, Any]  # the other keys of config.json

    @property
    def unit_sets(self) -> list[UnitSet]:
        return [UnitSet(self.units.table, self.units.modality), *self.other_units]


def write_model(url: str, description: Description, weights: bytes) -> None:
    storage.write(storage.join(url, _WEIGHTS), weights)
    _write_description(url, description, storage.checksum(weights))


def _write_description(url: str, description: Description, weights_checksum: str) -> None:
    files = {
        "units.parquet": description.units.table.to_parquet(index=False),
        "lookup.npz": description.units.lookup_bytes(),
    }
    for number, units in enumerate(description.other_units, 1):
        files[f"units-{number}.parquet"] = units.table.to_parquet(index=False)
    for name, data in files.items():
        storage.write(storage.join(url, name), data)
    checksums = {name: storage.checksum(data) for name, data in files.items()}
    config = dict(description.config) | {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "architecture": _ARCHITECTURE.dump_python(description.architecture, mode="json"),
        "checksums": {_WEIGHTS: weights_checksum} | checksums,
        "other_modalities": [units.modality for units in description.other_units],
        "settings": shared_settings(description.config["settings"]),
        "seen": description.seen.shared(),
    }
    card = model_card(cast(Config, config), description.units.table)
    storage.write(storage.join(url, "README.md"), card)
    storage.write_json(storage.join(url, "config.json"), config)


def _units(table: bytes, lookup: bytes, spec: Expectations) -> Units:
    arrays = dict(np.load(io.BytesIO(lookup), allow_pickle=False))
    return Units(pd.read_parquet(io.BytesIO(table)), spec["modality"], arrays, spec["space"])


def export_model(
    url: str,
    architecture: Architecture,
    weights_checksum: str,
    stores: list[Store],
    about: dict[str, Any],
    other_units: Sequence[UnitSet] = (),
) -> None:
    """Completes a stage's model, whose weights are written. `stores` hold the first kind of input."""
    spec, seen = expectations(stores), about["seen"]
    units = _units(stores[0].table_bytes("units"), stores[0].table_bytes("lookup"), spec)
    root = stores[0].spec["source"]["root"]
    write_private(
        url, weights_checksum, {"people": seen.people(), "settings": about["settings"], "root": root}
    )
    description = Description(architecture, units, other_units, seen, about | {"spec": spec})
    _write_description(url, description, weights_checksum)


def _may_import(name: str, allow_code: Allowed) -> bool:
    if name in ENCODERS or name in OBJECTIVES or name in TASKS:
        return True
    return allow_code if isinstance(allow_code, bool) else name in allow_code


def _require_allowed(url: str, name: str, allow_code: Allowed) -> None:
    if not _may_import(name, allow_code):
        raise UserError(
            f"{url} needs the class {name}, and importing it would run its code. If you trust that code, "
            "pass --allow-code, or allow_code=True in Python."
        )


def _with_weights(url: str, config: Config, architecture: Architecture, unit_sets: list[UnitSet]) -> Model:
    """Builds the model and reads its tensors one at a time, so that loading takes no second copy."""
    with (
        storage.checked_copy(storage.join(url, _WEIGHTS), config["checksums"][_WEIGHTS]) as path,
        safetensors.safe_open(path, "pt", backend="pread") as file,
    ):
        stored = set(file.keys())
        if config["format_version"] < FORMAT_VERSION:
            members = member_weights(stored, file.get_tensor)
            architecture = replace(architecture, members=members, blocks=stored_blocks(stored))
        module = build_model(architecture, unit_sets)
        state = {}
        for name, own in module.state_dict().items():
            if found := next((each for each in earlier_names(name) if each in stored), None):
                value = file.get_tensor(found)
                state[name] = own.copy_(value) if own.shape == value.shape else value
    module.load_state_dict(state)  # which checks the names and shapes, and runs the modules' hooks
    return module


@dataclass(frozen=True)
class Trained:
    url: str
    config: Config
    architecture: Architecture
    units: Units
    module: Model
    allow_code: Allowed = False
    other_units: Sequence[UnitSet] = ()
    member: str | None = None  # the one that answers in place of the ensemble

    @property
    def seen(self) -> Provenance:
        return Provenance.of(self.url, self.config)

    @property
    def unit_set(self) -> UnitSet:
        return UnitSet(self.units.table, self.units.modality)

    @property
    def takes_any_units(self) -> bool:
        return self.module.encoder is not None and self.module.encoder.takes_any_units

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    def require_head(self) -> Ensemble:
        if not isinstance(self.module, Ensemble):
            raise UserError(
                f"{self.url} is a pretrained encoder, which predicts nothing. Name RUN/finetune/NAME/model, "
                "or use `brainscale embed`."
            )
        return self.module

    def task(self) -> Task:
        """A head's task, with its classes and no samples. It turns outputs into predictions and tables."""
        architecture, config = self.require_head().architecture, self.config
        assert architecture.task is not None
        _require_allowed(self.url, architecture.task, self.allow_code)
        target = Target(np.empty(0), config["classes"], config["level"], config["positive"], config["names"])
        (settings,) = config["settings"]["finetune"].values()
        head = Finetune.model_validate(settings | {"where": config.get("where", {})})
        task = task_class(architecture.task)("head", head, target)
        task.adapt(architecture)
        return task

    @property
    def label_columns(self) -> list[str]:
        """The columns that a head's target and its selection come from."""
        heads = self.config["settings"].get("finetune", {}).values()
        return [*(head["target"] or "" for head in heads), *self.config.get("selected_by", ())]

    def columns(self, scored_by: Sequence[str] | None) -> list[str] | None:
        """The labels that it needs, with those of a scoring. None is all, which a user's task may read."""
        names = [*self.label_columns, *(each.name for each in self.architecture.confounds)]
        if scored_by is None:
            return names
        return [*names, *scored_by, *self.seen.groups] if self.architecture.task in TASKS else None

    @classmethod
    def load(cls, url: str, allow_code: Allowed = False, member: str | None = None) -> "Trained":
        """A user's encoder or model needs `allow_code`. Without it, a user's objective is left out."""
        url = storage.absolute(url)
        config = require_config(url)
        architecture = _ARCHITECTURE.validate_python(config["architecture"])
        if architecture.is_external:
            _require_allowed(url, architecture.model, allow_code)
        if architecture.has_encoder:
            _require_allowed(url, architecture.config.encoder, allow_code)

        def read(name: str) -> bytes:
            return storage.read_checked(storage.join(url, name), config["checksums"][name])

        spec = config["spec"]
        units = _units(read("units.parquet"), read("lookup.npz"), spec)
        unit_sets = [UnitSet(units.table, units.modality)]
        for number, modality in enumerate(config["other_modalities"], 1):
            unit_sets.append(UnitSet(pd.read_parquet(io.BytesIO(read(f"units-{number}.parquet"))), modality))
        if architecture.objective and not _may_import(architecture.objective, allow_code):
            architecture = replace(architecture, objective=None, options={})
        module = _with_weights(url, config, architecture, unit_sets).eval()
        architecture = module.architecture if isinstance(module, Ensemble) else architecture
        trained = cls(url, config, architecture, units, module, allow_code, unit_sets[1:], member)
        if member:
            trained.require_head().unstack(member)
        return trained


def described(module: nn.Module, description: Description) -> nn.Module:
    """Gives a model, and a head's network, what `save_model` and a user need to know of it."""
    if isinstance(module, Ensemble):
        alone = replace(description.architecture, members={NETWORK: 1.0}, blocks=())
        described(module.network, replace(description, architecture=alone))
    model: Any = module
    model.description = description
    model.classes = description.config.get("classes")
    model.units = description.units.table
    return model


def load_model(url: str | os.PathLike, allow_code: bool = False) -> nn.Module:
    """The model in a folder, on the CPU and in evaluation mode. It needs neither Ray nor DeepSpeed.

    Parameters
    ----------
    url : str or path
        A model folder, such as `RUN/pretrain/model` or `RUN/finetune/NAME/model`.
    allow_code : bool
        Imports the model, encoder, objective or task that the folder names, which runs its code.

    Returns
    -------
    torch.nn.Module
        It takes a `Batch`. A head gives batch × classes logits, or batch × 1 values. `embed(batch)` gives the
        brain's encoding (batch × features) and each unit's (batch × units × features). `classes` lists a
        head's classes, and `units` is the table of its units. A head answers as `predict` does, with the
        weighted sum of its members. Its `network` is the member that trains, and `weights` has each member's
        weight.

    Examples
    --------
    >>> model = brainscale.load_model("runs/haxby/finetune/category/model")
    >>> store = brainscale.open_store("stores/haxby")
    >>> model(brainscale.Batch.of([store[0], store[1]])).shape
    torch.Size([2, 8])
    """
    trained = Trained.load(str(url), allow_code)
    # A loaded model may be pickled and passed on, so it knows no more than a shared folder does.
    seen = trained.seen.without_ids()
    config = dict(trained.config) | {"seen": None, "settings": shared_settings(trained.config["settings"])}
    return described(
        trained.module, Description(trained.architecture, trained.units, trained.other_units, seen, config)
    )


# Saving a model that was changed or fitted in Python.


def _weights(model: Any, description: Description) -> dict[str, Tensor]:
    """In the types that the folder's architecture builds, which has to be the model's still."""
    wanted = build_model(description.architecture, description.unit_sets).state_dict()
    state = model.state_dict(prefix="network." if isinstance(model, Head) else "")
    for name in {**wanted, **state}:
        if name not in state or name not in wanted or state[name].shape != wanted[name].shape:
            raise UserError(
                f"The model's layers were changed, at {name}, so its folder could not be loaded again. "
                "Save its state_dict with torch, or train a head with those outputs."
            )
    return {name: state[name].to("cpu", each.dtype, copy=True).contiguous() for name, each in wanted.items()}


def _check_replaceable(url: str) -> None:
    if storage.exists(url) and storage.info(url)["type"] != "directory":
        raise UserError(f"{url} is a file. Name a new folder.")
    config = read_config(url)
    # A new repository on the Hugging Face Hub has this one file.
    if set(storage.names(url)) - {".gitattributes"} and not (config and config.get("saved")):
        raise UserError(f"{url} exists, and `save_model` did not write it. Name a new folder.")


def _with_data(seen: provenance.Provenance, data: Dataset | Subset) -> provenance.Provenance:
    items = np.arange(len(data))
    source: Any = data
    while isinstance(source, Subset):
        items = np.asarray(source.indices)[items]
        source = source.dataset
    return provenance.record(Cohorts([source.store]), None, source.indices[items], seen)


def save_model(model: Any, url: str | os.PathLike, trained_on: Dataset | Subset | None = None) -> None:
    """Writes a model folder, which `load_model`, `predict`, `explain` and a job's `init` take.

    Parameters
    ----------
    model : torch.nn.Module, Classifier or Regressor
        What `load_model` gave or its `network`, with any weights, or a fitted estimator.
    url : str or path
        A new folder or URL, or one that `save_model` wrote.
    trained_on : Dataset or a Subset of one, optional
        What you have trained it on since it was loaded. No job will then test it on those recordings.

    Examples
    --------
    >>> model = brainscale.load_model("runs/haxby/finetune/category/model")
    >>> brainscale.save_model(model, "my-model")
    """
    model = getattr(model, "model_", model)
    description = getattr(model, "description", None)
    if not isinstance(description, Description):
        raise UserError("save_model takes what `load_model` gave, or a fitted Classifier or Regressor.")
    if isinstance(model, Ensemble):  # whose weights may have been changed
        description = replace(description, architecture=model.architecture)
    url = storage.absolute(str(url))
    _check_replaceable(url)
    seen = description.seen if trained_on is None else _with_data(description.seen, trained_on)
    weights = safetensors.torch.save(_weights(model, description))
    # The scores were those of other weights.
    config = dict(description.config) | {"saved": True, "scores": None}
    write_model(url, replace(description, seen=seen, config=config), weights)
