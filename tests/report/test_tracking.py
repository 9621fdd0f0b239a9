"""A resumed job continues its tracked run: in a local MLflow store, and in W&B's offline files."""

import json
import os
import subprocess
import sys

import pytest

from brainscale.errors import UserError
from brainscale.report import tracking
from tests.support.cohorts import small_job
from tests.support.commands import ROOT, run

HEAD = {"target": "group", "epochs": 1, "batch_size": 12, "where": {"subject": "!=23"}}
_RESUMED = """
import json, sys
from tests.support.commands import run
job = json.loads(sys.argv[1])
run(job, "pretrain", 2)
run(job)
run(job)

import mlflow
client = mlflow.MlflowClient()
[found] = client.search_runs([client.get_experiment_by_name("brainscale").experiment_id])
steps = [each.step for each in client.get_metric_history(found.info.run_id, "pretrain/loss")]
info, data = found.info, found.data
print(json.dumps([info.run_name, info.status, sorted(steps), data.metrics, data.params]))
"""


def tracked_job(store, output, track):
    return small_job(store.url, output, pretrain={"steps": 4}, track=track) | {"finetune": {"head": HEAD}}


def test_a_resume_continues_the_tracked_runs(small_store, tmp_path, loopback_only):
    job = tracked_job(small_store, tmp_path / "run", ["mlflow", "wandb"])
    folders = dict.fromkeys(["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"], str(tmp_path))
    environment = os.environ | folders | {"WANDB_MODE": "offline", "PYTHONPATH": str(ROOT)}
    environment["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path}/mlflow.db"
    command = [*loopback_only, sys.executable, "-c", _RESUMED, json.dumps(job)]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "failed" not in done.stderr, done.stderr

    name, status, steps, metrics, settings = json.loads(done.stdout.splitlines()[-1])
    scores = json.loads((tmp_path / "run/finetune/head/scores.json").read_text())
    assert (name, status, steps) == ("run", "FINISHED", [1, 2, 3, 4])
    assert metrics["finetune/head/test_auroc"] == pytest.approx(scores["test"]["auroc"])
    assert settings["pretrain.steps"] == "4" and "finetune.head.where" not in settings

    # Offline, each command that has news leaves a file under the run's id, and `wandb sync` joins them.
    own = json.loads((tmp_path / "run/tracking/wandb.json").read_text())["id"]
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{own}.wandb"}
    assert b"pretrain/loss" in files[0].read_bytes() and b"test_auroc" in files[-1].read_bytes()


def test_a_missing_tracker_is_refused_and_a_failing_one_stops_nothing(small_store, tmp_path, monkeypatch):
    job = tracked_job(small_store, tmp_path / "run", "mlflow")
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"Install brainscale\[mlflow\]"):
        patch.setitem(sys.modules, "mlflow", None)
        run(job)
    assert not (tmp_path / "run").exists()

    def unreachable(name, id):
        raise ConnectionError("refused")

    monkeypatch.setitem(tracking.TRACKERS, "mlflow", unreachable)
    assert run(job)["head"]["n"] > 0
    assert not (tmp_path / "run/tracking").exists()
