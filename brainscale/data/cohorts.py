"""Stores as one set of samples, and streaming those."""

import copy
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from brainscale.config.loading import differences
from brainscale.config.spec import MODEL_KEYS, only_keys
from brainscale.data.planning import Plan
from brainscale.data.store import Sample, Store
from brainscale.data.units import UnitSet, same_units
from brainscale.errors import UserError
from brainscale.recordings.bids import subject_key
from brainscale.recordings.joins import varying
from brainscale.recordings.tables import canonical, with_columns_named
from brainscale.runtime.storage.disk_cache import DiskCache

# The data of a job: one store, or several, as one set of samples.

# Stores may differ in these and still share a batch. Each cohort has its own way to the common form, and the
# model learns from all of them. Units and rates are compared themselves.
_OWN_KEYS = (
    "clean.confounds",
    "clean.notch",
    "clean.resample",
    "windows.length",
    "windows.stride",
    "windows.delay",
    "windows.at",
    "graph.over",
)
FORM_KEYS = tuple(key for key in MODEL_KEYS if key not in _OWN_KEYS and not key.startswith("units."))
# Rates within this ratio count as equal.
RATE_TOLERANCE = 1.01
# A block is consecutive samples of a shard, up to about this many bytes and samples. The order of training on
# large data follows from these, so a run does not resume exactly across a change to them.
_BLOCK_BYTES, _BLOCK_SAMPLES = 2**21, 64
# In bytes. A request costs a server more than sending this gap does.
_LONGEST_GAP = 2**19


def sample_form(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Selects the settings that must agree between samples that share a batch."""
    return only_keys(spec, FORM_KEYS)


def same_cleaning(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return sample_form(first)["clean"] == sample_form(second)["clean"]


@dataclass(frozen=True)
class Kind:
    """A kind of input: samples that can share a batch."""

    name: str  # of its first store
    spec: dict[str, Any]
    units: UnitSet
    rate: float | None  # in Hz, for EEG and MEG
    parts: list[int]  # the numbers of its stores

    @classmethod
    def of(cls, part: Plan | Store, number: int) -> "Kind":
        if isinstance(part, Store):
            name, spec, units = part.url, part.spec, UnitSet(part.units, part.modality)
        else:
            name, spec = part.spec.store, part.spec.model_dump(mode="json")
            units = UnitSet(part.units.table, part.units.modality)
        rate = None if units.modality == "fmri" else 1 / float(part.recordings.repetition_time.iloc[0])
        return cls(name, spec, units, rate, [number])

    def difference(self, other: "Kind") -> str | None:
        """Why two kinds cannot be one, with the remedy."""
        if self.units.modality != other.units.modality or not same_units(self.units.table, other.units.table):
            return "have different units. Shard both with one mask, atlas or list of channels."
        if changes := differences(sample_form(self.spec), sample_form(other.spec)):
            return f"were made differently: {'; '.join(changes)}. Use the same settings for both."
        if self.rate and other.rate and not 1 / RATE_TOLERANCE <= self.rate / other.rate <= RATE_TOLERANCE:
            return f"hold {self.rate:g} Hz and {other.rate:g} Hz. Set clean.resample."
        return None


def _first_spellings(cells: pd.Series, keys: list[pd.Series]) -> pd.Series:
    return cells.groupby(keys).transform("first")


def _joined(tables: list[pd.DataFrame], datasets: list[str]) -> pd.DataFrame:
    """A subject becomes DATASET/SUBJECT. In one data set, `sub-0001` and `sub-1` are one person."""
    if len(tables) == 1:
        return tables[0]
    names: list[str] = []
    for index, table in enumerate(tables):
        tables[index] = with_columns_named(table.assign(dataset=datasets[index]), names)
        names += list(tables[index].columns.difference(names))
    joined = pd.concat(tables, ignore_index=True)
    dataset = _first_spellings(joined.dataset, [joined.dataset.map(canonical)])
    subject = _first_spellings(joined.subject, [dataset, joined.subject.map(subject_key)])
    return joined.assign(dataset=dataset, subject=dataset + "/" + subject)


def person_columns(parts: Sequence[Plan | Store], samples: pd.DataFrame, people: pd.Series) -> list[str]:
    """Finds the columns of the joined `samples` that describe a person.

    A column that does so in one part may describe a session in another, or differ between two parts that
    hold the same person.
    """
    if len(parts) == 1:
        return parts[0].participant_columns
    listed = {canonical(name) for part in parts for name in part.participant_columns}
    columns = [name for name in samples.columns if canonical(name) in listed]
    changing = set(varying(samples[columns], people))
    return [name for name in columns if name not in changing]


class Cohorts:
    """Made of plans, it has the tables that the stores will have. Only stores have samples to read.

    `spec`, `modality` and `units` are those of the first store. Samples come without their graphs, unless
    `with_graphs` asks for them.
    """

    _disk: DiskCache | None = None
    _has_graphs = False

    def __init__(self, parts: Sequence[Plan | Store]) -> None:
        self._each = [Kind.of(part, number) for number, part in enumerate(parts)]
        self.kinds: list[Kind] = []
        numbers = []
        for number, own in enumerate(self._each):
            alike = [place for place, kind in enumerate(self.kinds) if not kind.difference(own)]
            numbers.append(alike[0] if alike else len(self.kinds))
            if alike:
                self.kinds[alike[0]].parts.append(number)
            else:
                self.kinds.append(own)
        # Each sample's place in `kinds`.
        self.kind_numbers = np.repeat(numbers, [len(part.samples) for part in parts])
        first = self.kinds[0]
        self.spec, self.modality, self.units = first.spec, first.units.modality, first.units.table
        self.stores = [part for part in parts if isinstance(part, Store)]
        self._readers = [store.with_graphs(False) for store in self.stores]
        self._starts = np.cumsum([0, *(len(part.samples) for part in parts)])
        before = np.cumsum([0, *(len(part.recordings) for part in parts)])
        names = [own.spec["source"]["dataset"] or "" for own in self._each]
        self.recordings = _joined([part.recordings for part in parts], names)
        samples = [
            part.samples.assign(recording=part.samples.recording + n)
            for part, n in zip(parts, before, strict=False)
        ]
        self.samples = _joined(samples, names)
        self.participant_columns = person_columns(parts, self.samples, self.samples.subject)
        self._scoped = len(parts) > 1
        self._named = self._scoped or bool(names[0])
        # Rates that are known only in part are refused, but a run that began with them must still resume.
        seconds = self.recordings.repetition_time.astype(float)
        seconds = seconds.fillna(seconds.median()) if seconds.notna().any() else seconds
        self._seconds = seconds.to_numpy()[self.samples.recording.to_numpy()]

    def with_graphs(self, wanted: bool | None) -> "Cohorts":
        """As `Store.with_graphs`. None asks for the graphs only if all the stores hold them."""
        if wanted is None:
            wanted = all(store.has_graphs for store in self.stores)
        changed = copy.copy(self)
        changed._readers, changed._has_graphs = [store.with_graphs(wanted) for store in self.stores], wanted
        return changed

    def cached_in(self, disk: DiskCache | None) -> "Cohorts":
        changed = copy.copy(self)
        changed._disk = disk
        return changed

    def require_alike(self, key: str) -> None:
        if len(self.kinds) > 1:
            first, other = self.kinds[:2]
            raise UserError(f"{key}: {first.name} and {other.name} {first.difference(other)}")

    def require_names(self) -> None:
        if self._scoped and not all(own.spec["source"]["dataset"] for own in self._each):
            stores = " and ".join(own.name for own in self._each)
            raise UserError(
                f"data: {stores} each need source.dataset, which tells one study's sub-01 from another's."
            )

    def require_all_rates_or_none(self) -> None:
        """Refuses recordings without a repetition time among others that have one."""
        unknown = self.recordings.repetition_time.isna()
        if unknown.any() and not unknown.all():
            raise UserError(
                f"data: {unknown.sum()} of {len(unknown)} recordings have no repetition time, such as "
                f"{self.recordings.path[unknown].iloc[0]}. Set source.repetition_time, or leave them out."
            )

    def require_one_rate_each(self) -> None:
        for indices in self.by_kind(np.arange(len(self))):
            seconds = self.repetition_times(indices)
            if self.kind_of(indices[0]).rate and seconds.max() > RATE_TOLERANCE * seconds.min():
                raise UserError(
                    f"data: the stores hold {1 / seconds.max():g} Hz and {1 / seconds.min():g} Hz. "
                    "Set clean.resample."
                )

    def kind_of(self, index: int) -> Kind:
        return self.kinds[self.kind_numbers[index]]

    def by_kind(self, indices: np.ndarray) -> list[np.ndarray]:
        """The indices of each kind that is among them, in their own order."""
        numbers = self.kind_numbers[indices]
        return [indices[numbers == number] for number in np.unique(numbers)]

    @property
    def fingerprint(self) -> str:
        return "+".join(store.fingerprint for store in self.stores)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        part = np.searchsorted(self._starts, index, "right") - 1
        return self._readers[part][index - self._starts[part]]

    @cached_property
    def stored_bytes(self) -> np.ndarray:
        """Each sample's size in its shard."""
        return self.samples["size"].to_numpy()

    @cached_property
    def _offsets(self) -> np.ndarray:
        return self.samples.offset.to_numpy()

    def held_bytes(self) -> np.ndarray:
        """Each sample's size in memory."""
        if not self._has_graphs:
            return self.stored_bytes
        per_window = [len(kind.units) * kind.spec["windows"]["per_sample"] for kind in self.kinds]
        edges = np.multiply(per_window, [kind.spec["graph"]["neighbours"] for kind in self.kinds])
        return self.stored_bytes + 4 * edges[self.kind_numbers]

    @cached_property
    def blocks(self) -> np.ndarray:
        """The number of each sample's block."""
        places = np.arange(len(self))
        begins = (self._offsets == 0) | (np.diff(self._offsets // _BLOCK_BYTES, prepend=0) != 0)
        return np.cumsum((places - np.maximum.accumulate(places * begins)) % _BLOCK_SAMPLES == 0)

    def bundles(self, indices: Iterable[int]) -> list[list[int]]:
        """Sorts samples of one block into those that lie close enough to share a request."""
        rising = np.sort(list(indices))
        gaps = np.diff(self._offsets[rising]) - self.stored_bytes[rising[:-1]]
        return [each.tolist() for each in np.split(rising, np.flatnonzero(gaps > _LONGEST_GAP) + 1)]

    def read_bundle(self, bundle: list[int]) -> list[Sample]:
        part = np.searchsorted(self._starts, bundle[0], "right") - 1
        return self._readers[part].read_bundle([index - self._starts[part] for index in bundle], self._disk)

    def repetition_times(self, indices: np.ndarray) -> np.ndarray:
        """Gives each sample's seconds per time point, which are NaN if no recording has any."""
        return self._seconds[indices]

    def people(self) -> pd.DataFrame:
        """Each sample's data set, which is empty where the spec names none, and its subject there."""
        people = pd.DataFrame(
            {"dataset": self.samples.dataset if self._named else "", "subject": self.samples.subject}
        )
        if self._scoped:
            people["subject"] = [subject[len(name) + 1 :] for name, subject in people.to_numpy()]
        return people


# Samples in a chosen order, fetched ahead of their use.

_THREADS = 32
# Looking further ahead than this many samples costs more than it saves.
_MOST_FORESEEN = 2**15

# A request's samples, and one sample's place among them.
_Coming = tuple[Future[list[Sample]], int]


class Stream:
    """Holds at most `read_ahead` groups of samples beyond the current one, and `cache_bytes` of others.

    A request for one sample also takes those of its block that will be needed soon, which wait in the cache.
    """

    def __init__(self, data: Cohorts, read_ahead: int, cache_bytes: int) -> None:
        self._data, self._read_ahead, self._cache_bytes = data, read_ahead, cache_bytes
        self._sizes, self._room = np.maximum(data.held_bytes(), 1), cache_bytes
        self._cache: OrderedDict[int, _Coming] = OrderedDict()
        self._lock = threading.Lock()

    def _request(self, indices: Iterable[int], pool: ThreadPoolExecutor) -> dict[int, _Coming]:
        asked: dict[int, _Coming] = {}
        for bundle in self._data.bundles(indices):
            samples = pool.submit(self._data.read_bundle, bundle)
            asked |= {index: (samples, place) for place, index in enumerate(bundle)}
        with self._lock:
            self._room -= self._sizes[[index for index in asked if index not in self._cache]].sum()
            self._cache |= asked
            while self._room < 0:
                self._room += self._sizes[self._cache.popitem(last=False)[0]]
        return asked

    def _foreseeing(
        self, groups: Iterable[Sequence[int]], soon: dict[int, set[int]]
    ) -> Iterator[Sequence[int]]:
        """Passes the groups on, and first notes in `soon`, by block, what they and the next ones need.

        The cache drops its oldest samples first. So with half of it foreseen, none goes before its use.
        """
        seen: deque[tuple[Sequence[int], int]] = deque()
        least = self._cache_bytes // (2 * _MOST_FORESEEN)
        foreseen = 0
        for group in groups:
            size = max(int(self._sizes[group].sum()), least * len(group))
            while seen and foreseen + size > self._cache_bytes // 2:
                first, own = seen.popleft()
                foreseen -= own
                yield first
            for index in group:
                if index not in self._cache:
                    soon[self._data.blocks[index]].add(index)
            seen.append((group, size))
            foreseen += size
        yield from (group for group, _ in seen)

    def read(self, groups: Iterable[Sequence[int]]) -> Iterator[list[Sample]]:
        pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="stream")
        soon: dict[int, set[int]] = defaultdict(set)
        ahead: deque[list[_Coming]] = deque()

        def arrived() -> list[Sample]:
            return [samples.result()[place] for samples, place in ahead.popleft()]

        try:
            for group in self._foreseeing(groups, soon):
                found = {index: coming for index in group if (coming := self._cache.get(index))}
                for index in group:
                    if index not in found:
                        found |= self._request({index, *soon.pop(self._data.blocks[index], ())}, pool)
                ahead.append([found[index] for index in group])
                if len(ahead) > self._read_ahead:
                    yield arrived()
            while ahead:
                yield arrived()
        finally:
            pool.shutdown(wait=False)  # what is under way is in the cache, so it is not cancelled
