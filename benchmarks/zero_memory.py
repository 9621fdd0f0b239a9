"""The peak resident memory of a ZeRO-3 worker, with one CPU worker and with two.

Usage: python -m benchmarks.zero_memory [KEY=VALUE ...]

It runs the real commands on the default encoder, at 102 million parameters. Each stage builds or loads its
model, takes a few steps, writes a checkpoint and exports. KEY=VALUE overrides a key of the job.
"""

import math
import sys
import tempfile

import psutil

from benchmarks.commands import job_file, simulated_store
from benchmarks.meter import Meter, peak_bytes
from brainscale.training.run_folder import CheckpointFolder

MODEL = {"preset": "large", "width": 992}
STEPS = {"steps": 3, "batch_size": 2}
HEAD = {"epochs": 1, "batch_size": 2, "target": "group"}


class WorkerMeter(Meter):
    """Leaves out the command's own process, which is no worker."""

    def peak_of(self, process):
        return 0 if process.ppid() == psutil.Process().pid else peak_bytes(process)


def measure(folder, store, workers, overrides):
    meter, output = WorkerMeter(), f"{folder}/run-{workers}"
    compute = {"launcher": "ray", "workers": workers, "zero_stage": 3}
    sections = {"model": MODEL, "compute": compute}
    meter.brainscale(
        "Pretraining", "pretrain", job_file(output, store, pretrain=STEPS, **sections), *overrides
    )
    for name, mode in (("Fine-tuning all weights", "full"), ("Fine-tuning on a frozen encoder", "frozen")):
        head = HEAD | {"mode": mode, "init": f"{output}/pretrain/model"}
        job = job_file(f"{output}-{mode}", store, finetune={"group": head}, **sections)
        meter.brainscale(name, "finetune", job, *overrides)
    checkpoints = CheckpointFolder(f"{output}/pretrain")
    shapes = checkpoints.manifest(checkpoints.steps()[0]).shapes.values()
    return meter.costs, sum(map(math.prod, shapes))


def main():
    with tempfile.TemporaryDirectory() as folder:
        store = simulated_store(folder, 8, 200, 32)
        (alone, parameters), (shared, _) = (measure(folder, store, n, sys.argv[1:]) for n in (1, 2))
    print(f"| {parameters:,} parameters | one worker | each of two | share |\n" + "|---" * 4 + "|")
    for name in alone:
        one, two = alone[name].peak, shared[name].peak
        print(f"| {name} | {one / 1e6:,.0f} MB | {two / 1e6:,.0f} MB | {two / one:.1%} |")


if __name__ == "__main__":
    main()
