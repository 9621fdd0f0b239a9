"""Whether a command may write to a location."""

import json
import posixpath
import uuid

import xxhash

from brainscale.errors import DamagedError, UserError
from brainscale.runtime import storage

# A command's `--out` replaces only what the same command wrote, and only while nobody has changed it.
#
# A table has no room for a mark, and a user's own table can have the same columns. So a hidden receipt lies
# next to each output, with the command's name and the file's checksum.

_BLOCK_BYTES = 2**22


def receipt_url(url: str) -> str:
    folder, name = posixpath.split(url)
    return posixpath.join(folder, f".{name}.brainscale")


def _receipt(url: str, command: str) -> bytes:
    checksum = xxhash.xxh3_128()
    with storage.open_stream(url, _BLOCK_BYTES) as file:
        while block := file.read(_BLOCK_BYTES):
            checksum.update(block)
    return json.dumps({"command": command, "checksum": checksum.hexdigest()}).encode()


def check_replaceable(url: str, command: str) -> None:
    """Refuses a file that holds anything but the command's own earlier output. Call it before the work."""
    if not storage.exists(url):
        return
    details = storage.info(url)
    if details["type"] == "directory":
        raise UserError(f"--out: {url} is a folder. Name a file.")
    if not details["size"]:  # as `mktemp` leaves it
        return
    if not storage.exists(receipt_url(url)) or storage.read(receipt_url(url)) != _receipt(url, command):
        raise UserError(
            f"--out: {url} exists, and `{command}` did not write it, or it has been changed since. "
            "Use a new name, or delete it."
        )


def claim(url: str, command: str) -> None:
    """Records that the command has just written this file."""
    storage.write(receipt_url(url), _receipt(url, command))


def write(url: str, data: bytes, command: str) -> None:
    check_replaceable(url, command)
    storage.write(url, data)
    claim(url, command)


# Tries whether a folder can hold a store or a run.


def try_folder(folder: str) -> str:
    """Does what stores and runs need, to a file of its own."""
    name = f".doctor-{uuid.uuid4().hex}"
    probe = storage.join(folder, name)
    storage.write(probe, b"brainscale", exclusive=True)
    try:
        if storage.read(probe, 5, 8) != b"sca" or name not in storage.names(folder):
            raise DamagedError(f"{folder} does not show a file that was just written. Use other storage.")
        try:
            storage.write(probe, b"", exclusive=True)
        except FileExistsError:
            return "can be written, read and listed"
        return (
            "can be written, read and listed, but ignores conditional writes: start a run only once at a time"
        )
    finally:
        storage.remove(probe)
