"""Recordings named one by one or by their folder, planned as a model's own spec planned its store."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from glob import has_magic
from typing import Any

import pandas as pd

from brainscale import storage
from brainscale.config.loading import escaped, resolve, validate
from brainscale.config.spec import Spec, UnitsSpec
from brainscale.errors import UserError
from brainscale.features.components import same_units
from brainscale.inference.model_folder import Trained
from brainscale.recordings import bids, formats
from brainscale.recordings.catalogue import find_recordings
from brainscale.recordings.recording import find_files
from brainscale.recordings.spaces import common_space
from brainscale.recordings.tables import find_column
from brainscale.shards.plan import Plan, plan_samples

_ROOT_MARKS = ("dataset_description.json", "participants.tsv")
# A recording lies at most in sub-X/ses-Y/func.
_DEEPEST = 3
# Stand for the model's units, which are already made, in the readers' messages.
_UNITS = {"mask": "the model's mask", "atlas": "the model's atlas", "table": "the model's table"}

Named = dict[str, dict[str, str]]


def _root(folder: str) -> str:
    """The data set that a folder belongs to, whose sidecars and tables apply."""
    above = folder
    for _ in range(_DEEPEST + 1):
        if any(storage.exists(storage.join(above, mark)) for mark in _ROOT_MARKS):
            return above
        if re.fullmatch(r"/*|\w+://[^/]*", above):
            break
        above = posixpath.dirname(above)
    return re.sub(r"/sub-[^/]+(/ses-[^/]+)?/\w+$", "", folder)


def _files(url: str, pattern: str) -> list[str]:
    if storage.exists(url):
        if storage.info(url)["type"] != "directory":
            return [url]
        folder, found = url, bids.match(url, pattern) or bids.match(url, f"**/{posixpath.basename(pattern)}")
        if not found:
            raise UserError(
                f"{url} holds no file like {posixpath.basename(pattern)}. Name the files, or a spec."
            )
        return [storage.join(folder, path) for path in found]
    folder = posixpath.dirname(re.split(r"[*?\[]", url)[0])
    if not has_magic(url) or not (paths := storage.glob(folder, url[len(folder) + 1 :])):
        raise UserError(f"{url} does not exist. Check the path.")
    return [storage.join(folder, path) for path in paths]


def _by_root(locations: Sequence[str], pattern: str) -> dict[str, Named]:
    roots: dict[str, str] = {}
    found: dict[str, Named] = defaultdict(dict)
    for url in (url for location in locations for url in _files(storage.absolute(location), pattern)):
        folder, name = posixpath.split(url)
        tails = (url[slash.end() :] for slash in reversed(list(re.finditer("/", url))))
        # Laid out as the model's own data, a file's folders can hold its subject.
        path = next((tail for tail in tails if "/" in tail and bids.placeholders(pattern, tail)), None)
        if path:
            root, fields = url.removesuffix(f"/{path}"), bids.placeholders(pattern, path)
        else:
            root = roots[folder] = roots.get(folder) or _root(folder)
            path, fields = url[len(root) :].lstrip("/"), bids.placeholders(posixpath.basename(pattern), name)
        # A file that names no subject stands for itself.
        found[root][path] = {"subject": re.sub(r"\.[^/]*$", "", path)} | bids.entities(path) | (fields or {})
    return found


def _check_repetition_times(
    model: Trained, dataset: bids.Dataset, spec: Spec, catalogue: pd.DataFrame
) -> None:
    """A number in the training spec may have been there to correct the files, or may not hold for these."""
    family, stated = model.config["spec"]["family"], spec.source.repetition_time
    for row in catalogue.to_dict("records"):
        with formats.blamed_on(url := dataset.url(row["path"])):
            files = find_files(dataset, spec, row, family)
            in_header = formats.reader(family).read_header(spec, files, model.units).seconds_per_point
            own = float(dataset.sidecar(row["path"]).get("RepetitionTime") or in_header or 0)
        if own and not math.isclose(own, float(stated or 0), rel_tol=1e-3):
            raise UserError(
                f"{url} gives a repetition time of {own:g} s, and the model's spec {stated:g} s. "
                "Say which holds, as source.repetition_time=SECONDS."
            )


def _check_columns(model: Trained, dataset: bids.Dataset, spec: Spec, row: dict[str, Any]) -> None:
    """Time series without a header are read by position, so a spec's own table must be the model's."""
    theirs = formats.reader("series").define_units(spec, find_files(dataset, spec, row, "series"))
    if not same_units(model.units.table, theirs.table):
        raise UserError(
            f"units.table: {spec.units.table} does not list the model's units in the model's order. "
            "Use time series of the same parcels."
        )


def plan_for(model: Trained, spec: Spec, named: Named | None = None, inherited_time: bool = False) -> Plan:
    """The samples of a spec's recordings, on the model's units. With `inherited_time`, the spec's repetition
    time is that of the model's training data."""
    dataset = bids.Dataset(storage.absolute(spec.source.root))
    try:
        selection, columns = find_recordings(dataset, spec.source, named)
    except UserError:
        if not named:
            raise
        # A new recording need not be in the table beside it.
        selection, columns = find_recordings(
            dataset, spec.source.model_copy(update={"participants": []}), named
        )
    units = validate(UnitsSpec, {key: _UNITS[key] for key in model.config["spec"]["units"]}, model.url)
    given, spec = spec, spec.model_copy(update={"units": units})
    catalogue, wanted = selection.table, model.config["spec"]["family"]
    if others := [path for path in catalogue.path if formats.family(path, spec) != wanted]:
        raise UserError(
            f"The model at {model.url} reads {model.units.modality} from "
            f"{' or '.join(formats.endings(wanted))} files, and not {others[0]}. "
            "Use a model of that modality and format."
        )
    if wanted in ("volumes", "surfaces"):
        common_space(spec, catalogue, model.units.space)
    elif wanted == "series" and given.units.table:
        _check_columns(model, dataset, given, catalogue.iloc[0].to_dict())
    stated = spec.source.repetition_time
    if inherited_time and isinstance(stated, float) and wanted != "sensors":
        _check_repetition_times(model, dataset, spec, catalogue)
    elif inherited_time and isinstance(stated, str) and not find_column(catalogue, stated):
        spec = spec.model_copy(update={"source": spec.source.model_copy(update={"repetition_time": None})})
    return plan_samples(spec, dataset, selection, columns, model.units, lambda _: None)


def plans_of_files(model: Trained, locations: Sequence[str], overrides: Sequence[str]) -> Iterator[Plan]:
    """A plan for each data set that the files belong to."""
    recorded = model.config["spec"]
    values = {key: recorded[key] for key in ("source", "clean", "windows", "graph", "float16")}
    values = resolve(escaped(values), overrides, "the model's spec")
    inherited = not any(override.startswith("source.repetition_time=") for override in overrides)
    for root, named in _by_root(locations, values["source"]["recordings"]).items():
        spec = validate(
            Spec, values | {"store": "none", "source": values["source"] | {"root": root}}, "the model's spec"
        )
        yield plan_for(model, spec, named, inherited)
