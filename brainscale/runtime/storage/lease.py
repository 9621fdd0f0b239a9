"""One process at a time: one live job in a run folder, and one change to a store's versions.

The holder is whoever made the highest-numbered file in `lease/`, by an exclusive create, and it rewrites that
file every few seconds. A newcomer watches the file for changes, so no two clocks have to agree.
"""

import itertools
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil

from brainscale.errors import BrainscaleError, UserError
from brainscale.runtime import storage

log = logging.getLogger(__name__)

_LONGEST_RENEWAL = 3.0
_POLL_SECONDS = 0.3
_DEFAULT_SECONDS = 60.0

Holder = dict[str, Any]


@dataclass(frozen=True)
class Lease:
    folder: str
    number: int
    # Numbers start again where the folder has been deleted.
    id: str | None = None
    # Where the lease is lent: the file that names its borrower, and this borrower's id.
    loan: tuple[str, str] | None = None

    @property
    def url(self) -> str:
        return storage.join(self.folder, f"{self.number:08d}.json")

    def is_held(self) -> bool:
        with suppress(FileNotFoundError):
            return _newest(self.folder).number == self.number and _read(self).get("id") == self.id
        return False

    def check(self) -> None:
        """Call before each write that another job could see."""
        if not self.is_held():
            raise BrainscaleError(
                f"Another job has taken over {self.folder}, so this one commits nothing more."
            )
        if self.loan and storage.read_json(self.loan[0]) != self.loan[1]:
            raise BrainscaleError(
                f"Other workers have taken the place of these in {self.folder}, so these commit nothing more."
            )

    def lent(self, place: str) -> "Lease":
        """A copy for workers, which holds until the next loan for the same place.

        Workers that are cut off from the command cannot be ended, and may still reach the storage.
        """
        self.check()
        url, borrower = storage.join(self.folder, f"{place}.json"), uuid.uuid4().hex
        storage.write_json(url, borrower)
        return replace(self, loan=(url, borrower))


def _newest(folder: str) -> Lease:
    stems = (name.removesuffix(".json") for name in storage.names(folder))
    return Lease(folder, max((int(stem) for stem in stems if stem.isdigit()), default=0))


def _read(lease: Lease) -> Holder:
    with suppress(ValueError):  # its maker may have died before writing it
        return json.loads(storage.read(lease.url))
    return {}


def _machine() -> list[Any]:
    """Equal only where process ids mean the same: containers can share a host name."""
    namespace = "/proc/self/ns/pid"
    return [socket.gethostname(), psutil.boot_time(), os.path.exists(namespace) and os.readlink(namespace)]


def _name(holder: Holder) -> str:
    return f"process {holder['pid']} on {holder['machine'][0]}"


def _has_ended(holder: Holder) -> bool:
    if holder.get("released") or holder.get("machine") != _machine():
        return bool(holder.get("released"))
    try:
        return psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _live_holder(lease: Lease, seconds: float) -> Holder | None:
    """Watches the file until it is renewed, or has stood still for `seconds`.

    Raises FileNotFoundError if a newer lease replaces this one meanwhile.
    """
    first, started, told = _read(lease), time.monotonic(), False
    while not _has_ended(first) and time.monotonic() - started < seconds:
        time.sleep(_POLL_SECONDS)
        now = _read(lease)
        if now != first:
            return None if now.get("released") else now
        if not told and time.monotonic() - started > 3 * _LONGEST_RENEWAL:
            log.info(f"Waiting up to {seconds:.0f} s for the lease of an earlier job to lapse")
            told = True
    return None


def holder(url: str) -> str | None:
    """The live process that holds a run folder, in words. Writes nothing."""
    while (lease := _newest(storage.join(url, "lease"))).number:
        with suppress(FileNotFoundError):
            found: Holder | None = _read(lease)
            if found and (found.get("machine") != _machine() or _has_ended(found)):
                found = _live_holder(lease, 2.5 * found.get("interval", _LONGEST_RENEWAL))
            return _name(found) if found else None
    return None


def _acquire(folder: str, own: Holder, wait: bool) -> tuple[Lease, str | None]:
    """The lease, and its file's version where the bucket keeps versions."""
    told = False
    while True:
        previous = _newest(folder)
        other = None
        try:
            if previous.number:
                other = _live_holder(previous, float(_read(previous).get("seconds") or own["seconds"]))
        except FileNotFoundError:
            continue
        if other and not wait:
            raise UserError(
                f"A live job ({_name(other)}) holds {previous.url}. Stop it, or use another output."
            )
        if other:
            if not told:
                log.info(f"Waiting for {_name(other)}, which holds {previous.url}")
            told = True
            continue
        lease, version = Lease(folder, previous.number + 1, own["id"]), None
        # A retried request can find the file that its own first try made.
        with suppress(FileExistsError):
            version = storage.write(lease.url, json.dumps(own).encode(), exclusive=True)
        if lease.is_held():
            if previous.number:
                storage.remove(previous.url)
            return lease, version


def _renew(lease: Lease, own: Holder, version: str | None, ended: threading.Event) -> None:
    keeps_versions = False
    for renewal in itertools.count(1):
        released = ended.wait(own["interval"])
        # Through an outage, keep trying: the lease is lost only if another job takes it.
        with suppress(BrainscaleError):
            lease.check()
            content = json.dumps(own | {"renewal": renewal, "released": released}).encode()
            superseded, version = version, storage.write(lease.url, content)
            if superseded and superseded != version and not keeps_versions:
                try:
                    storage.remove_version(lease.url, superseded)
                except UserError:  # not allowed, so leave as few as will do
                    keeps_versions = True
                    own = own | {"interval": own["seconds"] / 4}
        if released:
            return


@contextmanager
def hold(url: str, seconds: float = _DEFAULT_SECONDS, *, wait: bool = False) -> Iterator[Lease]:
    """Holds the folder at `url`. If a live process has it, this raises, or with `wait` takes its turn."""
    own = {
        "machine": _machine(),
        "pid": os.getpid(),
        "id": uuid.uuid4().hex,
        "seconds": seconds,
        "interval": min(_LONGEST_RENEWAL, seconds / 4),
    }
    lease, version = _acquire(storage.join(url, "lease"), own, wait)
    ended = threading.Event()
    renewer = threading.Thread(target=_renew, args=(lease, own, version, ended), name="lease", daemon=True)
    renewer.start()
    try:
        yield lease
    finally:
        ended.set()
        renewer.join(2 * _LONGEST_RENEWAL)
