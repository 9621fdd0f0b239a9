from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from brainscale.config.job import Finetune, Job, Split
from brainscale.errors import UserError
from brainscale.evaluation import splits
from brainscale.evaluation.baselines import read_covariates
from brainscale.evaluation.scores import at_level, score
from brainscale.evaluation.targets import Target, read_target


def cohort(subjects=60):
    """Three samples per subject, two subjects per family, and a third of the families ill."""
    subject = np.repeat(np.arange(subjects), 3)
    family = subject // 2
    columns = {"subject": subject.astype(str), "family": family, "fold": family % 4, "size": 512}
    return pd.DataFrame(
        columns | {"path": "a.nii", "run": [1, 2, 3] * subjects, "dx": np.where(family % 3, "well", "ill")}
    )


def parts_of(samples, seed=0, labels=1, **settings):
    split, target = Split(**settings), read_target("head", Finetune(target="DX"), samples, ["dx"])
    data = SimpleNamespace(samples=samples.assign(recording=samples.index), recordings=samples, stores=[])
    table = splits.assign(split, splits.group_folds(split, data, [target], seed))
    parts = splits.partition(split, table, samples)
    job = Job(data="store", output="run", split=split, finetune={"head": {"target": "dx", "labels": labels}})
    return splits.head_parts(job, "head", target, parts, samples)


@pytest.mark.parametrize("seed", range(5))
def test_generated_splits_keep_groups_whole_and_are_stratified(seed):
    samples = cohort()
    parts = parts_of(samples, seed, group="family")
    assert sorted(np.concatenate(list(parts.values()))) == list(range(len(samples)))
    assert sum(samples.family[rows].nunique() for rows in parts.values()) == 30
    assert (samples.dx[parts["test"]] == "ill").mean() == pytest.approx(1 / 3)
    assert samples.dx[parts["validation"]].nunique() == 2
    again, other = (parts_of(samples, each, group="family")["test"].tolist() for each in (seed, seed + 1))
    assert parts["test"].tolist() == again != other


def test_named_folds_test_and_validate():
    samples = cohort()
    parts = parts_of(samples, folds="fold", test=1, validation=3)
    assert [set(samples.fold[parts[name]]) for name in parts] == [{0, 2}, {3}, {1}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"folds": "run"}, "subject 0 is in folds 1 and 2"),
        ({"group": "site"}, "there is no column site"),
        ({"group": "size"}, "there is no column size"),
        ({"test": 7}, "there is no fold 7"),
        ({"folds": 61}, "has 60 group"),
        ({"validation": 0}, "is the test fold"),
        ({"group": "run", "folds": 3}, "on two sides"),
    ],
)
def test_a_split_that_would_leak_or_cannot_work_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        parts_of(cohort(), **settings)


def test_a_blank_group_is_refused():
    samples = cohort()
    samples.loc[5, "family"] = None
    with pytest.raises(UserError, match="family is blank"):
        parts_of(samples, group="family")


def test_scores_of_a_worked_example():
    truth, p = np.array([0, 0, 0, 1.0]), np.array([0.1, 0.7, 0.2, 0.6])
    expected = {"accuracy": 3 / 4, "balanced_accuracy": 5 / 6, "auroc": 2 / 3, "auc_pr": 1 / 2}
    assert score(Target(truth, ["a", "b"], "sample", 1), truth, np.c_[1 - p, p]) == pytest.approx(expected)
    assert score(Target(truth, ["a", "b"], "sample", 0), truth, np.c_[1 - p, p])["auc_pr"] == pytest.approx(
        11 / 12
    )
    assert score(Target(truth, ["a", "b"], "sample", 1), truth[:3], np.c_[1 - p, p][:3])["auroc"] is None
    assert score(Target(truth, None, "sample"), truth, 3 * truth[:, None]) == pytest.approx(
        {"mae": 0.5, "mse": 1, "r": 1}
    )


def test_a_participants_target_is_scored_once_per_subject():
    samples = cohort(4)
    target = read_target("head", Finetune(target="dx"), samples, ["dx"])
    rows, values = at_level(target.level, samples[3:9], np.c_[target.values[3:9], np.arange(6.0)])
    assert (rows.subject.tolist(), values.tolist()) == (["1", "2"], [[0, 1], [1, 4]])


def test_a_share_of_the_labels_takes_whole_groups_of_each_class_and_leaves_the_test_whole():
    samples = cohort()
    whole, quarter = parts_of(samples), parts_of(samples, labels=0.25)
    assert set(quarter["train"]) < set(whole["train"]) and quarter["test"].tolist() == whole["test"].tolist()
    assert (
        samples.subject[quarter["validation"]].nunique() == 2 < samples.subject[whole["validation"]].nunique()
    )
    assert samples.subject[quarter["train"]].value_counts().tolist() == [3] * 10
    assert (samples.dx[quarter["train"]] == "ill").mean() == pytest.approx(1 / 3, abs=0.05)


def test_splits_by_site_and_an_official_split():
    samples = cohort().assign(site=lambda table: np.array(["x", "y", "z"])[table.family // 10])
    parts = parts_of(samples, folds="site", test="Y", validation="none")
    assert [set(samples.site[rows]) for rows in parts.values()] == [{"x", "z"}, set(), {"y"}]
    samples["part"] = np.array(["train", "train", "val", "test"])[samples.fold]
    parts = parts_of(samples, folds="part", test="test", validation="val")
    assert [set(samples.part[rows]) for rows in parts.values()] == [{"train"}, {"val"}, {"test"}]


def test_where_selects_samples_and_merge_joins_classes():
    samples = cohort(4).assign(kind=["Face", "cat", "house", "chair"] * 3)
    head = Finetune(target="kind", merge={"animate": ["face", "CAT"]}, where={"kind": "!=chair", "run": "<3"})
    target = read_target("head", head, samples, [])
    assert target.classes == ["animate", "house"]
    np.testing.assert_equal(target.values, [0, 0, *[np.nan] * 2, 0, np.nan, 1, *[np.nan] * 2, 0, 1, np.nan])
    for changes, message in [
        ({"merge": {"a": ["dog"]}}, "merge: dog is not one of"),
        ({"merge": {"a": ["cat"], "b": ["cat"]}}, "cat is in two classes"),
        ({"where": {"kind": "dog"}}, "head.where: no recording has kind dog"),
    ]:
        with pytest.raises(UserError, match=message):
            read_target("head", Finetune(target="kind", **changes), samples, [])


def test_numbers_are_categories_only_in_a_column_of_sites():
    names = ["iq_composite", "age_centered", "SITE_ID", "scan site"]
    covariates = read_covariates(
        "head", Finetune(target="dx", covariates=names), cohort().assign(**dict.fromkeys(names, 1))
    )
    assert list(covariates.select_dtypes("number")) == names[:2]


@pytest.mark.parametrize("stray", ["#DIV/0!", "inf", "about 30"])
def test_a_stray_word_does_not_turn_a_covariates_numbers_into_categories(stray):
    samples = cohort().assign(age=lambda table: (table.family + 20).astype("str"))
    samples = samples.assign(code="0" + samples.age, children=["0", "1", stray] * 60)
    samples.loc[7, "age"] = stray
    with pytest.raises(UserError, match=f"covariates, for a.nii: age is '{stray}'"):
        read_covariates("head", Finetune(target="dx", covariates=["age"]), samples)
    kept = read_covariates("head", Finetune(target="dx", covariates=["code", "children"]), samples)
    assert kept.nunique().tolist() == [30, 3] and kept.select_dtypes("number").columns.empty


def test_participants_ids_cannot_become_class_names():
    with pytest.raises(UserError, match="column of aliases"):
        read_target("head", Finetune(target="Subject"), cohort(), [])
