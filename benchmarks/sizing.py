"""`brainscale inspect JOB` beside what the job then takes.

Usage: python -m benchmarks.sizing
"""

import math
import re
import subprocess
import tempfile

from benchmarks.commands import COMMAND, finish, job_file, simulated_store, start
from brainscale.training.run_folder import CheckpointFolder

PRETRAIN, HEAD = {"steps": 2, "batch_size": 8}, {"target": "group", "epochs": 1, "batch_size": 8}
# Units, time points, and the job's sections.
JOBS = {
    "`small`, pretraining": (11_776, 64, {"pretrain": PRETRAIN}),
    "`paper`, pretraining": (
        11_776,
        64,
        {"pretrain": PRETRAIN | {"batch_size": 2}, "model": {"preset": "paper"}},
    ),
    "`small`, a head from scratch": (11_776, 64, {"finetune": {"head": HEAD | {"batch_size": 4}}}),
    "`large`, pretraining": (
        200,
        200,
        {"pretrain": PRETRAIN | {"batch_size": 4}, "model": {"preset": "large"}},
    ),
    "`paper`, FST-Mamba": (
        200,
        200,
        {"finetune": {"head": HEAD | {"model": "fst-mamba"}}, "model": {"preset": "paper"}},
    ),
}


def estimate(job):
    text = subprocess.run([*COMMAND, "inspect", job], capture_output=True, text=True, check=True).stdout
    sizes = [
        float(size) * 1000 ** " kMG".index(unit)
        for size, unit in re.findall(r"(?:memory per worker|checkpoint): about ([\d.]+) ([kMG])B", text)
    ]
    return int(re.search(r"to train: ([\d,]+)", text)[1].replace(",", "")), *sizes


def main():
    print("| job | units × time | parameters | memory, MB | checkpoint, MB |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        stores = {
            size: simulated_store(f"{folder}/{size[0]}", 8, *size)
            for size in {job[:2] for job in JOBS.values()}
        }
        for number, (name, (units, time_points, sections)) in enumerate(JOBS.items()):
            job = job_file(output := f"{folder}/run-{number}", stores[units, time_points], **sections)
            (parameters, *sizes), peak = estimate(job), finish(start("run", job))
            checkpoints = CheckpointFolder(
                f"{output}/{'pretrain' if 'pretrain' in sections else 'finetune/head'}"
            )
            manifest = checkpoints.manifest(checkpoints.steps()[0])
            assert parameters == sum(map(math.prod, manifest.shapes.values()))
            measured = peak, sum(file.size for file in manifest.files.values())
            cells = (
                f"{a / 1e6:,.0f} / {b / 1e6:,.0f} ({a / b - 1:+.0%})"
                for a, b in zip(sizes, measured, strict=True)
            )
            print(
                f"| {name} | {units:,} × {time_points} | {parameters:,} | {' | '.join(cells)} |", flush=True
            )


if __name__ == "__main__":
    main()
