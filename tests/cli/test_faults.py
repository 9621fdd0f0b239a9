"""A short selection of `benchmarks/faults.py`: each fault ends in the uninterrupted run."""

import asyncio
import re
import signal
from contextlib import suppress

import psutil
import pytest

from brainscale.errors import UserError
from brainscale.launch.display import Display
from brainscale.launch.mailbox import Mailbox
from brainscale.runtime import signals, storage
from tests.support.cohorts import merged, save_yaml, small_job
from tests.support.commands import Background, assert_same_run, command, history, newest_checkpoint, run
from tests.support.hosts import frozen


def test_each_signal_checkpoints_at_the_next_step(small_store, reference, tmp_path, monkeypatch):
    job = small_job(small_store.url, tmp_path, pretrain={"checkpoint_every": 1000}, compute={"zero_stage": 0})
    after_step = {2: signal.SIGTERM, 5: signal.SIGUSR1, 7: signal.SIGINT}

    def show(display, stage, steps, line):
        if line["step"] in after_step:
            signal.raise_signal(after_step[line["step"]])

    monkeypatch.setattr(Display, "show", show)
    for step, number in after_step.items():
        with pytest.raises(signals.Interrupted) as stop:
            run(job)
        assert stop.value.exit_code == 128 + number
        assert newest_checkpoint(tmp_path) == step + 1 and not (tmp_path / "finetune").exists()
    run(job, "pretrain")
    assert_same_run(tmp_path, reference, ["pretrain"])


def test_one_cpu_worker_is_the_command_itself_and_resumes_after_a_kill(small_store, tmp_path):
    job = small_job(
        small_store.url, tmp_path / "run", pretrain={"steps": 100000}, compute={"launcher": "auto"}
    )
    with Background("pretrain", save_yaml(tmp_path / "job.yaml", job)) as running:
        running.wait_for(lambda: newest_checkpoint(tmp_path / "run"))
        assert not running.descendants()
        running.process.kill()
        running.finish()
    last = newest_checkpoint(tmp_path / "run") + 2
    for name in ("run", "unbroken"):
        run(job | {"output": str(tmp_path / name)}, "pretrain", last)
    assert history(tmp_path / "run", "pretrain") == history(tmp_path / "unbroken", "pretrain")


def test_a_missing_gpu_is_refused_before_anything_starts(small_store, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(UserError, match="torch sees no GPU"):
        run(small_job(small_store.url, tmp_path / "run", compute={"launcher": "auto", "device": "cuda"}))
    assert not (tmp_path / "run").exists()


def test_a_worker_that_keeps_dying_fails_the_run_with_its_last_lines(small_store, tmp_path):
    (tmp_path / "dying.py").write_text(
        "import os, brainscale\n"
        "class Dying(brainscale.Objective):\n"
        "    def prepare(self, spec, average):\n"
        "        os.write(2, b'no driver')\n"
        "        os._exit(7)\n"
    )
    # The workers find it from the command's directory, though Ray Train starts them in another.
    compute, pretrain = {"launcher": "ray", "restarts": 1}, {"objective": "dying:Dying"}
    job = small_job(small_store.url, tmp_path / "run", compute=compute, pretrain=pretrain)
    result = command("pretrain", save_yaml(tmp_path / "job.yaml", job), cwd=tmp_path)
    assert result.returncode == 1 and result.stderr.count("A worker failed") == 1, result.stderr
    assert re.search(r"(?s)failed 2 time\(s\) in a row. Rank 0 on \S+ died.*no driver", result.stderr)


def test_ranks_that_start_learn_which_did_not():
    async def start(ranks, seconds):
        mailbox = Mailbox()
        return await asyncio.gather(*(mailbox.arrive(rank, 3, seconds) for rank in ranks))

    assert asyncio.run(start([2, 0, 1], 600)) == [[], [], []]
    assert asyncio.run(start([0, 2], 0.01)) == [[1], [1]]


def test_a_run_on_ray_and_s3_outlives_its_own_death_a_rival_a_worker_and_a_signal_to_all(
    small_store, bucket, tmp_path
):
    output = f"{bucket}/run"
    job = small_job(small_store.url, output, pretrain={"steps": 100000})
    on_ray = save_yaml(
        tmp_path / "job.yaml", merged(job, compute={"launcher": "ray", "workers": 2, "zero_stage": 3})
    )
    with Background("pretrain", on_ray, "compute.workers=1") as running:
        running.wait_for(running.workers)
        running.workers()[0].kill()  # while Ray Train is still setting it up
        running.wait_for(lambda: "A worker failed" in running.output)
        running.process.kill()
        running.finish()

    with Background("pretrain", on_ray) as running:
        running.wait_for(lambda: newest_checkpoint(output), pause=0.2)
        aborting = running.workers()[-1]
        with frozen(aborting), pytest.raises(UserError, match="A live job"):
            run(job, "pretrain")
        first_loan = storage.read(f"{output}/lease/group-0.json")
        with open(f"/proc/{aborting.pid}/fd/2", "a") as its_errors:
            its_errors.write("NCCL watchdog: a CUDA error\n")
        aborting.send_signal(signal.SIGABRT)
        running.wait_for(lambda: "resumes from step" in running.output)
        assert storage.read(f"{output}/lease/group-0.json") != first_loan
        # As a scheduler does.
        for process in (*running.descendants(), running.process):
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        assert running.finish() == 143 and "Traceback" not in running.output, running.output
    told = re.search(r"Rank (\d) on \S+ died. Its last lines in (\S+):\n((?:    .*\n)+)", running.output)
    assert told and "a CUDA error" in told[3] and "SIGABRT" in told[3], running.output
    assert f"Rank {told[1]} of 2 is process {aborting.pid} " in storage.read(told[2]).decode()
    assert sum("-rank-" in name for name in storage.names(f"{output}/logs")) == 4
    stopped = newest_checkpoint(output)
    assert f"checkpointed at step {stopped} of 100000" in running.output

    unbroken = tmp_path / "unbroken"
    for place in (output, unbroken):
        run(job | {"output": str(place)}, "pretrain", max_steps=stopped + 2)
    for ours, theirs in zip(history(output, "pretrain"), history(unbroken, "pretrain"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
