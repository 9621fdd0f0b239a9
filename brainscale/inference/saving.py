"""Saving a model that was changed or fitted in Python."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor
from torch.utils.data import Subset

from brainscale import storage
from brainscale.errors import UserError
from brainscale.inference import membership
from brainscale.inference.model_config import read_config
from brainscale.inference.model_folder import Description, write_model
from brainscale.models.building import build_model
from brainscale.models.ensemble import Ensemble
from brainscale.models.heads import Head
from brainscale.shards.cohorts import Cohorts
from brainscale.shards.dataset import Dataset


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
    if storage.names(url) and not (config and config.get("saved")):
        raise UserError(f"{url} exists, and `save_model` did not write it. Name a new folder.")


def _with_data(seen: membership.Seen, data: Dataset | Subset) -> membership.Seen:
    items = np.arange(len(data))
    source: Any = data
    while isinstance(source, Subset):
        items = np.asarray(source.indices)[items]
        source = source.dataset
    return membership.record(Cohorts([source.store]), None, source.indices[items], seen)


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
