"""Tuning without Ray. tests/test_docs.py runs the command."""

import numpy as np
import pandas as pd
import pytest
import yaml

from brainscale.config.job import Job, load_job
from brainscale.config.loading import validate
from brainscale.config.tune import Tune
from brainscale.errors import UserError
from brainscale.launch import tuning
from brainscale.launch.direct_launcher import DirectLauncher
from brainscale.launch.pipeline import run_job
from brainscale.runtime.storage import lease
from brainscale.training import loader
from brainscale.training.trials import run_trial
from tests.support.cohorts import merged, save_yaml, small_job
from tests.support.commands import ROOT, invoke


def job(store, output, space, **changes):
    values = merged(small_job(store.url, output, tune={"space": space}), finetune={"fst": None})
    return validate(Job, merged(values, **changes), "job")


def trials(job, held):
    return tuning._trials(*tuning._planned(job), held)


def test_lists_are_combined_and_ranges_are_drawn_within_their_ends():
    assert len(tuning.candidates(Tune(space={"a": [1, 2], "b": ["x", "y", None]}), 0)) == 6
    ranges = {"a": {"low": 1e-4, "high": 1, "log": True}, "b": {"low": 1, "high": 3, "integer": True}}
    drawn = pd.DataFrame(tuning.candidates(Tune(space=ranges, trials=200), 0))
    assert drawn.a.between(1e-4, 1).all() and 0.003 < drawn.a.median() < 0.03 and set(drawn.b) == {1, 2, 3}
    assert tuning.candidates(Tune(space=ranges, trials=3), 0) == drawn[:3].to_dict("records")


def test_trials_share_a_pretraining_where_their_settings_allow_but_not_across_folds(small_store, tmp_path):
    space = {"finetune.plain.lr": [0.1, 0.2], "model.dropout": [0.1, 0.2], "model.width": [8, 12]}
    with lease.hold(str(tmp_path)) as held:
        found = trials(job(small_store, tmp_path, space, split={"folds": 2, "test": "all"}), held)
    first, second = ({each.run.pretrained_in for each in own} for own in found.values())
    assert len(first) == len(second) == 2 and not first & second
    assert len({each.run.job.output for own in found.values() for each in own}) == 16


def test_a_trial_reads_no_test_sample_and_resumes_after_a_stop(small_store, tmp_path, monkeypatch):
    changes = {"pretrain": None, "finetune": {"plain": {"epochs": 4, "checkpoint_every": 1}}}
    read, original = set(), loader.batch_of
    monkeypatch.setattr(loader, "batch_of", lambda *given: read.update(given[1]) or original(*given))

    def stop(quarter, score):
        if quarter == 2:
            raise SystemExit  # as Ray Tune ends a trial

    outcomes = []
    for name in ("whole", "stopped"):
        own = job(small_store, tmp_path / name, {"finetune.plain.lr": [0.01]}, **changes)
        ranks, quarters = DirectLauncher(own.compute).ranks, {}
        with lease.hold(own.output) as held:
            ((trial,),) = trials(own, held).values()
            if name == "stopped":
                with pytest.raises(SystemExit):
                    run_trial(trial, ranks, stop)
                assert trial.read().state is None
            run_trial(trial, ranks, quarters.__setitem__)
        assert list(quarters) == [1, 2, 3]
        outcomes.append(trial.read())
    assert outcomes[0] == outcomes[1] and outcomes[0].state == "finished"
    role = small_store.samples.subject.map(trial.run.split.set_index("group").split)
    assert read == set(np.flatnonzero(role != "test"))
    assert not list(tmp_path.glob("**/predictions.tsv"))


def test_each_fold_of_the_best_job_has_its_own_settings_also_from_the_runs_own_file(small_store, tmp_path):
    changes = {"pretrain": None, "split": {"folds": 2, "test": "all"}, "finetune": {"plain": {"epochs": 1}}}
    tuned = job(small_store, tmp_path, {"model.preset": ["tiny"]}, **changes)
    chosen = {"0": {"finetune.plain.lr": "0.02"}, "1": {"model.preset": "small"}}
    (tmp_path / "best.yaml").write_bytes(tuning._best_job(tuned, chosen))
    scores, output = run_job(load_job(str(tmp_path / "best.yaml"))), tmp_path / "tune/best"
    folds = [yaml.safe_load((output / f"fold-{fold}/job.yaml").read_text()) for fold in chosen]
    assert [(each["finetune"]["plain"]["lr"], each["model"]["preset"]) for each in folds] == [
        (0.02, "tiny"),
        (0.003, "small"),
    ]
    assert scores["plain"]["n"] == 24 and run_job(load_job(str(output / "job.yaml"))) == scores


@pytest.mark.parametrize(
    ("space", "changes", "message"),
    [
        ({"finetune.plain.lrr": [1]}, {}, "unknown key finetune.plain.lrr. Did you mean lr"),
        ({"finetune.plan.lr": [1]}, {}, "there is no head plan"),
        ({"pretrain.lr": [0.1, -1]}, {}, "with pretrain.lr=-1"),
        ({"pretrain.lr": 0.1}, {}, "Write a list"),
        ({"pretrain.lr": {"low": 0, "high": 1, "log": True}}, {}, "above 0 with log"),
        ({"split.test": [0, 1]}, {}, "cannot be tuned"),
        ({"seed": [0, 1]}, {"split": {"test": "all"}}, "cannot differ between folds"),
        ({"seed": [0, 1]}, {"split": {"validation": "none"}}, "split has none"),
        ({"seed": [0, 1]}, {"tune": {"metric": "mae"}}, "the validation groups allow accuracy"),
    ],
)
def test_a_space_that_cannot_be_searched_is_refused_before_any_work(
    small_store, tmp_path, space, changes, message
):
    with pytest.raises(UserError, match=message):
        tuning.tune_job(job(small_store, tmp_path / "run", space, **changes))
    assert not (tmp_path / "run").exists()


def test_it_is_submitted_as_any_job_is(tmp_path, capsys):
    values = small_job("s3://lab/store", "s3://lab/run", tune={"space": {"pretrain.lr": [0.1, 0.2]}})
    path = save_yaml(tmp_path / "job.yaml", values)
    invoke("submit", path, "--cluster", ROOT / "cluster/slurm.yaml", "--stage", "tune", "--dry-run")
    script = capsys.readouterr().out
    assert '"stage":"tune"' in script and '"pretrain.lr":["0.1","0.2"]' in script
