"""Recordings named one by one or by their folder, planned as a model's own spec planned its store."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from glob import has_magic
from typing import Any

import numpy as np
import pandas as pd

from brainscale import storage
from brainscale.config.loading import escaped, resolve, validate
from brainscale.config.spec import Spec, UnitsSpec
from brainscale.errors import UserError
from brainscale.inference.model_folder import Trained
from brainscale.inference.unit_matching import units_to_read
from brainscale.recordings import bids, formats
from brainscale.recordings.catalogue import find_recordings
from brainscale.recordings.formats.common import Units
from brainscale.recordings.joins import fields_of
from brainscale.recordings.recording import find_files
from brainscale.recordings.spaces import common_space
from brainscale.recordings.tables import find_column
from brainscale.shards.plan import Plan, plan_samples, plan_store

_ROOT_MARKS = ("dataset_description.json", "participants.tsv")
# A recording lies at most in sub-X/ses-Y/func.
_DEEPEST = 3
# Stand for the model's units, which are already made, in the readers' messages.
_UNITS = {"mask": "the model's mask", "atlas": "the model's atlas", "table": "the model's table"}
_UNIT_TABLES = ("units.tsv", "units.csv")
_EXTENSION = re.compile(r"(\.(dtseries|ptseries|func))?\.\w+(\.gz)?$", re.IGNORECASE)

Named = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Reading:
    """How a model reads the recordings of one data set."""

    plan: Plan
    # The row of each of the model's units among the plan's, where a table gives the columns another order.
    rows: np.ndarray | None = None
    # The paths that name no subject. Each stands for a person, and the file's name for the subject.
    nameless: frozenset[str] = frozenset()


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


def _literal_folder(pattern: str) -> str:
    return posixpath.dirname(re.split(r"[*?\[]", pattern)[0])


def data_set_of(url: str) -> str:
    """The folder that holds all that is read for a file, a folder or a pattern."""
    is_folder = storage.exists(url) and storage.info(url)["type"] == "directory"
    return _root(url if is_folder else _literal_folder(url))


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
    folder = _literal_folder(url)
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
        found[root][path] = bids.entities(path) | (fields or {})
    return found


def _by_unit_table(root: str, named: Named, names: Sequence[str]) -> dict[str | None, Named]:
    """The files by the nearest table of units, in their folder or above it in their data set."""

    @cache
    def nearest(folder: str) -> str | None:
        for path in (posixpath.join(folder, name) for name in names):
            if storage.exists(storage.join(root, path)):
                return path
        return nearest(posixpath.dirname(folder)) if folder else None

    found: dict[str | None, Named] = defaultdict(dict)
    for path, fields in named.items():
        found[nearest(posixpath.dirname(path))][path] = fields
    return found


def _check_repetition_times(
    family: str, units: Units, dataset: bids.Dataset, spec: Spec, catalogue: pd.DataFrame
) -> None:
    """A number in the training spec may have been there to correct the files, or may not hold for these."""
    stated = spec.source.repetition_time
    for row in fields_of(catalogue, spec.source):
        with formats.blamed_on(url := dataset.url(row["path"])):
            files = find_files(dataset, spec, row, family)
            in_header = formats.reader(family).read_header(spec, files, units).seconds_per_point
            own = float(dataset.sidecar(row["path"]).get("RepetitionTime") or in_header or 0)
        if own and not math.isclose(own, float(stated or 0), rel_tol=1e-3):
            raise UserError(
                f"{url} gives a repetition time of {own:g} s, and the model's spec {stated:g} s. "
                "Say which holds, as source.repetition_time=SECONDS."
            )


def plan_for(
    model: Trained, spec: Spec, other_units: bool, named: Named | None = None, inherited_time: bool = False
) -> Reading:
    """The samples of a spec's recordings, on the model's units where they can be read on them.

    With `inherited_time`, the spec's repetition time is that of the model's training data.
    """
    dataset = bids.Dataset(storage.absolute(spec.source.root))
    spec = spec.model_copy(update={"source": spec.source.model_copy(update={"root": dataset.root})})
    nameless = frozenset(path for path, fields in (named or {}).items() if "subject" not in fields)
    if named:
        named = {
            path: {"subject": _EXTENSION.sub("", posixpath.basename(path))} | fields
            for path, fields in named.items()
        }
    try:
        selection, columns = find_recordings(dataset, spec.source, named)
    except UserError:
        if not named:
            raise
        # A new recording need not be in the table beside it.
        selection, columns = find_recordings(
            dataset, spec.source.model_copy(update={"participants": []}), named
        )
    stand_ins = validate(UnitsSpec, {key: _UNITS[key] for key in model.config["spec"]["units"]}, model.url)
    given, spec = spec, spec.model_copy(update={"units": stand_ins})
    catalogue, wanted = selection.table, model.config["spec"]["family"]
    if others := [path for path in catalogue.path if formats.family(path, spec) != wanted]:
        raise UserError(
            f"The model at {model.url} reads {model.units.modality} from "
            f"{' or '.join(formats.endings(wanted))} files, and not {others[0]}. "
            "Use a model of that modality and format."
        )
    if wanted in ("volumes", "surfaces"):
        common_space(spec, catalogue, model.units.space)
    units, rows = units_to_read(model.units, given, catalogue.iloc[0].to_dict(), wanted, other_units)
    if units is not model.units:
        spec = given
    stated = spec.source.repetition_time
    if inherited_time and isinstance(stated, float) and wanted != "sensors":
        _check_repetition_times(wanted, units, dataset, spec, catalogue)
    elif inherited_time and isinstance(stated, str) and not find_column(catalogue, stated):
        spec = spec.model_copy(update={"source": spec.source.model_copy(update={"repetition_time": None})})
    return Reading(plan_samples(spec, dataset, selection, columns, units, lambda _: None), rows, nameless)


def plan_of_spec(model: Trained, spec: Spec, other_units: bool) -> Reading:
    """With `other_units`, a spec of another format family than the model's is read on its own units."""
    if other_units:
        first = next(iter(bids.match(storage.absolute(spec.source.root), spec.source.recordings)), None)
        if first and formats.family(first, spec) != model.config["spec"]["family"]:
            return Reading(plan_store(spec))
    return plan_for(model, spec, other_units)


def plans_of_files(
    model: Trained, locations: Sequence[str], overrides: Sequence[str], other_units: bool
) -> Iterator[Reading]:
    """One for each data set that the files belong to."""
    recorded: Mapping[str, Any] = model.config["spec"]
    values = {key: recorded[key] for key in ("source", "clean", "windows", "graph", "float16")}
    values = resolve(escaped(values), overrides, "the model's spec")
    overridden = {override.partition("=")[0] for override in overrides}
    tables: list[str] = []
    if recorded["family"] == "series" and "units.table" not in overridden:
        tables = [name for name in (recorded.get("unit_table"), *_UNIT_TABLES) if name]
    for root, files in _by_root(locations, values["source"]["recordings"]).items():
        for table, named in _by_unit_table(root, files, tables).items():
            own = {"store": "none", "source": values["source"] | {"root": root}}
            if table:
                own["units"] = {"table": table}
            spec = validate(Spec, values | own, "the model's spec")
            yield plan_for(model, spec, other_units, named, "source.repetition_time" not in overridden)
