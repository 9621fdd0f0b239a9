"""A model folder's config.json."""

import io
import os
import posixpath
import re
from collections.abc import Callable
from typing import Any, NotRequired

import numpy as np
import pandas as pd
from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict  # pydantic needs it before Python 3.12

from brainscale.config.spec import BORROWED_KEYS, TIMING_KEYS, only_keys
from brainscale.data.cohorts import RATE_TOLERANCE
from brainscale.data.store import Store
from brainscale.data.units import match_units
from brainscale.errors import DamagedError, UserError
from brainscale.migrations.model_folders import upgraded_config
from brainscale.runtime import storage

# The keys of a model's config.json, and their types.

# A section of a spec or a job, as JSON. It is read through its own class, which fills in later keys.
Section = dict[str, Any]


class Expectations(TypedDict):
    """How the training samples were made."""

    modality: str
    family: str
    space: str | None
    source: Section
    clean: Section
    windows: Section
    graph: Section
    float16: bool
    lengths: list[int | str | None]  # `windows.length` of each store
    others: NotRequired[list[dict[str, Section]]]  # `clean`, `windows` and `graph` of the further stores
    units: list[str]  # the keys of the spec's `units` that were set
    unit_table: NotRequired[str]


class StoredArchitecture(TypedDict):
    """What is read of an `Architecture` without building it."""

    model: str
    shape: Section
    config: Section
    mode: str
    has_encoder: bool
    fst: Section | None
    outputs: int
    objective: str | None
    task: str | None
    members: dict[str, float]
    joint_readouts: list[str]


class Config(TypedDict):
    format: str
    format_version: int
    architecture: StoredArchitecture
    checksums: dict[str, str]  # by file
    spec: Expectations
    other_modalities: list[str]  # of the further sets of units
    repetition_time: list[float] | None  # the shortest and the longest that it saw
    settings: dict[str, Any]  # of its job
    seen: dict[str, Any]  # for `Provenance`
    saved: NotRequired[bool]  # by `save_model`
    # Only a head has the rest.
    amplitude: NotRequired[float]  # of the arrays that an estimator fitted it on, whose cleaning is unknown
    classes: NotRequired[list[str] | None]
    positive: NotRequired[int | None]
    level: NotRequired[str]
    names: NotRequired[list[str]]  # of the outputs of a user's task
    unlabelled: NotRequired[int]
    selected_by: NotRequired[list[str]]  # the columns of its `where`
    where: NotRequired[dict[str, list[str]]]  # the conditions that identify nobody
    inherited: NotRequired[dict[str, dict[str, Any]]]
    scores: NotRequired[dict[str, Any] | None]


_CONFIG = TypeAdapter(Config)


def checked(values: Any, url: str) -> Config:
    """The same values, with any keys that are not listed here."""
    try:
        _CONFIG.validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise DamagedError(f"{url} is damaged at {key}: {first['msg']}. Copy the model again.") from error
    return values


# A model folder's config.json, which is written last and can be read without torch.

FORMAT, FORMAT_VERSION = "brainscale-model", 3
_BASELINE = "baseline.npz"

# Weights that belong to units are of no use unless this share of the new units has a match.
_LEAST_MATCHED = 0.25


def read_config(url: str) -> Config | None:
    """None where there is no complete model."""
    url = storage.join(url, "config.json")
    try:
        config = storage.read_json(url)
    except FileNotFoundError:
        return None
    storage.check_format(config, url, FORMAT, FORMAT_VERSION, oldest=1)
    return checked(config if config["format_version"] == FORMAT_VERSION else upgraded_config(config), url)


def require_config(url: str) -> Config:
    if (config := read_config(url)) is None:
        remedy = "Name a folder such as RUN/finetune/NAME/model"
        if url.startswith("hf://"):
            remedy = "Check hf://OWNER/NAME and, if it is private, run `hf auth login`"
        raise UserError(f"There is no model at {url}. {remedy}.")
    return config


def read_units(url: str, config: Config) -> list[pd.DataFrame]:
    """The table of each kind of input that the model was trained on."""
    others = (f"units-{number + 1}.parquet" for number in range(len(config["other_modalities"])))
    return [
        pd.read_parquet(io.BytesIO(storage.read_checked(storage.join(url, name), config["checksums"][name])))
        for name in ["units.parquet", *others]
    ]


def _private_url(url: str) -> str:
    folder = url if "://" in url else os.path.realpath(url)
    return storage.join(posixpath.dirname(folder.rstrip("/")), "private.json")


def write_private(url: str, weights_checksum: str, values: dict[str, Any]) -> None:
    """Keeps what could identify a participant in the stage's folder, outside the model that users share."""
    storage.write_json(_private_url(url), {"model": weights_checksum} | values)


def read_private(url: str, config: Config) -> dict[str, Any] | None:
    """None for a model that does not lie in the run which trained it."""
    try:
        private = storage.read_json(_private_url(url))
    except (FileNotFoundError, UserError, DamagedError):  # the folder above may be anyone's
        return None
    is_its_own = (
        isinstance(private, dict) and private.get("model") == config["checksums"]["model.safetensors"]
    )
    return private if is_its_own else None


def shared_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Without digests of the split, the labels or a head's filter. A few ids can be guessed from one."""
    shared: dict[str, Any] = {key: settings[key] for key in ("seed", "model", "pretrain") if key in settings}
    if "finetune" in settings:
        shared["finetune"] = {name: head | {"where": None} for name, head in settings["finetune"].items()}
    return shared


def trained_settings(url: str, config: Config) -> dict[str, Any]:
    """All that a run compares on a resume."""
    return (read_private(url, config) or config)["settings"]


def record_scores(url: str, scores: dict[str, Any], baseline: Callable[[], bytes] | None = None) -> None:
    """Keeps the main figures of a head's scores.json with its model for its card, and the fitted `baseline`
    for `evaluate`."""
    config = require_config(url)
    main = {key: scores[key] for key in ("level", "n", "test", "interval")}
    main["members"] = {
        name: {key: each[key] for key in ("weight", "test")} for name, each in scores["members"].items()
    }
    if "baseline" in scores:
        main["baseline"] = {key: scores["baseline"][key] for key in ("name", "test")}
    if config["format_version"] == FORMAT_VERSION:
        if baseline:
            storage.write(storage.join(url, _BASELINE), data := baseline())
            main["baseline"]["checksum"] = storage.checksum(data)
        storage.write_json(storage.join(url, "config.json"), config | {"scores": main})


def read_baseline(url: str, config: Config) -> tuple[str, bytes] | None:
    """Gives the name and the file of the baseline that the head was scored against, if the folder has it."""
    about = (config.get("scores") or {}).get("baseline", {})
    if "checksum" not in about:
        return None
    return about["name"], storage.read_checked(storage.join(url, _BASELINE), about["checksum"])


def _without_ids(value: Any) -> Any:
    return re.sub(r"sub-[A-Za-z0-9]++(?!\{)\*?", "sub-*", value) if isinstance(value, str) else value


def expectations(stores: list[Store]) -> Expectations:
    """Records how the stores' samples were made, without the paths and filters, which can name people."""
    store, spec = stores[0], stores[0].spec
    source = only_keys(spec, BORROWED_KEYS + TIMING_KEYS)["source"]
    return {
        "modality": store.modality,
        "family": store.manifest["family"],
        "space": store.manifest["space"],
        "clean": spec["clean"],
        "windows": spec["windows"],
        "graph": spec["graph"],
        "float16": spec["float16"],
        "source": {key: _without_ids(value) for key, value in source.items()},
        "lengths": [each.spec["windows"]["length"] for each in stores],
        "others": [only_keys(each.spec, ("clean", "windows", "graph")) for each in stores[1:]],
        "units": [key for key in ("mask", "atlas", "table") if spec["units"][key]],
        "unit_table": _without_ids(posixpath.basename(spec["units"]["table"] or "")),
    }


def rate_range(seconds: np.ndarray, before: list[float] | None = None) -> list[float] | None:
    """The shortest and longest time point in seconds, or None where none is known."""
    known = np.r_[seconds[~np.isnan(seconds)], before or []]
    return [float(known.min()), float(known.max())] if len(known) else None


def check_modality(config: Config, url: str, modality: str) -> None:
    if modality != config["spec"]["modality"]:
        raise UserError(
            f"The model at {url} is for {config['spec']['modality']}, and these recordings are {modality}. "
            "Use a model of their modality."
        )


def check_units_match(url: str, trained: list[pd.DataFrame], units: pd.DataFrame, by_position: bool) -> None:
    """`trained` are the model's sets of units. `by_position` is for an encoder that takes any units.

    Such an encoder still needs something to go by: a name that it knows, or a position.
    """
    usable = np.any([match_units(table, units)[0] >= 0 for table in trained], 0)
    if by_position and any(table.x.notna().any() for table in trained):
        usable |= units.x.notna().to_numpy()
    if usable.mean() < _LEAST_MATCHED:
        raise UserError(
            f"Only {usable.sum()} of these {len(units)} units match one of the model at {url}, by name or by "
            "position, so what it has learnt of its units would be lost. Give the units its names, or x, y "
            "and z, in units.table, or train from scratch."
        )


def _spelled(config: Config, seconds: float) -> str:
    return f"{seconds:g}s" if config["spec"]["modality"] == "fmri" else f"{1 / seconds:g} Hz"


def spelled_rates(config: Config) -> str:
    """The range that the model saw: in seconds for fMRI, and else in Hz."""
    ends = sorted(set(config["repetition_time"] or ()), reverse=config["spec"]["modality"] != "fmri")
    return " to ".join(dict.fromkeys(_spelled(config, seconds) for seconds in ends))


def check_rates(
    config: Config, url: str, paths: list[str], seconds: np.ndarray, any_rate: bool = False
) -> None:
    """Refuses recordings whose rate is unknown or, unless the model takes `any_rate`, not one that it saw."""
    if config["repetition_time"] is None:
        return
    low, high = config["repetition_time"]
    saw = spelled_rates(config)
    for path, own in zip(paths, seconds, strict=True):
        if np.isnan(own):
            raise UserError(
                f"{path} has no repetition time, and the model at {url} saw {saw}. "
                "Set source.repetition_time."
            )
        if not any_rate and not low / RATE_TOLERANCE <= own <= high * RATE_TOLERANCE:
            nearest = _spelled(config, min(max(own, low), high)).removesuffix(" Hz")
            raise UserError(
                f"{path} is sampled at {_spelled(config, own)}, and the model at {url} saw {saw}. "
                f"Set clean.resample={nearest}."
            )
