"""The job of `doctor --cluster`: a rank on each GPU, or on each node, started as training's are."""

import logging
from collections import defaultdict
from functools import partial
from typing import Any

from brainscale import ray_runtime, storage
from brainscale.clusters.findings import examine
from brainscale.config.compute import Compute
from brainscale.errors import BrainscaleError
from brainscale.ray_runtime import capacity
from brainscale.training.ray_launcher import worker_needs
from brainscale.training.worker_group import WorkerGroup

log = logging.getLogger(__name__)

_START_SECONDS = 300  # well within the job's time limit


def check_cluster(compute: Compute, urls: list[str], expected_nodes: int | None) -> None:
    """Prints each finding as it comes, so that a hang shows how far each rank has got."""
    cluster = ray_runtime.cluster()
    assert cluster is not None
    needs = worker_needs(compute)
    capacity.wait_for_room(needs, 1, 1)
    nodes = [node for node in capacity.nodes().values() if capacity.room(needs, [node])]
    size = capacity.room(needs) if "GPU" in needs else len(nodes)
    capacity.wait_for_room(needs, size, size)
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
