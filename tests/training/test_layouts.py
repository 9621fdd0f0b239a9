"""The update depends on the global batch alone, and any layout resumes any other's checkpoint."""

import json

import numpy as np
import pytest
import safetensors.numpy

from tests.support.cohorts import small_job
from tests.support.commands import assert_same_run, history, on_ranks, run

TOLERANCE = 1e-4
LAYOUTS = {
    "zero0": {"zero_stage": 0},
    "zero1": {"zero_stage": 1, "micro_batch_size": 3},
    "zero2": {"zero_stage": 2, "micro_batch_size": 1},
    "zero3": {"zero_stage": 3},
    "zero3-persistent": {"zero_stage": 3, "micro_batch_size": 2, "persistence_threshold": 100},
}
# Other tests resume stage 0.
RESUMED = ["zero1", "zero3", "zero3-persistent"]


def in_pieces(job):
    """Stops in mid-epoch in both stages, and between checkpoints."""
    return [[job, "pretrain", 3], [job, "pretrain"], [job, "finetune", 5], [job]]


@pytest.fixture(scope="module")
def two_workers(small_store, tmp_path_factory):
    folder, calls = tmp_path_factory.mktemp("two"), []
    for name, compute in LAYOUTS.items():
        calls.append([small_job(small_store.url, folder / name, compute=compute)])
        if name in RESUMED:
            calls += in_pieces(small_job(small_store.url, folder / f"{name}-resumed", compute=compute))
    calls.append([small_job(small_store.url, folder / "moved", compute=LAYOUTS["zero3"]), "pretrain", 2])
    # Rank 1 pads its part of the validation with a sample that it has just had, and rank 0 does not.
    compute, pretrain = {"zero_stage": 3, "micro_batch_size": 1}, {"steps": 3, "validate_every": 1}
    calls.append([small_job(small_store.url, folder / "few", compute=compute, pretrain=pretrain), "pretrain"])
    on_ranks(2, calls)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_workers_give_the_losses_of_one_process(two_workers, reference, layout):
    assert_same_run(two_workers / layout, reference, tolerance=TOLERANCE)
    ours, theirs = (
        json.loads((run / "finetune/fst/scores.json").read_text())
        for run in (two_workers / layout, reference)
    )
    assert ours["test"] == pytest.approx(theirs["test"])


def test_zero3_validates_where_only_one_rank_has_cached_a_batch(two_workers):
    skills = [line["validation_gaussian_skill"] for line in history(two_workers / "few", "pretrain")]
    assert len(skills) == 3 and len(set(skills)) == 1


def test_the_comparison_covers_clipping_and_learning(reference):
    norms = [
        line["grad_norm"] for stage in ("pretrain", "finetune/plain") for line in history(reference, stage)
    ]
    assert max(norms) > 1
    assert history(reference, "pretrain")[-1]["loss"] < 0.95 * history(reference, "pretrain")[0]["loss"]


@pytest.mark.parametrize("layout", RESUMED)
def test_stopped_and_resumed_is_bitwise_the_uninterrupted_run(two_workers, layout):
    assert_same_run(two_workers / f"{layout}-resumed", two_workers / layout)


@pytest.mark.parametrize("layout", ["zero0", "zero2", "zero3"])
def test_each_rank_writes_its_half_as_plain_safetensors(two_workers, layout):
    folder = two_workers / layout / "pretrain/checkpoints/step-00000010"
    halves = [safetensors.numpy.load_file(folder / f"rank-0000{rank}.safetensors") for rank in (0, 1)]
    sizes = [sum(value.size for value in half.values()) for half in halves]
    assert 0.48 < sizes[0] / sum(sizes) < 0.52
    model = safetensors.numpy.load_file(two_workers / layout / "pretrain/model/model.safetensors")
    for name in json.loads((folder / "manifest.json").read_text())["shapes"]:
        parts = {
            int(k.split("@")[1]): v
            for half in halves
            for k, v in half.items()
            if k.startswith(f"{name}/value@")
        }
        np.testing.assert_array_equal(np.concatenate([parts[o] for o in sorted(parts)]), model[name].ravel())


def test_a_run_moves_among_worker_counts_and_stages(two_workers, small_store, reference):
    def job(**compute):
        return small_job(small_store.url, two_workers / "moved", compute=compute)

    run(job(zero_stage=1, micro_batch_size=2), "pretrain", 4)
    calls = [
        [job(zero_stage=3), "pretrain", 6],
        [job(zero_stage=2), "pretrain", 8],
        [job(zero_stage=0), "pretrain"],
    ]
    on_ranks(
        3,
        [*calls, [job(zero_stage=2), "finetune", 4], [job(zero_stage=3, micro_batch_size=1), "finetune", 7]],
    )
    run(job(zero_stage=3))
    assert_same_run(two_workers / "moved", reference, tolerance=TOLERANCE)


@pytest.mark.parametrize("stage", [0, 3])
def test_bf16_follows_fp32(small_store, reference, tmp_path, stage):
    run(small_job(small_store.url, tmp_path, compute={"precision": "bf16", "zero_stage": stage}))
    for name in ("pretrain", "finetune/plain", "finetune/fst"):
        ours, theirs = (
            [line["loss"] for line in history(output, name)[:3]] for output in (tmp_path, reference)
        )
        assert ours != theirs and ours == pytest.approx(theirs, rel=0.05)
