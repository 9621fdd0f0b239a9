"""Debian's Slurm, with two nodes. The commands run in this process, and the jobs on Slurm's host."""

import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zarr

from brainscale.errors import UserError
from brainscale.launch.submission import find
from brainscale.runtime import storage
from brainscale.runtime.ray_runtime import LOOPBACK
from tests.support.cohorts import merged, save_yaml, small_job
from tests.support.commands import history, invoke, newest_checkpoint, run
from tests.support.hosts import frozen, neutral_environment, require, until
from tests.support.minio import ACCESS_KEY, SECRET_KEY
from tests.support.schedulers import LOGIN, WORKER, Slurm

AWKWARD = """it's a "run" #1 $HOME $(id) `id` 5%j"""


@pytest.fixture(scope="module")
def slurm():
    require("munged", "slurmctld", "slurmd", "sbatch")
    # Short, for the daemons' sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, Slurm(Path(folder)) as running:
        yield running


@pytest.fixture
def scratch():
    """Short enough that Ray's folders go there."""
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def brainscale(slurm, monkeypatch, capsys):
    """Runs a command with the variables of Slurm's host, and returns what it printed."""
    for name in os.environ.keys() - neutral_environment().keys():
        monkeypatch.delenv(name)
    for name in ("SLURM_CONF", "XDG_STATE_HOME", "PYTHONPATH"):
        monkeypatch.setenv(name, slurm.environment[name])
    monkeypatch.setenv("PATH", str(slurm.programs()), prepend=os.pathsep)

    def call(*arguments):
        capsys.readouterr()
        invoke(*arguments)
        return capsys.readouterr().out

    return call


@pytest.fixture
def profile(scratch, tmp_path):
    def write(**changes):
        values = {"scheduler": "slurm", "nodes": 2, "cpus": 1, "memory": "6G", "time": "1h"}
        values |= {"interface": "lan", "scratch": str(scratch), "shared": [str(tmp_path.parent)], **changes}
        return save_yaml(tmp_path / "slurm.yaml", values)

    return write


@pytest.fixture
def submit(brainscale, small_store, schedule, profile, tmp_path):
    def submit(name, *overrides, values=None, **changes):
        """Returns the job's number and output, or with --dry-run its script."""
        output = tmp_path / name
        job = small_job(small_store.url, output, pretrain=schedule)
        job = save_yaml(tmp_path / "job.yaml", merged(job, **(values or {})))
        printed = brainscale(
            "submit", job, "--cluster", profile(**changes), "--stage", "pretrain", *overrides
        )
        return printed if "--dry-run" in overrides else (printed.split()[-1], output)

    return submit


def log_of(output):
    return "".join(path.read_text() for path in output.glob("cluster/*.out"))


def wait_for(condition, output):
    def met():
        assert not re.search("brainscale: |Traceback", log := log_of(output)), log
        return condition()

    until(met, 600, explain=lambda: log_of(output))


def exit_code(output):
    """As `logs --follow` finds it, with the log that it shows."""
    shown = []
    return find(str(output)).follow(shown.append).exit_code, "".join(shown)


def assert_slurm_keeps_none_of(values, slurm, number):
    kept = b"".join(path.read_bytes() for path in slurm.folder.glob(f"state/hash.*/job.{number}/*"))
    assert b"PYTHONPATH=" in kept and b"#SBATCH" in kept
    assert not [value for value in values if value.encode() in kept]


def assert_ray_is_private(slurm, scratch):
    """`scratch` holds the folders of a job of two nodes, and under b/ that of a job of one."""
    sockets = slurm.run("ss", "--no-header", "--listening", "--tcp", "--numeric").stdout
    assert LOGIN in sockets and not re.search(r":(6379|8265|10001|10002|52365)\s", sockets)
    assert {path.stat().st_mode & 0o777 for path in scratch.rglob("bs-*")} == {0o700}
    (address,) = (path.read_text() for path in scratch.glob("b/bs-*/r/ray_current_cluster"))
    join = [sys.executable, "-c", f"import ray; ray.init({address!r})"]
    refused = slurm.run(*join, env={"RAY_AUTH_TOKEN": "0" * 64} | LOOPBACK, check=False)
    assert address.startswith("127.0.0.1:") and "AuthenticationError" in refused.stderr


def test_a_job_checkpoints_when_preempted_requeues_and_checkpoints_when_cancelled(
    slurm, brainscale, submit, small_store, schedule, bucket, minio_server, scratch, tmp_path, monkeypatch
):
    output, logs = f"{bucket}/{AWKWARD}", tmp_path / AWKWARD
    secrets = {"GITHUB_TOKEN": "unused-by-the-job", "OF_NO_KNOWN_KIND": "nor-for-slurm's-eyes"}
    # As when submitting from an interactive job, which has other resources.
    outer = {"SLURM_JOB_ID": "999", "SLURM_MEM_PER_CPU": "99999", "SLURM_CPU_BIND": "mask_cpu:0x80000000"}
    for name, value in (secrets | outer).items():
        monkeypatch.setenv(name, value)
    starts = tmp_path / "starts"
    note = 'echo "${SLURM_RESTART_COUNT:-0}: $OF_NO_KNOWN_KIND, ${GITHUB_TOKEN:-no token}"'
    endless = schedule | {"steps": 100000, "checkpoint_every": 100000}
    with slurm.login.relay("127.0.0.1", minio_server.port):
        number, _ = submit(
            "run",
            values={"output": output, "pretrain": endless},
            logs=str(logs / "cluster"),
            setup=[f"{note} >> {shlex.quote(str(starts))}"],
            directives=[f"--comment={AWKWARD}"],
        )
        hidden = [ACCESS_KEY, SECRET_KEY, *secrets.values(), outer["SLURM_CPU_BIND"]]
        assert_slurm_keeps_none_of(hidden, slurm, number)
        (private,) = slurm.folder.glob("user/brainscale/*.env")
        assert private.stat().st_mode & 0o777 == 0o600

        # A second job shares a node. It waits for a lease to lapse, until it is stopped.
        storage.write_json(f"{tmp_path}/other/lease/00000001.json", {"machine": ["lost"], "seconds": 9999})
        other, waiting = submit("other", nodes=1, scratch=str(scratch / "b"))
        wait_for(lambda: storage.exists(f"{output}/pretrain/metrics.jsonl"), logs)
        with frozen(slurm.login.find(WORKER)):
            wait_for(lambda: "has 1 of 1 node" in log_of(waiting), waiting)
            assert_ray_is_private(slurm, scratch)
            stopped = brainscale("stop", waiting)
            assert f"Slurm job {other}: CANCELLED" in stopped and "job: stopped" in stopped

        # Slurm's notice becomes the SIGUSR1 that it also sends shortly before the time limit.
        urgent = ["--partition=urgent", "--nodes=2", "--mem=12G", "--output=/dev/null", "--wrap=true"]
        slurm.run("sbatch", *urgent)
        until(lambda: "into the queue" in log_of(logs), explain=lambda: log_of(logs))
        preempted = newest_checkpoint(output)
        until(lambda: f"resumes from step {preempted}\n" in log_of(logs), 600, explain=lambda: log_of(logs))
        with frozen(slurm.login.find(WORKER)):
            running = brainscale("status", output)
        slurm.run("scancel", number)
        until(lambda: "JobState=CANCELLED" in slurm.shown(number), explain=lambda: log_of(logs))

    assert re.search(r"(?s)RUNNING\njob: running.*pretrain: step \d+, loss .* samples/s, last check", running)
    assert "job: interrupted" in brainscale("status", output) and not private.exists()
    log, cancelled = log_of(logs), newest_checkpoint(output)
    checkpoints = re.findall(r"(?s)Starting 2 CPU.*?checkpointed at step (\d+) of 100000", log)
    assert checkpoints == [str(preempted), str(cancelled)] and log.count("into the queue") == 1, log
    assert "Traceback" not in log and "A worker failed" not in log
    assert starts.read_text().splitlines() == [f"{each}: nor-for-slurm's-eyes, no token" for each in (0, 1)]
    assert f"Comment={AWKWARD} " in slurm.shown(number)
    until(lambda: not re.search("raylet|srun", slurm.run("ps", "-e").stdout), 60)
    assert not list(scratch.rglob("bs-*"))
    run(small_job(small_store.url, tmp_path / "local", pretrain=endless), "pretrain", max_steps=cancelled)
    for ours, theirs in zip(
        history(output, "pretrain"), history(tmp_path / "local", "pretrain"), strict=True
    ):
        assert ours == pytest.approx(theirs, rel=1e-4)

    monkeypatch.setenv("PATH", "")  # a machine that has no way to that Slurm
    elsewhere = brainscale("status", output)
    assert "unknown here" in elsewhere and "job: interrupted" in elsewhere
    assert f"step {cancelled}," in elsewhere


def test_two_nodes_embed_as_one_process_does_and_clean_up(
    slurm, brainscale, profile, small_store, reference, scratch, tmp_path
):
    arguments = ["embed", reference / "finetune/plain/model", small_store.url, "--out"]
    brainscale(*arguments, tmp_path / "spread", "--cluster", profile())
    output = tmp_path / "spread.job"
    number = find(str(output)).job.id
    until(lambda: "JobState=COMPLETED" in slurm.shown(number), explain=lambda: log_of(output))
    assert not list(scratch.rglob("bs-*")) and not list(slurm.folder.glob("user/brainscale/*.env"))
    assert exit_code(output) == (0, log_of(output)) and "Starting 2 CPU worker(s)" in log_of(output)
    brainscale(*arguments, tmp_path / "alone")
    spread, alone = (zarr.open_group(tmp_path / name, mode="r") for name in ("spread", "alone"))
    np.testing.assert_allclose(spread["brain"][:], alone["brain"][:], atol=1e-5)


def test_a_failed_job_shows_its_error_and_exit_code(slurm, brainscale, submit):
    number, output = submit("back\\slash 5%j", interface="ib9")
    code, log = exit_code(output)
    assert code == 2 and "has no IPv4 address on ib9" in log == log_of(output)
    assert "ExitCode=2:0" in slurm.shown(number)
    assert re.search(r"FAILED, exit code 2\n.*\nerror: interface: ", brainscale("status", output))


def test_a_failed_setup_line_ends_the_job(submit):
    _, output = submit("run", setup=["no-such-module load cuda"])
    code, log = exit_code(output)
    assert code == 127 and "no-such-module: command not found" in log


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"nodes": 3}, "never start"), ({"time": "3h"}, "never start"), ({"gpus": 1}, "gres")],
)
def test_what_can_never_start_is_not_left_in_the_queue(slurm, submit, change, cause):
    with pytest.raises(UserError, match=f"slurm.yaml: .*{cause}"):
        submit("run", **change)
    assert not slurm.run("squeue", "--noheader", "--states=pending").stdout


def test_the_script_means_to_sbatch_what_submit_does_and_a_pending_job_is_cancelled(
    slurm, brainscale, submit
):
    directives = ["--hold", f"--comment={AWKWARD} \\ end"]
    name = AWKWARD.replace("%", "")  # scontrol shows %%j as if it were %j
    number, output = submit(name, directives=directives)
    script = submit(name, "--dry-run", directives=directives)
    by_hand = slurm.run("sbatch", "--parsable", input=script).stdout.strip()
    pattern = r"(?:Comment|StdOut|NumNodes|TimeLimit|MinMemoryNode)=.*?(?= \w+=|-[0-9a-f]{6}\.out)"
    assert len(fields := re.findall(pattern, slurm.shown(number))) == 5
    assert fields == re.findall(pattern, slurm.shown(by_hand))
    slurm.run("scancel", by_hand)
    assert "PENDING, JobHeld" in brainscale("status", output)
    assert "CANCELLED" in brainscale("stop", output)
