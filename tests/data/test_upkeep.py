"""Failures, dry runs, leaner stores, inspect and prune."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits
from typer.testing import CliRunner

from brainscale import open_store, shard
from brainscale.cli import app
from brainscale.data import versions, writer
from brainscale.data.cache import Cache
from brainscale.errors import DamagedError, UserError
from brainscale.recordings.formats import series
from brainscale.runtime import storage
from tests.support.cohorts import build, merged, save_yaml, series_cohort, small_job, write
from tests.support.commands import Background, command, run


@pytest.fixture
def spec(tmp_path):
    return series_cohort(tmp_path)


@pytest.fixture
def cli(monkeypatch):
    monkeypatch.setattr("brainscale.cli.console.log_to_console", lambda: None)
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def spoil(tmp_path):
    """One fails from its header, and one only when it is read."""
    write(tmp_path / "raw/sub-01.npy", "text")
    np.save(tmp_path / "raw/sub-04.npy", np.zeros((20, 13)))


def test_failures_are_all_listed_and_publish_nothing_unless_allowed(tmp_path, spec):
    spoil(tmp_path)
    with pytest.raises(
        UserError, match=r"2 of 24 .*\n.*sub-01.npy cannot be read.*\n.*sub-04.npy has a signal"
    ):
        build(spec, source={"allow_failures": 1})
    assert (
        not (tmp_path / "store/manifest.json").exists() and len(list(tmp_path.glob("store/shards/*"))) == 22
    )
    allowed = merged(spec, source={"allow_failures": 2})
    store = build(allowed)
    assert list(store.manifest["failures"]) == ["sub-01.npy", "sub-04.npy"] and len(store) == 22
    assert store.recordings.path[store.samples.recording].tolist() == store.samples.path.tolist()
    np.testing.assert_array_equal(store[21].signal[0], store.recording(21))
    run(small_job(allowed, tmp_path / "run", finetune=None, pretrain={"steps": 1}))
    assert len((tmp_path / "run/split.tsv").read_text().splitlines()) == 1 + 22


def test_a_dry_run_writes_nothing_and_foresees_the_size(tmp_path, cli):
    spec = series_cohort(tmp_path, units=2000)
    write(tmp_path / "raw/sub-01.npy", "text")
    spec = merged(
        spec,
        source={"where": {"subject": "!= 5"}, "allow_failures": 1},
        windows={"length": 5},
        graph={"neighbours": 2},
    )
    text = cli("shard", save_yaml(tmp_path / "spec.yaml", spec), "--dry-run")
    assert (
        "matched: 24" in text and "sub-05.npy: source.where: subject is 05" in text and "failing: 1" in text
    )
    assert not (tmp_path / "store").exists()
    megabytes, files = re.search(r"expected size: about ([\d.]+) MB in (\d+) files", text).groups()
    sizes = storage.sizes(build(spec).url)
    assert float(megabytes) * 1e6 == pytest.approx(sum(sizes.values()), rel=0.1)
    assert int(files) == len([name for name in sizes if re.match(r"shards/|recordings/|graphs/", name)])


def test_a_leaner_store_caps_windows_and_leaves_out_the_arrays(tmp_path, spec):
    lean = build(spec, zarr=False, windows={"length": 4, "max_per_recording": 3})
    assert lean.samples.start[:3].tolist() == [0, 8, 16] and lean[0].signal.dtype == np.float16
    assert not (tmp_path / "store/recordings").exists() and not versions.damage(lean)
    with pytest.raises(UserError, match="zarr: false"):
        lean.recording(0)
    np.testing.assert_array_equal(lean[1].signal[0], build(spec).recording(0)[:, 8:12])


def test_new_windows_open_no_raw_file(spec, monkeypatch):
    build(spec)
    for name in ("read_header", "read_series"):
        monkeypatch.delattr(series, name)
    assert len(build(spec, windows={"length": 10}, graph={"neighbours": 2})) == 48


def test_inspect_describes_and_verifies(tmp_path, spec, reference, cli):
    store = build(spec)
    text = cli("inspect", store.url, "--verify")
    for expected in (
        "units: 13",
        "graphs: stored",
        "recordings: 24 of 24",
        "group: a (12), b (12)",
        "missing units: in 1",
        "size:",
        "hold",
    ):
        assert expected in text
    text = cli("inspect", reference, "--verify")
    assert (
        "pretrain: step 10" in text and "fst-mamba, classes a, b" in text and "checkpoint of step 8" in text
    )
    assert "step 10: 1 rank file" in cli("inspect", reference / "pretrain/checkpoints/step-00000010")
    write(Path(store.url, store.samples.shard[3]), "")
    with pytest.raises(DamagedError, match=store.samples.key[3]):
        cli("inspect", store.url, "--verify")


def test_sharding_on_ray_resumes_after_a_kill_to_the_fingerprint_of_one_process(tmp_path):
    spec = merged(series_cohort(tmp_path, subjects=129), windows={"length": 8, "stride": 1})
    file = save_yaml(tmp_path / "spec.yaml", spec)
    with Background("shard", file) as running:
        running.wait_for(lambda: list(tmp_path.glob("store/receipts/journal-*")), pause=0.01)
        running.process.kill()
        running.finish()
    assert "Starting Ray" in running.output
    done = len(Cache(spec["store"]).of("tars"))
    assert 0 < done < 129 and not (tmp_path / "store/manifest.json").exists()
    rest = command("shard", file).stderr
    assert f"({129 - done} sharded now)" in rest and "Ray" not in rest  # too few are left to repay its start
    assert open_store(spec["store"]).fingerprint == build(spec, store=str(tmp_path / "alone")).fingerprint


def test_little_is_sharded_in_this_process_on_one_thread_as_on_rays_workers(tmp_path, monkeypatch):
    threads, shard_recording = set(), writer.shard_recording

    def watched(*arguments):
        threads.update(pool["num_threads"] for pool in threadpool_info())
        return shard_recording(*arguments)

    monkeypatch.setattr(writer, "shard_recording", watched)
    with threadpool_limits(2):
        assert len(shard(save_yaml(tmp_path / "spec.yaml", series_cohort(tmp_path, subjects=2)))) == 2
    assert threads == {1}


ON_RAY = """
import os, psutil, sys, yaml
from brainscale.runtime.ray_runtime import RayRuntime
from brainscale.data import sharding, writer
from tests.support.cohorts import plan

def stand_in(task, device):
    def shard(batch):
        if any(entry.recording.path == "sub-01.npy" for entry, _ in batch):
            os._exit(1)
        return [f"{device}:{os.getpid()}:{len(batch)}"] * len(batch)
    return shard

writer._sharder, writer._RETRIES = stand_in, 0
planned = plan(yaml.safe_load(open(sys.argv[1])))
task, earlier = sharding.task_of(planned), dict.fromkeys(planned.recordings.path)
with RayRuntime() as runtime:
    runtime.start()
    small = [result.split()[-1] for _, result in writer.shard_on_ray(task, planned.entries, earlier)]
    sharding.MANY_UNITS = 0
    large = [result for _, result in writer.shard_on_ray(task, planned.entries[-2:], earlier)]
    psutil.wait_procs([each for each in psutil.process_iter() if f":{each.pid}:" in large[0]], 30)
    assert not psutil.pid_exists(int(large[0].split(":")[1]))
print(*small, *large)
"""


def test_a_crash_fails_one_recording_of_its_batch_and_a_worker_that_had_a_gpu_ends_afterwards(tmp_path):
    """Only its end frees its memory for training. Ray is told of a GPU, which the stand-in leaves alone."""
    file = save_yaml(tmp_path / "spec.yaml", series_cohort(tmp_path, subjects=12))
    environment = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1, "GPU": 1}'}
    output = subprocess.check_output([sys.executable, "-c", ON_RAY, file], env=environment, text=True)
    *small, first, second = output.splitlines()[-1].split()  # Ray tells of the crashes before that
    assert len(small) == 12 and small.count("memory.") == 1 and any(each.endswith(":2") for each in small)
    assert first.startswith("cuda:") and second.startswith("cuda:")
