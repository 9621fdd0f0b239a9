"""`status` on a run that was never submitted."""

import os
import re
import shutil

from brainscale.launch.status import describe_run
from brainscale.runtime.storage import lease
from tests.support.cohorts import small_job
from tests.support.commands import run


def status(output):
    return "\n".join(describe_run(str(output), None))


def test_a_local_run_is_finished_running_or_waiting_to_go_on(reference, tmp_path):
    progress = r"pretrain: step 10, loss [\d.]+, [\d.]+ samples/s, last checkpoint 10, finished"
    assert re.match(f"job: finished\n{progress}\n", status(reference))

    output = shutil.copytree(reference, tmp_path / "run")
    shutil.rmtree(output / "finetune/fst")
    assert re.match(f"job: not running.*\n{progress}\n", status(output))
    with lease.hold(str(output), 60):
        assert status(output).startswith(f"job: running, as process {os.getpid()} on ")


def test_heads_without_a_split_are_finished_once_every_seed_has_its_model(small_store, tmp_path):
    job = small_job(small_store.url, tmp_path / "run", pretrain=None, seed=[0, 1])
    run(job | {"split": None, "finetune": {"head": {"target": "group", "epochs": 1}}})
    assert status(tmp_path / "run").startswith("job: finished")
    shutil.rmtree(tmp_path / "run/seed-1/finetune")
    assert status(tmp_path / "run").startswith("job: not running")
