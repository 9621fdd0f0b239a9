"""Each kind of head that version 2 of the model format could hold opens, and resumes from its checkpoint."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import brainscale
from brainscale.training.run_folder import read_metrics, read_resumes
from tests.golden.jobs import trial_store
from tests.support.commands import invoke

FOLDER = Path(__file__).with_name("heads-of-version-2")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "copy"))
    shutil.copytree(FOLDER.with_name("version-2") / "store", "store")


@pytest.mark.parametrize("job", ["default", "per-unit", "paper"])
def test_a_head_resumes_with_the_losses_that_it_had(job):
    invoke("finetune", f"{job}.yaml", *(["finetune.joint.controls=false"] * (job == "per-unit")))
    heads = [path.name for path in (FOLDER / job / "finetune").iterdir()]
    assert len(heads) >= 2
    for head in heads:
        stage = f"{job}/finetune/{head}"
        expected = pd.read_json(f"{job}-{head}.jsonl", lines=True).loss[1:]
        assert read_resumes(stage) == [1]
        np.testing.assert_allclose([line["loss"] for line in read_metrics(stage)], expected, rtol=1e-4)


@pytest.mark.parametrize("name", ["encodings", "linear-only", "paper", "anomalies", "trials"])
def test_a_model_predicts_the_same_and_can_be_saved_again(name, tmp_path):
    store = trial_store(tmp_path / "trials").url if name == "trials" else "store"
    brainscale.save_model(brainscale.load_model(f"models/{name}"), "again")
    for number, model in enumerate([f"models/{name}", "again"]):
        invoke("predict", model, store, "--out", f"{number}.tsv")
        now, before = (pd.read_csv(each, sep="\t") for each in (f"{number}.tsv", f"models/{name}.tsv"))
        pd.testing.assert_frame_equal(
            now.drop(columns="key", errors="ignore"), before.drop(columns="key", errors="ignore"), atol=1e-4
        )


def test_a_head_with_parts_in_closed_form_becomes_an_ensemble_of_them(capsys):
    weights = brainscale.load_model("models/trials").weights
    assert weights == pytest.approx({"network": 0.0275, "probe": 0.2084, "linear": 0.8619}, abs=1e-4)
    invoke("inspect", "models/trials")
    assert "network 0.03, probe 0.21, linear 0.86" in capsys.readouterr().out
