"""Spreads the recordings over Ray's workers. Small ones go in batches, since a task costs as much as one."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from brainscale.shards.entries import Entry
from brainscale.shards.receipts import Receipt
from brainscale.shards.tasks import Earlier, Task, shard_recordings

# A task uses the GPU only for its graph.
_GPU_SHARE = 0.25
_TASKS_PER_WORKER = 4
# The most in a batch: recordings, and the values that are read and written for them.
_BATCH_RECORDINGS, _BATCH_VALUES = 64, 2**23

Results = Iterator[tuple[Entry, Receipt | str]]


def _next_batch(task: Task, waiting: deque[Entry], most: int, alone: set[str]) -> list[Entry]:
    """A recording whose path is in `alone` shares its task with no other."""
    batch = [waiting.popleft()]
    values = task.values(batch[0])
    while waiting and len(batch) < min(most, _BATCH_RECORDINGS):
        values += task.values(waiting[0])
        if values > _BATCH_VALUES or {batch[0].recording.path, waiting[0].recording.path} & alone:
            break
        batch.append(waiting.popleft())
    return batch


def shard_on_ray(task: Task, entries: list[Entry], earlier: dict[str, Earlier]) -> Results:
    import ray

    from brainscale.ray_runtime import capacity, cluster

    may_use_gpus = attached.gpus if (attached := cluster()) else True
    needs = {"CPU": 1.0}
    is_for_gpus = task.is_large and task.spec.graph.search == "exact"
    if is_for_gpus and may_use_gpus and capacity.room(needs | {"GPU": _GPU_SHARE}):
        needs["GPU"] = _GPU_SHARE
    # A worker holds its GPU memory until it ends. Ray sees to that only for GPUs that `remote` itself names.
    remote: Any = ray.remote(max_calls=1 if "GPU" in needs else 0)(shard_recordings)
    shared, device = ray.put(task), "cuda" if "GPU" in needs else None
    waiting = deque(entries)
    running: dict[Any, list[Entry]] = {}
    suspects: set[str] = set()
    while waiting or running:
        # Looked up each time, because a cluster's nodes come and go.
        if not (nodes := [node for node in capacity.nodes().values() if capacity.room(needs, [node])]):
            capacity.wait_for_room(needs, 1, 1)
            continue
        most_running = _TASKS_PER_WORKER * capacity.room(needs, nodes)
        while waiting and len(running) < most_running:
            # Batches shrink towards the end, so that the workers finish together.
            batch = _next_batch(task, waiting, len(waiting) // most_running, suspects)
            # Told the memory, Ray queues large recordings instead of running out.
            memory = min(max(map(task.memory, batch)), int(max(node["memory"] for node in nodes)))
            options = remote.options(
                memory=memory, num_gpus=needs.get("GPU", 0), scheduling_strategy="SPREAD"
            )
            work = [(entry, earlier[entry.recording.path]) for entry in batch]
            running[options.remote(shared, work, device)] = batch
        if not (ready := ray.wait(list(running), timeout=10)[0]):
            continue
        batch = running.pop(ready[0])
        try:
            results = ray.get(ready[0])
        except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError):
            if len(batch) > 1:  # one recording must not fail the others
                suspects.update(entry.recording.path for entry in batch)
                waiting.extend(batch)
                continue
            url = batch[0].recording.files.url
            results = [f"{url} crashed its worker each time. It may need more memory."]
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        yield from zip(batch, results, strict=True)
