"""The default with one worker: a child process, without Ray."""

import os
import re
import signal
import sys

import pytest

from brainscale.errors import BrainscaleError, UserError
from tests.support.cohorts import save_yaml, small_job
from tests.support.commands import Background, assert_same_run, newest_checkpoint, run

LONG = {"steps": 40, "checkpoint_every": 2}


def default_job(store, output, **compute):
    job = small_job(store.url, output, pretrain=LONG, compute={"launcher": "auto"} | compute)
    return job | {"model": {"preset": "tiny", "width": 10, "sources": 5, "state": 4}}


def test_a_run_outlives_its_worker_a_signal_to_all_and_its_own_death(small_store, tmp_path):
    output = tmp_path / "run"
    job = save_yaml(tmp_path / "job.yaml", default_job(small_store, output))
    with Background("pretrain", job, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as running:
        running.wait_for(lambda: newest_checkpoint(output) >= 2, pause=0.01)
        (first,) = running.descendants()
        assert first.cmdline() == [sys.executable, "-m", "brainscale", "pretrain", job], "not a fork"
        with open(f"/proc/{first.pid}/fd/2", "a") as its_errors:
            its_errors.write("a CUDA error\n")
        first.send_signal(signal.SIGABRT)
        running.wait_for(lambda: "resumes from step" in running.output, pause=0.01)
        for process in (*running.descendants() - {first}, running.process):
            process.terminate()
        assert running.finish() == 143 and "Traceback" not in running.output, running.output
    told = re.search(r"Rank 0 died \(Aborted\). Its last lines in (\S+):\n((?:    .*\n)+)", running.output)
    assert told and "a CUDA error" in told[2], running.output
    logs = [path.read_text() for path in sorted(output.glob("logs/*-rank-0.log"))]
    assert len(logs) == 2 and f"is process {first.pid} " in logs[0]
    stopped = newest_checkpoint(output)
    assert f"checkpointed at step {stopped} of 40" in running.output
    imported = set(re.findall(r"^import time:.*\| +(\S+)$", "".join([running.output, *logs]), re.MULTILINE))
    assert "deepspeed.runtime.engine" in imported
    assert not imported & {"ray", "mlflow.version", "torch._dynamo"}

    with Background("pretrain", job) as running:
        running.wait_for(lambda: newest_checkpoint(output) > stopped, pause=0.01)
        running.process.kill()
        running.finish()
    assert newest_checkpoint(output) < 40
    for folder in (output, tmp_path / "uninterrupted"):
        run(default_job(small_store, folder, launcher="direct"), "pretrain")
    assert_same_run(output, tmp_path / "uninterrupted", ["pretrain"])


def test_a_worker_that_cannot_start_fails_the_run_with_its_last_lines(small_store, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.write(2, b'no driver'); os._exit(7)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(BrainscaleError, match=r"(?s)failed 3 time\(s\) in a row.*exit code 7.*no driver"):
        run(default_job(small_store, tmp_path / "run", restarts=2))


def test_a_workers_own_refusal_is_raised_without_a_restart(small_store, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UserError, match="torch sees no GPU"):
        run(default_job(small_store, tmp_path / "run", device="cuda"))
    assert "restarts" not in caplog.text
