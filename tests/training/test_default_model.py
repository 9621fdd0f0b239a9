"""Jobs with the default encoder, objective and heads."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import brainscale
from brainscale.errors import UserError
from brainscale.evaluation.linear import Labels, mixing_weights
from tests.support.cohorts import build, merged, series_cohort, small_job
from tests.support.commands import assert_same_run, history, on_ranks, run

STAGES = ("pretrain", "finetune/units")


def anomaly_job(data, output, **compute):
    """`test_layouts.py` has the other kinds of head."""
    head = {"task": "unit-anomaly", "corrupt": 0.2, "epochs": 1, "batch_size": 5}
    return small_job(data, output, compute=compute, pretrain={"steps": 3}) | {"finetune": {"units": head}}


def rhythms(root, name, units, seconds, people=32):
    """Two waves spread over the head. In group b the second follows the first, and in group a it leads."""
    rng, raw = np.random.default_rng(units), root / name
    raw.mkdir()
    places = rng.uniform(-60, 60, (units, 3))
    loadings = np.c_[np.sin(places[:, 0] / 40), np.sin(places[:, 1] / 40)]
    groups = np.resize(["a", "b"], people)
    for number, group in enumerate(groups):
        angles = np.arange(32) * seconds / 3 + rng.uniform(0, 2 * np.pi)
        waves = np.c_[np.cos(angles), np.sin(angles) * (1 if group == "b" else -1)]
        np.save(raw / f"sub-{number}.npy", waves @ loadings.T + 0.1 * rng.standard_normal((32, units)))
    pd.DataFrame({"subject": range(people), "group": groups}).to_csv(
        raw / "participants.tsv", sep="\t", index=False
    )
    table = pd.DataFrame(places, columns=["x", "y", "z"]).assign(name=[f"{name}{i}" for i in range(units)])
    table.to_csv(raw / "units.tsv", sep="\t", index=False)
    source = {"root": str(raw), "recordings": "sub-*.npy", "repetition_time": seconds, "dataset": name}
    return build({"store": str(root / f"{name}-store"), "source": source, "units": {"table": "units.tsv"}})


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    """Pretrained on two sets of units at two rates, with the heads' settings left to the defaults."""
    root = tmp_path_factory.mktemp("rhythms")
    store, other = rhythms(root, "one", 20, 2.0, 96), rhythms(root, "two", 14, 1.0)
    job = small_job(store.url, root / "run", compute={"zero_stage": 0}) | {
        "model": {"preset": "tiny"},
        "pretrain": {"steps": 80, "extra_data": [other.url]},
        "finetune": {
            "order": {"target": "group", "controls": True},
            "units": {"task": "unit-anomaly", "corrupt": 0.1, "epochs": 8},
        },
    }
    return root, store, run(job)


def test_the_network_finds_an_order_in_time_that_no_linear_model_can(learnt):
    scores = learnt[2]["order"]
    assert scores["test"]["auroc"] > 0.95 and scores["members"]["network"]["test"]["auroc"] > 0.95
    assert scores["members"]["linear"]["test"]["auroc"] < 0.8 and scores["baseline"]["test"]["auroc"] < 0.8


def test_pretraining_logs_its_skill_against_the_linear_predictors(learnt):
    last = history(learnt[0] / "run", "pretrain")[-1]
    assert 0.8 < last["validation_gaussian_skill"] <= last["validation_linear_skill"] < 1
    assert last["validation_skill"] > 0.8


def test_prediction_error_finds_the_corrupted_units(learnt):
    assert learnt[2]["units"]["test"]["auc_pr"] > 0.8


def test_a_saved_head_gives_the_scores_of_its_run(learnt):
    root, store, _ = learnt
    tested = pd.read_csv(root / "run/finetune/order/predictions.tsv", sep="\t", dtype={"subject": str})
    found = brainscale.predict(root / "run/finetune/order/model", store.url).set_index("subject")
    np.testing.assert_allclose(found.p_b[tested.subject], tested.p_b, atol=1e-5)


def test_the_imputer_predicts_missing_units_and_frames_of_an_unseen_set(learnt):
    store = rhythms(learnt[0], "three", 24, 1.5, 4)
    truth = np.stack([store[index].signal[0] for index in range(4)]).astype(np.float32)
    given = truth.copy()
    given[:, 3] = given[:, :, 10] = np.nan
    imputer = clone(brainscale.Imputer(learnt[0] / "run/pretrain/model", store.units, 1.5))
    filled, missing = imputer.fit_transform(given), np.isnan(given)
    assert np.array_equal(filled[~missing], truth[~missing])
    for part in (np.s_[:, 3], np.s_[:, :, 10]):
        assert ((filled - truth)[part] ** 2).sum() < 0.6 * (truth[part] ** 2).sum()
    with pytest.raises(UserError, match="has not learnt to predict hidden values"):
        brainscale.Imputer(learnt[0] / "run/finetune/order/model").fit(given)


def test_a_head_holds_at_its_own_rates_and_a_stores_samples_know_theirs(learnt):
    config = json.loads((learnt[0] / "run/finetune/order/model/config.json").read_text())
    assert config["repetition_time"] == [2.0, 2.0]
    assert brainscale.Batch.of([learnt[1][0]]).repetition_time.tolist() == [2.0]


def test_an_fmri_model_refuses_eeg(learnt):
    from brainscale.inference.model_folder import Trained
    from brainscale.inference.transfer import check_other_units

    with pytest.raises(UserError, match="is for fmri"):
        check_other_units(
            Trained.load(f"{learnt[0]}/run/pretrain/model"), brainscale.UnitSet(learnt[1].units, "eeg")
        )


def test_any_layout_gives_and_resumes_the_same_anomaly_head(small_store, tmp_path):
    def job(name, **compute):
        return anomaly_job(small_store.url, tmp_path / name, **compute)

    run(job("one", zero_stage=0))
    run(job("moved", zero_stage=1, micro_batch_size=2), "pretrain", 2)
    resumed = job("resumed", zero_stage=3)
    calls = [[job("whole", zero_stage=3)], [resumed, "pretrain"], [resumed, "finetune", 3], [resumed]]
    on_ranks(2, [*calls, [job("moved", zero_stage=2, micro_batch_size=1)]])
    assert_same_run(tmp_path / "resumed", tmp_path / "whole", STAGES)
    for name in ("whole", "moved"):
        assert_same_run(tmp_path / name, tmp_path / "one", STAGES, tolerance=1e-4)


def test_an_anomaly_head_in_bf16_follows_fp32(small_store, tmp_path):
    for precision in ("fp32", "bf16"):
        run(anomaly_job(small_store.url, tmp_path / precision, precision=precision))
    for stage in STAGES:
        ours, theirs = (
            [line["loss"] for line in history(tmp_path / each, stage)[:3]] for each in ("bf16", "fp32")
        )
        assert ours != theirs and ours == pytest.approx(theirs, rel=0.05)


def test_without_validation_groups_a_head_holds_some_out_to_weigh_its_network(tmp_path):
    spec = merged(series_cohort(tmp_path), windows={"length": 6})
    job = small_job(spec, tmp_path / "run", split={"validation": "none"}, compute={"zero_stage": 0})
    heads = {"age": {"task": "regression", "target": "age", "epochs": 2}}
    job |= {"pretrain": None, "finetune": heads}
    assert run(job, max_steps=1) == {}
    scores = run(job)["age"]
    assert "validation_loss" in history(tmp_path / "run", "finetune/age")[-1]
    assert scores["members"]["linear"]["test"]["mae"] < 15
    alone = run(merged(job, output=str(tmp_path / "alone"), model={"linear_path": False}))["age"]
    assert "validation_loss" not in history(tmp_path / "alone", "finetune/age")[-1]
    assert list(alone["members"]) == ["network"] and alone["members"]["network"]["test"] == alone["test"]


def test_a_head_that_has_not_begun_gets_the_defaults_of_what_it_now_is(small_store, tmp_path):
    job = small_job(small_store.url, tmp_path, pretrain={"steps": 2}, compute={"zero_stage": 0})
    run(job | {"finetune": {"head": {"target": "group"}}}, "pretrain")
    scores = run(job | {"finetune": {"head": {"target": "age", "task": "regression", "epochs": 1}}})
    assert scores["head"]["metric"] == "mae"


@pytest.mark.parametrize("classes", [0, 2])
def test_a_predictor_gets_weight_only_from_evidence(classes):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 2, 2000).astype(float) if classes else rng.standard_normal(2000)
    signal = 2 * values - 1 if classes else values
    useful, other, useless = (gain * signal + rng.standard_normal(2000) for gain in (1, 1, 0))

    def weights(second, count):
        outputs = np.stack([useful, second])[:, :count, None] * ([-1, 1] if classes else [0.5])
        return mixing_weights(
            outputs, Labels(values[:count], classes, np.arange(count), True), np.array([1, 0])
        )

    assert weights(useless, 2000)[1] < 0.05 and weights(other, 2000)[1] > 0.6
    assert weights(other, 6)[1] < weights(other, 2000)[1]
