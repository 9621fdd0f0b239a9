"""A bounded cache of remote files' bytes on local disk, which a machine's workers and jobs share.

Each remote file has a sparse copy, in which what was never fetched reads as zeros. The caller checks all that
it is served, so a hole, a torn write or a deleted copy only costs a request, and processes need no lock.
"""

import logging
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from brainscale.runtime import storage

log = logging.getLogger(__name__)

# Trimming leaves an eighth of the cache free, and a process trims each time it has written a 64th. So eight
# processes together stay within the bound.
_FREE_PART, _UNCOUNTED_PART = 8, 64


def _folder() -> str:
    return os.path.join(tempfile.gettempdir(), f"brainscale-samples-{os.getuid()}")


@contextmanager
def emptied_afterwards() -> Iterator[None]:
    """Leaves nobody's recordings on the node. Another job that shares the cache fetches them again."""
    try:
        yield
    finally:
        with suppress(OSError):
            if not os.path.islink(_folder()):
                for entry in os.scandir(_folder()):
                    Path(entry.path).unlink(missing_ok=True)


class DiskCache:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._allowance = 0  # what this process may write before it trims again
        self._lock = threading.Lock()

    @cached_property
    def folder(self) -> str | None:
        """None where there is to be no cache."""
        if not self._most_bytes:
            return None
        path = _folder()
        with suppress(OSError):
            os.makedirs(path, 0o700, exist_ok=True)
            found = os.lstat(path)
            if found.st_uid == os.getuid() and stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o077:
                return path
        log.warning(f"No samples are cached on disk, since {path} is not a private folder. Set TMPDIR.")
        return None

    def _path(self, url: str) -> str:
        return f"{self.folder}/{storage.checksum(storage.without_options(url).encode())}"

    def read(self, url: str, start: int, end: int) -> bytes:
        """What lies in that range of the copy, which may be anything."""
        if self.folder:
            with suppress(OSError), open(self._path(url), "rb", buffering=0) as file:
                os.utime(file.fileno())
                return os.pread(file.fileno(), end - start, start)
        return b""

    def write(self, url: str, start: int, data: bytes | memoryview) -> None:
        """A disk that is full or fails takes nothing."""
        if not self.folder:
            return
        with self._lock, suppress(OSError):
            if len(data) > self._allowance:
                self._allowance = self._trim(self.folder, len(data))
            if len(data) <= self._allowance:
                self._allowance -= len(data)
                with open(os.open(self._path(url), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.seek(start)
                    file.write(data)

    def _trim(self, folder: str, wanted: int) -> int:
        """Deletes the copies that were used longest ago. Returns how many bytes may then be written."""
        copies = []
        for entry in os.scandir(folder):
            with suppress(FileNotFoundError):  # another process has deleted it
                copies.append((entry.stat().st_mtime_ns, 512 * entry.stat().st_blocks, entry.path))
        held = sum(size for _, size, _ in copies)
        # Checkpoints, Ray and paged weights need the same disk.
        most = min(self._most_bytes, (held + shutil.disk_usage(folder).free) // 2)
        for _, size, path in sorted(copies):
            if held <= most - most // _FREE_PART:
                break
            with suppress(FileNotFoundError):
                os.remove(path)
            held -= size
        return max(wanted, most // _UNCOUNTED_PART) if wanted <= most // _FREE_PART else 0
