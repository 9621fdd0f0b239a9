"""A head's network trains a second time, on the validation groups too."""

import shutil

import numpy as np
import pytest

import brainscale
from brainscale.cli.describe import describe
from brainscale.errors import DamagedError, UserError
from brainscale.runtime import storage
from tests.support.cohorts import build, series_cohort, small_job
from tests.support.commands import assert_same_run, history, invoke, run, weights

HEAD = {"target": "group", "epochs": 2, "batch_size": 3, "checkpoint_every": 2}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return build(series_cohort(tmp_path_factory.mktemp("cohort")))


def job(store, output, **heads):
    return small_job(store.url, output) | {"pretrain": None, "finetune": heads}


@pytest.fixture(scope="module")
def finished(store, tmp_path_factory):
    output = tmp_path_factory.mktemp("run")
    run(job(store, output, head=HEAD))
    return output


def test_the_refit_replaces_the_network_and_keeps_the_weights_that_unseen_groups_gave(
    store, finished, tmp_path
):
    run(job(store, tmp_path, head=HEAD | {"refit": False}))
    assert not history(tmp_path, "finetune/head/refit")
    first, second = history(finished, "finetune/head"), history(finished, "finetune/head/refit")
    assert first == history(tmp_path, "finetune/head")
    assert len(second) > len(first) and not any("validation_loss" in line for line in second)

    once, twice = (weights(each, "finetune/head") for each in (tmp_path, finished))
    changed = {name.partition(".")[0] for name in once if not np.array_equal(once[name], twice[name])}
    assert changed == {"network"}
    once, twice = (brainscale.load_model(each / "finetune/head/model") for each in (tmp_path, finished))
    assert once.weights == twice.weights


def test_a_finished_refit_has_all_its_metrics_in_one_file(finished):
    folder = finished / "finetune/head/refit"
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    assert len(lines) == len(history(finished, "finetune/head/refit")) > 0
    assert not (folder / "metrics").exists()


def test_inspect_verifies_the_checkpoints_of_the_refit(finished, tmp_path):
    run_folder = shutil.copytree(finished, tmp_path / "run")
    assert any(line.startswith("finetune/head/refit: step") for line in describe(str(run_folder), True))
    max(run_folder.glob("finetune/head/refit/checkpoints/*/rank-*")).write_bytes(b"")
    with pytest.raises(DamagedError):
        list(describe(str(run_folder), True))


def test_a_run_that_stops_in_the_refit_resumes_exactly(store, finished, tmp_path, capsys):
    steps = len(history(finished, "finetune/head"))
    run(job(store, tmp_path, head=HEAD), max_steps=steps)
    assert not storage.exists(f"{tmp_path}/finetune/head/model/config.json")
    invoke("status", tmp_path)
    assert f"finetune/head/refit: step {steps}," in capsys.readouterr().out
    run(job(store, tmp_path, head=HEAD))
    assert_same_run(tmp_path, finished, ["finetune/head"])
    assert history(tmp_path, "finetune/head/refit") == history(finished, "finetune/head/refit")


@pytest.mark.parametrize("keys", [{"patience": 1}, {"confounds": ["age"]}])
def test_a_head_that_needs_its_validation_groups_does_not_refit(store, tmp_path, keys):
    with pytest.raises(UserError, match="Remove refit"):
        run(job(store, tmp_path, head=HEAD | keys | {"refit": True}))
    run(job(store, tmp_path, head=HEAD | keys))
    assert history(tmp_path, "finetune/head") and not history(tmp_path, "finetune/head/refit")
