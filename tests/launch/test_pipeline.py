import json
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml

from brainscale.config.job import load_job
from brainscale.errors import UserError
from brainscale.launch.pipeline import run_job
from tests.support.cohorts import TINY_PAPER, build, merged, series_cohort, small_job, write
from tests.support.commands import assert_same_run, run

HEAD = {"target": "group", "epochs": 1}


@pytest.fixture
def begun(tmp_path):
    """A job on a spec, stopped during pretraining."""
    job = small_job(series_cohort(tmp_path), tmp_path / "run", compute={"zero_stage": 0})
    run(job, "pretrain", 3)
    return job


def test_changed_settings_are_refused_with_their_keys(begun, tmp_path):
    other = build(begun["data"], store=str(tmp_path / "other"), clean={"detrend": False})
    before = (tmp_path / "run/job.yaml").read_text()
    for changes, message in [
        ({"pretrain": {"steps": 20, "lr": 0.1}}, r"pretrain.lr: 0.003 -> 0.1\n  pretrain.steps: 10 -> 20"),
        ({"model": {"width": 12}}, "model.width: 10 -> 12"),
        ({"seed": 1}, "seed: 0 -> 1"),
        ({"split": {"test": "all"}}, "split.test: 0 -> all"),
        ({"data": {"windows": {"length": 10}}}, "data.windows.length: None -> 10"),
        ({"data": other.url}, f"data: store version .* -> {other.fingerprint}"),
    ]:
        with pytest.raises(UserError, match=message):
            run(merged(begun, **changes))
    assert (tmp_path / "run/job.yaml").read_text() == before


def test_a_run_keeps_its_store_version_and_its_job_file_resumes_it(begun, reference, tmp_path):
    shutil.copy(tmp_path / "raw/sub-00.npy", tmp_path / "raw/sub-99.npy")
    assert len(build(begun["data"])) == 25
    shutil.rmtree(tmp_path / "raw")
    run_job(load_job(f"{tmp_path}/run/job.yaml", ["pretrain.checkpoint_every=7", "compute.cache_mb=0"]))
    assert_same_run(tmp_path / "run", reference)


def test_a_new_head_changes_neither_the_split_nor_finished_work(small_store, reference, tmp_path):
    shutil.copytree(reference, tmp_path / "run")
    job = small_job(small_store.url, tmp_path / "run")
    job["finetune"] = {"age": HEAD | {"target": "age", "task": "regression"}} | job["finetune"]
    scores = run(job)
    assert scores["age"]["test"].keys() == scores["age"]["baseline"]["test"].keys() == {"mae", "mse", "r"}
    for name in ("split.tsv", "pretrain/metrics.jsonl", "finetune/fst/metrics.jsonl"):
        assert (tmp_path / "run" / name).read_bytes() == (reference / name).read_bytes()
    with pytest.raises(UserError, match=r"finetune\.age\.epochs: 1 -> 2"):
        run(merged(job, finetune={"age": {"epochs": 2}}))


def test_all_folds_test_each_subject_once_and_missing_labels_are_counted(tmp_path):
    spec = merged(series_cohort(tmp_path), windows={"length": 6, "stride": 4, "per_sample": 2})
    people = tmp_path / "raw/participants.tsv"
    write(people, people.read_text().replace("sub-02\ta", "sub-02\tn/a"))
    job = small_job(spec, tmp_path / "run", split={"folds": 3, "test": "all"}, pretrain={"steps": 2})
    means = run(job | {"finetune": {"head": HEAD}})["head"]
    folds = sorted(tmp_path.glob("run/fold-*/finetune/head"))
    tested = pd.concat(pd.read_csv(fold / "predictions.tsv", sep="\t") for fold in folds)
    assert sorted(tested.subject) == [number for number in range(24) if number != 2] and means["n"] == 23
    aurocs = [json.loads((fold / "scores.json").read_text())["test"]["auroc"] for fold in folds]
    assert means["test"]["auroc"] == pytest.approx(np.mean(aurocs))
    assert json.loads((tmp_path / "run/finetune/head/scores.json").read_text()) == means
    assert json.loads((folds[0] / "model/config.json").read_text())["unlabelled"] == 2


def test_the_papers_preset_trains_without_a_split(small_store, tmp_path):
    assert run(small_job(small_store.url, tmp_path, split=None) | {"model": TINY_PAPER}) == {}
    assert (tmp_path / "finetune/fst/model/config.json").exists()
    provenance = yaml.safe_load((tmp_path / "job.yaml").read_text())["provenance"]
    assert provenance["store"] == small_store.fingerprint and "torch" in provenance["versions"]


def test_finetune_needs_the_pretrained_model(begun):
    with pytest.raises(UserError, match="no pretrained model yet"):
        run(begun, "finetune")


def test_the_users_own_job_file_is_not_overwritten(small_store, tmp_path):
    write(tmp_path / "job.yaml", "# mine\nseed: 1\n")
    with pytest.raises(UserError, match="would overwrite"):
        run(small_job(small_store.url, tmp_path))


def test_a_runs_job_file_keeps_text_that_looks_like_an_interpolation(small_store, tmp_path):
    run(small_job(small_store.url, output := tmp_path / "${oc.env:HOME}"), "pretrain", 1)
    assert load_job(f"{output}/job.yaml").output == str(output)
