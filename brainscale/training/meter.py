"""What a step achieves on its device: FLOP/s and utilisation, and traces of chosen steps."""

import os
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
from torch.autograd.profiler import profile

from brainscale.kernels import flops
from brainscale.runtime import storage
from brainscale.training.ranks import Ranks
from brainscale.training.run_folder import Line

_PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"}
# The side of the square matrices that bring each kind of device near its peak, and how often they are timed.
_SIDES, _ROUNDS = {"cpu": 512, "cuda": 4096}, 8


@cache
def peak_flops(device: torch.device, bf16: bool) -> float:
    """Measures this worker's best rate for a large matrix product. A CPU's scan is always in float32."""
    side, dtype = _SIDES[device.type], torch.bfloat16 if bf16 and device.type == "cuda" else torch.float32
    matrix = torch.randn(side, side, dtype=dtype, device=device, generator=torch.Generator(device))
    product, wait, times = torch.empty_like(matrix), torch.get_device_module(device).synchronize, []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        torch.mm(matrix, matrix, out=product)
        wait(device)
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)


def product_flops(profiler: profile) -> int:
    """Adds up the matrix products. Autocast calls a product again inside itself, which counts once."""
    assert profiler.kineto_results is not None
    events = (event for event in profiler.kineto_results.events() if event.name() in _PRODUCTS)
    total = 0
    busy_until: dict[int, int] = {}  # by thread
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.start_ns() >= busy_until.get(event.start_thread_id(), 0):
            total += event.flops()
            busy_until[event.start_thread_id()] = event.end_ns()
    return total


@dataclass
class Meter:
    """The profiler only watches. A dispatch mode could change how a step rounds, and so a resumed run."""

    ranks: Ranks
    bf16: bool
    stage_url: str
    traced_steps: Collection[int]
    # This rank's operations in a step, for each kind of input. They are counted at its first step.
    _counts: dict[int, int] = field(default_factory=dict)

    @contextmanager
    def watching(self, step: int, kind: int) -> Iterator[None]:
        is_traced = step in self.traced_steps
        # Profilers do not nest, and the user may have started one.
        if (kind in self._counts and not is_traced) or torch.autograd._profiler_enabled():
            yield
            return
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints each start and stop
        device = "cuda" if is_traced and self.ranks.device.type == "cuda" else None
        with (
            profile(use_device=device, use_kineto=True, with_flops=True) as profiler,
            flops.counted() as scans,
        ):
            yield
        if kind not in self._counts:
            self._counts[kind] = product_flops(profiler) + sum(scans)
        if is_traced:
            with tempfile.TemporaryDirectory() as folder:
                profiler.export_chrome_trace(path := f"{folder}/trace.json")
                name = f"traces/step-{step:08d}-rank-{self.ranks.rank}.json"
                storage.write(storage.join(self.stage_url, name), Path(path).read_bytes())

    def rates(self, kind: int, seconds: float) -> Line:
        """All ranks do the same work, padding included."""
        if kind not in self._counts:
            return {}
        own = self._counts[kind] / seconds
        peak = peak_flops(self.ranks.device, self.bf16)
        return {"flops_per_second": own * self.ranks.size, "utilisation": own / peak}
