import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from torch.utils.data import DataLoader, Subset

import brainscale
from brainscale.errors import UserError
from tests.support.cohorts import build, series_cohort
from tests.support.commands import ROOT, invoke, run
from tests.support.studies import head_job, study


@pytest.fixture
def arrays(small_store):
    X = np.stack([small_store[index].signal[0, :, :20] for index in range(len(small_store))])
    return X.astype(float), small_store.samples.group.to_numpy(str)


def test_a_classifier_learns_under_cross_validation_and_leaves_the_generators_alone(arrays):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    classifier = brainscale.Classifier(preset="tiny", epochs=6, batch_size=5)
    assert cross_val_score(classifier, *arrays, cv=2, scoring="roc_auc").mean() > 0.85
    first, second = (clone(classifier).fit(*arrays) for _ in range(2))
    chances = first.predict_proba(arrays[0])
    np.testing.assert_array_equal(chances, pickle.loads(pickle.dumps(second)).predict_proba(arrays[0]))
    np.testing.assert_allclose(chances.sum(1), 1)
    assert first.classes_.tolist() == ["a", "b"] and first.score(*arrays) > 0.9
    assert torch.equal(torch.get_rng_state(), before[0]) and (np.random.get_state()[1] == before[1]).all()
    with pytest.raises(NotFittedError):
        classifier.predict(arrays[0])


def test_a_regressor_answers_on_the_targets_scale_from_a_frozen_encoder(small_store, reference):
    X = [small_store[index].signal[0] for index in range(len(small_store))]  # of unequal length
    y = 1000 + small_store.samples.age.to_numpy(float)
    regressor = brainscale.Regressor(reference / "pretrain/model", epochs=10, batch_size=5, mode="frozen")
    assert regressor.fit(X, y).score(X, y) > 0.7
    start = dict(brainscale.load_model(reference / "pretrain/model").encoder.named_parameters())
    assert all(torch.equal(each, start[name]) for name, each in regressor.model_.encoder.named_parameters())


def test_the_embedder_gives_the_models_encodings_in_any_order_of_its_units(small_store, reference):
    url, X = reference / "pretrain/model", [small_store[index].signal[0] for index in (2, 3)]
    with torch.no_grad():
        expected = brainscale.load_model(url).embed(brainscale.Batch.of([small_store[2], small_store[3]]))[0]
    X[1] = np.where(small_store[3].present[:, None], X[1], np.nan)
    np.testing.assert_allclose(brainscale.Embedder(url).fit_transform(X), expected, atol=1e-4)
    backwards = brainscale.Embedder(url, units=small_store.units[::-1])
    np.testing.assert_allclose(backwards.transform([each[::-1] for each in X]), expected, atol=1e-4)


def test_the_embedder_takes_other_units_in_a_pipeline(small_store, reference, arrays):
    X, y = arrays
    units = small_store.units[["name", "x", "y", "z"]][:9].assign(name=list("ABCDEFGHI"))
    embedder = brainscale.Embedder(reference / "pretrain/model", units)
    assert cross_val_score(make_pipeline(embedder, LogisticRegression()), X[:, :9], y, cv=2).shape == (2,)
    features = embedder.fit(X[:, :9]).transform(X[:, :9])
    assert features.shape == (24, len(embedder.get_feature_names_out())) and features.std(0).min() > 0
    np.testing.assert_allclose(embedder.transform(X[5:6, :9]), features[5:6], atol=1e-4)


def test_bad_arrays_are_refused_with_their_cause(reference, arrays):
    X, y = arrays
    gap = X.copy()
    gap[4, 2, 7] = np.nan
    for given, message in [
        (X[0], "samples × units × time"),
        (X.swapaxes(1, 2), "20 units, and there should be 13"),
        (gap, "Sample 4 of X has gaps"),
    ]:
        with pytest.raises(ValueError, match=message):
            brainscale.Classifier(reference / "pretrain/model").fit(given, y)
    with pytest.raises(ValueError, match="inconsistent numbers"):
        brainscale.Classifier().fit(X, y[1:])
    with pytest.raises(UserError, match="3 time points"):
        brainscale.Embedder(reference / "pretrain/model").fit(X[..., :3])


def people_with_random_labels():
    """Twenty people's windows in no order, each person with a covariance of their own."""
    rng = np.random.default_rng(0)
    people = rng.permutation(np.arange(20).repeat(8))
    mixtures = np.eye(8) + 0.3 * rng.standard_normal((20, 8, 8))
    return mixtures[people] @ rng.standard_normal((160, 8, 40)), people // 10, people


def test_cross_validation_is_not_sure_of_random_labels_though_fit_gets_no_groups():
    X, y, people = people_with_random_labels()
    classifier = brainscale.Classifier(preset="tiny", epochs=1)
    chances = cross_val_predict(classifier, X, y, groups=people, cv=GroupKFold(2), method="predict_proba")
    assert (chances.max(1) > 0.95).mean() < 0.05


def test_metadata_routing_hands_the_groups_to_fit():
    with config_context(enable_metadata_routing=True):
        assert brainscale.Regressor().get_metadata_routing().consumes("fit", ["groups"]) == {"groups"}


@pytest.mark.parametrize("factor", [1e-6, 20, 1e6])
def test_a_pretrained_model_refuses_another_scale(reference, arrays, factor):
    (X, y), url = arrays, reference / "pretrain/model"
    for use in (
        brainscale.Imputer(url).transform,
        brainscale.Embedder(url).transform,
        partial(brainscale.Regressor(url).fit, y=np.arange(len(y))),
    ):
        with pytest.raises(ValueError, match="X is on another scale"):
            use(X * factor)


def test_a_head_keeps_to_the_scale_of_its_arrays(small_store, arrays, tmp_path):
    volts, y = arrays[0] * 1e-5, arrays[1]
    classifier = brainscale.Classifier(preset="tiny", epochs=1).fit(volts, y)
    assert classifier.score(volts, y) > 0.9 and len(classifier.predict(10 * volts[:1])) == 1  # an artefact
    mixed = np.concatenate([volts[:-1], volts[-1:] * 1e6])
    brainscale.save_model(classifier, tmp_path / "model")
    for use, message in [
        (partial(classifier.predict, volts * 1e6), "^X is on another scale"),
        (partial(classifier.predict, mixed), "Sample 23 of X is on another scale"),
        (partial(clone(classifier).fit, mixed, y), "Sample 23 of X is on another scale"),
        (partial(brainscale.predict, tmp_path / "model", small_store), "Set clean.standardize"),
    ]:
        with pytest.raises(UserError, match=message):
            use()


def test_a_pipeline_of_the_transformers_gives_a_data_frame(reference, arrays):
    url = reference / "pretrain/model"
    steps = make_pipeline(brainscale.Imputer(url), brainscale.Embedder(url)).set_output(transform="pandas")
    assert steps.fit_transform(list(arrays[0][:3])).columns[0] == "embedder0"
    assert steps[0].n_features_in_ == steps[1].n_features_in_ == 13


def test_a_saved_estimator_takes_the_store_that_its_arrays_came_from(tmp_path):
    store = build(series_cohort(tmp_path), clean={"standardize": "recording", "detrend": False})
    X = [store[index].signal[0] for index in range(24)]
    classifier = brainscale.Classifier(preset="tiny", epochs=1).fit(X, store.samples.group)
    brainscale.save_model(classifier, tmp_path / "model")
    table = brainscale.predict(tmp_path / "model", store)
    np.testing.assert_allclose(table[["p_a", "p_b"]], classifier.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("start", [None, "pretrain/model"])
def test_a_fitted_estimator_is_saved_as_a_folder_that_predict_takes(small_store, reference, tmp_path, start):
    X, y = [small_store[index].signal[0] for index in range(24)], small_store.samples.group
    classifier = brainscale.Classifier(start and reference / start, "tiny", 1, units=small_store.units).fit(
        X, y
    )
    brainscale.save_model(classifier, tmp_path / "model")
    for data in (small_store, small_store.spec["source"]["root"]):
        table = brainscale.predict(tmp_path / "model", data)
        np.testing.assert_allclose(table[["p_a", "p_b"]], classifier.predict_proba(X), atol=1e-4)


def test_a_model_trained_in_the_users_own_loop_is_saved_and_guarded(first_study, tmp_path):
    output, spec = first_study[1], study(tmp_path, "mine")
    model = brainscale.load_model(output / "finetune/group/model").requires_grad_(True).train()
    data = brainscale.Dataset(build(spec), target="group")
    training = Subset(data, range(12))
    optimizer = torch.optim.AdamW(model.parameters())
    for batch, labels in DataLoader(training, batch_size=6):
        torch.nn.functional.cross_entropy(model(batch), labels).backward()
        optimizer.step()
    for _ in range(2):  # the second replaces the first
        brainscale.save_model(model, saved := tmp_path / "saved", trained_on=training)
    with torch.no_grad():
        expected = model.eval()(next(iter(DataLoader(data, batch_size=24)))[0]).softmax(1)
    np.testing.assert_allclose(brainscale.predict(saved, data.store)[["p_a", "p_b"]], expected, atol=1e-5)
    invoke("explain", saved, spec["store"], "--out", tmp_path / "map", "--samples", 3, "--steps", 2)
    with pytest.raises(UserError, match="trained on recordings of"):
        run(head_job(spec["store"], tmp_path / "run", output, {"init": str(saved), "disjoint": True}))
    assert run(head_job(study(tmp_path / "new", "new"), tmp_path / "run", output, {"init": str(saved)}))
    for taken in (output / "finetune/group/model", tmp_path / "raw"):
        with pytest.raises(UserError, match="did not write it"):
            brainscale.save_model(model, taken)
    model.output = torch.nn.Linear(3, 3)
    with pytest.raises(UserError, match="layers were changed"):
        brainscale.save_model(model, tmp_path / "changed")


def test_every_public_name_is_documented_and_the_estimators_start_no_ray():
    script = """
import gc, sys, numpy, brainscale
bare = [name for name in dir(brainscale) if ">>>" not in (getattr(brainscale, name).__doc__ or "")]
assert set(bare) <= {"Encoding", "InputSpec", "Options", "UnitSet", "UserError", "Mamba", "open_store"}, bare
brainscale.Classifier(preset="tiny", epochs=1).fit(numpy.random.randn(4, 5, 12), [0, 1, 0, 1])
assert not {"ray", "deepspeed"} & sys.modules.keys() and gc.isenabled() and not gc.get_freeze_count()
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
