"""Seeds, controls, and the values of the keys that a job leaves unset."""

import json
import shutil

import numpy as np
import pytest
import yaml

from brainscale.config.model import read_model
from brainscale.errors import UserError
from brainscale.models.encoder import encoder_class
from tests.support.cohorts import merged, small_job
from tests.support.commands import assert_same_run, history, run, weights

HEAD = {"target": "group", "epochs": 1, "batch_size": 8}


def test_seeds_share_their_folds_and_each_is_the_run_that_it_would_be_alone(small_store, tmp_path):
    job = small_job(small_store.url, tmp_path / "run", seed=[3, 1], pretrain=None) | {
        "finetune": {"head": HEAD}
    }
    run(job)
    first, second = tmp_path / "run/seed-3", tmp_path / "run/seed-1"
    assert (first / "split.tsv").read_text() == (second / "split.tsv").read_text()
    assert history(first, "finetune/head") != history(second, "finetune/head")
    run(merged(job, output=str(tmp_path / "alone"), seed=1, split={"seed": 3}))
    assert_same_run(tmp_path / "alone", second, ["finetune/head"])

    run(job | {"seed": [3, 1, 2]}, "finetune", 1)
    assert (tmp_path / "run/seed-2/split.tsv").read_text() == (first / "split.tsv").read_text()
    with pytest.raises(UserError, match=r"split\.seed: 3 -> 1"):
        run(job | {"seed": [1, 3]})


def test_each_control_differs_in_one_thing(small_store, tmp_path):
    job = small_job(small_store.url, tmp_path, pretrain={"steps": 2}) | {
        "finetune": {"head": HEAD | {"lr": 1e-12}}
    }
    run(job)
    before = history(tmp_path, "finetune/head")
    scores = run(merged(job, finetune={"head": {"controls": True}}))["head"]
    assert history(tmp_path, "finetune/head") == before

    def architecture(stage):
        found = json.loads((tmp_path / stage / "model/config.json").read_text())["architecture"]
        return found | {"members": list(found["members"])}

    stages = [f"finetune/head/controls/{name}" for name in ("random_encoder", "no_scans")]
    own = architecture("finetune/head")
    assert [architecture(stage) for stage in stages] == [own, own | {"scans": False, "members": ["network"]}]

    def rates(stage):
        return [line["lr"] for line in history(tmp_path, stage)]

    assert rates(stages[0]) == rates("finetune/head")
    assert rates(f"{stages[0]}/refit") == rates(stages[1]) == rates("finetune/head/refit") != []

    head, random, no_scans = (weights(tmp_path, stage) for stage in ["finetune/head", *stages])
    learnt = "network.encoder.series_view.embed.weight"
    assert np.allclose(no_scans[learnt], random[learnt]) and not np.allclose(random[learnt], head[learnt])
    for fitted in ("network.encoder.places.frequencies", "linear.weight"):
        np.testing.assert_array_equal(random[fitted], head[fitted])
    controls = scores["controls"]
    assert controls["no_scans"]["reference"]["test"] == controls["random_encoder"]["network"]["test"]


def test_a_transferred_head_records_where_it_differs_from_scratch(small_store, reference, tmp_path):
    head = HEAD | {"init": str(reference / "pretrain/model")}
    run(small_job(small_store.url, tmp_path) | {"pretrain": None, "model": {}, "finetune": {"head": head}})
    inherited = json.loads((tmp_path / "finetune/head/model/config.json").read_text())["inherited"]
    assert inherited["width"]["value"] == 10 != inherited["width"]["scratch"]


@pytest.mark.parametrize("released", [False, True])
def test_a_begun_run_keeps_its_defaults_but_not_a_setting_that_was_removed(
    small_store, tmp_path, monkeypatch, released
):
    job = small_job(small_store.url, tmp_path / "whole") | {"finetune": {"head": HEAD}}
    job["pretrain"] = {"steps": 2, "warmup": 0.5}
    if released:
        job["model"] = {"encoder": "per-unit", "width": 10, "state": 4}
    run(job, "pretrain", 1)
    shutil.copytree(tmp_path / "whole", tmp_path / "later")
    run(job)
    if released:
        values = yaml.safe_load((path := tmp_path / "later/job.yaml").read_text())
        del values["provenance"]["written"], values["model"]["encoder"], values["pretrain"]["objective"]
        path.write_text(yaml.safe_dump(values))

    def with_another_rate(original):
        return lambda *arguments: original(*arguments) | {"lr": 0.5}

    encoder = encoder_class(read_model(job["model"]))
    for name in ("pretrain_defaults", "head_defaults"):
        monkeypatch.setattr(encoder, name, with_another_rate(getattr(encoder, name)))
    job["output"] = str(tmp_path / "later")
    if released:  # whose job file could not name it
        del job["model"]["encoder"]
    with pytest.raises(UserError, match=r"pretrain\.warmup: 0.5 -> "):
        run(job | {"pretrain": {"steps": 2}})
    run(job)
    assert_same_run(tmp_path / "later", tmp_path / "whole", ["pretrain", "finetune/head"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pretrain": {"objective": "contrastiv"}}, r"pretrain\.objective: there is no contrastiv"),
        ({"model": {"encoder": "absent.py:Mine"}}, r"model\.encoder: absent\.py:Mine cannot be imported"),
        (
            {"finetune": {"plain": {"task": "json:JSONDecoder"}}},
            r"plain\.task: .* not a subclass of brainscale\.Task",
        ),
        ({"finetune": {"plain": {"options": {"width": 3}}}}, r"plain\.options: unknown key width"),
        ({"seed": [1, 1]}, "seed lists a number twice"),
    ],
)
def test_a_mistake_in_a_class_or_its_options_is_refused_before_any_work(
    small_store, tmp_path, changes, message
):
    with pytest.raises(UserError, match=message):
        run(merged(small_job(small_store.url, tmp_path / "run") | {"model": {}}, **changes))
    assert not (tmp_path / "run").exists()
