"""A step of each model, objective and precision on fake CUDA tensors, where a tensor on the CPU or a wait
for the device is an error. Real jobs set the steps up, so a new kind of stage needs only a row here."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

from brainscale.config.compute import Compute
from brainscale.launch.direct_launcher import DirectLauncher
from brainscale.training.loader import GlobalBatch
from brainscale.training.stages import shape_of
from tests.support.cohorts import TINY_FST, build, merged, series_cohort, small_job
from tests.support.commands import ROOT, run

SOURCES = {"preset": "tiny", "width": 10, "sources": 5, "state": 4, "time_step": 1.5}
PAPER = {"preset": "paper", "width": 10, "state": 4}
CLASSES, NUMBER = {"target": "group"}, {"task": "regression", "target": "age"}
FST = CLASSES | {"model": "fst-mamba", "fst": TINY_FST | {"depths": [1, 1]}}
ANOMALY = {"task": "unit-anomaly", "corrupt": 0.2}
# The spec's windows, whether they count as at events, the model, and the stages that are checked.
# Each job pretrains with its encoder's default objective.
JOBS = {
    "sources": (
        {},
        False,
        SOURCES,
        {"pretrain": None, "probe": NUMBER | {"mode": "probe"}, "fst": FST, "units": ANOMALY},
    ),
    "sources-short": ({"length": 6, "per_sample": 2}, True, SOURCES, {"number": NUMBER}),
    "sources-long": ({"length": 16}, True, SOURCES, {"classes": CLASSES}),
    "paper": (
        {"length": 8, "per_sample": 2},
        False,
        PAPER,
        {"pretrain": None, "classes": CLASSES | {"mode": "full"}, "frozen": NUMBER, "units": ANOMALY},
    ),
}
STEPS = [f"{job}.{stage}" for job, (*_, stages) in JOBS.items() for stage in stages]


def save_steps(name, root, folder):
    """Runs a job, and saves each stage as it stands before its first step. Only pretraining goes on."""
    windows, at_events, model, stages = JOBS[name]
    spec = merged(series_cohort(root, subjects=12), source={"repetition_time": 2.0}, windows=windows)
    job = small_job(build(spec).url, root / "run", compute={"zero_stage": 0}, pretrain={"steps": 1})
    DirectLauncher(Compute(device="cpu", threads=1))
    from brainscale.training.trainer import Trainer  # after the launcher, which tells DeepSpeed its device

    trained = Trainer.trained

    @contextmanager
    def saving(trainer, plan, net, criterion, loader):
        ((_, micro_batches),) = loader([GlobalBatch(plan.train_by_kind[0][:2], 0)])
        step = net, replace(criterion, data=None) if plan.task else criterion, micro_batches
        stage = plan.name.removeprefix("finetune/")
        if stage in stages:
            torch.save(step, folder / f"{name}.{stage}.pt")
        if plan.task:
            yield None
        else:
            with trained(trainer, plan, net, criterion, loader) as engine:
                yield engine

    def shape(*arguments):
        return replace(shape_of(*arguments), at_events=at_events)

    with (
        mock.patch.object(Trainer, "trained", saving),
        mock.patch("brainscale.training.stages.shape_of", shape),
    ):
        run(job | {"model": model, "finetune": {key: head for key, head in stages.items() if head}})


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    if torch.version.cuda:
        pytest.skip("needs a CPU build of torch")
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    folder = tmp_path_factory.mktemp("steps")
    for name in JOBS:
        save_steps(name, tmp_path_factory.mktemp(name), folder)
    command = [sys.executable, "-m", "tests.fake_cuda.steps", folder]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("kind", ["fp32", "bf16", "evaluation", "paged"])
@pytest.mark.parametrize("step", STEPS)
def test_a_step_stays_on_the_gpu_and_never_waits_for_it(failures, step, kind):
    failure = failures[f"{step} {kind}"]
    assert failure is None, failure


def test_many_random_numbers_are_computed_on_the_gpu(failures):
    assert failures["a large draw"] is None, failures["a large draw"]


def test_a_signal_travels_to_the_gpu_in_float16(failures):
    assert failures["float16"] is None, failures["float16"]


def test_the_fake_gpu_refuses_each_kind_of_mistake(failures):
    for name, failure in failures["mistakes"].items():
        assert failure, name
        assert re.search("wait|on the CPU|DataDependentOutput", failure.splitlines()[-1]), failure
