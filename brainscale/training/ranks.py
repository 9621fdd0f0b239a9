"""The ranks of a job, and their communication."""

import atexit
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from brainscale.config.compute import Compute
from brainscale.errors import BrainscaleError, DamagedError, StorageError, UserError
from brainscale.runtime.jit import prepare_triton_cache

log = logging.getLogger(__name__)


# The workers of a job, and the few collectives that training needs.

LONGEST_WAIT = timedelta(days=7)
_ERRORS = {error.__name__: error for error in (UserError, DamagedError, StorageError)}


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    control: Any  # the gloo group of `exchange`
    # For checkpoints, whose thread must not interleave its calls with the training loop's.
    background: Any

    def sum(self, values: Tensor) -> Tensor:
        total = values.detach().to(self.device, copy=True).contiguous()
        dist.all_reduce(total)
        return total

    def concatenate(self, values: Tensor) -> Tensor:
        parts = [torch.empty_like(values, memory_format=torch.contiguous_format) for _ in range(self.size)]
        if values.numel():
            dist.all_gather(parts, values.detach().contiguous())
        return torch.cat(parts)

    def exchange(self, value: Any, background: bool = False) -> list[Any]:
        """Every rank's value, which has to be JSON."""
        return exchange(value, self.background if background else self.control)

    def together(self, work: Callable[[], Any], background: bool = False) -> list[Any]:
        """Every rank's result. If one rank fails, all raise its error instead of waiting for it."""
        try:
            outcome = {"result": work()}
        except BrainscaleError as error:
            outcome = {"error": type(error).__name__, "message": str(error)}
        outcomes = self.exchange(outcome, background)
        for each in outcomes:
            if "error" in each:
                raise _ERRORS.get(each["error"], BrainscaleError)(each["message"])
        return [each["result"] for each in outcomes]


def exchange(value: Any, group: Any) -> list[Any]:
    """Over a gloo group. torch's own collectives for objects would unpickle what comes from the network."""
    data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    sizes = [torch.zeros(1, dtype=torch.long) for _ in range(dist.get_world_size())]
    dist.all_gather(sizes, torch.tensor([len(data)]), group)
    longest = int(torch.cat(sizes).max())
    parts = [torch.empty(longest, dtype=torch.uint8) for _ in sizes]
    dist.all_gather(parts, torch.cat([data, data.new_zeros(longest - len(data))]), group)
    return [json.loads(part[: int(size)].numpy().tobytes()) for part, size in zip(parts, sizes, strict=True)]


def uses_gpus(compute: Compute) -> bool:
    if compute.device == "cuda" and not torch.cuda.is_available():
        raise UserError("compute.device is cuda, but torch sees no GPU. Check the driver, or use cpu.")
    return compute.device != "cpu" and torch.cuda.is_available()


def stay_on_loopback() -> None:
    """For jobs on one machine. gloo would otherwise look up the host's name and listen there."""
    loopback = "lo" if "lo" in psutil.net_if_addrs() else "lo0"
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback


def use_interface_of(address: str) -> None:
    """For jobs on several nodes, unless the user has chosen. A host's name often resolves to loopback."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without =, it is a prefix


def host_store(address: str, size: int, announce: Callable[[tuple[str, int]], object]) -> dist.Store:
    """Rank 0's end of a rendezvous. Unless it is handed a socket, torch listens on every interface."""
    listener = socket.create_server(
        (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
    )
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        address, port, size, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    announce((address, port))
    return store


def join_ranks(gpu: int | None, threads: int, **rendezvous: Any) -> Ranks:
    """`rendezvous` goes to `init_process_group`; without it, torchrun's environment is used.

    The group lasts as long as the process, because DeepSpeed keeps handles to it.
    """
    device = torch.device("cpu" if gpu is None else f"cuda:{gpu}")
    if gpu is not None:
        torch.cuda.set_device(device)
        prepare_triton_cache()
    # DeepSpeed picks its device from these.
    os.environ |= {"DS_ACCELERATOR": device.type, "LOCAL_RANK": str(gpu or 0)}
    torch.set_num_threads(threads)
    if not dist.is_initialized():
        dist.init_process_group("gloo" if gpu is None else "nccl", **rendezvous)
        # NCCL would wait for other ranks, which may be stuck in a collective.
        if gpu is None or dist.get_world_size() == 1:
            atexit.register(dist.destroy_process_group)
    return Ranks(dist.get_rank(), dist.get_world_size(), device, *_gloo_groups(dist.group.WORLD))


@cache
def _gloo_groups(world: object) -> tuple[Any, Any]:
    """Makes the control and the background group, once for each `world`, since their threads never end."""
    control, background = (dist.new_group(backend="gloo") for _ in range(2))
    # Connecting keeps torch's time-out. After that, the watchdog ends a wait long before these would.
    for group in (control, background):
        distributed_c10d._set_pg_timeout(LONGEST_WAIT, group)
    return control, background


# Ends a worker that waits for another for too long, and says which one did not arrive.
#
# A collective's own time-out names nobody, and NCCL's aborts the process. So each rank keeps posting how many
# collectives it has entered. One that has entered fewer than the waiting rank, or posts no more, is missing.

_POSTS_PER_LIMIT, _LONGEST_PAUSE = 10, 15.0


class _Watchdog:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._pause = min(seconds / _POSTS_PER_LIMIT, _LONGEST_PAUSE)
        # A connection of its own, which a rendezvous on the main thread cannot block.
        own = distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]
        self._store = dist.PrefixStore("watchdog", own)
        self._calls = ThreadPoolExecutor(1, "watchdog")
        self._known = set(distributed_c10d._world.pg_map)
        self._posts = 0
        self.done = threading.Event()
        assert dist.group.WORLD is not None
        self._allow_time(dist.group.WORLD)

    def _allow_time(self, group: dist.ProcessGroup) -> None:
        distributed_c10d._set_pg_timeout(timedelta(seconds=2 * self._seconds + 60), group)

    def _entered(self) -> int:
        groups = list(distributed_c10d._world.pg_map)
        for group in set(groups) - self._known:  # DeepSpeed makes its own
            self._allow_time(group)
            self._known.add(group)
        return sum(group._get_sequence_number_for_group() for group in groups)  # type: ignore[attr-defined]

    def _post(self, entered: int) -> None:
        self._posts += 1
        post = {"entered": entered, "number": self._posts, "host": socket.gethostname()}
        self._store.set(str(dist.get_rank()), json.dumps(post))

    def _read(self) -> dict[int, dict]:
        ranks = (rank for rank in range(dist.get_world_size()) if self._store.check([str(rank)]))
        return {rank: json.loads(self._store.get(str(rank))) for rank in ranks}

    def _missing(self, entered: int) -> list[str]:
        before = self._read()
        for _ in range(3):
            self.done.wait(self._pause)
            self._post(entered)
        now = self._read()
        missing = []
        for rank in range(dist.get_world_size()):
            if rank not in now:
                missing.append(f"rank {rank}")
            elif now[rank]["entered"] < entered or now[rank] == before.get(rank):
                missing.append(f"rank {rank} on {now[rank]['host']}")
        return missing

    def _check(self, entered: int, stalled: bool) -> list[str]:
        self._post(entered)
        return self._missing(entered) if stalled else []

    def watch(self) -> None:
        entered, since = -1, time.monotonic()
        while not self.done.wait(self._pause):
            if (now := self._entered()) != entered:
                entered, since = now, time.monotonic()
            stalled = time.monotonic() - since > self._seconds
            try:
                missing = self._calls.submit(self._check, entered, stalled).result(self._seconds)
            except (TimeoutError, RuntimeError):
                missing = ["rank 0, which holds the rendezvous,"] if stalled else []
            if missing and self._entered() == entered and not self.done.is_set():
                log.error(
                    f"Rank {dist.get_rank()} has waited {time.monotonic() - since:.0f} s in a collective, "
                    f"and {' and '.join(missing)} did not arrive. If it is only slow, raise "
                    "compute.collective_seconds."
                )
                time.sleep(self._pause)  # for the message to leave, and for the other ranks to say theirs
                os._exit(1)  # the main thread cannot be interrupted


@contextmanager
def watched(seconds: float) -> Iterator[None]:
    """Every rank enters this at the same point."""
    if dist.get_world_size() == 1:
        yield
        return
    watchdog = _Watchdog(seconds)
    thread = threading.Thread(target=watchdog.watch, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        watchdog.done.set()
        thread.join(1)
