"""scores.json over folds, seeds and controls, and what the console and the report say of it."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from brainscale.errors import UserError
from brainscale.report import results
from brainscale.report.page import write_report
from brainscale.report.text import score_lines
from tests.support.cohorts import build, series_cohort, small_job
from tests.support.commands import run

HEAD = {"target": "group", "epochs": 1, "batch_size": 12}


def scores_at(folder):
    return json.loads((folder / "finetune/head/scores.json").read_text())


def auroc_at(folder):
    table = pd.read_csv(folder / "predictions.tsv", sep="\t")
    return roc_auc_score(table.target == "b", table.p_b)


@pytest.fixture(scope="module")
def grid(small_store, tmp_path_factory):
    """Two seeds × two folds, with controls."""
    output = tmp_path_factory.mktemp("grid")
    split = {"folds": 2, "test": "all", "validation": "none"}
    job = small_job(small_store.url, output, seed=[3, 4], split=split, pretrain={"steps": 1})
    job["finetune"] = {"head": HEAD | {"controls": True}}
    return job, output, run(job)["head"]


def test_scores_are_means_over_seeds_and_folds(grid):
    _, output, scores = grid
    assert scores == scores_at(output) and scores["n"] == scores["groups"] == 24
    assert list(scores["controls"]) == ["random_encoder", "no_scans"]
    assert list(scores["members"]) == ["network", "probe", "linear"]
    parts = {"": scores} | {f"controls/{name}": each for name, each in scores["controls"].items()}
    for folder, found in parts.items():
        aurocs = np.array(
            [[auroc_at(output / f"seed-{s}/fold-{k}/finetune/head/{folder}") for k in (0, 1)] for s in (3, 4)]
        )
        assert found["test"]["auroc"] == pytest.approx(aurocs.mean())
        assert found["seed_spread"]["auroc"] == pytest.approx(aurocs.mean(1).std(ddof=1))
        assert [each["auroc"] for each in found["folds"].values()] == pytest.approx(aurocs.mean(0))
    assert scores_at(output / "seed-4")["test"] == pytest.approx(scores["seeds"]["4"])
    assert scores_at(output / "seed-3")["baseline"]["test"] == pytest.approx(scores["baseline"]["test"])
    assert list(scores["baselines"]) == ["tangent connectivity", "Pearson connectivity"]


def test_finished_scores_are_not_worked_out_again(grid, monkeypatch):
    job, _, scores = grid
    monkeypatch.delattr(results.FoldComparisons, "of")
    assert run(job)["head"] == scores


def test_the_console_and_the_report_say_what_each_part_added(grid, tmp_path):
    _, output, scores = grid
    (tmp_path / "notes.html").write_text("mine")
    with pytest.raises(UserError, match="did not write it"):
        write_report(str(output), f"{tmp_path}/notes.html")
    assert (tmp_path / "notes.html").read_text() == "mine"
    for _ in range(2):
        write_report(str(output), f"{tmp_path}/page.html")
    expected = [
        "24 test subjects in 2 folds, mean of 2 seeds",
        "Pretraining ",
        "The network alone ",
        "The scans ",
        "the ensemble (network ",
        "SD of seeds",
    ]
    for shown in ((tmp_path / "page.html").read_text(), " ".join(score_lines("head", scores))):
        assert [words for words in expected if words not in shown] == []


def test_a_recorded_split_that_parts_two_copies_does_not_score_the_tested_one(tmp_path, monkeypatch):
    spec = series_cohort(tmp_path, 12)
    for number in range(1, 6):
        shutil.copy(tmp_path / "raw/sub-00.npy", tmp_path / f"raw/sub-{number:02d}.npy")
    job = small_job(build(spec).url, tmp_path / "run", split={"folds": 2}, pretrain={"steps": 1})
    job["finetune"] = {"head": HEAD}
    with monkeypatch.context() as patch:  # as version 0.1 drew it
        patch.setattr("brainscale.evaluation.splits._originals", lambda data: np.arange(12))
        run(job, "pretrain")
    split = pd.read_csv(tmp_path / "run/split.tsv", sep="\t")
    scores = run(job)["head"]
    assert pd.read_csv(tmp_path / "run/split.tsv", sep="\t").equals(split)
    copies = int((split.split[:6] == "test").sum())
    assert (scores["left_out"], scores["n"]) == (copies, 6 - copies)


def test_scores_and_the_report_say_when_recordings_have_changed(tmp_path):
    spec = series_cohort(tmp_path, 12)
    job = small_job(spec, tmp_path / "run", split={"folds": 2}, pretrain=None) | {"finetune": {"head": HEAD}}
    before = run(job)["head"]
    (tmp_path / "raw/sub-03.npy").unlink()
    build(spec)
    after = run(job)["head"]
    assert after == scores_at(tmp_path / "run") == before | {"stale": after["stale"]}
    write_report(str(tmp_path / "run"))
    assert "1 " in after["stale"][0] and after["stale"][0] in (tmp_path / "run/report.html").read_text()


def test_new_scores_remove_every_map_of_an_earlier_model(small_store, tmp_path):
    job = small_job(small_store.url, tmp_path / "run", pretrain=None) | {"finetune": {"head": HEAD}}
    run(job)
    head = tmp_path / "run/finetune/head"
    earlier = scores_at(tmp_path / "run") | {"weights": "earlier", "scored": "earlier"}
    (head / "scores.json").write_text(json.dumps(earlier))
    for ending in (".png", ".tsv", ".nii.gz", "-time.png", "-time.tsv"):
        (head / f"attribution{ending}").write_bytes(b"")
    run(job)
    assert not list(head.glob("attribution*"))
