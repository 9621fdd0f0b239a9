"""`doctor --cluster`: checking a cluster's nodes."""

import logging
import os
import re
import resource
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from brainscale.config.compute import Compute
from brainscale.errors import BrainscaleError, DamagedError
from brainscale.launch.ray_launcher import worker_needs
from brainscale.launch.worker_group import WorkerGroup
from brainscale.runtime import ray_runtime, ray_workers, storage
from brainscale.runtime.storage.outputs import try_folder

if TYPE_CHECKING:
    from brainscale.launch.worker_group import RemoteMonitor
    from brainscale.training.ranks import Ranks

log = logging.getLogger(__name__)


# What each rank of `doctor --cluster` tries: the scan, the storage, and the way to the other ranks.

_REDUCED_BYTES = {"cuda": 2**28, "cpu": 2**24}
_REDUCTIONS = 5
_SAMPLES = 64
_READ_THREADS = 32


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    failed: bool = False


def _backend(ranks: "Ranks") -> Finding:
    import torch

    from brainscale import kernels

    device = ranks.device
    subject = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"
    try:
        name = kernels.backend_name(device)
    except BrainscaleError as error:
        return Finding(subject, str(error), failed=True)
    if name == "reference" and not os.environ.get("BRAINSCALE_SCAN"):
        faults = (f"{each}: {kernels.fault(each, device)}" for each in kernels.candidates(device)[:-1])
        return Finding(subject, f"no fast scan works ({'; '.join(faults)})", failed=True)
    return Finding(subject, f"the scan's back end is {name}")


def nccl_transport(debug_log: str, nodes: int, adapters: list[str]) -> Finding:
    """From what NCCL says when it starts. `adapters` are the node's RDMA devices."""
    if nodes == 1:
        return Finding("transport", "NCCL, within one node")
    chosen = re.search(r"Using network (.+)", debug_log)
    network = chosen[1].strip() if chosen else "a network that it does not name"
    if network != "Socket":
        direct = ", with GPUDirect RDMA" if "GDRDMA" in debug_log else ""
        return Finding("transport", f"NCCL over {network}{direct}")
    if not adapters or os.environ.get("NCCL_IB_DISABLE") == "1":
        return Finding("transport", "NCCL over TCP")
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    limit = "unlimited" if locked == resource.RLIM_INFINITY else f"{locked} bytes"
    return Finding(
        "transport",
        f"NCCL over TCP, although the node has {', '.join(adapters)}. Check that the job has libibverbs and "
        f"/dev/infiniband, and may lock memory (now {limit}). NCCL_IB_DISABLE=1 in env accepts TCP.",
        failed=True,
    )


def _all_reduce(ranks: "Ranks") -> Finding:
    import torch
    import torch.distributed as dist

    size = _REDUCED_BYTES[ranks.device.type]
    values = torch.ones(size // 4, device=ranks.device)
    dist.all_reduce(values)  # the first one connects the ranks
    if not bool((values == ranks.size).all()):
        return Finding("all-reduce", "gives a wrong sum", failed=True)
    started = time.monotonic()
    for _ in range(_REDUCTIONS):
        dist.all_reduce(values)
    values[0].item()  # waits for the GPU
    seconds = (time.monotonic() - started) / _REDUCTIONS
    # What crosses each link of a ring, which is the figure that nccl-tests gives.
    rate = size / seconds * 2 * (ranks.size - 1) / ranks.size
    return Finding("all-reduce", f"{rate / 1e9:.2f} GB/s bus bandwidth among {ranks.size} ranks")


def _read_samples(url: str, rank: int) -> str:
    import numpy as np

    from brainscale.data.store import open_store

    store = open_store(url)
    chosen = np.random.default_rng(rank).permutation(len(store))[:_SAMPLES]
    started = time.monotonic()
    with ThreadPoolExecutor(_READ_THREADS) as pool:
        count = sum(1 for _ in pool.map(store.__getitem__, chosen))
    rate = store.samples["size"].iloc[chosen].sum() / (time.monotonic() - started)
    return f"{count} samples read and checked, at {rate / 1e6:.1f} MB/s"


def _location(url: str, witnessed: bool, rank: int) -> Finding:
    """`witnessed` says that the job's first node finds a store there."""
    try:
        if storage.exists(storage.join(url, "manifest.json")):
            return Finding(url, _read_samples(url, rank))
        if witnessed:
            raise DamagedError("this node does not see the store. Mount it, or use an s3:// URL.")
        return Finding(url, try_folder(url))
    except BrainscaleError as error:
        return Finding(url, str(error), failed=True)


def examine(stores: dict[str, bool], nodes: int, ranks: "Ranks", monitor: "RemoteMonitor") -> None:
    def tell(finding: Finding) -> None:
        monitor.post("finding", (ranks.rank, finding))

    tell(_backend(ranks))
    for url, witnessed in stores.items():
        tell(_location(url, witnessed, ranks.rank))
    if ranks.size == 1:
        return
    tell(_all_reduce(ranks))
    if ranks.device.type == "cpu":
        tell(Finding("transport", f"gloo over TCP, on {os.environ.get('GLOO_SOCKET_IFNAME')}"))
        return
    adapters = sorted(each.name for each in Path("/sys/class/infiniband").glob("*"))
    tell(nccl_transport(monitor.own_log.read(), nodes, adapters))


# The job of `doctor --cluster`: a rank on each GPU, or on each node, started as training's are.

_START_SECONDS = 300  # well within the job's time limit


def check_cluster(compute: Compute, urls: list[str], expected_nodes: int | None) -> None:
    """Prints each finding as it comes, so that a hang shows how far each rank has got."""
    cluster = ray_runtime.cluster()
    assert cluster is not None
    needs = worker_needs(compute)
    ray_workers.wait_for_room(needs, 1, 1)
    nodes = [node for node in ray_workers.nodes().values() if ray_workers.room(needs, [node])]
    size = ray_workers.room(needs) if "GPU" in needs else len(nodes)
    ray_workers.wait_for_room(needs, size, size)
    log.info(f"Checking {len(nodes)} node(s), with {size} rank(s)")
    addresses: dict[int, str] = {}
    failed: dict[str, set[str]] = defaultdict(set)

    def receive(kind: str, content: Any) -> None:
        if kind == "started":
            addresses[content.rank] = content.address
        elif kind == "finding":
            rank, finding = content
            verdict = "FAILED: " if finding.failed else ""
            line = f"{addresses[rank]} rank {rank}: {finding.subject}: {verdict}{finding.text}"
            print(storage.redact(line), flush=True)
            if finding.failed:
                failed[finding.subject].add(addresses[rank])

    stores = {url: storage.exists(storage.join(url, "manifest.json")) for url in urls}
    task = partial(examine, stores, len(nodes))
    group = WorkerGroup(task, size, needs, _START_SECONDS, cluster.folder, one_per_node="GPU" not in needs)
    failure = group.run(receive, bool)
    problems = [f"{subject} failed on {', '.join(sorted(where))}." for subject, where in failed.items()]
    if len(nodes) < (expected_nodes or 0):
        problems.append(f"Only {len(nodes)} of {expected_nodes} nodes can take a worker.")
    if failure:
        problems.append(failure)
    if problems:
        raise BrainscaleError("\n".join(problems))
    print(f"All checks passed on {len(nodes)} node(s)")
