"""Reading raw recordings for a trained model."""

import logging
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from glob import has_magic
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from brainscale.config.loading import escaped, resolve, validate
from brainscale.config.spec import BORROWED_KEYS, MODEL_KEYS, TIMING_KEYS, Source, Spec, UnitsSpec, only_keys
from brainscale.data.planning import Plan, plan_samples, plan_store
from brainscale.data.units import SAME_PLACE_MM, complete_systems
from brainscale.errors import UserError
from brainscale.inference.model_config import read_private
from brainscale.inference.model_folder import Trained
from brainscale.recordings import bids, formats, joins
from brainscale.recordings.catalogue import Selection, common_space, find_recordings
from brainscale.recordings.formats import AXES, Units
from brainscale.recordings.recording import find_files
from brainscale.recordings.tables import canonical, find_column
from brainscale.runtime import storage

log = logging.getLogger(__name__)


# Which units a model reads raw time series and sensor recordings on. Columns are matched by name.

# With fewer of the model's units than this, recordings are of another atlas or montage.
_LEAST_SHARED = 0.5


def rows_by_name(wanted: pd.DataFrame, given: pd.DataFrame) -> np.ndarray:
    """Each wanted unit's row among the given ones, or -1."""
    row_of = {name: row for row, name in enumerate(given.name.str.casefold())}
    rows = np.array([row_of.get(name, -1) for name in wanted.name.str.casefold()])
    apart = np.abs(wanted[AXES].to_numpy(float) - given[AXES].to_numpy(float)[rows]) > SAME_PLACE_MM
    # A number means another parcel in another atlas.
    rows[wanted.name.str.isdecimal().to_numpy(bool) & apart.any(1)] = -1
    return rows


def reordered(signal: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Units × time in the order of `rows`, with zeros for the missing units."""
    return np.where((rows >= 0)[:, None], signal[rows], 0)


def is_numbered(table: pd.DataFrame) -> bool:
    """As the columns of a file without names are."""
    counted = table.name.tolist() == [str(row + 1) for row in range(len(table))]
    return counted and bool(table[AXES].isna().all(axis=None))


def units_to_read(
    trained: Units, spec: Spec, first: dict[str, Any], family: str, others_allowed: bool
) -> tuple[Units, np.ndarray | None]:
    """The units to read the recordings on and, if they then need reordering, the rows of the model's units.

    `first` is a row of the catalogue. With `others_allowed`, recordings of another atlas or montage keep
    their own units.
    """
    has_table = family == "series" and bool(spec.units.table)
    if family in ("volumes", "surfaces") or not (has_table or others_allowed):
        return trained, None
    dataset = bids.Dataset(spec.source.root)
    with formats.blamed_on(dataset.url(first["path"])):
        own = formats.reader(family).define_units(spec, find_files(dataset, spec, first, family))
    unnamed = is_numbered(trained.table) or is_numbered(own.table)
    if unnamed and len(own.table) == len(trained.table):
        return (own, np.arange(len(own.table))) if has_table else (trained, None)
    rows = rows_by_name(trained.table, own.table)
    shared = int((rows >= 0).sum())
    if not unnamed and shared >= _LEAST_SHARED * len(rows):
        if not has_table:
            return trained, None
        if shared < len(rows):
            log.warning(f"{spec.units.table} lacks {len(rows) - shared} of the model's {len(rows)} units")
        return own, rows
    if not others_allowed:
        raise UserError(
            f"units.table: {spec.units.table} lists {shared} of the model's {len(rows)} units, named like "
            f"{trained.table.name.iloc[0]}. Use time series of the same parcels, or name the table "
            "that describes their columns, as units.table=FILE."
        )
    systems = complete_systems(own.table, own.table.system)
    return replace(own, table=own.table.assign(system=systems)), None


# Recordings named one by one or by their folder, planned as a model's own spec planned its store.

_TOP = r"/*|\w+://[^/]*"
# Tables that may list participants. Those of one subject, and hidden files, do not.
_TABLE = re.compile(r"(?!sub-|\.).*\.(tsv|csv|xlsx)", re.IGNORECASE)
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


@dataclass(frozen=True)
class _Place:
    """Where some of the named files lie."""

    root: str
    # The folders that the model's pattern starts with, such as Training/, and those in their place here.
    theirs: str = ""
    ours: str = ""

    def moved(self, pattern: Any) -> Any:
        """Adapts one of the model's patterns, so that it finds these files' companions."""
        is_inside = self.theirs and isinstance(pattern, str) and pattern.startswith(self.theirs)
        return self.ours + pattern.removeprefix(self.theirs) if is_inside else pattern

    @property
    def table_folders(self) -> list[str]:
        """The URLs of the folders that may hold the labels, nearest first."""
        names = self.ours.split("/")[:-1]
        folders = ["/".join([self.root, *names[:depth]]) for depth in range(len(names), -1, -1)]
        is_beside_theirs = self.theirs and not self.ours and not re.fullmatch(_TOP, self.root)
        return [*folders, posixpath.dirname(self.root)] if is_beside_theirs else folders


def _root(folder: str) -> str:
    """Finds the data set that a folder belongs to, whose sidecars and tables apply."""
    above = folder
    for _ in range(_DEEPEST + 1):
        if any(storage.exists(storage.join(above, mark)) for mark in _ROOT_MARKS):
            return above
        if re.fullmatch(_TOP, above):
            break
        above = posixpath.dirname(above)
    return re.sub(r"/sub-[^/]+(/ses-[^/]+)?(/\w+)?$", "", folder)


def _literal_folder(pattern: str) -> str:
    return posixpath.dirname(re.split(r"[*?\[]", pattern)[0])


def data_set_of(url: str) -> str:
    """The folder that holds all that is read for a file, a folder or a pattern."""
    is_folder = storage.exists(url) and storage.info(url)["type"] == "directory"
    return _root(url if is_folder else _literal_folder(url))


def _shortened(pattern: str) -> list[str]:
    """Lists a pattern, and what is left as each of its leading plain folders is taken off."""
    names = pattern.removeprefix("./").split("/")
    plain = len(list(takewhile(lambda name: not re.search(r"[*?\[{]", name), names[:-1])))
    return ["/".join(names[start:]) for start in range(plain + 1)]


def _files(url: str, pattern: str) -> list[str]:
    if storage.exists(url):
        if storage.info(url)["type"] != "directory" or formats.family_by_ending(url):  # CTF's are folders
            return [url]
        name = posixpath.basename(pattern)
        layouts = [each for each in _shortened(pattern) if "/" in each or each == pattern]
        for each in [*layouts, f"**/{name}"]:
            if found := bids.match(url, each):
                return [storage.join(url, path) for path in found]
        raise UserError(f"{url} holds no file like {name}. Name the files, or a spec.")
    folder = _literal_folder(url)
    if not has_magic(url) or not (paths := storage.glob(folder, url[len(folder) + 1 :])):
        raise UserError(f"{url} does not exist. Check the path.")
    return [storage.join(folder, path) for path in paths]


def _locate(url: str, pattern: str, within: str, root_of: Callable[[str], str]) -> tuple[_Place, Named]:
    """Finds a file's data set and fields. Laid out as the model's own data, its folders can hold its subject.

    `within` is the folder or the pattern's folder that the user named.
    """
    folder, name = posixpath.split(url)
    tails = [url[slash.end() :] for slash in reversed(list(re.finditer("/", url)))]
    whole, rest = _shortened(pattern)[0], _shortened(pattern)[-1]
    for tail in tails[1:]:
        if fields := bids.placeholders(whole, tail):
            return _Place(url.removesuffix(f"/{tail}")), {tail: bids.entities(tail) | fields}
    place, fields = _Place(root_of(folder)), bids.placeholders(posixpath.basename(whole), name)
    # The model's own files lay in Training/, say, and these lie in Validation/.
    fitting = [tail for tail in tails if rest != whole and bids.placeholders(rest, tail) is not None]
    if fitting and not bids.entities(base := url.removesuffix(fitting[0])):
        # `{subject}/*.csv` fits any file, and would make one person of all that lie in a folder.
        is_telling = re.search(r"\w", re.sub(r"\{\w+\}", "", _EXTENSION.sub("", rest)))
        if is_telling or base.startswith(f"{within}/"):
            root = place.root if base.startswith(f"{place.root}/") else base[:-1]
            place = _Place(root, whole.removesuffix(rest), base[len(root) + 1 :])
            fields = bids.placeholders(rest, fitting[0])
    path = url[len(place.root) :].lstrip("/")
    return place, {path: bids.entities(path) | (fields or {})}


def _by_place(locations: Sequence[str], pattern: str) -> dict[_Place, Named]:
    root_of = cache(_root)
    found: dict[_Place, Named] = defaultdict(dict)
    for location in map(storage.absolute, locations):
        within = _literal_folder(location) if has_magic(location) else location
        for url in _files(location, pattern):
            place, named = _locate(url, pattern, within, root_of)
            found[place] |= named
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


def _tables_with(columns: set[str], folder: str, source: Source, catalogue: pd.DataFrame) -> dict[str, set]:
    """Finds the tables in a folder that list these people and hold any of `columns`, with those columns."""
    found, recordings = {}, {storage.join(source.root, path) for path in catalogue.path}
    for name in storage.names(folder):
        url = storage.join(folder, name)
        if not _TABLE.fullmatch(name) or url in recordings:
            continue
        with suppress(UserError):  # it is a table of something else
            only_this = source.model_copy(update={"participants": [url]})
            rows, _ = joins.participants(bids.Dataset(source.root), only_this, catalogue)
            if held := columns.intersection(map(canonical, rows.columns)):
                found[url] = held
    return found


def _catalogue(
    dataset: bids.Dataset, source: Source, named: Named, folders: list[str], wanted: Sequence[str]
) -> tuple[Selection, list[str]]:
    """Joins named files to their labels, as `find_recordings` does.

    Unless the spec names its tables, each `wanted` column comes from the nearest of `folders` that has it,
    whatever the table is called.
    """
    if source.participants is not None:
        return find_recordings(dataset, source, named)
    of_scans = source.model_copy(update={"subject_column": None})
    tables = dataset.inherited("", "participants", "tsv")
    try:
        selection, columns = find_recordings(dataset, of_scans, named)
    except UserError:  # a new recording need not be in the table beside it
        tables = []
        selection, columns = find_recordings(dataset, of_scans.model_copy(update={"participants": []}), named)
    known = set(map(canonical, selection.table.columns))
    missing = {canonical(name) for name in [*wanted, source.subject_column] if name}
    missing -= known - set(map(canonical, columns))  # which paths, or the tables of sessions, give
    further: dict[str, set] = {}
    for folder in folders:
        if folder == dataset.root:
            missing -= known
        if missing:
            further |= _tables_with(missing, folder, of_scans, selection.table)
            missing = missing.difference(*further.values())
    if canonical(source.subject_column or "") not in known.union(*further.values()):
        source = of_scans
    if further:
        log.info(f"Labels come from {' and '.join(map(storage.redact, further))}")
    elif source is of_scans:
        return selection, columns
    return find_recordings(dataset, source.model_copy(update={"participants": [*tables, *further]}), named)


def _plan_on_units(
    model: Trained,
    spec: Spec,
    dataset: bids.Dataset,
    selection: Selection,
    columns: list[str],
    other_units: bool,
) -> Reading:
    """Plans the selected recordings' samples, on the model's units where they can be read on them."""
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
    return Reading(plan_samples(spec, dataset, selection, columns, units, lambda _: None), rows)


def _with_source(spec: Spec, **changes: Any) -> Spec:
    return spec.model_copy(update={"source": spec.source.model_copy(update=changes)})


def plan_of_spec(model: Trained, spec: Spec, other_units: bool) -> Reading:
    """Plans a spec for a model. With `other_units`, one of another format family keeps its own units."""
    dataset = bids.Dataset(storage.absolute(spec.source.root))
    if other_units:
        first = next(iter(bids.match(dataset.root, spec.source.recordings)), None)
        if first and formats.family(first, spec) != model.config["spec"]["family"]:
            return Reading(plan_store(spec))
    spec = _with_source(spec, root=dataset.root)
    return _plan_on_units(model, spec, dataset, *find_recordings(dataset, spec.source), other_units)


def _check_timing(plan: Plan, stated: Mapping[str, Any]) -> None:
    """Refuses files that do not themselves give the times that the model's spec `stated` for its own.

    A number there may have corrected an error that these files share, or may not hold for them.
    """
    step, start = stated.get("repetition_time"), stated.get("start_time")
    for recording in (entry.recording for entry in plan.entries if entry.recording.family != "sensors"):
        url, timeline = recording.files.url, recording.timeline
        if isinstance(step, float) and not math.isclose(recording.step or 0, step, rel_tol=1e-3):
            own = f"a repetition time of {recording.step:g} s" if recording.step else "no repetition time"
            raise UserError(
                f"{url} has {own}, and the model's spec {step:g} s. "
                "Say which holds, as source.repetition_time=SECONDS."
            )
        if start is not None and recording.step and ("onset" in plan.samples or recording.bad):
            first = (timeline.times[0] - timeline.places[0]) * recording.step
            if not math.isclose(first, start, abs_tol=1e-3):
                raise UserError(
                    f"{url} starts at {first:g} s on its events' clock, and the recordings of the model's "
                    f"spec at {start:g} s. Say which holds, as source.start_time=SECONDS."
                )


def _check_mains(dataset: bids.Dataset, plan: Plan) -> None:
    """Refuses a notch of the model's spec that would miss the mains which a sidecar gives."""
    for path in plan.recordings.path if plan.spec.clean.notch else ():
        hertz = dataset.sidecar(path).get("PowerLineFrequency")
        if isinstance(hertz, int | float) and hertz not in (plan.spec.clean.notch or ()):
            raise UserError(
                f"{dataset.url(path)} was recorded under mains of {hertz:g} Hz, which the model's spec does "
                f"not remove. Set clean.notch={hertz:g}."
            )


def _borrowed_spec(model: Trained, place: _Place, overrides: Sequence[str]) -> Spec:
    """Makes the spec of files that come without one, from the keys that carry over from the model's."""
    values = only_keys(model.config["spec"], MODEL_KEYS + BORROWED_KEYS)
    source = {key: place.moved(value) for key, value in values["source"].items()}
    if ids := source.get("id_column"):
        source["id_column"] = [*([ids] if isinstance(ids, str) else ids), *joins.ID_COLUMNS]
    values = resolve(escaped(values | {"source": source}), overrides, "the model's spec")
    own = {"store": "none", "source": values["source"] | {"root": place.root}}
    return validate(Spec, values | own, "the model's spec")


def plans_of_files(
    model: Trained,
    locations: Sequence[str],
    overrides: Sequence[str],
    other_units: bool,
    scored_by: Sequence[str] | None,
) -> Iterator[Reading]:
    """Plans files, folders and patterns, with one reading for each data set that they belong to.

    Parameters
    ----------
    model : Trained
    locations, overrides : list of str
        As the user gave them.
    other_units : bool
        Whether files of another atlas or montage may keep their own units.
    scored_by : list of str, or None
        Where the files are to be scored, the columns that this needs beside the head's own.
    """
    recorded = model.config["spec"]
    overridden = {override.partition("=")[0] for override in overrides}
    stated = {key: value for key, value in recorded["source"].items() if f"source.{key}" not in overridden}
    own_root = (read_private(model.url, model.config) or {}).get("root")
    rate_column = stated["repetition_time"] if isinstance(stated.get("repetition_time"), str) else ""
    wanted = [rate_column, *(each.name for each in model.architecture.confounds)]
    wanted += [] if scored_by is None else [*model.label_columns, *scored_by]
    tables: list[str] = []
    if recorded["family"] == "series" and "units.table" not in overridden:
        tables = [name for name in (recorded.get("unit_table"), *_UNIT_TABLES) if name]
    pattern = _borrowed_spec(model, _Place("none"), overrides).source.recordings
    for place, files in _by_place(locations, pattern).items():
        for table, found in _by_unit_table(place.root, files, tables).items():
            spec, dataset = _borrowed_spec(model, place, overrides), bids.Dataset(place.root)
            if table:
                spec = spec.model_copy(update={"units": UnitsSpec(table=table)})
            nameless = frozenset(path for path, own in found.items() if not {"subject", "scan"} & own.keys())
            named = {
                path: {"subject": own.get("scan") or _EXTENSION.sub("", posixpath.basename(path))} | own
                for path, own in found.items()
            }
            selection, columns = _catalogue(dataset, spec.source, named, place.table_folders, wanted)
            # What the spec says of its own folder holds for every file there.
            is_own_study = storage.redact(place.root) == own_root and place.theirs == place.ours
            if is_own_study:
                spec = _with_source(spec, **only_keys({"source": stated}, TIMING_KEYS)["source"])
            elif rate_column and find_column(selection.table, rate_column):
                spec = _with_source(spec, repetition_time=rate_column)
            reading = _plan_on_units(model, spec, dataset, selection, columns, other_units)
            if not is_own_study:
                _check_timing(reading.plan, stated)
            if "clean.notch" not in overridden:
                _check_mains(dataset, reading.plan)
            yield replace(reading, nameless=nameless)
