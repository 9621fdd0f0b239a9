"""The fine-tuning modes and tasks, through whole jobs."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from brainscale.config.job import Finetune
from brainscale.config.model import BrainMambaConfig
from brainscale.evaluation.targets import Target
from brainscale.evaluation.tasks import task_class
from brainscale.models.architecture import Architecture, Shape
from brainscale.models.heads import Head as HeadModel
from tests.support.cohorts import merged, series_cohort, small_job
from tests.support.commands import assert_same_run, history, run, weights

HEAD = {"target": "group", "epochs": 2, "batch_size": 5}


@pytest.fixture
def with_heads(small_store, reference, tmp_path):
    """Runs heads on the reference's pretrained model."""

    def train(heads, name="run", **changes):
        shutil.copytree(reference / "pretrain", tmp_path / name / "pretrain", dirs_exist_ok=True)
        shutil.copy(reference / "split.tsv", tmp_path / name)
        return small_job(small_store.url, tmp_path / name, **changes) | {"finetune": heads}

    return train


def test_each_mode_trains_just_its_part_and_exports_the_rest(with_heads, reference, tmp_path):
    run(with_heads({mode: HEAD | {"mode": mode} for mode in ("full", "frozen", "probe")}))
    pretrained = weights(reference, "pretrain")

    def changed(mode):
        saved = weights(tmp_path / "run", f"finetune/{mode}")
        after = {name.removeprefix("network."): saved[name] for name in saved if name.startswith("network.")}
        assert {name for name in pretrained if name.startswith("encoder.")} <= after.keys()
        return {name.split(".")[0] for name in after if not np.array_equal(after[name], pretrained.get(name))}

    assert changed("full") == {"encoder", "regions", "output"}
    assert changed("frozen") == {"output"}
    assert changed("probe") == {"bias", "shortcuts"}


def test_frozen_encodings_are_computed_once_and_change_nothing(with_heads, monkeypatch, tmp_path):
    encoded, extract = [], HeadModel.extract_features

    def counting(self, batch):
        encoded.append(len(batch.lengths))
        return extract(self, batch)

    monkeypatch.setattr(HeadModel, "extract_features", counting)
    heads = dict.fromkeys("ab", HEAD | {"mode": "frozen", "epochs": 3})
    run(with_heads(heads, "kept"))
    assert sum(encoded) == 24 + 1  # one more, to find their size
    run(with_heads(heads, "again", compute={"encodings_mb": 0}))
    assert sum(encoded) > 100
    assert_same_run(tmp_path / "again", tmp_path / "kept", ["finetune/a", "finetune/b"], 1e-4)


def test_early_stopping_ends_at_the_same_step_after_a_resume(with_heads, tmp_path):
    heads = {"age": HEAD | {"task": "regression", "target": "age", "epochs": 60, "patience": 2, "lr": 0.004}}
    run(with_heads(heads, "whole"))
    losses = [
        line["validation_loss"]
        for line in history(tmp_path / "whole", "finetune/age")
        if "validation_loss" in line
    ]
    assert len(losses) == np.argmin(losses) + 1 + 2 < 60
    run(with_heads(heads, "resumed"), "finetune", 3 * len(losses) - 2)
    run(with_heads(heads, "resumed"))
    shutil.rmtree(tmp_path / "resumed/finetune/age/model")  # as if killed after the last checkpoint
    run(with_heads(heads, "resumed"))
    assert_same_run(tmp_path / "resumed", tmp_path / "whole", ["finetune/age"])


def test_the_scale_and_the_class_weights_come_from_the_training_labels():
    values, train = np.array([0, 0, 0, 1, 1, 1, 1.0]), np.arange(4)
    unfitted = Architecture("brainmamba", Shape(1, 9, 9), BrainMambaConfig())
    head = Finetune(target="y", task="regression")
    fitted = task_class(head.task)("y", head, Target(values, None, "sample")).fit(unfitted, train)
    assert (fitted.centre, fitted.scale) == pytest.approx((0.25, np.std([0, 0, 0, 1])))
    for balance, expected in [(True, [2 / 3, 2]), (False, [1, 1])]:
        head = Finetune(target="y", balance=balance)
        task = task_class(head.task)("y", head, Target(values, ["a", "b"], "sample"))
        task.fit(unfitted, train)
        assert task.class_weights.tolist() == pytest.approx(expected)


def test_covariates_expose_a_confound_and_a_rare_class_is_found(tmp_path):
    spec = series_cohort(tmp_path, subjects=60)
    people = pd.read_csv(path := tmp_path / "raw/participants.tsv", sep="\t")
    people = people[(people.group == "a") | (people.index % 6 == 1)]
    people.assign(site=np.where(people.group == "b", 2, 1 + people.index % 4 // 2 * 2)).to_csv(
        path, sep="\t", index=False
    )
    head = HEAD | {"positive": "b", "covariates": ["site", "age", "group"], "epochs": 6}
    job = small_job(
        spec, tmp_path / "run", pretrain=None, split={"folds": 2, "test": "all", "validation": "none"}
    )
    scores = run(job | {"finetune": {"rare": head}})["rare"]
    assert scores["covariates"]["name"] == "logistic regression on site, age"
    assert scores["covariates"]["test"]["auc_pr"] == pytest.approx(1) and scores["test"]["auc_pr"] > 0.9
    assert scores["test"]["balanced_accuracy"] > 0.8
    assert {site: each["n"] for site, each in scores["by"]["site"].items()} == {"1": 15, "2": 10, "3": 15}
    assert scores["by"]["site"]["2"]["test"]["auroc"] is None
    by_fold = [each["accuracy"] for each in scores["folds"].values()]
    assert scores["spread"]["accuracy"] == pytest.approx(np.std(by_fold, ddof=1)) and scores["groups"] == 40


def test_corrupted_units_are_found_far_above_chance(tmp_path):
    spec, rng = series_cohort(tmp_path, subjects=48, units=20), np.random.default_rng(0)
    for path in sorted((tmp_path / "raw").glob("*.npy")):
        np.save(
            path, rng.standard_normal((60, 4))[:, np.arange(20) // 5] + 0.5 * rng.standard_normal((60, 20))
        )
    head = {"task": "unit-anomaly", "corrupt": 0.1, "epochs": 25, "batch_size": 8, "lr": 0.01}
    job = merged(small_job(spec, tmp_path / "run", pretrain=None), model={"views": "network"})
    scores = run(job | {"finetune": {"units": head}})["units"]
    assert scores["level"] == "unit" and scores["n"] == 12 * 20
    assert scores["test"]["auc_pr"] > 0.5 and scores["baseline"]["test"]["auc_pr"] > 0.5
    ours, theirs = (
        pd.read_csv(tmp_path / f"run/finetune/units/{name}.tsv", sep="\t")
        for name in ("predictions", "baseline")
    )
    assert ours.target.equals(theirs.target) and (ours.target == "anomalous").mean() == 0.1
    assert json.loads((tmp_path / "run/finetune/units/scores.json").read_text()) == scores
