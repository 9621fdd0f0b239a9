"""From `brainscale run` to the end of its first step, against a process that imports torch and DeepSpeed.

The job has one worker and default settings, and its store is ready.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import yaml

from benchmarks.commands import COMMAND, simulated_store

IMPORTS = {
    "import torch, deepspeed": "import torch, deepspeed",
    # DeepSpeed imports MLflow where it is installed, which flatters us.
    "the same without MLflow": "import sys; sys.modules['mlflow'] = None; import torch, deepspeed",
}


def cpu_seconds(process):
    return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children(recursive=True)))


def importing(code):
    started, before = time.perf_counter(), sum(psutil.Process().cpu_times()[2:4])
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    return time.perf_counter() - started, sum(psutil.Process().cpu_times()[2:4]) - before


def first_step(job, output, *overrides):
    started = time.perf_counter()
    arguments = [*COMMAND, "run", job, f"output={output}", *overrides]
    with psutil.Popen(arguments, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        assert any(line.startswith("pretrain 1/") for line in process.stderr), "The run failed."
        seconds = time.perf_counter() - started, cpu_seconds(process)
        process.terminate()
        process.communicate()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--ray", action="store_true", help="Time compute.launcher=ray too.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.yaml")
        sections = {"pretrain": {}, "finetune": {"group": {"target": "group"}}}
        job.write_text(yaml.safe_dump({"data": simulated_store(folder, 40, 200, 120), **sections}))
        first_step(job, f"{folder}/warm-up")  # compiles the kernels, if they are not in the cache
        times = {}
        for repeat in range(options.repeats):
            for name, code in IMPORTS.items():
                times.setdefault(name, []).append(importing(code))
            times.setdefault("run", []).append(first_step(job, f"{folder}/run-{repeat}"))
            if options.ray:
                on_ray = first_step(job, f"{folder}/ray-{repeat}", "compute.launcher=ray")
                times.setdefault("run, under Ray", []).append(on_ray)
    medians = {name: list(map(statistics.median, zip(*each, strict=True))) for name, each in times.items()}
    for name, (wall, cpu) in medians.items():
        ratios = " and ".join(f"{wall / medians[each][0]:.2f}" for each in IMPORTS)
        print(f"{name:<26}{wall:6.2f} s, {ratios} times the two imports. CPU {cpu:.1f} s")


if __name__ == "__main__":
    main()
