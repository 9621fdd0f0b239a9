"""The size of a store, and the work of sharding it."""

import math
from dataclasses import dataclass

from brainscale.shards.entries import Entry, Plan
from brainscale.shards.store import Store
from brainscale.shards.tasks import Task, task_of

# Seconds of one core, fitted to runs such as those of `benchmarks/estimates.py`.
_PER_RECORDING, _PER_SAMPLE, _PER_BYTE = 0.007, 0.001, 2e-9
_PER_VALUE, _PER_FILTERED_VALUE = 2e-8, 1.3e-7
# An image is decompressed whole, whatever its units. One that is only described is on MNI's 2 mm grid.
_PER_VOXEL, _USUAL_GRID = 5e-9, (91, 109, 91)
# The exact graph takes a product for each pair and time point. An edge is replaced each time that a better
# one turns up, which is about as often as the logarithm of the candidates for each edge.
_PER_PRODUCT, _PER_PAIR, _PER_EDGE = 1e-11, 4e-10, 1e-7
# The approximate one, for each unit and time point, and for each unit.
_PER_SEARCHED_VALUE, _PER_SEARCHED_UNIT = 2e-7, 2e-5


@dataclass(frozen=True)
class StoreNeeds:
    recordings: int
    samples: int
    sample_bytes: int  # of all samples, which training reads
    total_bytes: int
    # Unknown for a store that is there already.
    files: int | None = None
    core_seconds: float | None = None


def _graph_seconds(task: Task, time_points: int) -> float:
    units, graph = len(task.units.table), task.spec.graph
    edges = units * graph.neighbours * math.log1p(units / graph.neighbours)
    exact = units**2 * (_PER_PRODUCT * time_points + _PER_PAIR) + _PER_EDGE * edges
    approximate = units * (_PER_SEARCHED_VALUE * time_points + _PER_SEARCHED_UNIT)
    return exact if graph.search == "exact" else min(exact, approximate)


def _core_seconds(task: Task, entry: Entry) -> float:
    recording, clean = entry.recording, task.spec.clean
    is_filtered = clean.high_pass or clean.low_pass or clean.notch or clean.resample
    reading = (
        (_PER_FILTERED_VALUE if is_filtered else _PER_VALUE)
        * len(task.units.table)
        * recording.header.time_points
    )
    if recording.family == "volumes":
        voxels = math.prod(task.units.lookup.get("shape", _USUAL_GRID))
        reading += _PER_VOXEL * voxels * recording.header.time_points
    if task.graph_over == "recording":
        graphs = _graph_seconds(task, recording.time_points)
    else:
        graphs = sum(span.count * _graph_seconds(task, span.length) for span in entry.spans)
    writing = _PER_SAMPLE * len(entry.spans) + _PER_BYTE * sum(task.expected_bytes(entry))
    return _PER_RECORDING + reading + graphs + writing


def store_needs(part: Plan | Store) -> StoreNeeds:
    samples = part.tables.narrow_samples
    recordings = len(part.tables.narrow_recordings)
    if isinstance(part, Store):
        size = int(samples["size"].sum())
        return StoreNeeds(recordings, len(samples), size, size)
    task = task_of(part)
    # A described cohort has one entry many times.
    entries = part.entries[:1] if part.entries[0] is part.entries[-1] else part.entries
    copies = recordings // len(entries)
    sizes = [task.expected_bytes(entry) for entry in entries]
    return StoreNeeds(
        recordings,
        len(samples),
        copies * sum(tars for _, tars in sizes),
        copies * sum(map(sum, sizes)),
        copies * sum(map(task.expected_files, entries)),
        copies * sum(_core_seconds(task, entry) for entry in entries),
    )
