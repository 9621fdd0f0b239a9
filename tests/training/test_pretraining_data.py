"""`pretrain.extra_data` and `pretrain.init`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import brainscale
from brainscale.config.job import Job
from brainscale.data.cohorts import Cohorts
from brainscale.errors import UserError
from brainscale.evaluation.splits import partition
from brainscale.training.plan import plan_job
from brainscale.training.stages import plan_pretraining
from tests.support.cohorts import build, merged, series_cohort, small_job
from tests.support.commands import assert_same_run, history, run, weights

ENCODER, OBJECTIVE = "tests.support.encoders:Positional", "tests.support.encoders.Power"


def cohort(root, dataset, seed, subjects=8, units=13, **changes):
    spec = series_cohort(root, subjects, units)
    rng = np.random.default_rng(seed)
    for path in sorted((root / "raw").glob("*.npy")):
        np.save(path, rng.standard_normal((20 + seed, units)))
    if units == 13:
        pd.DataFrame({"name": [f"u{i}" for i in range(13)], "x": range(13), "y": 0, "z": 0}).to_csv(
            root / "raw/units.tsv", sep="\t", index=False
        )
    return merged(merged(spec, source={"dataset": dataset}), **changes)


def trained_extra_subjects(own, extra, **split):
    """And the split, which must not depend on the extra data."""
    values = small_job(own.url, "/nowhere/run", split=split, pretrain={"extra_data": [extra.url]})
    data, both = Cohorts([own]), Cohorts([own, extra])
    (planned,) = plan_job(Job.model_validate(values), data, both).runs
    (alone,) = plan_job(Job.model_validate(small_job(own.url, "/nowhere/run", split=split)), data).runs
    assert planned.split.equals(alone.split)
    parts = partition(planned.job.split, planned.split, data.samples)
    train = plan_pretraining(planned.job, data, both, parts).parts["train"]
    return set(extra.samples.subject.iloc[train[train >= len(own)] - len(own)]), planned.split


@pytest.mark.parametrize("dataset", ["Study", None, "other"])
def test_extra_data_changes_no_fold_and_holds_nobody_who_is_held_out(tmp_path, dataset):
    own = build(cohort(tmp_path / "a", "study", 1))
    spec = cohort(tmp_path / "b", dataset, 2, subjects=10)
    trained, split = trained_extra_subjects(own, build(spec))
    held = set(split.group[split.split != "train"])
    everyone = {f"{number:02d}" for number in range(10)}
    assert trained == everyone - (set() if dataset == "other" else held)

    # A test subject's recording under another id gives that id's other recordings away too.
    tested = split.group[split.split == "test"].iloc[0]
    shutil.copy(tmp_path / f"a/raw/sub-{tested}.npy", tmp_path / "b/raw/sub-09_run-2.npy")
    assert trained_extra_subjects(own, build(spec))[0] == trained - {"09"}


def test_relatives_of_test_subjects_are_left_out_of_extra_data(tmp_path):
    stores = []
    for seed, subjects in [(1, 8), (2, 16)]:
        spec = cohort(tmp_path / str(seed), "study", seed, subjects)
        people = pd.read_csv(path := tmp_path / f"{seed}/raw/participants.tsv", sep="\t")
        people.assign(family=people.index % 8).to_csv(path, sep="\t", index=False)
        stores.append(build(spec))
    trained, split = trained_extra_subjects(*stores, group="family")
    families = set(split.group[split.split == "train"].astype(int))
    assert trained == {f"{number:02d}" for number in range(16) if number % 8 in families}


def test_one_job_pretrains_on_other_units_rates_lengths_and_graphs(tmp_path):
    own = cohort(tmp_path / "a", "a", 1, source={"repetition_time": 2})
    extra = cohort(tmp_path / "b", "b", 9, 12, 7, source={"repetition_time": 0.7}, graph={"neighbours": 2})
    job = small_job(own, tmp_path / "whole", pretrain={"extra_data": [extra], "steps": 6, "batch_size": 4})
    job["finetune"] = {"head": {"target": "group", "epochs": 1}}
    with pytest.raises(UserError, match=r"pretrain\.extra_data: .* have different units"):
        run(job | {"model": {"preset": "paper"}})

    job = merged(job, pretrain={"objective": OBJECTIVE})
    job["model"] = {"encoder": ENCODER, "options": {"width": "3"}}
    assert run(job)["head"]["n"] == 2
    units = [round(line["units"]) for line in history(tmp_path / "whole", "pretrain")]
    assert sorted(units[:4]) == [7, 7, 7, 13]  # an epoch: 12 extra samples, and 4 of its own
    resumed = job | {"output": str(tmp_path / "resumed")}
    run(resumed, "pretrain", 3)
    run(resumed)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole", ["pretrain", "finetune/head"])

    url = tmp_path / "whole/pretrain/model"
    with pytest.raises(UserError, match="would run its code"):
        brainscale.load_model(url)
    encoder = brainscale.load_model(url, allow_code=True).encoder
    found = [(len(spec.units), spec.shape.repetition_time, spec.shape.longest) for spec in encoder.specs]
    assert found == [(13, 2, 21), (7, 0.7, 29)] and encoder.levels.all() and encoder.brain_width == 3
    continued = small_job(extra, tmp_path / "continued", pretrain={"init": str(url), "objective": OBJECTIVE})
    with pytest.raises(UserError, match=r"pretrain\.init: .* If you trust it"):
        run(continued)


def test_pretraining_continues_a_model_with_its_settings_unless_it_saw_the_test(
    small_store, reference, tmp_path
):
    start = shutil.copytree(reference, tmp_path / "start") / "pretrain/model"
    job = small_job(small_store.url, tmp_path / "run", pretrain={"init": str(start), "steps": 2, "lr": 1e-12})
    job |= {"model": {}, "finetune": {"head": {"target": "group", "epochs": 1}}}
    with pytest.raises(UserError, match=r"pretrain\.init: .*test subject"):
        run(merged(job, split={"test": 1}))
    with pytest.raises(UserError, match=r"pretrain\.init: .*model\.width: 10 -> 12"):
        run(job | {"model": {"width": 12}})
    run(job, "pretrain", 1)
    run(job, "pretrain")
    before, after = weights(reference, "pretrain"), weights(tmp_path / "run", "pretrain")
    assert before.keys() == after.keys()
    for name in before:
        np.testing.assert_allclose(after[name], before[name], atol=1e-6, err_msg=name)
    shutil.rmtree(tmp_path / "start")
    assert run(job)
    config = json.loads((tmp_path / "run/finetune/head/model/config.json").read_text())
    assert config["architecture"]["config"]["width"] == 10
