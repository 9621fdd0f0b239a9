"""One person or recording is never on two sides, and a rare class is both learnt and tested."""

import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from brainscale.config.job import Finetune, Split
from brainscale.data.cohorts import Cohorts
from brainscale.errors import UserError
from brainscale.evaluation import splits
from brainscale.evaluation.scores import at_level
from brainscale.evaluation.splits import linked_groups, spread_classes
from brainscale.evaluation.targets import read_target
from tests.support.cohorts import build, series_cohort


def roles(data, targets=("group",), seed=0, recorded=None, **settings):
    split = Split(**settings)
    read = [read_target("head", Finetune(target=name), data.samples, []) for name in targets]
    table = splits.assign(split, splits.group_folds(split, data, read, seed, recorded))
    role = np.empty(len(data.samples), object)
    for name, rows in splits.partition(split, table, data.samples).items():
        role[rows] = name
    return table, role


def people(**columns):
    samples = pd.DataFrame(columns)
    samples = samples.assign(subject=samples.index.astype(str), recording=samples.index, path="a.npy")
    return SimpleNamespace(samples=samples, recordings=samples, stores=[])


@pytest.fixture(scope="module")
def copied(tmp_path_factory):
    """Subjects 12 to 23 are copies of 0 to 11, in other families and folds."""
    root = tmp_path_factory.mktemp("copied")
    spec = series_cohort(root)
    for number in range(12):
        shutil.copy(root / f"raw/sub-{number:02d}.npy", root / f"raw/sub-{number + 12}.npy")
    table = pd.read_csv(root / "raw/participants.tsv", sep="\t")
    table = table.assign(family=table.index // 2, fair=table.index % 4, unfair=table.index % 5)
    table.to_csv(root / "raw/participants.tsv", sep="\t", index=False)
    return Cohorts([build(spec)])


@pytest.mark.parametrize("settings", [{}, {"group": "family", "folds": 3}, {"folds": "fair"}])
@pytest.mark.parametrize("seed", range(3))
def test_identical_recordings_stay_on_one_side(copied, settings, seed):
    table, role = roles(copied, seed=seed, **settings)
    assert role[:12].tolist() == role[12:].tolist()
    assert set(role) == {"train", "validation", "test"}
    assert len(table) == copied.samples[settings.get("group", "subject")].nunique()


def test_a_fold_column_that_parts_identical_recordings_is_refused(copied):
    with pytest.raises(UserError, match=r"subject 00 and 12 hold identical recordings.*source\.where"):
        roles(copied, folds="unfair")


def test_a_run_that_has_begun_keeps_its_folds(copied):
    recorded = copied.samples.assign(group=copied.samples.subject, fold=copied.samples.unfair.astype("str"))
    table, _ = roles(copied, recorded=recorded)
    assert table.fold.tolist() == recorded.fold.tolist()


def test_groups_within_one_recording_are_no_copies():
    data = people(block=[0, 1, 2, 3])
    data.samples["recording"] = [0, 0, 1, 1]
    assert linked_groups(Split(group="block"), data).nunique() == 4


def test_two_spellings_in_one_data_set_are_one_person(tmp_path):
    first, second = (series_cohort(tmp_path / name, 12) for name in "ab")
    for number in range(12):
        old = tmp_path / f"b/raw/sub-{number:02d}.npy"
        np.save(old.with_name(f"sub-{number:04d}.npy"), np.load(old)[::-1])
        old.unlink()
    data = Cohorts([build(first, source={"dataset": "study"}), build(second, source={"dataset": "Study"})])
    _, role = roles(data, folds=3)
    assert role[:12].tolist() == role[12:].tolist()
    assert len(at_level("subject", data.samples, np.zeros((24, 1)))[0]) == 12
    parted = pd.DataFrame({"group": ["study/01", "study/0001"], "fold": ["0", "1"]})
    with pytest.raises(UserError, match="one person in two folds"):
        roles(data, recorded=parted)


@pytest.mark.parametrize("rare", ["a", "z"])
@pytest.mark.parametrize("test", range(5))
def test_the_tested_fold_has_the_rare_class_of_every_head(rare, test):
    index = np.arange(60)
    data = people(sex=index % 2, dx=np.where(index < 3, rare, "m"), other=np.where(index > 57, rare, "m"))
    for targets in (["dx"], ["sex", "dx", "other"]):
        table, role = roles(data, targets, seed=test, test=test)
        assert table.fold.value_counts().tolist() == [12] * 5
        assert sorted(role[:3]) == ["test", "train", "validation"]
    assert sorted(role[58:]) == ["test", "train"]


def test_folds_do_not_depend_on_the_tested_one_where_it_has_every_class():
    data = people(dx=np.arange(60) < 3)
    folds = [roles(data, ["dx"], test=test)[0].fold.tolist() for test in range(3)]
    assert folds[0] == folds[1] == folds[2]


@pytest.mark.parametrize("seed", range(20))
def test_swaps_keep_sizes_and_put_each_class_on_both_sides_of_the_first_fold(seed):
    rng = np.random.default_rng(seed)
    classes = np.stack([rng.permutation(50) < size for size in rng.integers(2, 9, 4)], axis=1)
    fold = spread_classes(np.arange(50) % 5, classes, list(range(5)))
    assert np.bincount(fold).tolist() == [10] * 5
    assert classes[fold == 0].any(0).all() and classes[fold != 0].any(0).all()
