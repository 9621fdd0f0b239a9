"""Planning a store."""

import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import TypeAdapter

from brainscale.config.spec import Spec
from brainscale.data.cache import Cache
from brainscale.data.store import (
    RECORDING_COLUMNS,
    SAMPLE_COLUMNS,
    Tables,
    Tabulated,
    spare_bytes,
    spare_columns,
)
from brainscale.data.units import complete_systems
from brainscale.data.windows import Span, check_samples, cut, samples_on_grid
from brainscale.errors import UserError
from brainscale.recordings import bids, formats
from brainscale.recordings.atlases import given_systems
from brainscale.recordings.catalogue import Selection, common_space, find_recordings
from brainscale.recordings.events import EventReader
from brainscale.recordings.formats import Header, Units
from brainscale.recordings.recording import Recording, describe, find_files
from brainscale.recordings.tables import canonical, typed
from brainscale.runtime import storage
from brainscale.runtime.storage import survey
from brainscale.runtime.storage.survey import Answers

# A plan, and its entry for each recording.


@dataclass(frozen=True)
class Entry:
    """One recording and the samples to cut from it."""

    recording: Recording
    spans: list[Span]
    left_out: int

    def sample_keys(self) -> list[str]:
        # WebDataset ends a key at its first dot. The digest keeps alike names apart.
        path = self.recording.path
        stem = re.sub(r"[^A-Za-z0-9_-]", "_", path.rsplit("/")[-1].split(".")[0])[:60]
        prefix = f"{stem}_{storage.digest(path)[:12]}"
        return [f"{prefix}_{index:06d}" for index in range(len(self.spans))]


@dataclass(frozen=True)
class Plan(Tabulated):
    spec: Spec
    units: Units
    entries: list[Entry]
    tables: Tables
    participant_columns: list[str]
    unselected: dict[str, str]  # why, by path
    failures: dict[str, str]
    notes: list[str]  # what the user should know, in sentences
    # All that planning saw in storage, where the plan is new and can be saved.
    sources: Answers | None = None

    def with_labels(self, names: Iterable[str] = ()) -> "Plan":
        """As `Store.with_labels`. Sharding still stores every column."""
        return replace(self, tables=self.tables.with_labels(names))

    def without(self, failures: dict[str, str]) -> "Plan":
        """The plan once these recordings have failed too."""
        sound = np.array([entry.recording.path not in failures for entry in self.entries])
        return replace(
            self,
            entries=[entry for entry, keep in zip(self.entries, sound, strict=True) if keep],
            tables=self.tables.of_recordings(sound),
            failures=dict(sorted((self.failures | failures).items())),
        )


# A store keeps its last plan, which holds for as long as the spec, the code and all that it read do.

_PACKAGES = ("config", "data", "recordings", "runtime/storage")
_LIBRARIES = ("numpy", "pandas", "scipy", "nibabel", "nilearn", "mne")
_PLAIN = ("participant_columns", "unselected", "failures", "notes")


def _url(spec: Spec) -> str:
    return storage.join(storage.absolute(spec.store), "receipts/plan.zip")


@cache
def _code() -> str:
    root = Path(__file__).parents[1]
    sources = sorted(path for package in _PACKAGES for path in (root / package).rglob("*.py"))
    return storage.digest(
        [[storage.checksum(path.read_bytes()) for path in sources], list(map(version, _LIBRARIES))]
    )


def _key(spec: Spec) -> bytes:
    settings = spec.model_dump(mode="json", exclude={"store"})
    return storage.digest([settings, storage.absolute(spec.source.root), _code()]).encode()


def _json(value: Any) -> str:
    return json.dumps(value, default=lambda each: each.item() if isinstance(each, np.generic) else vars(each))


def save_plan(plan: Plan) -> None:
    """Saves a plan that has its `sources`."""
    units, tables = plan.units, plan.tables
    frames = {"units": units.table, "recordings": tables.narrow_recordings, "samples": tables.narrow_samples}
    about = {name: getattr(plan, name) for name in _PLAIN}
    about["units"] = {
        each.name: getattr(units, each.name) for each in fields(units) if each.name not in ("table", "lookup")
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("key", _key(plan.spec))
        for name, value in (
            ("sources", plan.sources),
            ("entries", plan.entries),
            ("about", about | {"spare": tables.spare}),
        ):
            archive.writestr(name, _json(value), zipfile.ZIP_DEFLATED, compresslevel=1)
        for name, frame in frames.items():
            data = frame.to_parquet(index=False)
            # With other types, the same plan would give another version of the store.
            if not pd.read_parquet(io.BytesIO(data)).dtypes.equals(frame.dtypes):
                return
            archive.writestr(name, data)
        archive.writestr("lookup", units.lookup_bytes())
        archive.writestr("spare", tables.read_spare())
    storage.write(_url(plan.spec), buffer.getvalue())


def recall_plan(spec: Spec) -> Plan | None:
    """The saved plan, if planning again would give the same."""
    # Whatever is wrong with the file, planning again is the remedy, and it reports what fails in storage.
    with suppress(Exception):
        archive = zipfile.ZipFile(io.BytesIO(storage.read(_url(spec))))
        if archive.read("key") == _key(spec) and storage.is_unchanged(json.loads(archive.read("sources"))):
            return _decode(spec, archive)
    return None


def _decode(spec: Spec, archive: zipfile.ZipFile) -> Plan:
    def frame(name: str) -> pd.DataFrame:
        return pd.read_parquet(io.BytesIO(archive.read(name)))

    about = json.loads(archive.read("about"))
    lookup = dict(np.load(io.BytesIO(archive.read("lookup")), allow_pickle=False))
    return Plan(
        spec,
        Units(frame("units"), lookup=lookup, **about["units"]),
        TypeAdapter(list[Entry]).validate_json(archive.read("entries")),
        Tables(frame("recordings"), frame("samples"), about["spare"], partial(bytes, archive.read("spare"))),
        **{name: about[name] for name in _PLAIN},
    )


# What a spec's store will hold, worked out from headers and tables before anything is written.

_HEADER_THREADS = 16
# Where the recordings define the units, the first readable one among these does.
_CANDIDATES = 5
_OWN_COLUMNS = [*RECORDING_COLUMNS, *SAMPLE_COLUMNS]


def plan_store(spec: Spec) -> Plan:
    if plan := recall_plan(spec):
        return plan
    with survey.surveying(storage.join(storage.absolute(spec.store), "receipts")) as seen:
        plan = _plan_afresh(spec)
    return replace(plan, sources=seen.answers) if seen.is_whole else plan


def _plan_afresh(spec: Spec) -> Plan:
    dataset = bids.Dataset(storage.absolute(spec.source.root))
    selection, participant_columns = find_recordings(dataset, spec.source)
    units = _define_units(
        dataset, spec, selection.table.drop(columns=_spare_columns(spec, participant_columns))
    )
    return plan_samples(spec, dataset, selection, participant_columns, units, _known_headers(spec))


def _spare_columns(spec: Spec, participant_columns: list[str]) -> list[str]:
    """A spec names columns in its placeholders and its repetition time."""
    named = [*bids.named_in(spec.source.model_dump_json()), str(spec.source.repetition_time)]
    return spare_columns(participant_columns, [*named, *_OWN_COLUMNS, "dataset", "repetition_time", "space"])


def plan_samples(
    spec: Spec,
    dataset: bids.Dataset,
    selection: Selection,
    participant_columns: list[str],
    units: Units,
    known: Callable[[str], Header | None],
) -> Plan:
    catalogue, unselected, unreadable = selection
    spare = catalogue[_spare_columns(spec, participant_columns)]
    catalogue = catalogue.drop(columns=spare.columns)

    results = _entries(spec, dataset, catalogue, units, known)
    failures = {path: result for path, result in results.items() if isinstance(result, str)}
    if len(failures) == len(results):
        first, *others = dict.fromkeys(failures.values())
        raise UserError(first + f" All {len(results)} recordings fail." * bool(others))
    entries, events = map(
        list, zip(*(each for each in results.values() if not isinstance(each, str)), strict=True)
    )
    if units.modality != "fmri":
        _check_comparable(spec, [entry.recording for entry in entries])

    sound = ~catalogue.path.isin(failures)
    catalogue = catalogue[sound].reset_index(drop=True)
    renamed = _clear_of(catalogue, _OWN_COLUMNS)
    codes = {key for path in catalogue.path for key in bids.entities(path)} | {"subject", "path"}
    labels = typed(catalogue.rename(columns=renamed), keep=codes)
    if spec.source.dataset:
        labels["dataset"] = spec.source.dataset
    recordings = labels.assign(
        time_points=[entry.recording.time_points for entry in entries],
        repetition_time=np.array([entry.recording.repetition_time for entry in entries], float),
    )
    participant_columns = [renamed.get(name, name) for name in participant_columns]
    samples = _sample_table(entries, events, labels, list(spare.columns))
    cells = spare_bytes(spare[sound] if failures else spare) if len(spare.columns) else b""
    return Plan(
        spec,
        units,
        entries,
        Tables(recordings, samples, list(spare.columns), partial(bytes, cells)),
        participant_columns,
        unselected,
        unreadable | failures,
        dataset.notes.lines(),
    )


def _entries(
    spec: Spec,
    dataset: bids.Dataset,
    catalogue: pd.DataFrame,
    units: Units,
    known: Callable[[str], Header | None],
) -> dict[str, tuple[Entry, pd.DataFrame | None] | str]:
    """By path, each recording's entry and its samples' events, or why it fails."""

    def failure(path: str, error: UserError) -> str:
        dataset.notes.forget(path)
        if isinstance(error.__cause__, ImportError) or getattr(error.__cause__, "errno", None):
            survey.spoil(dataset.root)  # the machine's fault, which may pass
        return str(error)

    def described(row: dict[str, Any]) -> tuple[Recording | str, int]:
        try:
            recording = describe(dataset, spec, row, units, known)
            return recording, samples_on_grid(spec.windows, recording)
        except UserError as error:
            return failure(row["path"], error), 0

    def with_samples(
        row: dict[str, Any], recording: Recording | str
    ) -> tuple[Entry, pd.DataFrame | None] | str:
        if isinstance(recording, str):
            return recording
        try:
            listed = EventReader(dataset, spec, row, units, recording.header, recording.step).events()
            spans, events, left_out = cut(spec.windows, recording, listed, dataset.notes)
        except UserError as error:
            return failure(row["path"], error)
        return Entry(recording, spans, left_out), events

    rows, recordings, results = catalogue.to_dict("records"), [], {}
    pool = ThreadPoolExecutor(_HEADER_THREADS)
    try:
        # Grids are counted before any is laid, so that too many samples are refused at once.
        count = 0
        for recording, samples in pool.map(described, rows):
            recordings.append(recording)
            count += samples
            check_samples(count)
        count = 0
        for path, result in zip(catalogue.path, pool.map(with_samples, rows, recordings), strict=True):
            results[path] = result
            count += 0 if isinstance(result, str) else len(result[0].spans)
            check_samples(count)
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def _define_units(dataset: bids.Dataset, spec: Spec, catalogue: pd.DataFrame) -> Units:
    (family, path), *others = {formats.family(path, spec): path for path in catalogue.path}.items()
    if others:
        raise UserError(
            f"source.recordings: {path} and {others[0][1]} are different kinds of recording. "
            "Narrow the pattern."
        )
    formats.check_keys(family, spec, path)
    space = common_space(spec, catalogue) if family in ("volumes", "surfaces") else None
    errors = []
    for row in catalogue.head(_CANDIDATES).to_dict("records"):
        try:
            with formats.blamed_on(dataset.url(row["path"])):
                units = formats.reader(family).define_units(spec, find_files(dataset, spec, row, family))
            break
        except UserError as error:
            errors.append(error)
    else:
        raise errors[0]
    if len(repeated := units.table.name[units.table.name.duplicated()]):
        raise UserError(f"units: two are named {repeated.iloc[0]}. Give each its own name.")
    systems = complete_systems(units.table, given_systems(spec, units))
    return replace(units, table=units.table.assign(system=systems), space=space)


def _known_headers(spec: Spec) -> Callable[[str], Header | None]:
    """Looks up what earlier sharding learnt. Some formats have to be read whole for their header."""
    cache_entries = Cache(storage.absolute(spec.store)).of("header")

    def known(identity: str) -> Header | None:
        cached = cache_entries.get(identity)
        return Header(**cached["header"]) if cached else None

    return known


def _check_comparable(spec: Spec, recordings: list[Recording]) -> None:
    rates = {f"{1 / each.seconds_per_point(''):.6g} Hz": each.path for each in recordings}
    references = (
        {} if spec.clean.reference else {str(each.header.reference): each.path for each in recordings}
    )
    grades = {str(grade): each.path for each in recordings if (grade := each.header.compensation) is not None}
    for what, found, remedy in (
        ("grades of gradient compensation", grades, "source.compensation"),
        ("rates", rates, "clean.resample"),
        ("references", references, "clean.reference"),
    ):
        if len(found) > 1:
            examples = " and ".join(f"{value} ({path})" for value, path in found.items())
            raise UserError(f"The recordings have different {what}: {examples}. Set {remedy}.")


def _clear_of(table: pd.DataFrame, taken: list[str]) -> dict[str, str]:
    """New names for the user's columns that would clash with ours."""
    keys = set(map(canonical, taken))
    return {name: f"label_{name}" for name in table.columns if canonical(name) in keys}


def _sample_table(
    entries: list[Entry], events: list[pd.DataFrame | None], labels: pd.DataFrame, spare: list[str]
) -> pd.DataFrame:
    samples = pd.DataFrame(
        {
            "key": [key for entry in entries for key in entry.sample_keys()],
            "recording": np.repeat(np.arange(len(entries)), [len(entry.spans) for entry in entries]),
            "start": [span.start for entry in entries for span in entry.spans],
            "length": [span.length for entry in entries for span in entry.spans],
        }
    )
    spellings: dict[str, str] = {}

    def respelt(table: pd.DataFrame) -> pd.DataFrame:
        names = [spellings.setdefault(name.casefold(), name) for name in table.columns]
        return table if names == list(table.columns) else table.set_axis(names, axis=1)

    described = pd.DataFrame(index=samples.index)
    if any(table is not None for table in events):
        tables = (
            pd.DataFrame(index=range(len(entry.spans))) if table is None else respelt(table)
            for entry, table in zip(entries, events, strict=True)
        )
        described = pd.concat(tables, ignore_index=True)
    described = typed(
        described.rename(columns=_clear_of(described, [*labels.columns, *spare, *SAMPLE_COLUMNS]))
    )
    return pd.concat([samples, labels.iloc[samples.recording].reset_index(drop=True), described], axis=1)
