import json
import shutil

import numpy as np
import pandas as pd
import pytest

from benchmarks.permutations import DESIGNS, cohort, rejections
from brainscale.errors import UserError
from brainscale.evaluation.permutations import Shuffle, p_value
from tests.support.cohorts import merged, small_job
from tests.support.commands import history, run


@pytest.mark.parametrize(
    ("design", "name"),
    [(0, "among groups"), (1, "among recordings within groups"), (2, "among groups")],
)
def test_labels_move_as_whole_pieces_and_within_their_blocks(design, name):
    _, y, levels, strata = cohort(DESIGNS[design], 0, np.random.default_rng(0))
    y[:3] = np.nan
    shuffle = Shuffle.of(y, levels, strata)
    drawn = pd.Series(shuffle.drawn(1))
    assert shuffle.name == name and (drawn != y)[3:].any() and (drawn.isna() == np.isnan(y)).all()
    assert drawn.groupby(levels.recordings if design == 1 else levels.groups).nunique().max() == 1
    if design == 1:
        assert drawn.groupby(levels.groups).sum().equals(pd.Series(y).groupby(levels.groups).sum())
    else:
        blocks = [strata[each][3:] for each in strata]
        shares = (pd.Series(each)[3:].groupby([*blocks, levels.groups]).first() for each in (drawn, y))
        first, second = (each.groupby(list(strata)).sum() for each in shares)
        assert first.equals(second)


def test_it_holds_its_level_where_shuffling_samples_does_not():
    assert np.mean([rejections(design, 0, 40, 19) for design in DESIGNS]) <= 0.1
    assert rejections(DESIGNS[0], 0, 40, 19, by_sample=True) > 0.15
    assert rejections(DESIGNS[1], 1.5, 10, 19) == 1


def test_ties_and_undefined_scores_count_against_the_true_labels():
    assert p_value(0.7, [0.5, 0.7, None, 0.9], False) == 4 / 5
    assert p_value(3.0, [4.0, 5.0, 2.0], True) == 2 / 4


def test_a_finished_run_gains_a_p_value_and_keeps_its_pretraining_and_its_head(
    reference, small_store, tmp_path
):
    output = shutil.copytree(reference, tmp_path / "run")
    job, head = small_job(small_store.url, output), output / "finetune/plain"
    before = history(output, "pretrain"), (head / "model/model.safetensors").stat().st_mtime_ns
    assert "p_value" not in run(merged(job, finetune={"plain": {"permutations": 2}}), max_steps=2)["plain"]
    first = run(merged(job, finetune={"plain": {"permutations": 2}}))["plain"]
    scores = run(merged(job, finetune={"plain": {"permutations": 3}}))["plain"]
    null = scores["permutations"]
    assert null[:2] == first["permutations"] and np.mean(null) < scores["test"]["auroc"]
    assert scores["p_value"] == (1 + sum(each >= scores["test"]["auroc"] for each in null)) / 4
    assert all(0 < member["p_value"] <= 1 for member in scores["members"].values())
    assert json.loads((head / "scores.json").read_text())["p_value"] == scores["p_value"]
    assert before == (history(output, "pretrain"), (head / "model/model.safetensors").stat().st_mtime_ns)
    assert not list(head.glob("permutations/*"))


def test_too_few_groups_are_refused_before_any_work(small_store, tmp_path):
    job = small_job(small_store.url, tmp_path / "run", finetune={"plain": {"permutations": 19}})
    with pytest.raises(UserError, match=r"too few groups to permute.* 1 way"):
        run(merged(job, split={"folds": 24}))
    assert not (tmp_path / "run").exists()
