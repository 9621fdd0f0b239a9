"""The data that a model is applied to, and the checks that they suit it."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from brainscale.config.loading import differences
from brainscale.config.spec import MODEL_KEYS, Spec, graphs_over, load_spec, only_keys
from brainscale.data.cohorts import FORM_KEYS, Cohorts, Stream, person_columns
from brainscale.data.fingerprints import fingerprints
from brainscale.data.planning import Plan
from brainscale.data.sharding import cut_samples, read_with_fingerprints, task_of
from brainscale.data.store import Sample, Store, open_store
from brainscale.data.units import UnitSet, same_units
from brainscale.data.windows import to_points
from brainscale.data.writer import report_failures, report_notes
from brainscale.errors import InputError, UserError
from brainscale.inference.model_config import check_modality, check_rates
from brainscale.inference.model_folder import Trained
from brainscale.inference.provenance import Fingerprints
from brainscale.inference.raw import Reading, is_numbered, plan_of_spec, plans_of_files, reordered
from brainscale.inference.transfer import check_other_units, has_units
from brainscale.models.architecture import InputSpec, Shape
from brainscale.models.context import Neighbours
from brainscale.models.inputs import Average, Batch, OfSample, total_of
from brainscale.runtime import storage

# Batches for a model outside a job.

_MOST_SAMPLES, _MOST_VALUES = 16, 2**21
# As in a job, what is fitted in closed form reads this many samples.
_FITTED_SAMPLES = 256


def batch_size(spec: InputSpec, most: int = _MOST_SAMPLES) -> int:
    values = len(spec.units) * spec.shape.windows * spec.shape.longest
    return int(np.clip(_MOST_VALUES // values, 1, most))


def sample_average(count: int, read: Callable[[np.ndarray], Iterable[Batch]], seed: int = 0) -> Average:
    """Over a seeded choice among the samples. `read` gives a batch of one for each of its rising indices."""
    order = np.random.default_rng(seed).permutation(count)

    def average(function: OfSample, most: int | None = None) -> Tensor:
        chosen = np.sort(order[: most or _FITTED_SAMPLES])
        return total_of(map(function, read(chosen))) / len(chosen)

    return Average(average, count)


# Whether samples were made as a model's training samples were, by the spec's `MODEL_KEYS`.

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
        reads_graphs = model.architecture.reads_graphs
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
    if not model.architecture.reads_graphs:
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


# What a model is applied to: a store, a spec or raw recordings, checked against what the model expects.

_READ_AHEAD, _CACHE_BYTES = 8, 2**24
# A head takes samples from this share of its shortest training sample to this multiple of its longest.
_SHORTEST, _LONGEST = 0.5, 4.0
# An encoder is fine-tuned on any length, so it embeds any sample of at least this many time points.
_ENOUGH_TO_EMBED = 8
# The factors by which an amplitude may depart from the expected one: the median of many samples, that of a
# few, which may all be artefacts, and any one sample, which beyond this is in another physical unit.
_MANY_SAMPLES, _FACTOR_OF_MANY, _FACTOR_OF_FEW, _FACTOR_OF_ANY = 8, 8, 50, 500

# The columns that `evaluate` is to score by beside the head's own, or None where nothing is scored.
Labels = Sequence[str] | None


class _StoredSamples:
    def __init__(self, data: Cohorts) -> None:
        self._data = data

    def read(self, indices: np.ndarray) -> Iterator[Sample]:
        stream = Stream(self._data, _READ_AHEAD, _CACHE_BYTES)
        return (group[0] for group in stream.read([index] for index in indices.tolist()))

    def fingerprints(self, numbers: np.ndarray) -> Fingerprints:
        return fingerprints(self._data.stores)


class _RawRecordings:
    """Reads, cleans and cuts one recording at a time, as sharding would."""

    def __init__(self, readings: list[Reading], graphs: bool) -> None:
        self._graphs = graphs
        self._entries = [(reading, entry) for reading in readings for entry in reading.plan.entries]
        counts = [len(entry.spans) for _, entry in self._entries]
        self.numbers = np.repeat(np.arange(len(counts)), counts)  # each sample's recording
        self._starts = np.cumsum([0, *counts])
        self.known: dict[int, frozenset[str]] = {}  # the fingerprints of those that have been read

    def _signal(self, number: int) -> np.ndarray:
        reading, entry = self._entries[number]
        signal, found = read_with_fingerprints(task_of(reading.plan), entry.recording)
        self.known[number] = frozenset(found.values())
        return signal if reading.rows is None else reordered(signal, reading.rows)

    def read(self, indices: np.ndarray) -> Iterator[Sample]:
        for number, own in groupby(indices, lambda index: int(self.numbers[index])):
            reading, entry = self._entries[number]
            wanted = {index - self._starts[number] for index in own}
            yield from cut_samples(task_of(reading.plan), entry, self._signal(number), wanted, self._graphs)

    def fingerprints(self, numbers: np.ndarray) -> Fingerprints:
        for number in set(numbers.tolist()) - self.known.keys():
            self._signal(number)
        return self.known


@dataclass(frozen=True)
class DataSource:
    samples: pd.DataFrame
    people: pd.DataFrame  # each sample's data set, which may be "", and its subject there
    seconds: np.ndarray  # per time point, of each sample; NaN where unknown
    spec: InputSpec
    participant_columns: list[str]
    reader: _StoredSamples | _RawRecordings
    # Where one id stands for several people, the column that tells them apart.
    namesakes: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Cohorts, model: Trained | None = None) -> "DataSource":
        """The samples have graphs if the `model` reads them. Without one, they have any that are stored."""
        data = data.with_graphs(model.architecture.reads_graphs if model else None)
        seconds = data.repetition_times(np.arange(len(data)))
        spec = _input_spec(data.kinds[0].units, data.spec, data.samples, seconds)
        return cls(data.samples, data.people(), seconds, spec, data.participant_columns, _StoredSamples(data))

    @property
    def is_store(self) -> bool:
        return isinstance(self.reader, _StoredSamples)

    def read(self, indices: np.ndarray) -> Iterator[Sample]:
        """The samples at rising indices. No more than a recording is held at a time."""
        return self.reader.read(indices)

    def fingerprints(self, numbers: np.ndarray) -> Fingerprints:
        """Gives the fingerprints of the recordings with these numbers. Raw recordings have to be read for
        it."""
        return self.reader.fingerprints(numbers)

    def learnt(self, indices: np.ndarray) -> dict[int, frozenset[str]]:
        """The fingerprints that reading these samples has given, for another process to `learn`."""
        if isinstance(self.reader, _StoredSamples):
            return {}
        return {number: self.reader.known[number] for number in self.reader.numbers[indices].tolist()}

    def learn(self, found: dict[int, frozenset[str]]) -> None:
        if isinstance(self.reader, _RawRecordings):
            self.reader.known |= found

    @property
    def units(self) -> UnitSet:
        return self.spec.units

    def singly(self, indices: np.ndarray, neighbours: Neighbours | None = None) -> Iterator[Batch]:
        return (batch for _, batch in self.batches(indices, neighbours=neighbours, size=1))

    def batches(
        self,
        indices: np.ndarray,
        change: Callable[[Sample, int], Sample] | None = None,
        neighbours: Neighbours | None = None,
        size: int | None = None,
    ) -> Iterator[tuple[np.ndarray, Batch]]:
        """Gives each batch with its indices. `change` is given each of their samples, and its index.

        Each sample is read once, and is held only while a batch or its context needs it.
        """
        needed = neighbours.needed if neighbours else np.asarray
        size = size or batch_size(self.spec)
        held: dict[int, Sample] = {}
        coming = zip(needed(indices).tolist(), self.read(needed(indices)), strict=True)

        def stacked(chosen: np.ndarray) -> Batch:
            return Batch.of(
                [held[index] for index in chosen.tolist()], None, self.seconds[chosen], self.units
            )

        for start in range(0, len(indices), size):
            chosen = indices[start : start + size]
            wanted = needed(chosen).tolist()
            held = {index: held[index] for index in wanted if index in held}
            held |= islice(coming, len(wanted) - len(held))
            if change:
                held |= {index: change(held[index], index) for index in chosen.tolist()}
            yield chosen, neighbours.batch(chosen, stacked) if neighbours else stacked(chosen)


def _input_spec(units: UnitSet, spec: dict, samples: pd.DataFrame, seconds: np.ndarray) -> InputSpec:
    known = seconds[~np.isnan(seconds)]
    typical = float(np.median(known)) if len(known) else None
    shape = Shape(
        windows=spec["windows"]["per_sample"],
        shortest=int(samples.length.min()),
        longest=int(samples.length.max()),
        rate=1 / typical if typical and units.modality != "fmri" else None,
        repetition_time=typical,
        neighbours=spec["graph"]["neighbours"],
    )
    return InputSpec(units, shape)


def check_lengths(model: Trained, names: Sequence[str], lengths: np.ndarray, embeds: bool) -> None:
    """Covariances and averages over time are on another scale at a length far from the trained ones."""
    shape = model.architecture.shape
    least, most = _SHORTEST * shape.shortest, _LONGEST * shape.longest
    if embeds:
        least, most = min(least, _ENOUGH_TO_EMBED), np.inf
    misfits = np.flatnonzero((lengths < least) | (lengths > most))
    if len(misfits):
        name, length = names[misfits[0]], lengths[misfits[0]]
        trained = " to ".join(map(str, sorted({shape.shortest, shape.longest})))
        remedy = f"Set windows.length={shape.longest}" if length > most else "Use longer recordings"
        raise UserError(
            f"{name} gives a sample of {length} time points, and the model at {model.url} was trained on "
            f"{trained}. {remedy}, or train a model on that length."
        )


def check_model_rates(model: Trained, names: list[str], seconds: np.ndarray, embeds: bool) -> None:
    """Checks the samples' rates. A head's own layers have seen only its rates, whatever its encoder takes."""
    check_rates(model.config, model.url, names, seconds, any_rate=embeds and model.takes_any_units)


def amplitudes(signals: Iterable[np.ndarray]) -> np.ndarray:
    """Gives the root mean square of each signal, without its missing values. It is NaN where all are."""
    recorded = (signal[np.abs(signal) > 0].astype(float) for signal in signals)
    return np.array([np.sqrt(np.mean(values**2)) if values.size else np.nan for values in recorded])


def check_amplitudes(found: np.ndarray, expected: float, origin: str, remedy: str) -> None:
    """Refuses signals on another scale than a model was fitted on, such as microvolts for volts."""
    if np.isnan(found).all():
        return
    most = _FACTOR_OF_MANY if len(found) >= _MANY_SAMPLES else _FACTOR_OF_FEW
    odd = np.nanargmax(np.abs(np.log(found / expected)))
    for what, value, factor in [
        (origin, np.nanmedian(found), most),
        (f"Sample {odd} of {origin}", found[odd], _FACTOR_OF_ANY),
    ]:
        if not expected / factor <= value <= expected * factor:
            raise InputError(
                f"{what} is on another scale than the training data: its root mean square is {value:.2g}, "
                f"and theirs about {expected:.2g}. {remedy}"
            )


def _check_scale(model: Trained, origin: str, source: DataSource, rows: np.ndarray) -> None:
    """Checks some samples of `rows` for a model of arrays, whose cleaning shows only in their scale."""
    if "amplitude" in model.config:
        some = source.read(rows[:: max(1, len(rows) // _MANY_SAMPLES)])
        found = amplitudes(sample.signal for sample in some)
        check_amplitudes(found, model.config["amplitude"], origin, "Set clean.standardize to match.")


def _check(model: Trained, origin: str, spec: dict, part: Plan | Store, units: UnitSet, embeds: bool) -> None:
    """Refuses a store or a plan, made by `spec` and read on `units`, whose samples the model cannot take."""
    own_units = has_units(model, units)
    if not own_units:
        check_other_units(model, units)
    samples, seconds = part.samples, part.recordings.repetition_time.to_numpy(float)
    changes = []
    # On other units, as in fine-tuning, whatever was fitted to the model's own cleaning is fitted again.
    if own_units and (model.architecture.outputs or not model.takes_any_units):
        has_events = "onset" in samples or spec["windows"]["at"] == "events"
        changes = disagreements(model, spec, seconds, has_events, embeds)
    elif model.takes_any_units and units not in model.other_units:  # it keeps its own signal's scale
        trained = model.config["spec"]["clean"]["standardize"]
        changes = differences(trained, spec["clean"]["standardize"], "clean.standardize")
    if changes:
        raise UserError(f"{origin} differs from the model's own spec: {'; '.join(changes)}. Make them agree.")
    check_model_rates(model, part.recordings.path.tolist(), seconds, embeds)
    check_lengths(model, samples.path.tolist(), samples.length.to_numpy(), embeds)


def from_store(model: Trained, store: Store, embeds: bool, labels: Labels) -> DataSource:
    own = model.units.table
    # Arrays have no modality, and their units need have no names.
    by_order = is_numbered(own) and len(own) == len(store.units)
    like_its_arrays = "amplitude" in model.config and (by_order or same_units(own, store.units))
    if not (embeds or like_its_arrays):
        check_modality(model.config, model.url, store.modality)
        if not same_units(model.units.table, store.units):
            raise UserError(
                f"The {len(store.units)} units of {store.url} are not the model's {len(model.units.table)}. "
                "Use a store of its units, or name the raw recordings, which are read on them."
            )
    columns = model.columns(labels)
    store = store if columns is None else store.with_labels(columns)
    source = DataSource.of(Cohorts([store]), model)
    if like_its_arrays:
        source = replace(source, spec=replace(source.spec, units=model.unit_set))
    _check(model, store.url, store.spec, store, source.units, embeds)
    _check_scale(model, store.url, source, np.arange(len(store)))
    return source


def _folders(reading: Reading) -> list[str]:
    """For each sample, the folder within which its subject's id is one person's."""
    root = storage.redact(reading.plan.spec.source.root)
    return [
        posixpath.dirname(storage.join(root, path)) if path in reading.nameless else root
        for path in reading.plan.samples.path
    ]


def _common_units(model: Trained, readings: list[Reading]) -> UnitSet:
    first, *others = (each.plan.units if each.rows is None else model.units for each in readings)
    if not all(same_units(first.table, other.table) for other in others):
        raise UserError("These data sets have different units. Name one at a time.")
    return UnitSet(first.table, first.modality)


def _from_plans(
    model: Trained, origin: str, readings: list[Reading], embeds: bool, labels: Labels
) -> DataSource:
    if (columns := model.columns(labels)) is not None:
        readings = [replace(each, plan=each.plan.with_labels(columns)) for each in readings]
    plans = [reading.plan for reading in readings]
    raw = _RawRecordings(readings, model.architecture.reads_graphs)
    specs = [plan.spec.model_dump(mode="json") for plan in plans]
    plan_numbers = np.repeat(np.arange(len(plans)), [len(plan.samples) for plan in plans])
    samples = pd.concat([plan.samples for plan in plans], ignore_index=True).assign(recording=raw.numbers)
    seconds = np.concatenate([plan.recordings.repetition_time.to_numpy(float) for plan in plans])[raw.numbers]
    datasets = [plans[number].spec.source.dataset or "" for number in plan_numbers]
    # Every study has a sub-01.
    folders = pd.Series([folder for reading in readings for folder in _folders(reading)])
    has_namesakes = folders.groupby(samples.subject).nunique().max() > 1
    source = DataSource(
        samples.assign(folder=folders) if has_namesakes else samples,
        pd.DataFrame({"dataset": datasets, "subject": samples.subject}),
        seconds,
        _input_spec(_common_units(model, readings), specs[0], samples, seconds),
        person_columns(plans, samples, folders + "/" + samples.subject),
        raw,
        namesakes=("folder",) if has_namesakes else (),
    )
    for number, plan in enumerate(plans):
        report_failures(plan)
        report_notes(plan)
        _check(model, origin, specs[number], plan, source.units, embeds)
        _check_scale(model, origin, source, np.flatnonzero(plan_numbers == number))
    return source


def from_spec(model: Trained, spec: Spec, origin: str, embeds: bool, labels: Labels) -> DataSource:
    return _from_plans(model, origin, [plan_of_spec(model, spec, embeds)], embeds, labels)


def open_source(
    model: Trained, locations: Sequence[str], overrides: Sequence[str], embeds: bool, labels: Labels
) -> DataSource:
    """Where the model only `embeds`, data that cannot be read on its units keeps its own."""
    first, alone = storage.absolute(locations[0]), len(locations) == 1
    if alone and first.lower().endswith((".yaml", ".yml")):
        return from_spec(model, load_spec(first, overrides), first, embeds, labels)
    is_folder = storage.exists(first) and storage.info(first)["type"] == "directory"
    if alone and is_folder and storage.exists(storage.join(first, "manifest.json")):
        if overrides:
            raise UserError(f"{first} is a store, so {overrides[0]} cannot apply. Name its spec instead.")
        return from_store(model, open_store(first), embeds, labels)
    readings = list(plans_of_files(model, locations, overrides, embeds, labels))
    return _from_plans(model, "The spec with its overrides", readings, embeds, labels)
