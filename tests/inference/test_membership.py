"""No model is tested on people whom it was trained on, and no shared folder says who they were."""

import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import brainscale
from brainscale.config.job import Split
from brainscale.data.cohorts import Cohorts
from brainscale.errors import UserError
from brainscale.inference import provenance
from brainscale.runtime import storage
from tests.support.cohorts import build, merged, small_job
from tests.support.commands import run
from tests.support.studies import head_job, study


def released_hash(*keys):
    return hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:16]


def moved(output, tmp_path):
    return {"init": str(shutil.copytree(output / "pretrain/model", tmp_path / "shared/model"))}


def assert_names_nobody(model):
    text = (model / "config.json").read_text()
    assert not any(released_hash("first", str(number)) in text for number in range(24))
    assert "split.tsv" not in text and "!= 02" not in text
    assert storage.digest({"group": ["a"], "subject": ["!= 02"]}) not in text


def test_a_model_folder_holds_no_id_and_no_hash_of_one(first_study):
    models = list(first_study[1].glob("**/model"))
    assert len(models) == 3
    for model in models:
        assert_names_nobody(model)
    kept = (first_study[1] / "finetune/group/private.json").read_text()
    assert sum(released_hash("first", str(number)) in kept for number in range(24)) == 18


@pytest.mark.parametrize("is_moved", [False, True])
def test_recordings_are_recognised_under_another_name_and_other_ids(first_study, tmp_path, is_moved):
    spec, output = first_study
    shutil.copytree(spec["source"]["root"], raw := tmp_path / "raw")
    for path in raw.glob("*.npy"):
        path.rename(path.with_name(path.name.replace("sub-", "sub-x")))
    (raw / "participants.tsv").write_text((raw / "participants.tsv").read_text().replace("sub-", "sub-x"))
    copy = merged(spec, store=str(tmp_path / "store"), source={"root": str(raw), "dataset": "two"})
    head = {"disjoint": True} | (moved(output, tmp_path) if is_moved else {})
    with pytest.raises(UserError, match=r"trained on recordings of \d test subject"):
        run(
            head_job(
                merged(copy, clean={"detrend": False}), tmp_path / "run", output, head, split={"test": 1}
            )
        )


def test_a_moved_model_needs_a_declaration_on_its_own_data_set_and_passes_that_on(first_study, tmp_path):
    spec, output = first_study
    head = moved(output, tmp_path)
    with pytest.raises(UserError, match=r"data set first, .* `disjoint: true`"):
        run(head_job(spec, tmp_path / "run", output, head))
    assert run(head_job(spec, tmp_path / "run", output, head | {"disjoint": True}))
    with pytest.raises(UserError, match="trained on recordings of"):
        run(head_job(spec, tmp_path / "other", output, head | {"disjoint": True}, split={"test": 1}))
    assert run(head_job(study(tmp_path / "second", "second"), tmp_path / "second/run", output, head))
    later = {"init": str(tmp_path / "second/run/finetune/head/model")}
    with pytest.raises(UserError, match="data set first"):
        run(head_job(spec, tmp_path / "third", output, later))


def test_a_released_models_hashes_guard_its_descendants_and_stay_out_of_their_folders(first_study, tmp_path):
    spec, output = first_study
    head = moved(output, tmp_path)
    config = json.loads((path := tmp_path / "shared/model/config.json").read_text())
    config["seen"] = {
        "subjects": {"first": [released_hash("first", str(n)) for n in range(24)]},
        "groups": {},
    }
    path.write_text(json.dumps(config))
    assert run(head_job(study(tmp_path / "second", "second"), tmp_path / "run", output, head))
    brainscale.save_model(brainscale.load_model(head["init"]), tmp_path / "saved")
    descendant = tmp_path / "run/finetune/head/model"
    for model in (descendant, tmp_path / "saved"):
        assert_names_nobody(model)
    for start in (head["init"], str(descendant)):
        with pytest.raises(UserError, match="trained on 6 test subject"):
            run(head_job(spec, tmp_path / "other", output, {"init": start, "disjoint": True}))


def test_a_test_subjects_twin_counts_where_the_split_is_by_family(tmp_path):
    spec, split = study(tmp_path, "twins"), {"group": "family"}
    people = pd.read_csv(path := tmp_path / "raw/participants.tsv", sep="\t")
    people.assign(family=people.index % 12, twin=people.index // 12).to_csv(path, sep="\t", index=False)
    first, second = (
        merged(spec, store=str(tmp_path / f"store{twin}"), source={"where": {"twin": twin}}) for twin in "01"
    )
    run(small_job(first, tmp_path / "first", split=split, pretrain={"steps": 1}) | {"finetune": {}})
    with pytest.raises(UserError, match="trained on the family of"):
        run(head_job(second, tmp_path / "run", tmp_path / "first", split=split | {"test": "all"}))


def test_families_outlast_extra_data_and_other_splits_but_then_clear_nobody(tmp_path):
    spec, by_family = study(tmp_path, "twins"), Split(group="family")
    people = pd.read_csv(path := tmp_path / "raw/participants.tsv", sep="\t")
    people.assign(family=people.index % 12).to_csv(path, sep="\t", index=False)
    stores = [build(spec), build(study(tmp_path / "extra", "extra"))]
    data, both = Cohorts(stores[:1]), Cohorts(stores)
    members = provenance.members_of(data.people(), data.samples.recording, data.samples.family.astype(str))

    def require_unseen(seen, tested, trained=None):
        provenance.require_unseen("model", seen, tested, None, False, "", trained, "family")

    first = provenance.record(data, by_family, np.array([0]), None)
    by_subject = provenance.record(data, Split(), np.array([1]), None)
    with_extra = provenance.record(both, None, np.array([1, 24]), first)
    late = provenance.record(data, by_family, np.array([0]), by_subject)
    for seen, twins in [
        (with_extra, [12, 13]),
        (provenance.record(data, Split(group="group"), np.array([1]), first), [12, 13]),
        (late, [12]),
    ]:
        require_unseen(seen, members.iloc[[14]])
        for twin in twins:
            with pytest.raises(UserError, match="the family of"):
                require_unseen(seen, members.iloc[[twin]])

    divided = members.iloc[[0]].assign(group="another")
    require_unseen(first, divided, members)
    for seen in (with_extra, late):
        with pytest.raises(UserError, match="trained on 1 test subject"):
            require_unseen(seen, divided, members)
