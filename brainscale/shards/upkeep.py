"""Checking a store, and deleting what only its old versions use."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from brainscale import storage
from brainscale.errors import DamagedError, UserError
from brainscale.shards.store import Store, open_store

_THREADS = 8


def contents(store: Store) -> set[str]:
    """The tables, tars and array folders of one version."""
    arrays = {f"recordings.zarr/{name}" for name in store.recordings["array"].dropna()}
    return {entry["path"] for entry in store.manifest["tables"].values()} | set(store.samples.shard) | arrays


def bytes_of(url: str, parts: Collection[str]) -> int:
    return sum(size for path, size in storage.sizes(url).items() if "/".join(path.split("/")[:2]) in parts)


def versions(url: str) -> list[str]:
    return [
        name.removesuffix(".json")
        for name in storage.names(storage.join(url, "versions"))
        if name.endswith(".json")
    ]


def damage(store: Store) -> list[str]:
    """Reads every sample and array, and says what fails."""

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


def prune(url: str, keep: Collection[str], dry_run: bool) -> tuple[list[str], int]:
    """Returns the versions that go, and the bytes freed. Files of a version still being written are safe."""
    newest = open_store(url)
    url, known = newest.url, versions(newest.url)
    if unknown := set(keep) - set(known):
        raise UserError(f"--keep: {url} has no version {min(unknown)}. Its versions are {', '.join(known)}.")
    kept = {newest.fingerprint, *keep}
    old = [fingerprint for fingerprint in known if fingerprint not in kept]
    needed = set().union(*(contents(open_store(url, fingerprint)) for fingerprint in kept))
    doomed: set[str] = set()
    for fingerprint in old:
        doomed |= contents(open_store(url, fingerprint)) - needed
    freed = bytes_of(url, doomed)
    if not dry_run:
        # Tables go after the versions, so an interrupted prune can still read what is left to delete.
        tables = {path for path in doomed if path.startswith("tables/")}
        for path in [*(doomed - tables), *(f"versions/{fingerprint}.json" for fingerprint in old), *tables]:
            (storage.remove_folder if path.startswith("recordings.zarr/") else storage.remove)(
                storage.join(url, path)
            )
    return old, freed
