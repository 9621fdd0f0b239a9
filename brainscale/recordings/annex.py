"""Files that a clone of a data set names but has not fetched."""

import os
from contextlib import suppress

from brainscale.errors import UserError
from brainscale.runtime import storage

_LONGEST_POINTER = 1024
_DATALAD = "is a git-annex link whose content is not here. Fetch it with `datalad get` or `git annex get`."
_POINTERS = {
    b"/annex/objects/": _DATALAD,
    b"version https://git-lfs": "is a Git LFS pointer, and not the file. Fetch it with `git lfs pull`.",
}


def check_content(url: str, start: bytes) -> None:
    for mark, problem in _POINTERS.items():
        if mark in start[:32]:
            raise UserError(f"{url} {problem}")


def check_fetched(url: str) -> None:
    """Raises if the file is a dangling link or a pointer."""
    path = url.removeprefix("file://")
    if os.path.islink(path) and not os.path.exists(path):
        if "annex/" in (target := os.path.realpath(path)):
            raise UserError(f"{url} {_DATALAD}")
        raise UserError(
            f"{url} is a link to {target}, which does not exist. Restore that file or, in a DataLad data "
            "set, fetch it with `datalad get`."
        )
    with suppress(FileNotFoundError):
        details = storage.info(url)
        if details["type"] == "file" and 0 < details["size"] < _LONGEST_POINTER:
            check_content(url, storage.read(url))


def read_fetched(url: str) -> bytes:
    try:
        data = storage.read_input(url)
    except UserError:
        check_fetched(url)
        raise
    check_content(url, data)
    return data
