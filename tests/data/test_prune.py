"""Pruning keeps what runs use, and what writers are about to publish."""

import errno
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from brainscale import open_store
from brainscale.cli import app
from brainscale.data import versions, writer
from brainscale.data.versions import pin
from brainscale.errors import UserError
from brainscale.runtime import storage
from brainscale.runtime.storage import local
from tests.support.cohorts import build, merged, plan, series_cohort, small_job, write
from tests.support.commands import run

WINDOWED, UNDETRENDED = {"windows": {"length": 10}}, {"clean": {"detrend": False}}


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return series_cohort(tmp_path, subjects=3)


@pytest.fixture
def prune(spec, monkeypatch):
    monkeypatch.setattr("brainscale.cli.console.log_to_console", lambda: None)
    return lambda *words: (
        CliRunner().invoke(app, ["prune", spec["store"], *words], catch_exceptions=False).stdout
    )


def is_whole(store):
    return not versions.damage(open_store(store.url, store.fingerprint))


def test_prune_deletes_what_only_unused_versions_have(tmp_path, spec, prune):
    used, unused, newest = build(spec, **WINDOWED), build(spec, **UNDETRENDED), build(spec)
    pin(used, str(tmp_path / "moved-away"))
    write(unpublished := tmp_path / "store/shards/being-written.tar", "")
    before = storage.sizes(newest.url)
    assert "Would delete 1 old version(s)" in prune("--dry-run") and storage.sizes(newest.url) == before
    write(tmp_path / "run/job.yaml", f"provenance: {{store: other+{unused.fingerprint}}}")
    assert "Deleted 0" in prune("--keep", str(tmp_path / "run"))
    assert f"{used.fingerprint}: used by {tmp_path}/moved-away" in prune()
    assert is_whole(used) and is_whole(newest) and unused.fingerprint not in versions.versions(newest.url)

    prune("--drop", used.fingerprint)
    unpublished.unlink()
    left = {
        "/".join(path.split("/")[:2])
        for path in storage.sizes(newest.url)
        if not path.endswith((".json", "plan.zip"))
    }
    needed = {path for path in versions.contents(newest) if not path.startswith("recordings.zarr/")}
    assert left == needed and versions.versions(newest.url) == [newest.fingerprint]
    with pytest.raises(UserError, match="was just pruned"):
        pin(unused, str(tmp_path / "late"))
    with pytest.raises(UserError, match="newest version"):
        prune("--drop", newest.fingerprint)
    assert build(spec, **UNDETRENDED).fingerprint == unused.fingerprint and is_whole(unused)


def test_a_run_on_a_read_only_store_is_known_to_its_users_prune(tmp_path, spec, monkeypatch):
    used, write_file = build(spec, **WINDOWED), local._write_in_folder

    def refuse(target, *rest):
        if target.is_relative_to(used.url):
            raise OSError(errno.EROFS, "Read-only file system")
        write_file(target, *rest)

    with monkeypatch.context() as patch:  # permissions would not stop root
        patch.setattr(local, "_write_in_folder", refuse)
        assert (
            writer.write_store(plan(spec, **WINDOWED), None, str(tmp_path / "run")).fingerprint
            == used.fingerprint
        )
    build(spec)
    assert not versions.prune(used.url).deleted
    shutil.rmtree(tmp_path / "state")
    assert versions.prune(used.url).deleted == [used.fingerprint]


def test_a_writer_makes_again_what_a_prune_took_from_under_it(spec, monkeypatch):
    old, _ = build(spec, **UNDETRENDED), build(spec)
    publish, pruned = writer.publish, []
    monkeypatch.setattr(
        writer, "publish", lambda *words: pruned.extend(versions.prune(old.url).deleted) or publish(*words)
    )
    assert is_whole(build(spec, **UNDETRENDED)) and pruned == [old.fingerprint]


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_two_writers_and_a_prune_leave_every_pinned_version_whole(tmp_path, spec, request, place):
    if place == "bucket":
        spec = merged(spec, store=f"{request.getfixturevalue('bucket')}/store")
    for change in (WINDOWED, UNDETRENDED, {}):
        newest = build(spec, **change)
    plans = [plan(spec, **WINDOWED), plan(spec, **UNDETRENDED, **WINDOWED)]
    with ThreadPoolExecutor(3) as pool:
        pruning = pool.submit(lambda: [versions.prune(newest.url) for _ in range(3)])
        stores = list(pool.map(lambda each: writer.write_store(each, None, str(tmp_path / "run")), plans))
        pruning.result()
    versions.prune(newest.url)
    assert all(map(is_whole, stores)) and set(versions.versions(newest.url)) == {
        each.fingerprint for each in stores
    }


def test_an_unfinished_run_on_a_wide_table_resumes_after_a_prune(tmp_path):
    spec = series_cohort(tmp_path, subjects=12)
    people = pd.read_csv(table := tmp_path / "raw/participants.tsv", sep="\t")
    filler = pd.DataFrame({f"field{number}": people.age for number in range(210)})
    pd.concat([filler, people], axis=1).to_csv(table, sep="\t", index=False)
    used = build(spec)
    job = small_job(used.url, tmp_path / "run", pretrain={"steps": 2})
    del job["finetune"]["fst"]
    run(job, "pretrain", 1)
    np.save(tmp_path / "raw/sub-00.npy", np.load(tmp_path / "raw/sub-00.npy")[::-1])
    build(spec)
    assert versions.prune(used.url).kept == {used.fingerprint: f"used by {tmp_path}/run"}
    run(job)
    assert "group" in used.tables.spare and (tmp_path / "run/finetune/plain/scores.json").exists()
