"""The versions of a store: which runs use them, how they differ, and pruning them."""

import copy
import logging
import os
import socket
from collections import Counter, defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace

import pandas as pd

from brainscale.data.cache import Cache, StoredFiles
from brainscale.data.planning import Plan
from brainscale.data.store import SAMPLE_COLUMNS, Store, array_paths, open_store, read_manifest, version_url
from brainscale.errors import BrainscaleError, DamagedError, UserError
from brainscale.migrations import stores as format_1
from brainscale.recordings.tables import canonical
from brainscale.runtime import storage
from brainscale.runtime.storage import lease

log = logging.getLogger(__name__)


# Which runs use which version of a store, so that `prune` keeps it.
#
# A pin is a small file in the store. Pinning, publishing and pruning take turns, by the store's lease.


def exclusively(url: str) -> AbstractContextManager[lease.Lease]:
    """Waits for the store's lease. That lies apart from a run's, since the two may share a folder."""
    return lease.hold(storage.join(url, "pins"), wait=True)


def pin(store: Store, run_url: str) -> None:
    """Records that a run uses this version. It stays until `prune --drop` names it."""
    try:
        if store.url.startswith(("http://", "https://")):
            return
        if not storage.exists(_pin_url(_folders(store.url)[0], store, run_url)):
            with exclusively(store.url):
                write_pin(store, run_url)
    except BrainscaleError as error:
        log.warning(
            f"This run cannot be recorded in its store, so others who prune {store.url} need "
            f"`--keep {store.fingerprint}`. {error}"
        )
        with suppress(BrainscaleError):
            write_pin(store, run_url, _folders(store.url)[1])
    if not storage.exists(version_url(store.url, store.fingerprint)):
        raise UserError(f"Version {store.fingerprint} of {store.url} was just pruned. Run the command again.")


def write_pin(store: Store, run_url: str, folder: str | None = None) -> None:
    """For a caller that holds the store's lease."""
    url = _pin_url(folder or _folders(store.url)[0], store, run_url)
    run = storage.redact(storage.absolute(run_url))
    storage.write_json(url, {"run": run, "host": socket.gethostname()})


def pinned(url: str) -> dict[str, list[str]]:
    """The runs that use each version, in words."""
    runs = defaultdict(list)
    for fingerprint, pin_url in _pins(url):
        try:
            record = storage.read_json(pin_url)
        except DamagedError:
            runs[fingerprint].append(f"a run whose pin, {pin_url}, is damaged")
            continue
        is_here = "://" in record["run"] or record["host"] == socket.gethostname()
        runs[fingerprint].append(record["run"] if is_here else f"{record['run']} on {record['host']}")
    return dict(runs)


def unpin(url: str, fingerprints: list[str]) -> None:
    for fingerprint, pin_url in _pins(url):
        if fingerprint in fingerprints:
            storage.remove(pin_url)


def _folders(url: str) -> tuple[str, str]:
    """In the store, and the user's own, for a store that was read-only to the run."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    place = storage.without_options(url) if "://" in url else os.path.realpath(url)
    return storage.join(url, "pins"), os.path.join(state, "brainscale", "pins", storage.digest(place))


def _pin_url(folder: str, store: Store, run_url: str) -> str:
    run = storage.digest(storage.redact(storage.absolute(run_url)))[:16]
    return storage.join(folder, f"{store.fingerprint}-{run}.json")


def _pins(url: str) -> list[tuple[str, str]]:
    """Each pin's version and URL."""
    return [
        (name.partition("-")[0], storage.join(folder, name))
        for folder in _folders(url)
        for name in storage.names(folder)
        if name.endswith(".json")
    ]


# What differs between two versions of a store.


@dataclass(frozen=True)
class Changes:
    """Recordings are given by their paths."""

    replaced: list[str]  # their samples or their repetition time differ
    removed: list[str]
    added: list[str]
    # For each column that differs, in how many of the other recordings it does.
    relabelled: dict[str, int]
    units: bool  # their names, positions or systems differ

    @property
    def same_samples(self) -> bool:
        """Whether each index gives the same sample in both versions."""
        return not (self.replaced or self.removed or self.added or self.units)

    @property
    def only_labels(self) -> bool:
        return self.same_samples and bool(self.relabelled)

    def __bool__(self) -> bool:
        return not self.same_samples or bool(self.relabelled)

    def __str__(self) -> str:
        counts = {"replaced": self.replaced, "removed": self.removed, "added": self.added}
        parts = [f"{len(paths)} recording(s) {verb}" for verb, paths in counts.items() if paths]
        parts += [f"{name} changed in {count} recording(s)" for name, count in self.relabelled.items()]
        if self.units:
            parts.append("the units changed")
        return ", ".join(parts) or "nothing changed"


def changes(old: Store, new: Store) -> Changes:
    """Compares two versions. Of a wide table's spare columns, it compares those that `with_labels` has
    left."""
    before, after = _contents(old.with_labels()), _contents(new.with_labels())
    kept = {path for path in before if before[path] == after.get(path)}
    return Changes(
        replaced=[path for path in after if path in before and path not in kept],
        removed=[path for path in before if path not in after],
        added=[path for path in after if path not in before],
        relabelled=_relabelled(_labels(old, kept), _labels(new, kept)),
        units=not old.units.equals(new.units),
    )


def _contents(store: Store) -> dict[str, tuple[float, list[str]]]:
    checksums, rows = store.samples.checksum.to_numpy(), store.samples.groupby("recording").indices
    seconds = store.recordings.repetition_time.fillna(0).tolist()
    return {
        path: (seconds[index], checksums[rows[index]].tolist())
        for index, path in enumerate(store.recordings.path)
    }


def _labels(store: Store, paths: set[str]) -> pd.DataFrame:
    samples = store.samples[store.samples.path.isin(paths)]
    return samples.sort_values("key").drop(columns=SAMPLE_COLUMNS).reset_index(drop=True)


def _relabelled(old: pd.DataFrame, new: pd.DataFrame) -> dict[str, int]:
    names = old.columns.union(new.columns, sort=False)
    old, new = old.reindex(columns=names), new.reindex(columns=names)
    counts = {}
    for name in names:
        if not old[name].equals(new[name]):
            differs = _cells(old[name]) != _cells(new[name])
            counts[name] = new.path[differs].nunique()
    return {name: count for name, count in counts.items() if count}


def _cells(column: pd.Series) -> pd.Series:
    """As text, because one new cell can turn a column of whole numbers into fractions or words."""
    text = column.astype("string").fillna("")
    return text.str.removesuffix(".0") if pd.api.types.is_float_dtype(column) else text


# One version's samples under the labels of a later version.

# These say which sample it is, and whose.
_IDENTITY = [*SAMPLE_COLUMNS, "path", "subject", "dataset", "repetition_time"]


def relabelled(store: Store, later: Store | Plan, kept: Collection[str] = ()) -> Store:
    """The columns in `kept` stay as they are, and so do the labels of a removed or replaced sample."""
    fixed = {canonical(name) for name in [*_IDENTITY, *kept]}
    old = store.samples
    place = ["key", "start", "length"]
    if isinstance(later, Store):  # a plan has no content yet, and nothing is trained on its labels
        place.append("checksum")
    rows = pd.MultiIndex.from_frame(later.samples[place]).get_indexer(pd.MultiIndex.from_frame(old[place]))
    # What describes a person holds for their other recordings too. Where none is left, the id may now be
    # another person's, or another visit's.
    people = later.samples.subject.reset_index(drop=True).drop_duplicates()
    people = people[people.isin(old.subject[rows >= 0])]
    person_rows = old.subject.map(pd.Series(people.index, people)).fillna(-1).to_numpy(int)
    samples = old[[name for name in old if canonical(name) in fixed]].copy()
    for name in later.samples:
        if canonical(name) not in fixed:
            found = person_rows if name in later.participant_columns else rows
            cells = later.samples[name].iloc[found].set_axis(old.index)
            if (found < 0).any():
                cells = cells.astype(object).where(found >= 0, old.get(name)).infer_objects()
            samples[name] = cells
    result = copy.copy(store)
    result.tables = replace(
        store.tables, narrow_recordings=store.recordings, narrow_samples=samples, spare=[], chosen=None
    )
    result.participant_columns = list(dict.fromkeys([*later.participant_columns, *store.participant_columns]))
    return result


# Checking a store, and deleting what only its old versions use.

_THREADS = 8
_REMOVALS_PER_CHECK = 64


def contents(store: Store) -> set[str]:
    """The tables and tars of one version, and the places where its arrays and graphs may lie."""
    store = store.with_labels()
    arrays = {path for name in store.recordings["array"].dropna() for path in array_paths(name)}
    arrays |= {path for path, _ in store.graph_files} if store.has_graphs else set()
    return {entry["path"] for entry in store.manifest["tables"].values()} | set(store.samples.shard) | arrays


def _sizes(url: str) -> Counter[str]:
    """The bytes of each of a store's files, where an array's folder counts as one."""
    sizes: Counter[str] = Counter()
    for path, size in storage.sizes(url).items():
        sizes["/".join(path.split("/")[:2])] += size
    return sizes


def bytes_of(url: str, parts: Collection[str]) -> int:
    return sum(size for path, size in _sizes(url).items() if path in parts)


def versions(url: str) -> list[str]:
    return [
        name.removesuffix(".json")
        for name in storage.names(storage.join(url, "versions"))
        if name.endswith(".json")
    ]


def damage(store: Store) -> list[str]:
    """Reads every sample with its graphs, and every array, and says what fails."""
    store = store.with_labels()

    def problem(item: tuple[bool, int]) -> str | None:
        try:
            store[item[1]] if item[0] else store.recording(item[1])
        except DamagedError as error:
            return str(error)
        return None

    arrays = store.recordings.index[store.recordings["array"].notna()]
    with ThreadPoolExecutor(_THREADS) as pool:
        items = [(True, index) for index in range(len(store))] + [(False, index) for index in arrays]
        return list(dict.fromkeys(filter(None, pool.map(problem, items))))


@dataclass(frozen=True)
class Pruned:
    deleted: list[str]
    freed: int  # bytes
    kept: dict[str, str]  # why each other old version stays


def prune(url: str, keep: Collection[str] = (), drop: Collection[str] = (), dry_run: bool = False) -> Pruned:
    """Deletes the old versions that no run uses, and those in `drop`. `keep` names versions or runs.

    Only files of published versions go. A writer that counted on one of them finds out, and writes it again.
    """
    url = open_store(url).url
    with nullcontext() if dry_run else exclusively(url) as held:
        newest = open_store(url)
        reasons = _reasons_to_keep(newest, keep, drop)
        kept = {fingerprint: reason for fingerprint, reason in reasons.items() if reason}
        old = [fingerprint for fingerprint in reasons if fingerprint not in kept]
        doomed = set().union(*(contents(open_store(url, fingerprint)) for fingerprint in old))
        doomed -= contents(newest).union(*(contents(open_store(url, fingerprint)) for fingerprint in kept))
        sizes = _sizes(url)
        doomed &= sizes.keys()
        freed = sum(sizes[path] for path in doomed)
        if held:
            # Tables go after the versions, so an interrupted prune can still read what is left to delete.
            tables = {path for path in doomed if path.startswith("tables/")}
            for paths in (doomed - tables, {f"versions/{fingerprint}.json" for fingerprint in old}, tables):
                _remove(url, sorted(paths), held)
            unpin(url, old)
            Cache(url).retain(StoredFiles(url).has)
    return Pruned(old, freed, kept)


def _reasons_to_keep(newest: Store, keep: Collection[str], drop: Collection[str]) -> dict[str, str | None]:
    """For each old version, why it stays, or None."""
    known, runs = versions(newest.url), pinned(newest.url)
    named = {fingerprint for each in keep for fingerprint in _versions_named(each, newest.url, known)}
    for fingerprint in drop:
        if fingerprint not in known:
            raise UserError(f"--drop: {newest.url} has no version {fingerprint}. It has {', '.join(known)}.")
        if fingerprint in (newest.fingerprint, *named):
            raise UserError(f"--drop: {fingerprint} is the newest version, or --keep names it. Leave it out.")

    def reason(fingerprint: str) -> str | None:
        if fingerprint in drop:
            return None
        if fingerprint in runs:
            return f"used by {', '.join(runs[fingerprint])}"
        if fingerprint in named:
            return "named by --keep"
        if read_manifest(version_url(newest.url, fingerprint))["format_version"] == 1:
            return "written by an earlier release, which did not record its runs"
        return None

    return {fingerprint: reason(fingerprint) for fingerprint in known if fingerprint != newest.fingerprint}


def _versions_named(name: str, url: str, known: list[str]) -> list[str]:
    """The version itself, or those that a run's job.yaml names."""
    if name in known:
        return [name]
    with suppress(FileNotFoundError):
        job = storage.read(storage.join(storage.absolute(name), "job.yaml"))
        if found := [fingerprint for fingerprint in known if fingerprint.encode() in job]:
            return found
    raise UserError(f"--keep: {name} is no version of {url}, nor a run on one. It has {', '.join(known)}.")


def _remove(url: str, paths: list[str], held: lease.Lease) -> None:
    def remove(path: str) -> None:
        is_folder = path.startswith(f"{format_1.ARRAY_GROUP}/")
        (storage.remove_folder if is_folder else storage.remove)(storage.join(url, path))

    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(paths), _REMOVALS_PER_CHECK):
            held.check()
            list(pool.map(remove, paths[start : start + _REMOVALS_PER_CHECK]))
