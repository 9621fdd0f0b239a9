"""A user's model whose buffers change in training."""

import numpy as np
import pandas as pd
import pytest
import torch

import brainscale
from tests.support.cohorts import small_job
from tests.support.commands import assert_same_run, history, on_ranks, run, weights

STAGES = ("pretrain", "finetune/head")


def job(store, output, **compute):
    head = {
        "target": "subject",
        "task": "regression",
        "mode": "full",
        "epochs": 4,
        "batch_size": 5,
        "lr": 0.05,
    }
    pretrain = {"objective": "tests.support.encoders:Power", "steps": 6}
    model = {"encoder": "tests.support.encoders:Normalised", "linear_path": False}
    found = small_job(store.url, output, compute=compute, pretrain=pretrain)
    return found | {"model": model, "finetune": {"head": head}}


@pytest.fixture(scope="module")
def runs(small_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("buffers")
    whole = job(small_store, folder / "whole", zero_stage=3)
    resumed = job(small_store, folder / "resumed", zero_stage=3, micro_batch_size="auto")  # with trial steps
    pieces = [[resumed, "pretrain", 3], [resumed, "pretrain"], [resumed, "finetune", 11], [resumed]]
    on_ranks(2, [[whole], *pieces, [job(small_store, folder / "moved"), "pretrain", 3]])
    return folder


def test_each_rank_resumes_with_its_own_buffers(runs):
    assert weights(runs / "whole", "pretrain")["encoder.norm.num_batches_tracked"] == 6
    assert_same_run(runs / "resumed", runs / "whole", STAGES)


def test_the_best_epoch_keeps_its_buffers(runs):
    validated = [line for line in history(runs / "whole", STAGES[1]) if "validation_loss" in line]
    best = min(validated, key=lambda line: line["validation_loss"])["step"]
    steps = weights(runs / "whole", STAGES[1])["network.encoder.norm.num_batches_tracked"]
    assert best < 11 and steps == 6 + best


def test_every_rank_tests_the_model_that_is_exported(runs, small_store):
    model = brainscale.load_model(runs / "whole/finetune/head/model", allow_code=True)
    table = pd.read_csv(runs / "whole/finetune/head/predictions.tsv", sep="\t", dtype={"subject": str})
    samples = [small_store[i] for i in np.flatnonzero(small_store.samples.subject.isin(table.subject))]
    with torch.no_grad():
        np.testing.assert_allclose(model(brainscale.Batch.of(samples))[:, 0], table.prediction, rtol=1e-4)


def test_fewer_workers_resume_with_the_buffers_of_rank_0_and_pass_over_damaged_ones(
    runs, small_store, caplog
):
    damaged = runs / "moved/pretrain/checkpoints/step-00000003/buffers-00000.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-1])
    run(job(small_store, runs / "moved"), "pretrain")
    assert "step 3 is damaged" in caplog.text
    assert weights(runs / "moved", "pretrain")["encoder.norm.num_batches_tracked"] == 6
