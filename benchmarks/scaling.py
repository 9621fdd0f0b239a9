"""The real command's use of two cores.

Usage: python -m benchmarks.scaling
"""

import statistics
import tempfile
import time

from benchmarks.commands import PAPER, finish, job_file, simulated_store, start
from brainscale.training.run_folder import read_metrics

SAMPLES_PER_CORE, STEPS = 4, 6


def throughput(folder, store, name, runs, cores, **compute):
    """Samples per second of all the runs together, and a step's seconds."""
    outputs = [f"{folder}/{name}-{number}" for number in range(runs)]
    pretrain = {"steps": STEPS, "batch_size": SAMPLES_PER_CORE * cores}
    jobs = [job_file(output, store, model=PAPER, pretrain=pretrain, compute=compute) for output in outputs]
    for process in [start("run", job) for job in jobs]:
        finish(process)
    # Without the first and last steps, during which a run beside this one may not be training.
    steps = [
        statistics.median(line["seconds"] for line in read_metrics(f"{each}/pretrain")[1:-1])
        for each in outputs
    ]
    return sum(SAMPLES_PER_CORE * cores / seconds for seconds in steps), steps[0]


def seconds(*arguments):
    began = time.perf_counter()
    finish(start(*arguments))
    return time.perf_counter() - began


def main():
    with tempfile.TemporaryDirectory() as folder:
        print(f"brainscale --help: {statistics.median(seconds('--help') for _ in range(5)):.2f} s\n")
        store = simulated_store(f"{folder}/large", 8, 11_776, 64)
        print("| on two cores | a step | samples/s | share |\n" + "|---" * 4 + "|")
        layouts = {
            "Two independent runs": (2, 1, {}),
            "Two workers": (1, 2, {"launcher": "ray", "workers": 2}),
            "One worker with two threads": (1, 2, {"threads": 2}),
        }
        best = None
        for name, (runs, cores, compute) in layouts.items():
            rate, step = throughput(folder, store, name.replace(" ", "-"), runs, cores, **compute)
            best = best or rate
            print(f"| {name} | {step:.1f} s | {rate:.2f} | {rate / best:.0%} |", flush=True)


if __name__ == "__main__":
    main()
