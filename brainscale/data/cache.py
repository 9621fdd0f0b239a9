"""A store's cache: what each recording's inputs gave, so that no work is done twice.

A writer adds its entries to a journal as they come. Publishing gathers them into one file for each kind. They
lie in the store's `receipts` folder, and losing one only costs work.
"""

import json
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, Self

from brainscale.data.store import stored_arrays
from brainscale.errors import BrainscaleError, DamagedError
from brainscale.migrations import stores as format_1
from brainscale.runtime import storage

_THREADS = 16
# A journal's newest file is written again at most this often, until it is this large.
_JOURNAL_SECONDS, _JOURNAL_BYTES = 1, 2**20
_JOURNAL = "journal-"

# Each has the recording's `path` and `identity`.
CacheEntry = dict[str, Any]
Kind = Literal["header", "array", "tars"]
# By kind, and then by the digest of their inputs.
ByKind = dict[Kind, dict[str, CacheEntry]]
_KINDS: tuple[Kind, ...] = ("header", "array", "tars")


def _encoded(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _read(url: str) -> Any:
    with suppress(FileNotFoundError, DamagedError):
        return storage.read_json(url)
    return None


class Journal:
    """One writer's cache entries, in few files. A kill loses those that came within a second of a write."""

    def __init__(self, store_url: str) -> None:
        self._store_url = store_url
        self._written_at = -float("inf")
        self._is_written = True
        self._begin_file()

    def _begin_file(self) -> None:
        name = f"{_JOURNAL}{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
        self._url = storage.join(self._store_url, "receipts", name)
        self._entries: ByKind = {kind: {} for kind in _KINDS}

    def add(self, cache_entries: ByKind) -> None:
        for kind, new in cache_entries.items():
            self._entries[kind] |= new
        self._is_written = False
        if time.monotonic() - self._written_at > _JOURNAL_SECONDS:
            self._write()

    def _write(self) -> None:
        data = _encoded(self._entries)
        storage.write(self._url, data)
        self._written_at, self._is_written = time.monotonic(), True
        if len(data) > _JOURNAL_BYTES:
            self._begin_file()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_written:
            with suppress(BrainscaleError):  # which would hide the failure that ended the work
                self._write()


class Cache:
    """A store's cache entries at this moment."""

    def __init__(self, store_url: str) -> None:
        self._folder = storage.join(store_url, "receipts")
        self._names = storage.names(self._folder)
        self._journals = [name for name in self._names if name.startswith(_JOURNAL)]

    @cached_property
    def _journalled(self) -> list[ByKind]:
        with ThreadPoolExecutor(_THREADS) as pool:
            return list(filter(None, pool.map(_read, map(self._url, self._journals))))

    def _url(self, name: str) -> str:
        return storage.join(self._folder, name)

    def of(self, kind: Kind) -> dict[str, CacheEntry]:
        # Read first, because gathering writes the one file before it deletes the journals.
        journalled = self._journalled
        found = _read(self._url(f"{kind}.json")) or {}
        for cache_entries in journalled:
            found |= cache_entries[kind]
        return found

    def gather(self, cache_entries: ByKind) -> None:
        """Adds these, and forgets those of the same recordings' earlier files. Needs the store's lease."""
        current = {each["path"]: each["identity"] for each in cache_entries["header"].values()}
        for kind in _KINDS:
            others = {
                key: cached
                for key, cached in self.of(kind).items()
                if current.get(cached["path"]) in (None, cached["identity"])
            }
            storage.write(self._url(f"{kind}.json"), _encoded(others | cache_entries[kind]))
        self._remove(self._journals)

    def retain(self, is_wanted: Callable[[CacheEntry], bool]) -> None:
        """Keeps only the wanted cache entries of arrays and tars, and their headers. Needs the lease too."""
        kept: ByKind = {
            kind: {key: cached for key, cached in self.of(kind).items() if is_wanted(cached)}
            for kind in _KINDS[1:]
        }
        identities = {
            cached["identity"] for cache_entries in kept.values() for cached in cache_entries.values()
        }
        kept["header"] = {key: cached for key, cached in self.of("header").items() if key in identities}
        for kind, cache_entries in kept.items():
            storage.write(self._url(f"{kind}.json"), _encoded(cache_entries))
        self._remove(self._journals + format_1.unread_cache_files(self._names))

    def _remove(self, names: list[str]) -> None:
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(storage.remove, map(self._url, names)))


class StoredFiles:
    """The tars, graphs and arrays that a store has when it is first asked."""

    def __init__(self, store_url: str) -> None:
        self._store_url = store_url

    @cached_property
    def _paths(self) -> set[str]:
        return {
            f"{folder}/{name}"
            for folder in ("shards", "graphs")
            for name in storage.names(storage.join(self._store_url, folder))
        }

    @cached_property
    def arrays(self) -> set[str]:
        return stored_arrays(self._store_url)

    def has(self, cached: CacheEntry) -> bool:
        """Whether all that a cache entry names is there."""
        array = cached.get("array")
        if array and array not in self.arrays:
            return False
        tars = (place["shard"] for place in cached.get("samples", ()))
        return self._paths.issuperset([*tars, *cached.get("graphs", ())])
