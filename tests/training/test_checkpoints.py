import shutil
import threading
from pathlib import Path

import pytest
import torch

from brainscale.errors import BrainscaleError, DamagedError, StorageError
from brainscale.launch.display import Display
from brainscale.runtime import storage
from brainscale.runtime.storage import lease
from brainscale.training import checkpoints
from brainscale.training.engine import Partition
from tests.support.cohorts import merged, small_job
from tests.support.commands import assert_same_run, history, newest_checkpoint, run


@pytest.fixture
def job(small_store, tmp_path):
    return small_job(small_store.url, tmp_path, compute={"zero_stage": 0})


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[int(at * (len(data) - 1))] ^= 4
    path.write_bytes(data)


RANK = "rank-00000.safetensors"
DAMAGE = {
    "values": lambda folder: flip(folder / RANK, 1),
    "header": lambda folder: flip(folder / RANK, 0.001),
    "manifest": lambda folder: flip(folder / "manifest.json", 0.5),
    "short": lambda folder: (folder / RANK).write_bytes((folder / RANK).read_bytes()[:-9]),
    "missing": lambda folder: (folder / RANK).unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(
    job, reference, tmp_path, caplog, damage
):
    run(job, "pretrain", 6)
    DAMAGE[damage](tmp_path / "pretrain/checkpoints/step-00000006")
    with caplog.at_level("INFO", "brainscale"):
        run(job, "pretrain")
    assert "step 6 is damaged" in caplog.text and "resumes from step 4" in caplog.text
    assert_same_run(tmp_path, reference, ["pretrain"])


@pytest.mark.parametrize("damage", ["values", "manifest", "no manifest"])
def test_with_every_checkpoint_damaged_the_stage_stops_and_keeps_them(job, reference, tmp_path, damage):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "pretrain").rglob("*") if path.is_file()}

    run(job, "pretrain", 4)
    sound = contents()
    for folder in tmp_path.glob("pretrain/checkpoints/*"):
        DAMAGE.get(damage, lambda folder: (folder / "manifest.json").unlink())(folder)
    damaged = contents()
    with pytest.raises(DamagedError, match=r"None of the checkpoints in .*pretrain can be used"):
        run(job, "pretrain")
    assert contents() == damaged
    for path, data in sound.items():  # the mount is back
        path.write_bytes(data)
    run(job, "pretrain")
    assert_same_run(tmp_path, reference, ["pretrain"])


def test_a_first_checkpoint_that_was_never_committed_is_no_loss(job, reference, tmp_path):
    run(job, "pretrain", 2)
    (tmp_path / "pretrain/checkpoints/step-00000002/manifest.json").unlink()
    run(job, "pretrain")
    assert_same_run(tmp_path, reference, ["pretrain"])


def test_an_incomplete_checkpoint_is_ignored_and_each_step_is_logged_once(job, reference, tmp_path):
    run(job, "pretrain", 6)
    folder = tmp_path / "pretrain/checkpoints/step-00000006"
    (folder / "manifest.json").rename(folder / "rank-00007.safetensors")
    run(job, "pretrain")
    assert_same_run(tmp_path, reference, ["pretrain"])
    assert len((tmp_path / "pretrain/metrics.jsonl").read_text().splitlines()) == 10
    assert {path.name for path in folder.iterdir()} == {RANK, "manifest.json"}


def test_retention_keeps_the_last_few_and_the_milestones(job, tmp_path):
    run(merged(job, pretrain={"checkpoint_every": 1, "keep_last": 2, "keep_every": 4}), "pretrain")
    assert storage.names(f"{tmp_path}/pretrain/checkpoints") == [f"step-{step:08d}" for step in (4, 8, 9, 10)]


def before_writing(monkeypatch, name, action):
    write = storage.write
    monkeypatch.setattr(
        storage, "write", lambda url, *a, **k: (name in url and action(), write(url, *a, **k))
    )


def test_training_goes_on_while_a_checkpoint_uploads(job, reference, tmp_path, monkeypatch):
    step_4, waited = threading.Event(), []
    monkeypatch.setattr(Display, "show", lambda _, stage, steps, line: line["step"] == 4 and step_4.set())
    before_writing(monkeypatch, f"step-00000002/{RANK}", lambda: waited.append(step_4.wait(60)))
    run(job, "pretrain", 4)
    assert waited == [True]
    # What was uploaded late is still the state of step 2.
    shutil.rmtree(tmp_path / "pretrain/checkpoints/step-00000004")
    run(job, "pretrain")
    assert_same_run(tmp_path, reference, ["pretrain"])


def test_a_full_disk_is_an_error_and_loses_no_checkpoint(job, tmp_path, monkeypatch):
    def refuse():
        raise StorageError("No space left on device")

    before_writing(monkeypatch, f"step-00000004/{RANK}", refuse)
    with pytest.raises(StorageError, match="No space"):
        run(merged(job, pretrain={"keep_last": 1}), "pretrain")
    assert newest_checkpoint(tmp_path) == 2


def test_a_job_that_has_lost_its_lease_commits_nothing(job, tmp_path, monkeypatch):
    def take_over():
        storage.write(lease.Lease(f"{tmp_path}/lease", 2).url, b"{}", exclusive=True)

    before_writing(monkeypatch, f"step-00000004/{RANK}", take_over)
    with pytest.raises(BrainscaleError, match="taken over"):
        run(job, "pretrain")
    assert newest_checkpoint(tmp_path) == 2 and len(history(tmp_path, "pretrain")) == 4
    assert not (tmp_path / "pretrain/model").exists()


def test_a_rank_reads_only_about_its_share_of_another_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_BLOCK_VALUES", 100)
    whole = torch.arange(3000.0)
    data, blocks = checkpoints.pack_rank_file({"w": Partition(0, {"value": whole})}, ["value"])
    Path(tmp_path, RANK).write_bytes(data)
    fetched, read = [], storage.read
    monkeypatch.setattr(
        storage, "read", lambda url, start, end: fetched.append(end - start) or read(url, start, end)
    )
    share = Partition(1050, {"value": torch.zeros(1000)})
    checkpoints.read_into(
        {"w": share},
        {f"{tmp_path}/{RANK}": checkpoints.describe_rank_file(data, blocks, ["value"])},
        ["value"],
    )
    assert torch.equal(share.tensors["value"], whole[1050:2050]) and sum(fetched) == 4 * 1100
