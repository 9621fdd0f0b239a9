"""Recordings named one by one or by their folder, planned as a model's own spec planned its store."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from glob import has_magic
from typing import Any

from brainscale import storage
from brainscale.config.loading import resolve, validate
from brainscale.config.spec import Spec
from brainscale.errors import UserError
from brainscale.inference.model_folder import Trained
from brainscale.recordings import bids, formats
from brainscale.recordings.catalogue import find_recordings
from brainscale.recordings.recording import LONGEST_REPETITION_TIME, find_files
from brainscale.recordings.spaces import common_space
from brainscale.recordings.tables import find_column
from brainscale.shards.plan import Plan, plan_samples

_ROOT_MARKS = ("dataset_description.json", "participants.tsv")
# A recording lies at most in sub-X/ses-Y/func.
_DEEPEST = 3
_SECONDS = "repetition_time_used"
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
        root = roots[folder] = roots.get(folder) or _root(folder)
        path = url[len(root) :].lstrip("/")
        fields = bids.entities(path) | (bids.placeholders(posixpath.basename(pattern), name) or {})
        found[root][path] = {"subject": name.split(".")[0]} | fields
    return found


def _declared_seconds(dataset: bids.Dataset, spec: Spec, row: dict[str, Any], model: Trained) -> Any:
    """What a recording says of its repetition time. Converters that know none write 1 into the header."""
    family = model.config["spec"]["family"]
    with formats.blamed_on(dataset.url(row["path"])):
        header = formats.reader(family).read_header(spec, find_files(dataset, spec, row, family), model.units)
    seconds = header.seconds_per_point or 1
    in_header = seconds if seconds != 1 and 0 < seconds <= LONGEST_REPETITION_TIME else None
    return dataset.sidecar(row["path"]).get("RepetitionTime") or in_header


def plan_for(model: Trained, spec: Spec, named: Named | None = None, inherited_time: bool = False) -> Plan:
    """The samples of a spec's recordings, on the model's units. With `inherited_time`, the spec's repetition
    time is that of the model's training data, and gives way to what a recording says."""
    units = validate(type(spec.units), {key: _UNITS[key] for key in model.config["spec"]["units"]}, model.url)
    spec, dataset = spec.model_copy(update={"units": units}), bids.Dataset(storage.absolute(spec.source.root))
    found = None
    with suppress(*[UserError] * bool(named)):  # a new recording need not be in the table beside it
        found = find_recordings(dataset, spec.source, named)
    selection, columns = found or find_recordings(
        dataset, spec.source.model_copy(update={"participants": []}), named
    )
    catalogue, wanted = selection.table, model.config["spec"]["family"]
    if others := [path for path in catalogue.path if formats.family(path, spec) != wanted]:
        raise UserError(
            f"The model at {model.url} reads {model.units.modality} from "
            f"{' or '.join(formats.endings(wanted))} files, and not {others[0]}. "
            "Use a model of that modality and format."
        )
    if wanted in ("volumes", "surfaces"):
        common_space(spec, catalogue, model.units.space)
    stated = spec.source.repetition_time
    if inherited_time and isinstance(stated, float) and wanted != "sensors":
        seconds = [
            _declared_seconds(dataset, spec, row, model) or stated for row in catalogue.to_dict("records")
        ]
        selection, stated = (
            selection._replace(table=catalogue.assign(**{_SECONDS: list(map(str, seconds))})),
            _SECONDS,
        )
    elif inherited_time and isinstance(stated, str) and not find_column(catalogue, stated):
        stated = None
    spec = spec.model_copy(update={"source": spec.source.model_copy(update={"repetition_time": stated})})
    return plan_samples(spec, dataset, selection, columns, model.units, lambda _: None)


def plans_of_files(model: Trained, locations: Sequence[str], overrides: Sequence[str]) -> Iterator[Plan]:
    """A plan for each data set that the files belong to."""
    recorded = model.config["spec"]
    values = {key: recorded[key] for key in ("source", "clean", "windows", "graph", "float16")}
    values = resolve(values, overrides, "the model's spec")
    inherited = not any(override.startswith("source.repetition_time=") for override in overrides)
    for root, named in _by_root(locations, values["source"]["recordings"]).items():
        spec = validate(
            Spec, values | {"store": "none", "source": values["source"] | {"root": root}}, "the model's spec"
        )
        yield plan_for(model, spec, named, inherited)
