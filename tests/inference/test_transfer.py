import json
import logging
import shutil

import numpy as np
import pandas as pd
import pytest

from brainscale.config.job import load_job
from brainscale.data.units import match_units
from brainscale.errors import UserError
from brainscale.recordings.formats import unit_table
from tests.support.cohorts import TINY_PAPER, build, merged, save_yaml, series_cohort, small_job
from tests.support.commands import invoke, run, weights
from tests.support.studies import head_job, study


def cohort(root, name, **changes):
    return merged(study(root, name), **changes)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    root = tmp_path_factory.mktemp("pretrained")
    run(
        small_job(cohort(root, "First study"), root / "run", split=None, pretrain={"steps": 3})
        | {"model": TINY_PAPER, "finetune": {}}
    )
    return root / "run"


def test_weights_follow_their_units_into_another_atlas(pretrained, tmp_path, caplog, monkeypatch):
    spec = cohort(tmp_path, "second")
    units = pd.read_csv(path := tmp_path / "raw/units.tsv", sep="\t")[::-1].reset_index(drop=True)
    units.loc[0, ["name", "x"]] = "renamed", units.x[0] + 1
    units.loc[1, ["name", "x"]] = "far away", 900
    units.to_csv(path, sep="\t", index=False)
    monkeypatch.setattr(logging.getLogger("brainscale"), "propagate", True)
    with caplog.at_level(logging.INFO, "brainscale"):
        run(head_job(spec, tmp_path / "run", pretrained))
    assert "11 were matched by name and 1 by position, and 1 are new" in caplog.text
    assert "New parts: fusion, output." in caplog.text
    old, new = weights(pretrained, "pretrain"), weights(tmp_path / "run", "finetune/head")
    up, down, scan = (
        "encoder.bt.mixer.up.weight",
        "encoder.bt.mixer.down.weight",
        "encoder.bn.scans.0.mamba.D",
    )
    assert (new[f"network.{up}"] == old[up][::-1]).all(1).tolist() == [True, False] + [True] * 11
    np.testing.assert_array_equal(new[f"network.{scan}"], old[scan])
    np.testing.assert_allclose(new[f"network.{down}"][:, [0, 5]], old[down][:, [12, 7]] * 13 / 12, rtol=1e-6)


def test_units_of_which_too_few_match_are_refused(pretrained, tmp_path):
    spec = cohort(tmp_path, "second")
    names = ["u0", "u1", *(f"AAL_{number}" for number in range(11))]
    pd.DataFrame({"name": names}).to_csv(tmp_path / "raw/units.tsv", sep="\t", index=False)
    with pytest.raises(UserError, match="Only 2 of these 13 units match"):
        run(head_job(spec, tmp_path / "run", pretrained))
    assert not (tmp_path / "run").exists()


def test_an_encoder_for_any_units_needs_their_positions_or_names_that_it_knows(tmp_path):
    job = small_job(cohort(tmp_path / "first", "first"), tmp_path / "start", pretrain={"steps": 1})
    run(job | {"model": {"preset": "tiny"}, "finetune": {}})
    spec = cohort(tmp_path, "second")
    units = pd.read_csv(path := tmp_path / "raw/units.tsv", sep="\t")
    units = units.assign(name="AAL_" + units.name, x=units.x + 200)
    units[["name"]].to_csv(path, sep="\t", index=False)
    with pytest.raises(UserError, match="Only 0 of these 13 units match"):
        run(head_job(spec, tmp_path / "run", tmp_path / "start"))
    units.to_csv(path, sep="\t", index=False)
    assert run(head_job(spec, tmp_path / "run", tmp_path / "start"))


def test_voxel_indices_and_numbers_are_not_names():
    line = np.outer(np.arange(4.0), [2, 0, 0])
    old = unit_table([f"voxel_{i}_0_0" for i in range(4)], line)
    shifted = unit_table(old.name, line + np.array([4.2, 0, 0]))
    assert match_units(old, shifted)[0].tolist() == [2, 3, -1, -1]
    assert match_units(unit_table("123"), unit_table("12"))[0].tolist() == [-1, -1]
    assert match_units(unit_table(["Cz", "Fp1"]), unit_table(["FP1", "O1"]))[0].tolist() == [1, -1]


@pytest.mark.parametrize("dataset", ["first_STUDY", None])
def test_a_test_subject_whom_the_encoder_saw_is_refused(pretrained, tmp_path, dataset):
    spec = cohort(tmp_path, dataset)
    for path in (tmp_path / "raw").glob("*.npy"):  # another spelling of the same ids
        path.rename(path.with_name(path.name.replace("sub-", "sub-00")))
    with pytest.raises(UserError, match=r"head\.init: .* trained on 6 test subject"):
        run(head_job(spec, tmp_path / "run", pretrained))
    assert not (tmp_path / "run").exists()


def test_the_same_split_is_allowed_and_another_fold_is_not(small_store, reference, tmp_path):
    assert run(head_job(small_store.url, tmp_path / "same", reference))
    with pytest.raises(UserError, match="test subject"):
        run(head_job(small_store.url, tmp_path / "other", reference, split={"test": 1}))


def test_within_one_subject_the_test_runs_decide_and_the_model_names_nobody(tmp_path):
    spec = merged(series_cohort(tmp_path), source={"participants": [], "where": {"subject": "zebra"}})
    for number, path in enumerate(sorted((tmp_path / "raw").glob("*.npy"))):
        path.rename(path.with_name(f"sub-zebra_group-{'ab'[number % 2]}_run-{number // 2}.npy"))
    spec["source"]["recordings"], split = "sub-zebra_*.npy", {"group": "run"}
    head = {"target": "group", "epochs": 1, "where": {"subject": "zebra"}}
    run(
        small_job(spec, tmp_path / "first", split=split, pretrain={"steps": 2}) | {"finetune": {"head": head}}
    )
    assert run(head_job(spec, tmp_path / "same", tmp_path / "first", split=split))
    with pytest.raises(UserError, match="such as zebra"):
        run(head_job(spec, tmp_path / "other", tmp_path / "first", split=split | {"test": 1}))
    files = list((tmp_path / "first").glob("**/model/*"))
    assert len(files) == 11 and not any(b"zebra" in path.read_bytes() for path in files)


def test_the_jobs_model_settings_shape_the_head_and_may_not_contradict_the_encoder(pretrained, tmp_path):
    job = head_job(cohort(tmp_path, "second"), tmp_path / "run", pretrained)
    with pytest.raises(UserError, match=r"cannot change: model\.views: both -> series"):
        run(job | {"model": {"views": "series"}})
    run(job | {"model": {"linear_path": False}})
    assert not any(
        name.startswith(("probe.", "linear.")) for name in weights(tmp_path / "run", "finetune/head")
    )


def test_another_rate_is_refused_until_it_is_resampled(pretrained, tmp_path):
    spec = merged(cohort(tmp_path, "second"), source={"repetition_time": 1})
    with pytest.raises(UserError, match=r"sampled at 1s, .* saw 2s\. Set clean\.resample=2s"):
        run(head_job(spec, tmp_path / "run", pretrained))
    assert run(head_job(merged(spec, clean={"resample": "2s"}), tmp_path / "run", pretrained))


def test_a_resume_needs_the_same_start_and_a_finished_head_needs_none(pretrained, reference, tmp_path):
    shutil.copytree(pretrained, start := tmp_path / "start")
    job = merged(
        head_job(cohort(tmp_path, "second"), tmp_path / "run", start), finetune={"head": {"epochs": 3}}
    )
    run(job, "finetune", 1)
    config = json.loads(before := (path := start / "pretrain/model/config.json").read_text())
    path.write_text(json.dumps(merged(config, checksums={"model.safetensors": "other"})))
    with pytest.raises(UserError, match=r"init: .* -> other"):
        run(job)
    path.write_text(before)
    scores = run(job)
    shutil.rmtree(start)
    assert run(job) == scores


def test_several_stores_are_one_cohort_in_which_equal_ids_are_other_people(tmp_path):
    first, second = build(cohort(tmp_path / "a", "a")), cohort(tmp_path / "b", "b", windows={"length": 20})
    job = small_job(
        [first.url, save_yaml(tmp_path / "b.yaml", second)], tmp_path / "run", pretrain={"steps": 3}
    )
    job = load_job(
        save_yaml(tmp_path / "job.yaml", job), ["finetune.fst=null", "data.1.zarr=false"]
    ).model_dump()
    run(job, "pretrain", 1)
    assert run(job)["plain"]["n"] == 12
    split = pd.read_csv(tmp_path / "run/split.tsv", sep="\t")
    assert len(split) == 48 and {"a/00", "b/00"} < set(split.subject)
    seen = json.loads((tmp_path / "run/pretrain/model/config.json").read_text())["seen"]
    assert seen["datasets"] == ["a", "b"]
    assert sum(each["subjects"] for each in seen["sizes"]) == (split.split == "train").sum()
    for store in (first.url, second["store"]):
        invoke("predict", tmp_path / "run/finetune/plain/model", store, "--out", tmp_path / "out.tsv")
    for changes, message in [
        ({"source": {"dataset": None}}, "each need source.dataset"),
        ({"clean": {"detrend": False}}, "clean.detrend: True -> False"),
        ({"units": {"table": None}}, "have different units"),
    ]:
        with pytest.raises(UserError, match=message):
            run(small_job([first.url, merged(second, **changes)], tmp_path / "other"))
