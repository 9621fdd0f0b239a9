"""Times whole training steps and their memory: beside the bare model and mambapy, and on every voxel.

Usage: python -m benchmarks.steps {bare,default,paper}
"""

import math
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time

import numpy as np
import psutil
import torch

from benchmarks import bare, workloads
from benchmarks.commands import job_file, simulated_store
from benchmarks.literal import LiteralFSTMamba, on_mambapy
from benchmarks.meter import peak_bytes
from brainscale.cli import ask_for_huge_pages
from brainscale.config.job import load_job
from brainscale.config.model import FSTMambaConfig
from brainscale.launch.pipeline import run_job
from brainscale.launch.sizing.fake_step import FakeStep
from brainscale.models.anatomy import ConnectivityMeans
from brainscale.models.fst_mamba import FSTMamba

VOXELS, WHOLE_BRAIN, COMPONENTS, FRAMES = 11_776, 235_000, 53, 200
# Samples, voxels and frames: short trials, and long windows.
BESIDE_BARE = [(7, 70_853, 6), (2, WHOLE_BRAIN, 64)]
WARM_UP_STEPS, TIMED_STEPS = 3, 7


def masked_pretraining(samples, units, time_points):
    model, batch = workloads.default_model(units, time_points), workloads.batch(samples, units, time_points)
    return workloads.stepper(model, lambda: workloads.pretraining_loss(model, batch))


def pretraining(samples, units, time_points, peer=False):
    # The sizes that would follow the data are fixed, so that ten times the data is ten times the work.
    model = workloads.brainmamba(units, time_points, patch=4, width=32, bottleneck=16)
    model, batch = on_mambapy(model) if peer else model, workloads.batch(samples, units, time_points)
    return workloads.stepper(model, lambda: workloads.pretraining_loss(model, batch))


def fst_mamba(samples, components, frames, peer=False):
    torch.manual_seed(0)
    model, dfnc = FSTMamba(FSTMambaConfig()), torch.randn(samples, frames, components, components).tanh()
    masks = (torch.ones(samples, size, dtype=torch.bool) for size in (frames, components))
    given, model = (dfnc, *masks), LiteralFSTMamba(on_mambapy(model)) if peer else model
    forward = model if peer else lambda *given: model(ConnectivityMeans.of_dfnc(*given))
    return workloads.stepper(model, lambda: forward(*given)[:, 0].square().mean())


def _measure(make, arguments, rounds):
    torch.set_num_threads(1)
    make(1, 8, 8, *arguments[3:])()  # loads the kernels and the libraries that are imported late
    before, step, seconds = psutil.Process().memory_info().rss, make(*arguments), []
    loss = step()
    for _ in range(rounds):
        start = time.process_time()
        step()
        seconds.append(time.process_time() - start)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return statistics.median(seconds), (peak - before) / 2**20, peak / 2**20, loss


def in_fresh_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def measure(make, *arguments, rounds=3):
    """In a fresh process: a step's seconds, the MiB that it adds and in all, and the first loss."""
    return in_fresh_process(_measure, make, arguments, rounds)


def _job_step(job):
    """A step's CPU seconds in a job, with the loader and DeepSpeed, and the job's peak in GiB."""
    from brainscale.training import loop

    starts, learning_rate = [], loop.learning_rate

    def noting(*arguments):  # the loop calls it once in each step
        starts.append((time.process_time(), peak_bytes(psutil.Process())))
        return learning_rate(*arguments)

    loop.learning_rate = noting
    run_job(load_job(job, ()), "pretrain", WARM_UP_STEPS + TIMED_STEPS + 1)
    seconds, peaks = np.array(starts[WARM_UP_STEPS:]).T
    return np.median(np.diff(seconds)), peaks[-1] / 2**30


def default_against_bare():
    ask_for_huge_pages()  # as the command does, and for both models
    print("| samples × voxels × frames | the job's step | the bare model's | ratio | the process's peak |")
    print("|---" * 5 + "|")
    for samples, voxels, frames in BESIDE_BARE:
        with tempfile.TemporaryDirectory() as folder:
            store = in_fresh_process(simulated_store, folder, 2 * samples, voxels, frames, True)
            job = job_file(f"{folder}/run", store, pretrain={"batch_size": samples})
            ours, peak = in_fresh_process(_job_step, job)
        theirs = in_fresh_process(bare.step_seconds, samples, voxels, frames)
        cells = f"{ours:.3f} s | {theirs:.3f} s | {ours / theirs:.1f} | {peak:.2f} GiB"
        print(f"| {samples} × {voxels:,} × {frames} | {cells} |", flush=True)


def row(name, first, second):
    cells = (f"{seconds:.2f} s, {added:.0f} MiB" for seconds, added, *_ in (first, second))
    print(
        f"| {name} | {' | '.join(cells)} | {second[0] / first[0]:.1f} | {second[1] / first[1]:.1f} |",
        flush=True,
    )


def default_against_paper():
    both = [measure(each, 2, WHOLE_BRAIN, 64, rounds=1) for each in (masked_pretraining, pretraining)]
    print("| voxels | the default | the paper's | time ratio | memory ratio |\n" + "|---" * 5 + "|")
    row(f"{WHOLE_BRAIN:,}", *both)
    print("\nThe processes peaked at {:.2f} and {:.2f} GiB".format(*(each[2] / 1024 for each in both)))
    with torch.device("meta"):
        model = workloads.default_model(WHOLE_BRAIN, 64)
    peak = FakeStep(model, model.encoder.specs, "cpu", bf16=False).peak(2)
    print(f"On fake tensors, the default's step and validation add {peak / 2**20:.0f} MiB")


def paper_against_mambapy():
    print("| step | ours | beside | time ratio | memory ratio |\n" + "|---" * 5 + "|")
    small = measure(pretraining, 1, VOXELS, 64)
    for name, ours, theirs in [
        ("Pretraining, beside mambapy", small, measure(pretraining, 1, VOXELS, 64, True, rounds=1)),
        (
            "FST-Mamba, beside the literal one",
            *(measure(fst_mamba, 4, COMPONENTS, FRAMES, peer, rounds=2) for peer in (False, True)),
        ),
    ]:
        assert math.isclose(ours[3], theirs[3], rel_tol=1e-3), (ours, theirs)
        row(name, ours, theirs)
    row("Ten times the units", small, measure(pretraining, 1, 10 * VOXELS, 64, rounds=1))
    row("Ten times the time points", small, measure(pretraining, 1, VOXELS, 640, rounds=1))


if __name__ == "__main__":
    parts = {"bare": default_against_bare, "default": default_against_paper, "paper": paper_against_mambapy}
    parts[sys.argv[1]]()
