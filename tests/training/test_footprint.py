import logging
import math

import pytest
import torch

from brainscale.errors import UserError
from brainscale.jobs.checkpoint_folder import CheckpointFolder
from brainscale.models.memory import SampleMemory
from brainscale.training.footprint import Footprint
from tests.support.cohorts import save_yaml, small_job
from tests.support.commands import assert_same_run, invoke, run


def test_the_largest_micro_batch_that_fits_is_chosen():
    needs = Footprint(0, state=100, checkpoint=0, host=200, samples=[SampleMemory(50, 100, 200)])
    assert [needs.largest_micro_batch(8, memory, "cpu") for memory in (10, 1000, 1250, 10**6)] == [1, 2, 5, 8]


def test_a_small_worker_takes_fewer_samples_at_once_for_the_same_losses(
    small_store, reference, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("brainscale.training.sizing.worker_memory", lambda *_: 1)
    monkeypatch.setattr(logging.getLogger("brainscale"), "propagate", True)
    with caplog.at_level(logging.INFO, "brainscale"):
        run(small_job(small_store.url, tmp_path), "pretrain")
    assert "takes 1 sample(s) at a time" in caplog.text
    assert_same_run(tmp_path, reference, ["pretrain"], 1e-4)


@pytest.mark.parametrize("stage", ["pretrain", "finetune/plain", "finetune/fst"])
def test_inspect_counts_the_parameters_that_a_checkpoint_holds(
    small_store, reference, tmp_path, capsys, stage
):
    invoke("inspect", save_yaml(tmp_path / "job.yaml", small_job(small_store.url, tmp_path / "run")))
    folder = CheckpointFolder(f"{reference}/{stage}")
    count = sum(map(math.prod, folder.manifest(folder.steps()[0]).shapes.values()))
    assert capsys.readouterr().out.split(f"{stage}: ")[1].splitlines()[1].endswith(f" {count:,}")


def sizes_of(monkeypatch):
    """The micro-batch size of each engine that is made from now on."""
    from brainscale.training.engine import Engine

    sizes, make = [], Engine.__init__

    def noting(self, model, stage, compute, layout, ranks):
        sizes.append(layout.micro_batch_size)
        make(self, model, stage, compute, layout, ranks)

    monkeypatch.setattr(Engine, "__init__", noting)
    return sizes


def test_a_device_that_can_be_measured_is_tried_and_the_trials_change_nothing(
    small_store, reference, tmp_path, monkeypatch
):
    peaks = iter([torch.OutOfMemoryError(), 2**60, 1])

    def peak_bytes(work, _):
        work()
        if isinstance(peak := next(peaks), Exception):
            raise peak
        return peak

    monkeypatch.setattr("brainscale.training.sizing.peak_bytes", peak_bytes)
    sizes = sizes_of(monkeypatch)
    run(small_job(small_store.url, tmp_path), "pretrain")
    assert sizes == [1] and len(list(peaks)) == 1  # 7 and 3 were tried, and 1 needs no trial
    assert_same_run(tmp_path, reference, ["pretrain"], 1e-4)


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
