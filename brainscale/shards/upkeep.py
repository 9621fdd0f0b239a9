"""Checking a store, and deleting what only its old versions use."""

from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from brainscale import storage
from brainscale.errors import DamagedError, UserError
from brainscale.migrations import stores as format_1
from brainscale.shards.arrays import array_paths
from brainscale.shards.pins import exclusively, pinned, unpin
from brainscale.shards.receipts import Cache, Files
from brainscale.shards.store import Store, open_store, read_manifest, version_url
from brainscale.storage import lease

_THREADS = 8
_REMOVALS_PER_CHECK = 64


def contents(store: Store) -> set[str]:
    """The tables and tars of one version, and the places where its arrays may lie."""
    store = store.with_labels()
    arrays = {path for name in store.recordings["array"].dropna() for path in array_paths(name)}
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
    """Reads every sample and array, and says what fails."""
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
        return [found for found in pool.map(problem, items) if found]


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
            Cache(url).retain(Files(url).has)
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
