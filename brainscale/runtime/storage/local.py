"""What a local or mounted file system needs beyond fsspec."""

import errno
import glob as patterns
import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeVar

import numpy as np

# Seconds. A folder that another machine has just made may not be seen here yet.
_FOLDER_WAITS = (0.01, 0.1, 0.5, 1, 2)
_STALE_RETRIES = 8
_Result = TypeVar("_Result")


def with_fresh_handle(read: Callable[[], _Result]) -> _Result:
    """Calls `read`, which opens a file, and calls it again if NFS answers that the handle is stale.

    That happens when another machine replaces the file while it is open here, as a lease's holder does.
    """
    for _ in range(_STALE_RETRIES):
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return read()


def stamp(path: str) -> str:
    """No program can set the change time, and the inode tells files apart whose folders were swapped."""
    # Opening makes NFS ask its server, where `stat` could answer from a cache.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        found = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"


def read_block(path: str, start: int, end: int) -> memoryview:
    """NumPy asks for huge pages, so a large block takes fewer page faults than it would as bytes."""
    return np.fromfile(path, np.uint8, end - start, offset=start).data


def write(target: Path, fill: Callable[[IO[bytes]], object], exclusive: bool = False) -> None:
    for wait in _FOLDER_WAITS:
        with suppress(FileNotFoundError):
            return _write_in_folder(target, fill, exclusive)
        time.sleep(wait)
    return _write_in_folder(target, fill, exclusive)


def _write_in_folder(target: Path, fill: Callable[[IO[bytes]], object], exclusive: bool) -> None:
    # On a shared file system, a folder can be too present to make and yet too new to see.
    with suppress(FileExistsError):
        target.parent.mkdir(parents=True, exist_ok=True)
    partial = target if exclusive else target.with_name(f".{uuid.uuid4().hex}.partial")
    file = partial.open("xb")
    try:
        with file:
            fill(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def glob(root: str, pattern: str) -> list[str]:
    """fsspec's would pass over linked folders, and either would pass over those that it may not read."""
    parts = pattern.split("/")
    for depth in range(1, len(parts)):
        for folder in patterns.iglob("/".join(parts[:depth]) + "/", root_dir=root, recursive=True):
            os.scandir(os.path.join(root, folder)).close()
    return sorted(set(patterns.glob(pattern, root_dir=root, recursive=True)))
