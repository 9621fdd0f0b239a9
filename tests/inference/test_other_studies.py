"""A model on another study's data gives that study's own result, or names the key that settles it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import brainscale
from brainscale.config.loading import Section
from brainscale.config.spec import MODEL_KEYS, STUDY_KEYS, TRAINING_KEYS, Spec
from brainscale.data.cohorts import Cohorts
from brainscale.errors import UserError
from tests.support.cohorts import build, merged, save_yaml, series_cohort, small_job, write
from tests.support.commands import invoke, run
from tests.support.studies import head_job, study

ONSETS = np.arange(10, 130, 20)


def trials(root, folder, subjects, seed):
    """People with six trials each, and the values of a spec. Their folders' names do not start with sub-."""
    rng = np.random.default_rng(seed)
    for subject in subjects:
        home, kinds = root / folder / subject, rng.permutation(["a", "b"] * 3)
        series = pd.DataFrame(rng.standard_normal((75, 6)))
        write(home / "timeseries.csv", series.to_csv(index=False, header=False))
        write(home / "timeseries.json", json.dumps({"RepetitionTime": 2}))
        events = pd.DataFrame({"onset": ONSETS, "duration": 8, "trial_type": kinds})
        write(home / "trials.tsv", events.to_csv(sep="\t", index=False))
        write(home / "motion.tsv", pd.DataFrame(rng.random((75, 2)), columns=["x", "y"]).to_csv(sep="\t"))
    people = pd.DataFrame({"Subj": subjects, "age": rng.integers(20, 60, len(subjects))})
    write(root / folder / "phenotypes.csv", people.to_csv(index=False))
    source = {
        "root": str(root),
        "recordings": f"{folder}/{{subject}}/timeseries.csv",
        "events": f"{folder}/{{subject}}/trials.tsv",
        "confounds": f"{folder}/{{subject}}/motion.tsv",
        "participants": f"{folder}/phenotypes.csv",
        "id_column": "Subj",
    }
    return {
        "store": str(root / f"{folder}-store"),
        "source": source,
        "clean": {"confounds": ["x", "y"]},
        "windows": {"at": "events", "length": 4, "delay": 2},
        "graph": {"neighbours": 2},
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Read-only: a run on Training/, and the spec of Validation/ beside it, which shares an id with it."""
    root = tmp_path_factory.mktemp("trials")
    spec = trials(root, "Training", [f"{number:03d}" for number in range(8)], 0)
    spec = merged(spec, source={"start_time": 4, "repetition_time": 2}, windows={"max_per_recording": 4})
    heads = {
        "kind": {"target": "trial_type", "epochs": 1},
        "age": {"target": "age", "task": "regression", "epochs": 1},
    }
    run(small_job(spec, root / "run", pretrain={"steps": 1}) | {"finetune": heads})
    return root, trials(root, "Validation", ["001", "057", "058"], 1)


def predict(root, data, *overrides):
    return brainscale.predict(root / "run/finetune/kind/model", data, overrides)


def test_every_key_of_a_spec_has_one_class():
    keys = []
    for name, field in Spec.model_fields.items():
        is_section = isinstance(field.annotation, type) and issubclass(field.annotation, Section)
        keys += [f"{name}.{key}" for key in field.annotation.model_fields] if is_section else [name]
    assert sorted(keys) == sorted(MODEL_KEYS + STUDY_KEYS + TRAINING_KEYS)


@pytest.mark.parametrize(
    "change",
    ["windows.delay=0", "windows.at=grid", "windows.length=5", "clean.confounds=null", "clean.confounds=x"],
)
def test_a_key_that_changes_the_samples_must_be_the_models(trained, tmp_path, change):
    root, spec = trained
    with pytest.raises(UserError, match=f"{change.partition('=')[0]}: .* -> "):
        predict(root, save_yaml(tmp_path / "spec.yaml", spec), change)


def test_keys_that_do_not_change_a_sample_are_free(trained, tmp_path):
    root, spec = trained
    path = save_yaml(tmp_path / "spec.yaml", spec)
    same = predict(root, path, "windows.delay=4s", "windows.length=8s", "windows.stride=1", "zarr=false")
    pd.testing.assert_frame_equal(same, predict(root, build(spec, store=str(tmp_path / "store"))))
    assert len(predict(root, path, "clean.confounds=[]")) == 18


def test_files_in_another_folder_give_their_own_specs_result(trained, tmp_path):
    root, spec = trained
    with pytest.raises(UserError, match=r"starts at 0 s .* source\.start_time=SECONDS"):
        predict(root, root / "Validation")
    expected = predict(root, save_yaml(tmp_path / "spec.yaml", spec))
    for data in (root / "Validation", sorted(root.glob("Validation/*/timeseries.csv"))):
        found = predict(root, data, "source.start_time=0")
        assert found.subject.tolist() == np.repeat(["001", "057", "058"], 6).tolist()
        np.testing.assert_allclose(found.p_a, expected.p_a, atol=1e-6)


def test_the_training_folder_keeps_its_own_start_time_and_all_its_samples(trained):
    root = trained[0]
    stored, raw = predict(root, root / "Training-store"), predict(root, root / "Training")
    both = stored.merge(raw, on=["subject", "onset"])
    assert (len(stored), len(raw), len(both)) == (32, 48, 32)
    np.testing.assert_allclose(both.p_a_x, both.p_a_y, atol=1e-6)


@pytest.mark.parametrize("table", ["copy/Validation/phenotypes.csv", "copy/people.csv"])
def test_evaluate_finds_a_table_of_any_name(trained, tmp_path, table):
    copy = shutil.copytree(trained[0] / "Validation", tmp_path / "copy/Validation")
    ages = pd.read_csv((copy / "phenotypes.csv").rename(tmp_path / table)).age
    model = trained[0] / "run/finetune/age/model"
    found = brainscale.evaluate(model, copy, ["source.start_time=0"], disjoint=True)
    assert found.level == "subject" and found.predictions.target.tolist() == ages.tolist()


def test_no_way_in_guesses_a_repetition_time(first_study, tmp_path):
    spec = merged(study(tmp_path, "second"), source={"repetition_time": None})
    store, run_folder = build(spec), first_study[1]
    encoder, head = run_folder / "pretrain/model", run_folder / "finetune/group/model"
    batch = brainscale.Batch.of([store[0]])
    other_units = store.units.assign(x=store.units.x + 5)
    for way in (
        lambda: brainscale.predict(head, store),
        lambda: brainscale.predict(head, tmp_path / "raw"),
        lambda: invoke("embed", encoder, store.url, "--out", tmp_path / "out.zarr"),
        lambda: invoke("embed", encoder, tmp_path / "raw", "--out", tmp_path / "out.zarr"),
        lambda: invoke("explain", head, store.url, "--out", tmp_path / "map"),
        lambda: brainscale.load_model(head)(batch),
        lambda: brainscale.load_model(encoder).embed(replace(batch, repetition_time=None)),
        lambda: brainscale.Embedder(encoder, units=other_units).fit(store[0].signal),
        lambda: run(head_job(spec, tmp_path / "transfer", run_folder)),
        lambda: run(small_job([first_study[0]["store"], spec], tmp_path / "mixed")),
    ):
        with pytest.raises(UserError, match="repetition_time"):
            way()


@pytest.mark.parametrize("dataset", ["first", "second"])
def test_a_label_that_changes_within_a_person_in_any_store_is_not_the_persons(tmp_path, dataset):
    first, second = (series_cohort(tmp_path / name, subjects=4) for name in "ab")
    people = pd.read_csv(table := tmp_path / "b/raw/participants.tsv", sep="\t")
    if dataset == "first":  # the same people, a year later
        people.assign(age=people.age + 1).to_csv(table, sep="\t", index=False)
    else:
        for path in list(table.parent.glob("*.npy")):
            shutil.copy(path, path.with_stem(f"{path.stem}_ses-2"))
            path.rename(path.with_stem(f"{path.stem}_ses-1"))
        visits = pd.concat([people.assign(session=number, age=people.age + number) for number in (1, 2)])
        visits.to_csv(table, sep="\t", index=False)
    data = Cohorts([build(first, source={"dataset": "first"}), build(second, source={"dataset": dataset})])
    assert data.participant_columns == ["group"]
