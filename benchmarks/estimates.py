"""What `inspect` and `doctor` say of a described cohort, beside a real run on a simulated one.

The estimates come first, and see no recording. `benchmarks/sizing.py` checks the memory.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from brainscale.config.job import Job
from brainscale.config.loading import validate
from brainscale.data.planning import plan_store
from brainscale.data.writer import write_store
from brainscale.launch.pipeline import run_job
from brainscale.launch.sizing.described import Cohort
from brainscale.launch.sizing.needs import SizedJob, store_needs
from brainscale.launch.sizing.timing import time_steps
from brainscale.runtime import storage
from brainscale.training.run_folder import read_metrics

# People, units, time points and the spec's windows.
COHORTS = [
    (12, 20, 30, {}),
    (300, 200, 120, {}),
    (40, 500, 300, {"length": 9}),
    (12, 2000, 64, {}),
]


def simulate(folder, cohort):
    rng = np.random.default_rng(0)
    folder.mkdir()
    for person in range(cohort.people):
        np.save(folder / f"sub-{person}.npy", rng.standard_normal((cohort.time_points, cohort.units), "f4"))
    people = pd.DataFrame({"subject": range(cohort.people), "group": np.resize(["a", "b"], cohort.people)})
    people.to_csv(folder / "participants.tsv", sep="\t", index=False)


def compare(folder, cohort, windows):
    """Each figure as estimated and as measured."""
    source = {"root": f"{folder}/raw", "recordings": "*.npy", "repetition_time": 2}
    values = {
        "data": {"store": f"{folder}/store", "source": source, "windows": windows},
        "output": f"{folder}/run",
        "compute": {"launcher": "direct", "device": "cpu", "threads": 1},
        "pretrain": {"steps": 20},
        "finetune": {"group": {"target": "group", "epochs": 1}},
    }
    job = validate(Job, values, "job")
    sized = SizedJob(job, cohort)
    needs, stages = store_needs(sized.sources[0]), list(sized.stages())
    step_seconds = [seconds for _, seconds in time_steps(stages)]

    simulate(Path(folder, "raw"), cohort)
    started = time.process_time()
    write_store(plan_store(job.data), None)
    sharding = time.process_time() - started
    run_job(job)
    kept = storage.sizes(job.output).values()
    figures = {
        "store, MB": (needs.total_bytes / 1e6, sum(storage.sizes(job.data.store).values()) / 1e6),
        "run, MB": (sum(stage.kept_bytes for stage in stages) / 1e6, sum(kept) / 1e6),
        "sharding, core s": (needs.core_seconds, sharding),
    }
    for stage, seconds in zip(stages, step_seconds, strict=True):
        lines = read_metrics(f"{job.output}/{stage.plan.name}")
        steps = (seconds * stage.plan.steps, sum(line["seconds"] for line in lines))
        figures[f"{stage.plan.name}'s steps, s"] = steps
    return figures


def main():
    for number, (people, units, time_points, windows) in enumerate(COHORTS):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = folder
            figures = compare(folder, Cohort(people=people, units=units, time_points=time_points), windows)
        if number == 0:  # it has loaded the libraries
            print(f"| people × units × time | {' | '.join(figures)} |\n" + "|---" * (1 + len(figures)) + "|")
        else:
            cells = (f"{estimated:.3g} / {measured:.3g}" for estimated, measured in figures.values())
            print(f"| {people} × {units} × {time_points} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
