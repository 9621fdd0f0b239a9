"""What the benchmarks of whole commands share: a simulated store, and running the real command on it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import yaml

from benchmarks.workloads import unit_set
from brainscale.config.loading import validate
from brainscale.config.spec import Spec
from brainscale.data.planning import plan_store
from brainscale.data.writer import write_store

COMMAND = [sys.executable, "-m", "brainscale"]
PAPER = {"preset": "paper", "width": 32, "bottleneck": 16}


def simulated_store(folder, subjects, units, time_points, are_voxels=False):
    (raw := Path(folder, "raw")).mkdir(parents=True)
    rng = np.random.default_rng(0)
    for subject in range(subjects):
        np.save(
            raw / f"sub-{subject}_group-{subject % 2}.npy",
            rng.standard_normal((time_points, units), np.float32),
        )
    spec = {"store": f"{folder}/store", "source": {"root": str(raw), "recordings": "*.npy"}, "zarr": False}
    if are_voxels:
        unit_set(units).table.to_csv(raw / "units.tsv", sep="\t", index=False)
        spec["units"] = {"table": "units.tsv"}
    return write_store(plan_store(validate(Spec, spec, "spec")), None).url


def job_file(output, store, **sections):
    compute = {"launcher": "direct", "device": "cpu", "threads": 1} | sections.pop("compute", {})
    job = {"data": store, "output": str(output), "split": None, "compute": compute, **sections}
    Path(path := f"{output}.yaml").write_text(yaml.safe_dump(job))
    return path


def start(*arguments, prefix=COMMAND):
    return subprocess.Popen([*prefix, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)


def finish(process):
    """The peak resident bytes of the command."""
    errors = process.stderr.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, errors
    return 1024 * usage.ru_maxrss
