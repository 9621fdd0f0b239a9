"""A head's members, and what the prototypes and the probe add to a linear model, in whole jobs on simulated
trials."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import brainscale
from brainscale.evaluation.linear import Labels, fit_linear
from brainscale.models.architecture import InputSpec, Shape
from brainscale.models.classical import ClassicalFeatures
from brainscale.models.ensemble import LinearModel
from brainscale.training.fitting import _Answers, _solve, _weights
from tests.support.cohorts import build
from tests.support.commands import on_ranks, run, weights
from tests.support.models import unit_set

UNITS, SCENES = 24, 8


def trials(root, signal_of, labels, length, people):
    """Each person has the same trials, one after another."""
    rng, raw = np.random.default_rng(0), root / "raw"
    raw.mkdir()
    for person in range(people):
        np.save(raw / f"sub-{person}.npy", signal_of(rng))
    events = {"onset": length * np.arange(len(labels)), "duration": length, "trial_type": labels}
    pd.DataFrame(events).to_csv(raw / "events.tsv", sep="\t", index=False)
    units = pd.DataFrame(rng.uniform(-60, 60, (UNITS, 3)), columns=["x", "y", "z"])
    units.assign(name=[f"u{i}" for i in range(UNITS)]).to_csv(raw / "units.tsv", sep="\t", index=False)
    source = {"root": str(raw), "recordings": "sub-*.npy", "repetition_time": 1, "events": "events.tsv"}
    spec = {"store": str(root / "store"), "source": source, "units": {"table": "units.tsv"}}
    return build(spec | {"windows": {"length": length, "at": "events"}, "clean": {"detrend": False}})


def job(store, output, head, **changes):
    return {
        "data": store.url,
        "output": str(output),
        "split": {"folds": 4, "test": 0},
        "model": {"preset": "tiny"},
        "compute": {"launcher": "direct", "device": "cpu", "threads": 1, "zero_stage": 0},
        "pretrain": {"steps": 40},
        "finetune": {"head": {"target": "trial_type", "epochs": 1, "controls": True} | head},
    } | changes


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """Eight scenes, under noise that is strong in a few patterns."""
    root, rng = tmp_path_factory.mktemp("film"), np.random.default_rng(1)
    scenes, patterns = 0.8 * rng.standard_normal((2 * SCENES, UNITS)), 1.5 * rng.standard_normal((5, UNITS))

    def signal(rng):
        return scenes + rng.standard_normal((2 * SCENES, 5)) @ patterns + rng.standard_normal(scenes.shape)

    store = trials(root, signal, [f"s{k}" for k in range(SCENES)], 2, people=160)
    return root, store, run(job(store, root / "run", {"labels": 0.01}))["head"]


def test_pretraining_lets_two_peoples_labels_reach_everyone(film):
    scores = film[2]
    others = [scores["baseline"], scores["members"]["linear"], scores["controls"]["random_encoder"]]
    assert scores["test"]["accuracy"] > 0.1 + max(each["test"]["accuracy"] for each in others)


def test_the_random_encoder_has_no_states(film):
    values = "probe.features.prototypes.values"
    assert weights(film[0] / "run", "finetune/head")[values].any()
    assert not weights(film[0] / "run", "finetune/head/controls/random_encoder")[values].any()


def test_an_embedding_holds_the_state_only_of_windows_like_those_of_pretraining(film):
    root, store, _ = film
    model = brainscale.load_model(root / "run/pretrain/model")
    trial = brainscale.Batch.of([store[0], store[1]])
    width = model.encoder.state_width
    assert model(trial)[:, -width:].any(1).all()
    assert not model(trial.between(0, 1))[:, -width:].any()


def test_partitioned_ranks_find_the_same_states_and_probe(film, tmp_path):
    root, store, _ = film
    partitioned = job(store, tmp_path, {"labels": 0.01, "controls": False})
    partitioned["compute"]["zero_stage"] = 3
    on_ranks(2, [[partitioned]])
    ours, theirs = (
        pd.read_csv(each / "finetune/head/predictions.tsv", sep="\t") for each in (tmp_path, root / "run")
    )
    pd.testing.assert_frame_equal(ours, theirs, atol=0.02)


def test_the_probe_silences_noise_that_differs_from_person_to_person(tmp_path):
    labels, length = np.resize(["left", "right"], 12), 32
    pattern = np.random.default_rng(2).standard_normal(UNITS)
    response = np.outer(np.where(labels == "left", -1, 1), np.arange(length) // 8 == 1).reshape(-1, 1)

    def signal(rng):
        slow = rng.standard_normal((len(response) // 4, 2)).repeat(4, 0) @ rng.standard_normal((2, UNITS))
        return 0.25 * response * pattern + 3 * slow + 0.5 * rng.standard_normal(slow.shape)

    store = trials(tmp_path, signal, labels, length, people=40)
    scores = run(job(store, tmp_path / "run", {}, pretrain=None))["head"]
    assert scores["test"]["accuracy"] > 0.1 + scores["members"]["linear"]["test"]["accuracy"]
    assert scores["test"]["accuracy"] > 0.1 + scores["baseline"]["test"]["accuracy"]


def test_the_answer_is_the_weighted_sum_of_members_that_were_each_scored(film):
    root, store, scores = film
    head, batch = root / "run/finetune/head", brainscale.Batch.of([store[0], store[1]])
    model = brainscale.load_model(head / "model")
    assert model.weights == {name: each["weight"] for name, each in scores["members"].items()}
    total = sum(weight * getattr(model, name)(batch) for name, weight in model.weights.items())
    torch.testing.assert_close(model(batch), total)
    for name in ("network", "probe", "linear"):
        tested = pd.read_csv(head / f"members/{name}.tsv", sep="\t", index_col="key")
        assert scores["members"][name]["test"]["accuracy"] == pytest.approx(
            (tested.target == tested.prediction).mean()
        )
        found = brainscale.predict(head / "model", store, member=name).set_index("key")
        np.testing.assert_allclose(found.p_s0[tested.index], tested.p_s0, atol=1e-4)


def test_a_loaded_network_trains_in_a_plain_loop_and_is_saved_alone(film, tmp_path):
    root, store, _ = film
    model = brainscale.load_model(root / "run/finetune/head/model")
    batch, labels = next(iter(torch.utils.data.DataLoader(brainscale.Dataset(store, "trial_type"), 32)))
    network, losses = model.network.train(), []
    optimizer = torch.optim.AdamW(network.parameters(), lr=0.01)
    for _ in range(25):
        losses.append(torch.nn.functional.cross_entropy(network(batch), labels))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.5 * losses[0]
    brainscale.save_model(network, tmp_path / "network")
    again = brainscale.load_model(tmp_path / "network")
    assert again.weights == {"network": 1}
    torch.testing.assert_close(again(batch), network.eval()(batch))
    assert model.train()(batch).requires_grad and model.weights == {"network": 1, "probe": 0, "linear": 0}
    torch.testing.assert_close(model.eval()(batch), again(batch))
    with pytest.raises(brainscale.UserError, match="no member probe"):
        brainscale.predict(tmp_path / "network", store, member="probe")


def test_one_sample_of_each_class_in_each_of_two_groups_is_enough_for_the_discriminant():
    rng = np.random.default_rng(0)
    means, y = 0.5 * rng.standard_normal((10, 200)), np.resize(np.arange(10), 520)
    x = means[y] + rng.standard_normal((520, 200))
    x -= x[:20].mean(0)
    model = fit_linear(x[:20], y[:20], 10, np.arange(20) // 10)
    nearest = ((x[20:, None] - (x[:10] + x[10:20]) / 2) ** 2).sum(2).argmin(1)
    assert (model(x[20:]).argmax(1) == y[20:]).mean() > (nearest == y[20:]).mean() - 0.03


@pytest.mark.parametrize(("effect", "joins"), [(0.5, False), (2, True)])
def test_a_fine_block_joins_the_linear_member_only_where_it_is_clearly_better(effect, joins):
    spec = InputSpec(unit_set(2), Shape(1, 16, 16, 16.0))
    features = ClassicalFeatures(spec, blocks=["means", "sinusoids"])
    member, y = LinearModel(features, SimpleNamespace(centre=0, outputs=2)), np.arange(400) % 2
    inputs = np.random.default_rng(0).standard_normal((len(y), len(member.weight)))
    inputs[:, [0, 2]] += np.outer(y, [0.7, effect])
    _solve(member, inputs, Labels(y, 2, np.arange(len(y)) // 40, True))
    assert member.weight[:2].any() and member.weight[2:].any() == joins


@pytest.mark.parametrize(("errors", "least", "most"), [((1, 2.5), 0.85, 1), ((2.5, 1), 0, 0.15)])
def test_a_member_that_is_far_worse_gets_little_weight_from_two_validation_groups(errors, least, most):
    rng, indices = np.random.default_rng(0), np.arange(200)
    labels = Labels(rng.standard_normal(200), 0, indices % 2, False)
    network, linear = (
        _Answers(indices, (labels.values + error * rng.standard_normal(200))[:, None]) for error in errors
    )
    assert least <= _weights(network, {"linear": linear}, labels)["network"] <= most


def test_two_groups_whose_offsets_happen_to_cancel_give_a_worse_member_little_weight():
    rng, indices = np.random.default_rng(0), np.arange(600)
    labels = Labels(10 * rng.standard_normal(600), 0, indices % 2, False)
    offsets = np.array([5.0, -5.0])[labels.groups]
    network, linear = (
        _Answers(indices, (labels.values + gain * offsets + error * rng.standard_normal(600))[:, None])
        for gain, error in ((1, 4), (-1.5, 10))
    )
    assert _weights(network, {"linear": linear}, labels)["network"] > 0.8


def test_two_validation_groups_do_not_rescale_a_regression():
    rng, indices = np.random.default_rng(0), np.arange(400)
    said = rng.standard_normal(400)
    # These two people happen to respond half as strongly as the network has learnt that people do.
    labels = Labels(0.5 * said + 0.1 * rng.standard_normal(400), 0, indices % 2, True)
    linear = _Answers(indices, 2 * rng.standard_normal((400, 1)))
    weights = _weights(_Answers(indices, said[:, None]), {"linear": linear}, labels)
    assert sum(weights.values()) == pytest.approx(1) and weights["network"] > 0.8
