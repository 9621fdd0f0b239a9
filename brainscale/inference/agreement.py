"""Whether samples were made as a model's training samples were, by the spec's `MODEL_KEYS`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from brainscale.config.spec import MODEL_KEYS, graphs_over, only_keys
from brainscale.features.windows import to_points
from brainscale.inference.model_folder import Trained
from brainscale.shards.cohorts import FORM_KEYS

_DURATIONS = ("windows.length", "windows.stride", "windows.delay")
# An encoder embeds any stretch of a recording. Only a head has learnt where its windows lie.
_PLACING = (*_DURATIONS, "windows.at")
# A study that needs none of these removed says so with an empty list.
_NUISANCES = ("clean.confounds", "clean.notch")

Settings = dict[str, Any]  # by dotted key


def _settings(spec: Mapping[str, Any], keys: tuple[str, ...] = MODEL_KEYS) -> Settings:
    sections = only_keys(spec, [key for key in keys if not key.startswith("units.")])
    found = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    if "windows.stride" in found:
        found["windows.stride"] = found["windows.stride"] or found["windows.length"]
    return found


def _trained_settings(model: Trained) -> list[Settings]:
    """Lists the settings of each store that the model was trained on, as far as it has recorded them."""
    spec = model.config["spec"]
    form = _settings(spec, FORM_KEYS)
    if "amplitude" in model.config:  # an estimator fitted it on arrays, which do not say how they were made
        reads_graphs = model.architecture.config.reads_graphs
        return [_settings(spec, ("windows.per_sample", *["graph.neighbours"] * reads_graphs))]
    if "model" not in model.config["settings"]:  # an estimator of an earlier release
        return [form]
    # Earlier releases kept only the windows' length of the further stores.
    lengths = [form | {"windows.length": length} for length in spec["lengths"][1:]]
    return [_settings(spec), *(map(_settings, spec["others"]) if "others" in spec else lengths)]


def _points(duration: int | str | None, seconds: float) -> int | str | None:
    is_in_seconds = isinstance(duration, str) and not np.isnan(seconds)
    return to_points(float(str(duration)[:-1]), seconds) if is_in_seconds else duration


def _agrees(key: str, trained: Any, given: Any, seconds: np.ndarray) -> bool:
    if key in _DURATIONS:
        return all(_points(trained, each) == _points(given, each) for each in np.unique(seconds))
    if key in _NUISANCES:
        if not trained or given == []:
            return True
        # The mains have another frequency in another country.
        return bool(given) if key == "clean.notch" else set(trained) == set(given or ())
    return bool(trained == given)


def _without_effect(model: Trained, trained: Settings, has_events: bool, embeds: bool) -> set[str]:
    """Finds the keys that may differ for this model and these samples."""
    keys = {"clean.resample"}  # the rates themselves are compared
    if embeds:
        keys.update(_PLACING)
    if trained.get("windows.length") is None:  # there the samples' own lengths decide
        keys.add("windows.length")
    if trained["windows.per_sample"] == 1:
        keys.add("windows.stride")
    if not has_events:  # a delay then only skips a recording's start
        keys.add("windows.delay")
    if not model.architecture.config.reads_graphs:
        keys.add("graph.over")
    return keys


def disagreements(
    model: Trained, spec: Mapping[str, Any], seconds: np.ndarray, has_events: bool, embeds: bool
) -> list[str]:
    """Compares a spec with that of the model's most similar training store.

    Parameters
    ----------
    model : Trained
    spec : dict
        The spec, as JSON, that made the samples.
    seconds : ndarray
        The samples' repetition times, by which `5s` may equal 2 time points.
    has_events : bool
        Whether events place or label the samples.
    embeds : bool
        Whether the model only embeds them.

    Returns
    -------
    list of str
        A line for each key that differs, such as "windows.delay: 2 -> 0".
    """
    given = _settings(spec)
    default_over = graphs_over(None, len(model.units.table))

    def changes(trained: Settings) -> list[str]:
        free, lines = _without_effect(model, trained, has_events, embeds), []
        for key, value in trained.items():
            own = given.get(key)
            if key == "graph.over":
                value, own = value or default_over, own or default_over
            if key not in free and not _agrees(key, value, own, seconds):
                remark = " (set it to [] if these recordings are free of that)" * (key in _NUISANCES)
                lines.append(f"{key}: {value} -> {own}{remark}")
        return lines

    return min(map(changes, _trained_settings(model)), key=len)
