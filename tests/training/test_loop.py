import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import brainscale
from brainscale.config.compute import Compute
from brainscale.config.job import Stage
from brainscale.errors import BrainscaleError
from brainscale.launch.direct_launcher import DirectLauncher
from brainscale.training.engine import Engine
from brainscale.training.loader import Layout, training_batches
from brainscale.training.optimizer import learning_rate, parameter_groups
from tests.support import models
from tests.support.cohorts import TINY_PAPER, build, merged, series_cohort, small_job, write
from tests.support.commands import history, newest_checkpoint, run, weights


def test_the_rate_warms_up_and_follows_a_cosine():
    rates = [learning_rate(Stage(lr=2, warmup=0.2), step, 10) for step in range(1, 11)]
    assert rates[:2] == [1, 2] and rates[5] == pytest.approx(1.01) and rates[9] == pytest.approx(0.02)


def test_each_epoch_visits_every_sample_and_a_step_needs_no_history():
    draws = list(training_batches([np.arange(10, 23)], 5, 0, range(1, 7)))
    first, second = (
        np.concatenate([draw.indices for draw in part]).tolist() for part in (draws[:3], draws[3:])
    )
    assert sorted(first) == sorted(second) == list(range(10, 23)) and first != second
    (fifth,) = training_batches([np.arange(10, 23)], 5, 0, range(5, 6))
    assert (fifth.indices.tolist(), fifth.seed) == (draws[4].indices.tolist(), draws[4].seed)


def test_large_data_are_shuffled_within_a_few_blocks_for_each_place():
    kinds, blocks = [np.arange(5, 1600), np.arange(1600, 2400)], np.arange(2400) // 10
    draws = [draw.indices for draw in training_batches(kinds, 4, 0, range(1, 1199), blocks=blocks)]
    first, second = (np.concatenate(part).tolist() for part in (draws[:599], draws[599:]))
    assert sorted(first) == sorted(second) == list(range(5, 2400)) and first != second
    (later,) = training_batches(kinds, 4, 0, range(700, 701), blocks=blocks)
    assert later.indices.tolist() == draws[699].tolist()
    assert all(len(set(blocks[batch])) == len(batch) and len(set(batch < 1600)) == 1 for batch in draws)
    place = np.array([batch[1] for batch in draws[:599] if batch[0] >= 1600])
    assert [len(set(blocks[part])) for part in np.split(place, 5)] == [4] * 5
    assert (np.diff(blocks[place]) != 0).mean() > 0.6 and 10 < sum(
        batch[0] >= 1600 for batch in draws[:99]
    ) < 60


def test_a_job_that_shuffles_by_blocks_resumes_exactly_with_other_caches(tmp_path, monkeypatch):
    store = build(series_cohort(tmp_path, subjects=8), windows={"length": 4})

    def losses(name, *computes):
        for compute, steps in zip(computes, [3, None][-len(computes) :], strict=True):
            job = small_job(store.url, tmp_path / name, split=None, pretrain={"steps": 7}, compute=compute)
            run(job, "pretrain", steps)
        return history(tmp_path / name, "pretrain")

    singly = losses("singly", {})
    monkeypatch.setattr("brainscale.training.loader._MOST_SHUFFLED_BYTES", 0)
    assert singly != losses("whole", {}) == losses("resumed", {}, {"cache_mb": 0, "disk_cache_mb": 0})


def test_weight_decay_spares_the_decay_rates_and_the_skip():
    model = models.model("fst-mamba")
    groups = parameter_groups(model, Stage(batch_size=16))
    decayed = {id(parameter) for group in groups if group["weight_decay"] for parameter in group["params"]}
    kinds = {name.rsplit(".")[-1] for name, parameter in model.named_parameters() if id(parameter) in decayed}
    assert kinds == {"weight"}


def test_zero_3_really_partitions_the_tests_models():
    compute = Compute(launcher="direct", device="cpu", zero_stage=3, persistence_threshold=0)
    model = models.model("brainmamba").float()
    engine = Engine(model, Stage(batch_size=16), compute, Layout(1, 1), DirectLauncher(compute).ranks)
    engine.backward(engine(brainscale.Batch.of([models.sample(0)])).sum())
    assert all(p.numel() == 0 and p.ds_numel > 0 for p in model.parameters())
    engine.close()


@pytest.mark.parametrize("head", ["plain", "fst"])
def test_an_exported_model_gives_the_runs_predictions(small_store, reference, head):
    model = brainscale.load_model(reference / f"finetune/{head}/model")
    table = pd.read_csv(reference / f"finetune/{head}/predictions.tsv", sep="\t", dtype={"subject": str})
    samples = [small_store[i] for i in np.flatnonzero(small_store.samples.subject.isin(table.subject))]
    with torch.no_grad():
        probabilities = model(brainscale.Batch.of(samples)).softmax(1)
    np.testing.assert_allclose(probabilities, table[[f"p_{name}" for name in model.classes]], atol=1e-5)
    scores = json.loads((reference / f"finetune/{head}/scores.json").read_text())
    assert (scores["level"], scores["n"]) == ("subject", 6)
    assert scores["test"]["accuracy"] == pytest.approx((table.prediction == table.target).mean())


def test_the_linear_member_is_centred_on_its_training_samples(small_store, reference):
    features = brainscale.load_model(reference / "finetune/plain/model").linear.features
    split = pd.read_csv(reference / "split.tsv", sep="\t", dtype=str).set_index("subject").split
    training = np.flatnonzero(small_store.samples.subject.map(split) == "train")
    found = features(brainscale.Batch.of([small_store[index] for index in training]))
    blocks = dict(zip(features.sizes, found.split(list(features.sizes.values()), 1), strict=True))
    # The median, since the cells of one person's missing unit are zero.
    assert blocks["tangent"].mean(0).abs().median() < 1e-5 < blocks["tangent"].std(0).min()


def test_heads_start_from_the_pretrained_encoder_unless_told_otherwise(small_store, reference, tmp_path):
    shutil.copytree(reference, tmp_path / "run", ignore=shutil.ignore_patterns("finetune"))
    still = {"lr": 1e-12, "epochs": 1}
    heads = {"plain": still, "fst": still, "new": {"target": "group", "init": "scratch", **still}}
    run(small_job(small_store.url, tmp_path / "run", finetune=heads))
    name = "encoder.series_view.layers.0.mamba.in_proj.weight"
    pretrained = weights(reference, "pretrain")[name]
    carried = [
        np.allclose(weights(tmp_path / "run", f"finetune/{head}")[f"network.{name}"], pretrained)
        for head in heads
    ]
    assert carried == [True, True, False]


def test_the_epoch_is_chosen_on_validation_data_also_across_a_resume(tmp_path):
    # The validation fold's labels are the other way round, so all that the head learns does harm there.
    spec = series_cohort(tmp_path)
    people = pd.read_csv(tmp_path / "raw/participants.tsv", sep="\t").assign(fold=np.arange(24) // 6)
    people["score"] = 1.0 * ((people.group == "b") != (people.fold == 1))
    write(tmp_path / "raw/participants.tsv", people.to_csv(index=False))
    store, split = build(spec), {"folds": "fold", "validation": 1}
    head = {"target": "score", "task": "regression", "epochs": 3, "lr": 0.02, "patience": 3}
    job = small_job(store.url, tmp_path, pretrain=None, split=split, model={"linear_path": False})
    job["finetune"] = {"head": head}
    run(job, "finetune", 2)
    run(job)
    losses = [line["validation_loss"] for line in history(tmp_path, "finetune/head")]
    assert np.argmin(losses) < 2 and min(losses) < 0.99 * losses[-1]
    split = pd.read_csv(tmp_path / "split.tsv", sep="\t", dtype=str).set_index("subject").split
    role = store.samples.subject.map(split)
    batch = brainscale.Batch.of([store[i] for i in np.flatnonzero(role == "validation")])
    truth = store.samples.score.astype(float)
    errors = (
        brainscale.load_model(tmp_path / "finetune/head/model")(batch)[:, 0].detach().numpy()
        - truth[role == "validation"]
    )
    assert np.mean(errors**2) / truth[role == "train"].var(ddof=0) == pytest.approx(min(losses), rel=1e-4)


def test_test_subjects_data_and_labels_change_no_weight(tmp_path):
    spec = series_cohort(tmp_path)
    people = pd.read_csv(tmp_path / "raw/participants.tsv", sep="\t").assign(fold=np.arange(24) // 6)
    write(tmp_path / "raw/participants.tsv", people.to_csv(index=False))
    run(small_job(spec, tmp_path / "before", split={"folds": "fold"}))
    people.loc[:5, "group"] = list("babaab")
    write(tmp_path / "raw/participants.tsv", people.to_csv(index=False))
    for seed, name in enumerate(people.participant_id[:6]):
        np.save(tmp_path / f"raw/{name}.npy", np.random.default_rng(seed + 1).standard_normal((200, 13)))
    run(small_job(spec, tmp_path / "after", split={"folds": "fold"}))
    for stage in ("pretrain", "finetune/plain", "finetune/fst"):
        np.testing.assert_equal(weights(tmp_path / "after", stage), weights(tmp_path / "before", stage))


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_non_finite_loss_names_step_and_samples_and_leaves_the_last_checkpoint(tmp_path, stage):
    spec = merged(series_cohort(tmp_path), clean={"standardize": False})
    np.save(tmp_path / "raw/sub-07.npy", 5e37 * np.load(tmp_path / "raw/sub-07.npy"))
    job = small_job(build(spec).url, tmp_path / "run", split=None, compute={"zero_stage": stage})
    with pytest.raises(BrainscaleError, match=r"finite.*sub-07|sub-07.*not finite"):
        run(job | {"output": str(tmp_path / "default")})
    job = merged(job | {"model": TINY_PAPER}, pretrain={"batch_size": 2, "steps": 12, "checkpoint_every": 1})
    with pytest.raises(
        BrainscaleError, match=r"non-finite .* at step (\d+), on the samples .*sub-07"
    ) as error:
        run(job)
    step = int(str(error.value).split("at step ")[1].split(",")[0])
    assert newest_checkpoint(tmp_path / "run") == step - 1 > 0
    assert [math.isfinite(line["loss"]) for line in history(tmp_path / "run", "pretrain")] == [True] * (
        step - 1
    )
