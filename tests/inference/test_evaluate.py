import json
import shutil

import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error, roc_auc_score

import brainscale
from brainscale.errors import UserError
from tests.support.cohorts import build, merged, save_yaml, small_job
from tests.support.commands import ROOT, invoke, run
from tests.support.studies import study


@pytest.fixture
def outside(tmp_path):
    spec = study(tmp_path, "outside")
    return spec, pd.read_csv(tmp_path / "raw/participants.tsv", sep="\t")


def test_the_scores_are_those_of_the_predictions_on_a_store_and_on_raw_files(first_study, outside, tmp_path):
    (spec, people), model = outside, first_study[1] / "finetune/group/model"
    store = build(spec)
    invoke("evaluate", model, store.url, "--out", tmp_path / "scores.json")
    scores, table = json.loads((tmp_path / "scores.json").read_text()), brainscale.predict(model, store)
    assert (scores["level"], scores["n"], scores["groups"]) == ("subject", 24, 24)
    assert scores["test"]["auroc"] == pytest.approx(roc_auc_score(people.group, table.p_b))
    assert scores["test"]["accuracy"] == pytest.approx((people.group == table.prediction).mean())
    low, high = scores["interval"]["accuracy"]
    assert 0.5 < low <= scores["test"]["accuracy"] <= high
    raw = brainscale.evaluate(model, tmp_path / "raw", ["source.dataset=outside", "source.repetition_time=2"])
    assert raw.test == pytest.approx(scores["test"]) and raw.predictions.target.tolist() == list(people.group)
    with pytest.raises(UserError, match="did not write it"):
        invoke("evaluate", model, store.url, "--out", model.with_name("scores.json"))


def test_each_member_and_the_runs_baseline_are_scored_from_a_moved_model(
    first_study, outside, tmp_path, capsys
):
    (spec, people), head = outside, first_study[1] / "finetune/group"
    model, store = shutil.copytree(head / "model", tmp_path / "moved"), build(spec)
    invoke("evaluate", model, store.url, "--out", tmp_path / "scores.json")
    scores, own = (json.loads((folder / "scores.json").read_text()) for folder in (tmp_path, head))
    assert scores["baseline"]["name"] == own["baseline"]["name"] and "its baseline" in capsys.readouterr().out
    assert list(scores["members"]) == ["network", "probe", "linear"]
    for name, member in scores["members"].items():
        table = brainscale.predict(model, store, member=name)
        assert member["test"]["auroc"] == pytest.approx(roc_auc_score(people.group, table.p_b))
    for other in (scores["baseline"], *scores["members"].values()):
        low, high = other["difference"]["accuracy"]
        assert low <= scores["test"]["accuracy"] - other["test"]["accuracy"] <= high
    assert scores["baseline"]["test"]["auroc"] > 0.9


def test_a_head_on_a_selection_is_scored_on_that_selection(first_study, outside):
    (spec, people), model = outside, first_study[1] / "finetune/age/model"
    found = brainscale.evaluate(model, build(spec))
    assert found.n == 12
    assert found.test["mae"] == pytest.approx(
        mean_absolute_error(people.age[::2], found.predictions.prediction)
    )


def test_another_cohorts_words_for_the_classes_must_be_explained(first_study, outside, tmp_path):
    (spec, people), model = outside, first_study[1] / "finetune/group/model"
    expected = brainscale.evaluate(model, build(spec)).test
    people = people.assign(dx=people.pop("group").map({"a": "A", "b": "ill"}))
    people.to_csv(tmp_path / "raw/participants.tsv", sep="\t", index=False)
    store = build(spec)
    with pytest.raises(UserError, match="--target: there is no column group"):
        brainscale.evaluate(model, store)
    with pytest.raises(UserError, match="--merge CLASS=ill"):
        brainscale.evaluate(model, store, target="dx")
    assert brainscale.evaluate(model, store, target="dx", merge={"b": "ill"}).test == pytest.approx(expected)
    invoke(
        "evaluate", model, store.url, "--target", "dx", "--where", "dx=!=ill", "--out", tmp_path / "a.json"
    )
    one_class = json.loads((tmp_path / "a.json").read_text())
    assert one_class["n"] == 12 and one_class["test"]["auroc"] is None


def test_a_cohort_that_overlaps_the_training_data_is_refused(first_study, outside, tmp_path):
    (spec, output), (other, _) = first_study, outside
    model = output / "finetune/group/model"
    moved = shutil.copytree(model, tmp_path / "moved")
    same_name = save_yaml(tmp_path / "spec.yaml", merged(other, source={"dataset": "first"}))
    for url, data, options, message in [
        (model, spec["store"], [], "recordings of 18 test subject"),
        (
            moved,
            spec["source"]["root"],
            ["source.dataset=new", "source.repetition_time=2", "--disjoint"],
            "recordings of 18 test subject",
        ),
        (model, same_name, ["--disjoint"], "trained on 18 test subject"),
        (moved, same_name, [], "pass --disjoint"),
        (model, tmp_path / "raw", ["source.repetition_time=2"], "source.dataset"),
    ]:
        with pytest.raises(UserError, match=message):
            invoke("evaluate", url, data, *options, "--out", tmp_path / "scores.json")
    assert not (tmp_path / "scores.json").exists()
    assert brainscale.evaluate(moved, same_name, disjoint=True).n == 24
    own = json.loads(model.with_name("scores.json").read_text())
    tested = pd.read_csv(model.with_name("predictions.tsv"), sep="\t", dtype=str).subject.tolist()
    assert brainscale.evaluate(model, spec["store"], where={"subject": tested}).test == pytest.approx(
        own["test"]
    )


def test_a_users_task_and_unit_anomalies_are_predicted_and_scored_as_in_their_run(tmp_path):
    spec = study(tmp_path, "first")
    people = pd.read_csv(path := tmp_path / "raw/participants.tsv", sep="\t")
    people = people.assign(ill=people.index % 2, odd=people.index // 2 % 2)
    people.to_csv(path, sep="\t", index=False)
    task = f"{ROOT}/examples/multi_label.py:MultiLabel"
    heads = {
        "labels": {"task": task, "options": {"columns": ["ill", "odd"]}, "epochs": 1},
        "units": {"task": "unit-anomaly", "corrupt": 0.2, "epochs": 1},
    }
    job = small_job(spec, tmp_path / "run", pretrain=None) | {"model": {"preset": "tiny"}, "finetune": heads}
    scores, store = run(job), spec["store"]
    split = pd.read_csv(tmp_path / "run/split.tsv", sep="\t", dtype=str)
    tested = {"subject": split.subject[split.split == "test"].tolist()}
    labels, units = (tmp_path / f"run/finetune/{name}/model" for name in heads)
    for model in (labels, units):
        found = brainscale.evaluate(model, store, where=tested, allow_code=True)
        assert found.test == pytest.approx(scores[model.parent.name]["test"], abs=1e-5)
    assert list(brainscale.predict(labels, store, allow_code=True))[1:] == [
        "prediction_ill",
        "prediction_odd",
    ]
    assert len(brainscale.predict(units, store)) == 24 * 13 - 1
    arguments = "explain", labels, store, "--out", tmp_path / "map", "--allow-code", "--samples", 1
    with pytest.raises(UserError, match="Name one with --class"):
        invoke(*arguments)
    invoke(*arguments, "--class", "odd", "--steps", 2)
    assert pd.read_csv(tmp_path / "map.tsv", sep="\t").attribution.any()


def test_a_twin_is_refused_and_copies_of_a_recording_are_one_group(tmp_path):
    spec = study(tmp_path, "twins")
    people = pd.read_csv(path := tmp_path / "raw/participants.tsv", sep="\t")
    people.assign(family=people.index % 12, twin=people.index // 12).to_csv(path, sep="\t", index=False)
    job = small_job(merged(spec, source={"where": {"twin": "0"}}), tmp_path / "run", pretrain=None)
    head = {"target": "group", "epochs": 1}
    run(job | {"split": {"group": "family", "folds": 3}, "finetune": {"head": head}})
    model = tmp_path / "run/finetune/head/model"
    rate = ["source.repetition_time=2"]
    for data, overrides in [(build(merged(spec, store=str(tmp_path / "all"))), []), (tmp_path / "raw", rate)]:
        with pytest.raises(UserError, match="trained on the family of"):
            brainscale.evaluate(model, data, overrides, where={"twin": "1"})

    other = study(tmp_path / "other", "other")
    shutil.copy(tmp_path / "other/raw/sub-00.npy", tmp_path / "other/raw/sub-02.npy")
    assert brainscale.evaluate(model, build(other)).groups == 23
    assert brainscale.evaluate(model, tmp_path / "other/raw", ["source.dataset=other", *rate]).groups == 23
