"""The whole job on a simulated biobank in MinIO: each stage's time, and the largest process's memory.

Usage: python -m benchmarks.biobank [RECORDINGS ...] [KEY=VALUE ...]

It needs `minio` on the PATH, and 0.25 MB of temporary disk for each recording. The sizes are 4,000 and 40,000
by default. KEY=VALUE overrides a key of the job.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import yaml

from benchmarks.commands import COMMAND
from benchmarks.meter import Meter, peak_bytes
from brainscale.recordings.tables import to_tsv
from brainscale.runtime import storage
from brainscale.training.run_folder import read_metrics, read_resumes
from tests.support.minio import Minio

PARCELS, NETWORKS, TIME_POINTS = 200, 8, 64
STEPS, KILLED_AFTER = 60, 20
# In patients, two networks correlate by about this much more.
EFFECT = 0.2
PLAN = """
import sys, time
from brainscale.config.spec import load_spec
from brainscale.data.planning import plan_store
spec, start = load_spec(sys.argv[1]), time.process_time()
plan_store(spec)
print(time.process_time() - start)
"""


def simulate(root, count):
    """Each parcel is its network's time course plus as much noise. Every other person is a patient."""
    network = np.arange(PARCELS) % NETWORKS

    def write(number):
        rng, file = np.random.default_rng(number), io.BytesIO()
        courses = rng.standard_normal((TIME_POINTS, NETWORKS), np.float32)
        courses[:, 1] += EFFECT * (number % 2) * courses[:, 0]
        np.save(file, courses[:, network] + rng.standard_normal((TIME_POINTS, PARCELS), np.float32))
        storage.write(f"{root}/sub-{number:06d}.npy", file.getvalue())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(count)))
    rng = np.random.default_rng(0)
    people = {
        "participant_id": [f"sub-{number:06d}" for number in range(count)],
        "group": np.resize(["control", "patient"], count),
    }
    storage.write(f"{root}/participants.tsv", to_tsv(pd.DataFrame(people)))
    places = rng.uniform(-50, 50, (NETWORKS, 3))[network] + rng.normal(0, 8, (PARCELS, 3))
    units = pd.DataFrame(places.round(1), columns=["x", "y", "z"]).assign(
        name=[f"parcel-{number}" for number in range(PARCELS)], system=[f"network-{n}" for n in network]
    )
    storage.write(f"{root}/units.tsv", to_tsv(units))


def write_files(folder, bucket):
    spec = {
        "store": f"{bucket}/store",
        "source": {"root": f"{bucket}/raw", "recordings": "sub-*.npy", "repetition_time": 2},
        "units": {"table": "units.tsv"},
    }
    job = {
        "data": str(folder / "spec.yaml"),
        "output": f"{bucket}/run",
        "pretrain": {"steps": STEPS, "checkpoint_every": KILLED_AFTER},
        "finetune": {"group": {"target": "group", "epochs": 1}},
    }
    for name, values in (("spec.yaml", spec), ("job.yaml", job)):
        (folder / name).write_text(yaml.safe_dump(values))
    return str(folder / "spec.yaml"), str(folder / "job.yaml")


def train(meter, job, overrides, run):
    def is_there(path):
        return lambda: storage.exists(f"{run}/{path}")

    checkpoint = is_there(f"pretrain/checkpoints/step-{KILLED_AFTER:08d}/manifest.json")
    meter.brainscale("pretrain, until the kill", "pretrain", job, *overrides, kill_when=checkpoint)
    meter.brainscale("resume", "pretrain", job, *overrides)
    assert read_resumes(f"{run}/pretrain") and len(read_metrics(f"{run}/pretrain")) == STEPS
    exported = is_there("finetune/group/model/config.json")
    meter.brainscale("fine-tune", "finetune", job, *overrides, then=(exported, "baselines"))
    meter.brainscale("report", "report", run)

    for stage in ("pretrain", "finetune/group"):
        lines = pd.DataFrame(read_metrics(f"{run}/{stage}"))
        print(
            f"{stage}: {len(lines)} steps in {lines.seconds.sum():.1f} s, with a median of "
            f"{lines.seconds.median():.3f} s and {lines.samples_per_second.median():.0f} samples/s."
        )
    scores = storage.read_json(f"{run}/finetune/group/scores.json")
    print(
        f"AUROC on {scores['n']:,} people: {scores['test']['auroc']:.3f}, and "
        f"{scores['baseline']['test']['auroc']:.3f} by {scores['baseline']['name']}."
    )


def apply(meter, bucket, count):
    model, store = f"{bucket}/run/finetune/group/model", f"{bucket}/store"
    for workers in ("1", "2"):
        out = ["--out", f"{bucket}/predicted-{workers}.tsv", "--workers", workers]
        meter.brainscale(f"predict, {workers} worker(s)", "predict", model, store, *out)
    one, two = (pd.read_table(io.BytesIO(storage.read(f"{bucket}/predicted-{n}.tsv"))) for n in (1, 2))
    assert len(one) == count
    pd.testing.assert_frame_equal(one, two, atol=1e-5)
    meter.brainscale("embed, 2 workers", "embed", model, store, "--out", f"{bucket}/codes", "--workers", "2")


def estimate(job, overrides, count):
    """What `doctor` and `inspect` say of the cohort before it exists."""
    cohort = [f"cohort.people={count}", f"cohort.units={PARCELS}", f"cohort.time_points={TIME_POINTS}"]
    for command in ("doctor", "inspect"):
        subprocess.run([*COMMAND, command, job, *overrides, *cohort], check=True)


def measure(count, overrides):
    with tempfile.TemporaryDirectory() as name, Minio(Path(name)) as server:
        os.environ.update(server.environment())
        bucket, meter = server.new_bucket(), Meter(psutil.Process(server.process.pid))
        spec, job = write_files(Path(name), bucket)
        print(f"\n{count:,} recordings")
        os.environ["XDG_CACHE_HOME"] = name
        estimate(job, overrides, count)
        simulate(f"{bucket}/raw", count)
        meter.brainscale("shard", "shard", spec)
        sizes = storage.sizes(f"{bucket}/store")
        print(f"The store has {len(sizes):,} files and {sum(sizes.values()):,} bytes.")
        seconds = float(meter.run("plan, unchanged", "-c", PLAN, spec))
        print(f"Planning it again takes {seconds:.2f} CPU s, without the imports.")
        train(meter, job, overrides, f"{bucket}/run")
        apply(meter, bucket, count)
        print(f"MinIO peaks at {peak_bytes(meter.server) / 2**30:.2f} GiB.\n")
    print("| stage | wall, s | CPU, s | MinIO's CPU, s | largest process, GiB |\n|---|---|---|---|---|")
    for stage, cost in meter.costs.items():
        cells = f"{cost.wall:.0f} | {cost.cpu:.1f} | {cost.server_cpu:.1f} | {cost.peak / 2**30:.2f}"
        print(f"| {stage} | {cells} |")
    return meter.costs


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("words", nargs="*")
    arguments = parser.parse_intermixed_args()
    sys.stdout.reconfigure(line_buffering=True)
    os.environ["MINIO_SCANNER_SPEED"] = "slowest"  # or its own rounds would be booked to the stages
    counts = [int(word) for word in arguments.words if word.isdecimal()] or [4000, 40_000]
    overrides = [word for word in arguments.words if not word.isdecimal()]
    first, *others = (measure(count, overrides) for count in counts)
    for count, costs in zip(counts[1:], others, strict=True):
        print(f"\nWith {count / counts[0]:g} times the recordings, the CPU time grows by these factors:")
        for stage, cost in costs.items():
            print(f"  {stage}: {cost.cpu / first[stage].cpu:.1f}")


if __name__ == "__main__":
    main()
