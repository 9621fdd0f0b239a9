"""A run keeps its recordings and its split, follows corrected labels, and says what is stale."""

import shutil

import numpy as np
import pandas as pd
import pytest

from brainscale.data.versions import relabelled
from brainscale.training.record import read_staleness
from tests.support.cohorts import build, merged, series_cohort, small_job
from tests.support.commands import assert_same_run, run

HEADS = {
    "group": {"target": "group", "epochs": 1},
    "age": {"target": "age", "task": "regression", "epochs": 1},
}


@pytest.fixture
def job(tmp_path):
    return small_job(series_cohort(tmp_path), tmp_path / "run", pretrain={"steps": 2}) | {"finetune": HEADS}


def edit_participants(root, change):
    path = root / "raw/participants.tsv"
    change(pd.read_csv(path, sep="\t")).to_csv(path, sep="\t", index=False)


def swapped(people):
    return people.assign(group=people.group.map({"a": "b", "b": "a"}), odd=people.index % 2)


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def targets(head):
    return pd.read_csv(head / "predictions.tsv", sep="\t").target.tolist()


def test_corrected_labels_refit_just_the_heads_that_use_them(job, tmp_path):
    output = tmp_path / "run"
    run(job)
    split = (output / "split.tsv").read_text()
    before = {stage: files(output / stage) for stage in ("pretrain", "finetune/age/model", "finetune/group")}
    edit_participants(tmp_path, swapped)
    build(job["data"])
    assert "group changed in 24 recording(s)" in read_staleness(str(output))[0]

    job = merged(job, finetune={"odd": {"target": "odd", "epochs": 1}})
    assert run(job).keys() == {"group", "age", "odd"}
    assert (output / "split.tsv").read_text() == split and read_staleness(str(output)) == []
    assert files(output / "pretrain") == before["pretrain"]
    assert files(output / "finetune/age/model") == before["finetune/age/model"]
    earlier = output / "earlier/1/finetune/group"
    assert files(earlier) == before["finetune/group"]
    assert targets(output / "finetune/group") == [{"a": "b", "b": "a"}[each] for each in targets(earlier)]

    run(job)
    assert [path.name for path in output.glob("earlier/*/finetune/*")] == ["group"]


def test_changed_recordings_are_counted_and_the_run_keeps_its_own(job, reference, tmp_path):
    job = merged(job, pretrain={"steps": 10}, compute={"zero_stage": 0})
    run(job, "pretrain", 3)
    noise = np.random.default_rng(1).standard_normal((3, 20, 13))
    for name, series in zip(["00", "98", "99"], noise, strict=True):
        np.save(tmp_path / f"raw/sub-{name}.npy", series)
    (tmp_path / "raw/sub-01.npy").unlink()
    run(job, "pretrain")
    assert_same_run(tmp_path / "run", reference, ["pretrain"])
    (fact,) = read_staleness(job["output"])
    assert "1 recording(s) replaced, 1 recording(s) removed, 2 recording(s) added" in fact

    shutil.rmtree(tmp_path / "raw")
    run(job, "pretrain")
    assert "could not be checked" in read_staleness(job["output"])[0]


def test_a_persons_corrected_label_reaches_all_their_samples_and_the_split_column_stays(tmp_path):
    spec = series_cohort(tmp_path, subjects=4)
    old = build(spec)
    edit_participants(tmp_path, lambda people: swapped(people).assign(age=1))
    np.save(tmp_path / "raw/sub-00.npy", np.random.default_rng(1).standard_normal((31, 13)))
    (tmp_path / "raw/sub-03.npy").unlink()
    store = relabelled(old, build(spec), kept=["Age"])
    assert store.samples.group.tolist() == ["a", "a", "b", "b"]  # the first is replaced and the last is gone
    assert store.samples.odd.tolist()[1:3] == [1, 0] and store.samples.odd[[0, 3]].isna().all()
    assert store.samples.age.equals(old.samples.age) and old.samples.group.tolist() == ["a", "b", "a", "b"]
    np.testing.assert_array_equal(store[0].signal, old[0].signal)


def test_a_replaced_recording_keeps_the_labels_of_its_own_events(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    source = {"root": str(raw), "recordings": "sub-{subject}_bold.npy", "repetition_time": 2}

    def version(seeds, order):
        events = "".join(f"{20 * number}\t10\t{label}\n" for number, label in enumerate(order))
        for subject, seed in enumerate(seeds):
            np.save(raw / f"sub-{subject}_bold.npy", np.random.default_rng(seed).standard_normal((40, 6)))
            (raw / f"sub-{subject}_events.tsv").write_text(f"onset\tduration\ttrial_type\n{events}")
        windows = {"at": "events", "length": 4}
        return build({"store": str(tmp_path / "store"), "source": source, "windows": windows})

    store = relabelled(version([0, 1], "aab"), version([2, 1], "bba"))
    assert "".join(store.samples.trial_type) == "aab" + "bba"
