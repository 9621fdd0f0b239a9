import logging
import math
from functools import partial

import pytest
import torch

from brainscale.config.job import Job
from brainscale.config.loading import validate
from brainscale.errors import UserError
from brainscale.launch.sizing.needs import SizedJob
from brainscale.training import memory
from brainscale.training.memory import Footprint, peak_bytes
from brainscale.training.run_folder import CheckpointFolder
from tests.support import cohorts
from tests.support.cohorts import save_yaml, series_cohort
from tests.support.commands import assert_same_run, invoke, run


def small_job(data, output, **changes):
    return cohorts.merged(cohorts.small_job(data, output, compute={"micro_batch_size": "auto"}), **changes)


@pytest.mark.parametrize(
    ("memory", "tried", "chosen"),
    [(10, [1], 1), (1000, [1, 2, 3], 3), (1250, [1, 3, 5, 6], 6), (10**6, [1], 8)],
)
def test_the_micro_batch_grows_through_sizes_that_are_known_to_fit(memory, tried, chosen):
    needs, sizes = Footprint(0, state=100, checkpoint=0, host=200), []

    def peak(size):
        sizes.append(size)
        return 80 + 55 * size

    assert (needs.largest_micro_batch(8, memory, "cpu", peak), sizes) == (chosen, tried)


def test_a_step_is_measured_by_its_tensors_without_the_weights_and_their_gradients():
    layers, given = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8))), torch.ones(1, 512)

    def step(rows):
        loss = layers(given.expand(rows, -1)).sum()
        if layers.training:
            loss.backward()

    one, many = (peak_bytes(partial(step, rows), layers, torch.device("cpu")) / 2**20 for rows in (1, 2048))
    # A weight takes 1 MiB. The input of each layer but the first takes 4, as do two gradients under way.
    assert one == pytest.approx(1, abs=0.1) and 7 * 4 < many <= 10 * 4
    assert all(parameter.grad is None for parameter in layers.parameters())


@pytest.mark.parametrize("in_blocks", [False, True])
def test_fake_tensors_take_about_the_memory_of_real_ones(tmp_path, monkeypatch, in_blocks):
    if in_blocks:  # as a whole brain is
        for name, value in {"WHOLE_UNITS": 0, "WHOLE_VALUES": 0, "BLOCK_VALUES": 2**14}.items():
            monkeypatch.setattr(f"brainscale.models.blocks.{name}", value)
    spec = series_cohort(tmp_path, units=300)
    job = small_job(spec, tmp_path / "run", model={"width": 64, "sources": 32}) | {"finetune": {}}
    real, trial_bytes = [], memory._trial_bytes
    monkeypatch.setattr(memory, "_trial_bytes", lambda *given: real.append(trial_bytes(*given[:-1], 7)) or 1)
    run(job, "pretrain", 1)
    (stage,) = SizedJob(validate(Job, job, "job"), None).stages()
    assert stage._peak(7) == pytest.approx(real[0], rel=0.25)


def test_inspect_says_that_it_cannot_measure_a_model_that_reads_its_values(small_store, tmp_path, capsys):
    job = small_job(small_store.url, tmp_path / "run", pretrain={"objective": "tests.support.encoders:Power"})
    job |= {"model": {"encoder": "tests.support.encoders:Branching"}, "finetune": {}}
    invoke("inspect", save_yaml(tmp_path / "job.yaml", job))
    assert "memory per worker: unknown, since the model cannot take a step" in capsys.readouterr().out


def test_a_small_worker_takes_fewer_samples_at_once_for_the_same_losses(
    small_store, reference, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("brainscale.training.memory.worker_memory", lambda *_: 1)
    monkeypatch.setattr(logging.getLogger("brainscale"), "propagate", True)
    with caplog.at_level(logging.INFO, "brainscale"):
        run(small_job(small_store.url, tmp_path), "pretrain")
    assert "takes 1 sample(s) at a time" in caplog.text
    assert_same_run(tmp_path, reference, ["pretrain"], 1e-4)


def test_inspect_counts_the_parameters_that_a_checkpoint_holds(small_store, reference, tmp_path, capsys):
    job = small_job(small_store.url, tmp_path / "run", compute={"micro_batch_size": 1})
    invoke("inspect", save_yaml(tmp_path / "job.yaml", job))
    text = capsys.readouterr().out
    assert text.count("memory per worker: about") == 3
    for stage in ("pretrain", "finetune/plain", "finetune/fst"):
        folder = CheckpointFolder(f"{reference}/{stage}")
        count = sum(map(math.prod, folder.manifest(folder.steps()[0]).shapes.values()))
        assert text.split(f"{stage}: ")[1].splitlines()[1].endswith(f" {count:,}")


def sizes_of(monkeypatch):
    """The micro-batch size of each engine that is made from now on."""
    from brainscale.training.engine import Engine

    sizes, make = [], Engine.__init__

    def noting(self, model, stage, compute, layout, ranks):
        sizes.append(layout.micro_batch_size)
        make(self, model, stage, compute, layout, ranks)

    monkeypatch.setattr(Engine, "__init__", noting)
    return sizes


def test_a_trial_that_runs_out_of_memory_leaves_one_sample_at_a_time(small_store, tmp_path, monkeypatch):
    def failing(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(memory, "peak_bytes", failing)
    sizes = sizes_of(monkeypatch)
    run(small_job(small_store.url, tmp_path), "pretrain", 1)
    assert sizes == [1]


def test_a_start_after_running_out_of_memory_takes_half(small_store, reference, tmp_path, monkeypatch):
    from brainscale.training.engine import Engine

    sizes, backward = sizes_of(monkeypatch), Engine.backward

    def failing(self, loss):
        if sizes[-1] > 3:
            raise torch.OutOfMemoryError
        backward(self, loss)

    monkeypatch.setattr(Engine, "backward", failing)
    job = small_job(small_store.url, tmp_path)
    with pytest.raises(UserError, match=r"micro_batch_size: .* ran out of memory with 4"):
        run(small_job(small_store.url, tmp_path, compute={"micro_batch_size": 4}), "pretrain")
    with pytest.raises(torch.OutOfMemoryError):
        run(job, "pretrain")
    run(job, "pretrain")
    assert sizes == [4, 7, 3]
    assert_same_run(tmp_path, reference, ["pretrain"], 1e-4)


@pytest.mark.parametrize(
    ("message", "halves"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("NCCL error: unhandled cuda error. Last error:\nCuda failure 2 'out of memory'", True),
        (None, True),
        ("NCCL error: remote process exited", False),
    ],
)
def test_a_lack_of_memory_is_noted_whichever_library_meets_it(
    small_store, tmp_path, monkeypatch, message, halves
):
    def failing(*_):
        if message:
            raise RuntimeError(message)
        torch.empty(2**60, dtype=torch.uint8)

    sizes_of(monkeypatch)  # which imports DeepSpeed for the CPU
    monkeypatch.setattr("brainscale.training.engine.Engine.backward", failing)
    with pytest.raises(RuntimeError):
        run(small_job(small_store.url, tmp_path), "pretrain")
    assert (tmp_path / "pretrain/out-of-memory.json").exists() == halves
