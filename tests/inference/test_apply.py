import json
import shutil

import mne
import numpy as np
import pandas as pd
import pytest
import torch
import zarr

import brainscale
from brainscale.errors import DamagedError, UserError
from brainscale.runtime import storage
from tests.support.cohorts import (
    TINY_FST,
    build,
    merged,
    save_image,
    save_yaml,
    series_cohort,
    small_job,
    write,
)
from tests.support.commands import invoke, run
from tests.support.formats import save_edf, spec_for


@pytest.fixture
def predict(tmp_path):
    def table(model, *data):
        invoke("predict", model, *data, "--out", tmp_path / "out.tsv")
        return pd.read_csv(tmp_path / "out.tsv", sep="\t", dtype={"subject": str})

    return table


def assert_same(first, second):
    columns = [name for name in first if name.startswith("p_")] or ["prediction"]
    np.testing.assert_allclose(first[columns], second[columns], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("head", ["plain", "fst"])
def test_raw_recordings_the_store_and_the_run_give_the_same_numbers(planted, predict, tmp_path, head):
    shutil.copytree(planted / f"run/finetune/{head}/model", model := tmp_path / "moved")
    stored = predict(model, planted / "store")
    tested = pd.read_csv(planted / f"run/finetune/{head}/predictions.tsv", sep="\t", dtype={"subject": str})
    assert_same(tested, stored.set_index("subject").loc[tested.subject])
    assert_same(predict(model, planted / "raw"), stored)
    assert_same(predict(model, planted / "raw/sub-0[12]/func/*.nii.gz"), stored[:2])
    # No mask, sidecar or table lies beside this copy, and its name is not BIDS.
    shutil.copy(next(planted.glob("raw/sub-03/func/*")), scan := tmp_path / "new-scan.nii.gz")
    with pytest.raises(UserError, match=r"sampled at 1s|has no repetition time"):
        predict(model, scan)
    alone = predict(model, scan, "source.repetition_time=2")
    assert alone.subject.tolist() == ["new-scan"]
    assert_same(alone, stored[2:3])


def test_what_a_model_cannot_match_is_refused_and_nothing_is_written(planted, small_store, predict, tmp_path):
    model, noise = planted / "run/finetune/plain/model", np.random.default_rng(0).random((6, 8, 4, 30))
    save_image(tmp_path / "sub-1_bold.nii", noise, np.diag([1.0, 1, 1, 1]))
    np.save(tmp_path / "sub-1.npy", np.ones((30, 5)))
    for url, data, message in [
        (model, tmp_path / "sub-1.npy", r"reads fmri from \.nii or"),
        (model, tmp_path / "sub-1_bold.nii", "0% of the model's mask lies inside"),
        (model, small_store.url, "13 units of .* are not the model's"),
        (model, tmp_path / "absent.nii", "does not exist"),
        (planted / "run/pretrain/model", planted / "store", "predicts nothing"),
        (planted / "run", planted / "store", "There is no model"),
    ]:
        with pytest.raises(UserError, match=message):
            predict(url, data)
    assert not (tmp_path / "out.tsv").exists()


def test_a_recording_that_contradicts_the_specs_repetition_time_is_refused(tmp_path, predict):
    spec = merged(series_cohort(tmp_path), source={"repetition_time": 2}, clean={"resample": "2s"})
    head = {"target": "age", "task": "regression", "epochs": 1}
    run(small_job(spec, tmp_path / "run", pretrain=None) | {"finetune": {"age": head}})
    model = tmp_path / "run/finetune/age/model"
    write(new := tmp_path / "a/b/c/d/sub-77_bold.npy", (tmp_path / "raw/sub-00.npy").read_bytes())
    with pytest.raises(UserError, match=r"no usable repetition time.* source\.repetition_time"):
        predict(model, new)
    write(new.with_suffix(".json"), json.dumps({"RepetitionTime": 2}))
    assert_same(as_trained := predict(model, new), predict(model, tmp_path / "store")[:1])
    write(new.with_suffix(".json"), json.dumps({"RepetitionTime": 1}))
    with pytest.raises(UserError, match="repetition time of 1 s, and the model's spec 2 s"):
        predict(model, new)
    assert predict(model, new, "source.repetition_time=1").prediction[0] != as_trained.prediction[0]


def test_people_are_told_apart_by_folder_and_study_and_tasks_by_the_heads_filter(tmp_path, predict):
    spec = merged(series_cohort(tmp_path), source={"recordings": "{subject}/{task}.npy"})
    for path in (tmp_path / "raw").glob("*.npy"):
        (folder := tmp_path / "raw" / path.stem[4:]).mkdir()
        np.save(folder / "motor.npy", np.load(path)[:, ::-1])
        path.rename(folder / "rest.npy")
    head = {"target": "group", "epochs": 1, "where": {"task": "rest"}}
    run(small_job(spec, tmp_path / "run", pretrain=None) | {"finetune": {"head": head}})
    model = tmp_path / "run/finetune/head/model"
    tested = pd.read_csv(model.with_name("predictions.tsv"), sep="\t", dtype={"subject": str})
    raw = predict(model, tmp_path / "raw").set_index(["task", "subject"])
    assert len(raw) == 48
    assert_same(raw.loc["rest"].loc[tested.subject], tested)
    shutil.copytree(tmp_path / "raw", tmp_path / "second")
    both = predict(model, tmp_path / "raw", tmp_path / "second")
    assert len(both) == 96 and set(both.subject) == {f"{number:02d}" for number in range(24)}
    assert set(both.folder) == {str(tmp_path / "raw"), str(tmp_path / "second")}


@pytest.fixture
def parcels(reference, tmp_path):
    """A model of named parcels, and the values of a spec for a copy of its recordings."""
    return reference / "finetune/plain/model", series_cohort(tmp_path)


def test_columns_are_matched_by_the_names_in_the_folders_own_table(parcels, predict, tmp_path):
    model, spec = parcels
    expected, order = predict(model, tmp_path / "raw"), np.random.default_rng(0).permutation(13)
    units = pd.read_csv(table := tmp_path / "raw/units.tsv", sep="\t").iloc[order]
    units.to_csv(table, sep="\t", index=False)
    for path in (tmp_path / "raw").glob("*.npy"):
        np.save(path, np.load(path)[:, order])
    assert_same(predict(model, tmp_path / "raw"), expected)
    assert_same(predict(model, tmp_path / "raw/sub-01.npy"), expected[1:2])
    assert_same(predict(model, save_yaml(tmp_path / "spec.yaml", spec)), expected)
    units.assign(name="AAL_" + units.name).to_csv(table, sep="\t", index=False)
    with pytest.raises(UserError, match="lists 0 of the model's 13 units"):
        predict(model, tmp_path / "raw")


def test_a_header_is_matched_by_name_or_refused(parcels, predict, tmp_path):
    model, names = parcels[0], [f"u{number}" for number in range(13)]
    table = pd.DataFrame(np.load(tmp_path / "raw/sub-01.npy"), columns=names)[names[::-1]]
    path = write(tmp_path / "a/b/c/d/sub-01.csv", table.to_csv(index=False))
    assert_same(predict(model, path), predict(model, tmp_path / "raw/sub-01.npy"))
    write(path, table.add_prefix("AAL_").to_csv(index=False))
    with pytest.raises(UserError, match="AAL_"):
        predict(model, path)


def test_lengths_far_from_the_trained_ones_are_refused(parcels, predict, tmp_path):
    model, path = parcels[0], tmp_path / "raw/sub-01.npy"
    for length, remedy in [(3, "Use longer recordings"), (240, "Set windows.length=24")]:
        np.save(path, np.random.default_rng(0).standard_normal((length, 13)))
        with pytest.raises(UserError, match=f"{length} time points, .* trained on 20 to 24. {remedy}"):
            predict(model, path)
    assert len(predict(model, path, "windows.length=24", "--per-sample")) == 10


def test_a_file_that_names_no_subject_stands_for_a_person_and_no_subject_is_a_path(
    parcels, predict, tmp_path
):
    model, expected = parcels[0], predict(parcels[0], tmp_path / "raw")
    for number, name in enumerate(["a/rest.npy", "b/rest.npy", "b/visit.1.npy"]):
        write(tmp_path / "raw" / name, (tmp_path / f"raw/sub-0{number}.npy").read_bytes())
    found = predict(model, tmp_path / "raw/[ab]/*.npy")
    assert found.subject.tolist() == ["rest", "rest", "visit.1"]
    assert_same(found, expected[:3])


def test_out_replaces_no_file_of_the_users(planted, tmp_path):
    shutil.copytree(planted / "raw", raw := tmp_path / "raw")
    model, scan = planted / "run/finetune/plain/model", next(raw.glob("sub-01/func/*"))
    write(tmp_path / "rated.tsv", "subject\tprediction\n01\tpatient\n")
    for command, out in [
        ("predict", tmp_path / "rated.tsv"),
        ("predict", raw / "participants.tsv"),
        ("explain", scan),
        ("explain", str(scan)[:-7]),
    ]:
        with pytest.raises(UserError, match="did not write it"):
            invoke(command, model, scan, "--out", out)


def sensor_recording(path, seed, busy, hertz, seconds, names):
    time, rng = np.arange(seconds * hertz) / hertz, np.random.default_rng(seed)
    signal = 100 * rng.standard_normal((len(names), len(time)))
    signal[0] += 300 * busy * np.sin(2 * np.pi * 10 * time)
    if path.suffix == ".edf":
        save_edf(path, list(zip(names, signal.astype(int), strict=True)), seconds)
    else:
        path.parent.mkdir(exist_ok=True)
        info = mne.create_info(names, hertz, ["mag", "grad", "grad", "mag"])
        mne.io.RawArray(signal * [[1e-15], [1e-13], [1e-13], [1e-15]], info, verbose="error").save(path)


@pytest.mark.parametrize(
    ("ending", "names"), [("eeg.edf", ["O1", "Cz", "Fp1", "T7"]), ("meg.fif", list("ABCD"))]
)
def test_eeg_and_meg_learn_from_sequences_of_windows_and_resample_as_the_spec_did(
    tmp_path, predict, ending, names
):
    for number in range(16):
        path = tmp_path / f"raw/sub-{number // 2}_task-{['rest', 'sums'][number % 2]}_{ending}"
        sensor_recording(path, number, number % 2, [100, 200][number // 8], 6 + number % 5, names)
    windows, units = {"length": "1s", "per_sample": 2}, {"channels": ending[:3]}
    spec = spec_for(
        tmp_path / "raw",
        f"*_{ending}",
        clean={"resample": 50},
        windows=windows,
        units=units,
        graph={"neighbours": 2},
    )
    head = {"target": "task", "epochs": 2}
    heads = {"task": head, "fst": head | {"model": "fst-mamba", "fst": TINY_FST}}
    scores = run(small_job(spec, tmp_path / "run", pretrain={"steps": 3}) | {"finetune": heads})
    assert all(each["test"]["auroc"] > 0.95 and each["level"] == "sample" for each in scores.values())
    model = tmp_path / "run/finetune/task/model"
    stored = predict(model, spec["store"])
    assert_same(predict(model, path), stored[stored.path == path.name])
    assert_same(predict(model, save_yaml(tmp_path / "spec.yaml", spec)), stored)
    with pytest.raises(UserError, match=r"saw 50 Hz\. Set clean\.resample=50\."):
        predict(model, path, "clean.resample=null")
    sensor_recording(other := tmp_path / f"raw/sub-9_{ending}", 0, 0, 100, 6, ["Pz", "F3", "F4", "C3"])
    with pytest.raises(UserError, match=other.name):
        predict(model, other)


@pytest.mark.parametrize("stage", ["pretrain", "finetune/plain", "finetune/fst"])
def test_embed_writes_the_models_encodings(planted, tmp_path, stage):
    url, store = planted / f"run/{stage}/model", brainscale.open_store(planted / "store")
    for _ in range(2):  # the second replaces the first
        invoke("embed", url, store.url, "--out", tmp_path / "out.zarr")
    group = zarr.open_group(tmp_path / "out.zarr", mode="r")
    with torch.no_grad():
        brain, units = brainscale.load_model(url).embed(brainscale.Batch.of([store[37]]))
    assert group["units"].shape[:2] == (40, len(store.units))
    np.testing.assert_allclose(group["brain"][37], brain[0], atol=1e-4)
    np.testing.assert_allclose(group["units"][37], units[0], atol=1e-4)
    assert pd.read_csv(tmp_path / "out.zarr/samples.tsv", sep="\t").key.tolist() == store.samples.key.tolist()
    with pytest.raises(UserError, match="does not hold embeddings"):
        invoke("embed", url, store.url, "--out", tmp_path)


def test_embed_writes_labels_takes_other_units_and_keeps_what_the_user_added(reference, tmp_path):
    spec, out = series_cohort(tmp_path), tmp_path / "out.zarr"
    units = pd.read_csv(table := tmp_path / "raw/units.tsv", sep="\t")[:9]
    units.assign(name="other " + units.name, x=units.x + 2).to_csv(table, sep="\t", index=False)
    for path in (tmp_path / "raw").glob("*.npy"):
        np.save(path, np.load(path)[:, :9])
    store, found = build(spec), []
    for data in (store.url, tmp_path / "raw"):
        invoke("embed", reference / "pretrain/model", data, "--out", out)
        found.append(zarr.open_group(out, mode="r")["units"][:])
    assert found[0].shape[:2] == (24, 9) and found[0].std(0).min() > 0
    np.testing.assert_allclose(*found, atol=1e-4)
    samples = pd.read_csv(out / "samples.tsv", sep="\t")
    assert (
        samples[["group", "age"]].to_numpy().tolist() == store.samples[["group", "age"]].to_numpy().tolist()
    )
    for name in ("units.tsv", "notes.txt"):
        write(out / name, "mine")
        with pytest.raises(UserError, match=f"{name} was added or changed"):
            invoke("embed", reference / "pretrain/model", store.url, "--out", out)


def test_model_recordings_and_output_can_all_be_on_s3(planted, bucket, minio_server, predict, tmp_path):
    client, model = minio_server.client(), planted / "run/finetune/plain/model"
    client.put(str(model), f"{bucket}/model", recursive=True)
    client.put(str(planted / "raw"), f"{bucket}/raw", recursive=True)
    invoke("predict", f"{bucket}/model", f"{bucket}/raw/sub-05", "--out", f"{bucket}/out.tsv")
    with client.open(f"{bucket}/out.tsv") as file:
        assert_same(pd.read_csv(file, sep="\t"), predict(model, planted / "store")[4:5])
    invoke("embed", f"{bucket}/model", f"{bucket}/raw/sub-05", "--out", f"{bucket}/out.zarr", "--no-units")
    assert storage.names(f"{bucket}/out.zarr") == ["brain", "samples.tsv", "units.tsv", "zarr.json"]
    invoke("embed", f"{bucket}/model", planted / "store", "--out", f"{bucket}/out.zarr", "--no-units")
    client.get(f"{bucket}/out.zarr", str(tmp_path / "out.zarr"), recursive=True)
    brain = zarr.open_group(tmp_path / "out.zarr", mode="r")["brain"][:]
    assert len(brain) == 40 and brain.any(1).all()


def test_a_damaged_config_is_reported_with_its_key(reference, tmp_path):
    shutil.copytree(reference / "finetune/plain/model", tmp_path / "model")
    config = json.loads((path := tmp_path / "model/config.json").read_text())
    del config["spec"]["windows"]
    path.write_text(json.dumps(config))
    with pytest.raises(DamagedError, match=r"config\.json is damaged at spec\.windows"):
        brainscale.load_model(tmp_path / "model")
