"""Planning at a biobank's size: an unchanged store, and a wide participants table."""

import os
import pickle

import numpy as np
import pandas as pd
import pytest

from brainscale import open_store
from brainscale.data import planning
from brainscale.data.versions import changes
from brainscale.data.writer import write_store
from brainscale.errors import UserError
from brainscale.runtime import storage
from tests.support.cohorts import build, merged, plan, save_image, series_cohort, voxel_cohort, write


def test_an_unchanged_store_is_planned_from_stamps_alone(tmp_path, monkeypatch):
    spec = merged(voxel_cohort(tmp_path), windows={"at": "events"})
    write(
        tmp_path / "raw/task-a_events.tsv",
        "onset\tduration\ttrial_type\trt\n4\t10\tface\t0.5\n30\t8\thouse\tn/a\n",
    )
    fresh = plan(spec)
    store = write_store(fresh, None)
    monkeypatch.delattr(planning, "_plan_afresh")
    recalled = plan(spec)
    assert recalled.entries == fresh.entries and recalled.units.digest == fresh.units.digest
    pd.testing.assert_frame_equal(recalled.samples, fresh.samples)
    os.remove(f"{store.url}/{store.samples.shard[0]}")
    assert write_store(recalled, None).fingerprint == store.fingerprint and store[0].key


CHANGES = {
    "a label": lambda raw: write(raw / "participants.tsv", "participant_id\tage\nsub-01\t31\nsub-02\t40\n"),
    "a new sidecar": lambda raw: write(raw / "sub-01/func/sub-01_task-a_bold.json", '{"RepetitionTime": 1}'),
    "a new table": lambda raw: write(
        raw / "sub-02/sub-02_scans.tsv", "filename\tok\nsub-02_task-a_bold.nii.gz\t1\n"
    ),
    "a recording less": lambda raw: (raw / "sub-02/func/sub-02_task-a_bold.nii.gz").unlink(),
    "a recording more": lambda raw: os.link(
        raw / "sub-02/func/sub-02_task-a_bold.nii.gz", raw / "sub-02/func/sub-02_task-b_bold.nii.gz"
    ),
    "the mask": lambda raw: save_image(raw / "mask.nii.gz", np.ones((5, 6, 4), np.uint8)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_is_planned_afresh(tmp_path, change):
    spec = voxel_cohort(tmp_path)
    write(tmp_path / "raw/participants.tsv", "participant_id\tage\nsub-01\t30\nsub-02\t40\n")
    before = build(spec)
    CHANGES[change](tmp_path / "raw")
    assert before.fingerprint != build(spec).fingerprint == build(spec, store=f"{tmp_path}/new").fingerprint


def test_a_damaged_plan_is_made_again(tmp_path):
    store = build(spec := series_cohort(tmp_path, subjects=2))
    write(tmp_path / "store/receipts/plan.zip", "PK")
    assert build(spec).fingerprint == store.fingerprint


def test_an_unchanged_bucket_costs_no_request_for_each_recording(tmp_path, bucket, proxy, minio_server):
    spec = series_cohort(tmp_path, subjects=12)
    minio_server.client().put(spec["source"]["root"], f"{bucket}/raw", recursive=True)
    spec = merged(spec, source={"root": f"{bucket}/raw"})
    build(spec)
    proxy.requests.clear()
    assert plan(spec).sources is None and not [path for _, path, _ in proxy.requests if ".npy" in path]
    storage.write(f"{bucket}/raw/participants.tsv", b"participant_id\tgroup\nsub-00\tc\n")
    assert plan(spec).samples.group[0] == "c"


def test_a_wide_tables_columns_are_stored_once_and_joined_when_asked_for(tmp_path):
    spec = merged(
        series_cohort(tmp_path, subjects=3),
        windows={"length": 10},
        source={"repetition_time": "249-0.0", "where": {"248-0.0": "> 0"}, "allow_failures": 1},
    )
    np.save(tmp_path / "raw/sub-01.npy", np.ones((20, 13)))
    columns = {f"{field}-0.0": [1, 2, 3] for field in range(250)} | {"100-0.01": ["x", "y", None], "size": 7}
    people = pd.DataFrame({"participant_id": ["00", "01", "02"]} | columns)
    people.to_csv(tmp_path / "raw/participants.tsv", sep="\t", index=False)
    store = open_store(build(spec).url)
    assert (
        store.with_labels().samples.shape[1] < 40 and store.with_labels().recordings.repetition_time[1] == 3
    )
    samples = pickle.loads(pickle.dumps(store.with_labels(["100-0.0", "absent"]))).samples
    assert samples["100-0.0"].tolist() == [1, 1, 3, 3] and "100-0.01" not in samples
    assert store.samples["100-0.01"].isna().tolist() == [False, False, True, True]
    assert set(store.participant_columns) <= set(store.recordings)

    people.assign(**{"100-0.0": 1}).to_csv(tmp_path / "raw/participants.tsv", sep="\t", index=False)
    newer = build(spec)
    assert changes(store.with_labels(["100-0.0"]), newer.with_labels(["100-0.0"])).relabelled == {
        "100-0.0": 1
    }
    assert not changes(store.with_labels(), newer.with_labels())


def test_too_many_recordings_or_samples_are_refused_before_any_sample_is_made(tmp_path, monkeypatch):
    spec = merged(series_cohort(tmp_path, subjects=3), windows={"length": 2, "stride": 1})
    monkeypatch.setattr("brainscale.data.windows.MOST_SAMPLES", 60)
    assert len(plan(spec).samples) == 19 + 20 + 21
    monkeypatch.setattr("brainscale.data.windows.MOST_SAMPLES", 59)
    assert len(plan(spec, windows={"max_per_recording": 19}).samples) == 57
    write(tmp_path / "raw/events.tsv", "onset\tduration\n" + "1\t2\n" * 20)
    with pytest.raises(UserError, match="60 samples or more"):
        plan(spec, windows={"at": "events"}, source={"repetition_time": 1})
    monkeypatch.delattr(planning, "cut")
    with pytest.raises(UserError, match=r"60 samples or more, and the limit for a store is 59.*stride"):
        plan(spec, source={"allow_failures": 3})
    monkeypatch.setattr("brainscale.recordings.catalogue.MOST_RECORDINGS", 2)
    with pytest.raises(UserError, match=r"3 files match sub-\*\.npy, and the limit for a store is 2"):
        plan(spec)


def test_a_pattern_for_each_recording_lists_their_folder_once(tmp_path, monkeypatch):
    spec = series_cohort(tmp_path, subjects=12)
    for number in range(12):
        write(tmp_path / f"raw/events/{number:02d}_day{number}.tsv", f"onset\tduration\n{number}\t5\n")
    listed = []
    for name in ("listdir", "scandir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, real=real: listed.append(str(path)) or real(path))
    monkeypatch.setattr(planning, "_HEADER_THREADS", 1)
    source = {"events": "events/{subject}_day*.tsv", "repetition_time": 1}
    assert plan(spec, source=source, windows={"at": "events"}).samples.start.tolist() == list(range(12))
    assert sum("raw/events" in path for path in listed) == 1
