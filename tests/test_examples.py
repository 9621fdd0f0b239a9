"""A user's objective and task train under ZeRO-3 on two workers, resume, and are scored."""

import json
import shutil

import pandas as pd
import pytest

import brainscale
from brainscale.errors import UserError
from tests.support.cohorts import build, merged, series_cohort, small_job
from tests.support.commands import ROOT, assert_same_run, history, invoke, on_ranks, run


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """It has been run in one process."""
    root = tmp_path_factory.mktemp("examples")
    spec = series_cohort(root)
    people = pd.read_csv(path := root / "raw/participants.tsv", sep="\t")
    people.assign(ill=(people.group == "b") * 1, old=people.index // 2 % 2).to_csv(
        path, sep="\t", index=False
    )
    pretrain = {"objective": "examples/hidden_units.py:HiddenUnits", "options": {"hidden": 0.4}, "steps": 16}
    head = {"task": "examples.multi_label:MultiLabel", "options": {"columns": ["ill", "old"]}}
    job = small_job(build(spec).url, root / "run", pretrain=pretrain)
    job["model"] = {"preset": "tiny"}
    job["finetune"] = {"both": head | {"epochs": 2, "batch_size": 5, "covariates": ["age"]}}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        run(job)
    return job


def test_they_are_validated_and_scored_like_ours(job):
    output = job["output"]
    last = history(output, "pretrain")[-1]
    assert {"variance", "validation_loss", "validation_skill"} <= last.keys()
    assert "validation_exact_match" in history(output, "finetune/both")[-1]
    table = pd.read_csv(f"{output}/finetune/both/predictions.tsv", sep="\t")
    right = (table[["prediction_ill", "prediction_old"]] > 0.5).to_numpy() == table[
        ["target_ill", "target_old"]
    ]
    with open(f"{output}/finetune/both/scores.json") as file:
        scores = json.load(file)
    assert scores["test"]["exact_match"] == pytest.approx(right.all(axis=1).mean())
    assert scores["interval"]["auroc"] and scores["baseline"]["test"].keys() == scores["test"].keys()


def test_they_are_reported_and_compared(job, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    shutil.copytree(job["output"], tmp_path / "copy")
    invoke("report", tmp_path / "copy")
    page = (tmp_path / "copy/report.html").read_text()
    assert "exact_match" in page and "Held-out skill" in page
    with pytest.raises(UserError, match="--allow-code"):
        invoke("compare", job["output"], tmp_path / "copy")
    invoke("compare", job["output"], tmp_path / "copy", "--allow-code")
    assert "+0.000 [+0.000, +0.000]" in capsys.readouterr().out


def test_their_models_load_without_their_code(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where the examples' paths name nothing
    batch = brainscale.Batch.of([brainscale.open_store(job["data"])[0]])
    assert brainscale.load_model(f"{job['output']}/pretrain/model")(batch).isfinite().all()
    assert brainscale.load_model(f"{job['output']}/finetune/both/model")(batch).shape == (1, 2)


def test_two_workers_that_stop_and_resume_end_as_one_process_does(job, tmp_path):
    output = tmp_path / "run"
    spread = merged(job, output=str(output), compute={"zero_stage": 3})
    on_ranks(2, [[spread, "pretrain", 3], [spread]])
    assert_same_run(output, job["output"], ["pretrain", "finetune/both"], 1e-3)
    assert "exact_match" in json.loads((output / "finetune/both/scores.json").read_text())["test"]
