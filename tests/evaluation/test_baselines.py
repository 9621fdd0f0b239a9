import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

from brainscale.data.store import Sample
from brainscale.evaluation.baselines import Baselines, SavedBaseline
from brainscale.evaluation.linear import PENALTIES, fit_linear, penalty_path
from brainscale.evaluation.scores import score
from brainscale.evaluation.targets import Target
from brainscale.evaluation.trees import fit_trees, forest_of, forest_outputs, tree_outputs
from brainscale.models.architecture import InputSpec, Shape
from brainscale.models.inputs import Batch
from tests.support.models import unit_set

RATE = 64


class Recordings(SimpleNamespace):
    """Samples × units × time, with what the baselines read of a store."""

    def __init__(self, signals, modality="eeg", at="events"):
        _, units, length = signals.shape
        shape = Shape(1, length, length, RATE if modality == "eeg" else None, at_events=at == "events")
        super().__init__(
            signals=signals,
            reads=0,
            blocks=np.zeros(len(signals), int),
            spec={"windows": {"length": length}, "clean": {"detrend": True}},
            input_spec=InputSpec(unit_set(units), shape),
        )

    def __getitem__(self, index):
        self.reads += 1
        return Sample("", self.signals[index][None], np.zeros(0), self.signals[index].any(1))

    def bundles(self, indices):
        return [[index] for index in indices]

    def read_bundle(self, bundle):
        return [self[index] for index in bundle]

    def held_bytes(self):
        return self.blocks

    def baselines(self, fit):
        return Baselines(self, self.input_spec, fit)


def planted(kind, count=80):
    rng, labels = np.random.default_rng(0), np.arange(count) % 2
    signals = rng.standard_normal((count, 4, RATE))
    sign = (2 * labels - 1)[:, None]
    if kind == "evoked":
        signals[:, 0] += 2 * sign * np.sin(np.arange(RATE) / RATE * 2 * np.pi)
    elif kind == "coupling":
        signals[:, 1] += 2 * sign * signals[:, 0]
    elif kind == "level":
        signals[:, 0] += 0.6 * sign
    return signals, Target(labels.astype(float), ["a", "b"], "sample", 1)


def predict(data, target, groups=None):
    fit, test = np.split(np.arange(len(target.values)), [-20])
    groups = np.arange(len(target.values)) // 4 if groups is None else groups
    return data.baselines(fit).predict(target, fit, test, groups)


def test_the_path_is_scikit_learns_ridge_and_shrunk_lda():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((60, 5)) + 1, rng.standard_normal(60)
    weights, bias, _ = penalty_path(x, y, 0)
    ridge = Ridge(PENALTIES[5] * x.var(0).mean() * len(x)).fit(x, y)
    assert x @ weights[5, :, 0] + bias[5] == pytest.approx(ridge.predict(x))
    labels = np.arange(60) % 3
    weights, bias, _ = penalty_path(x, labels, 3)
    lda = LinearDiscriminantAnalysis("lsqr", PENALTIES[5] / (1 + PENALTIES[5])).fit(x, labels)
    ours, theirs = (x @ weights[5] + bias[5]) * (1 + PENALTIES[5]), lda.decision_function(x)
    assert np.diff(ours) == pytest.approx(np.diff(theirs))


def test_a_wide_fit_is_the_ridge_of_its_features():
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((20, 50)), rng.standard_normal(20)
    x -= x.mean(0)
    model = fit_linear(x, y, 0, np.arange(20))
    ridge = Ridge(model.penalty * x.var(0).sum() / 19 * len(x)).fit(x, y)
    assert model.weights[:, 0] == pytest.approx(ridge.coef_)


@pytest.mark.parametrize(
    ("modality", "kind", "winners"),
    [
        ("eeg", "evoked", ["the time course"]),
        ("eeg", "coupling", ["filter-bank tangent covariances"]),
        ("fmri", "coupling", ["tangent connectivity", "Pearson connectivity"]),
        ("fmri", "level", ["unit means"]),
    ],
)
def test_the_features_that_hold_the_effect_win(modality, kind, winners):
    signals, target = planted(kind)
    signals[3, 2] = signals[5] = 0  # a missing unit, and a flat window
    best = predict(Recordings(signals, modality), target)[0]
    assert best.features in winners
    assert score(target, target.values[-20:], best.outputs)["accuracy"] > 0.9


def test_sinusoids_tell_flickers_apart_that_share_a_bin_of_the_spectrum():
    rng, labels = np.random.default_rng(0), np.arange(80) % 2
    phases = 2 * np.pi * ((10.8 + 0.4 * labels[:, None]) * np.arange(5 * RATE) / RATE + rng.random((80, 1)))
    signals = (
        rng.standard_normal((80, 4, 5 * RATE)) + rng.uniform(0.5, 1, (80, 4, 1)) * np.sin(phases)[:, None]
    )
    best = predict(Recordings(signals), Target(labels.astype(float), ["a", "b"], "sample", 1))[0]
    assert best.features == "canonical correlations with sinusoids"
    assert (best.outputs.argmax(1) == labels[-20:]).all()


@pytest.mark.parametrize("classes", [None, ["middling", "weak or strong"]])
def test_trees_win_where_the_target_is_not_linear_in_the_spectrum(classes):
    rng = np.random.default_rng(0)
    level = rng.uniform(-1, 1, 430)
    signals = rng.standard_normal((430, 1, RATE)) * 10 ** level[:, None, None]
    values = (abs(level) > 0.5) * 1.0 if classes else abs(level)
    best = predict(Recordings(signals, at="steps"), Target(values, classes, "sample"))[0]
    assert best.name == "gradient-boosted trees on the log spectrum"
    assert abs(best.outputs[:, -1] - values[-20:]).mean() < 0.1


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_trees_as_arrays_answer_as_scikit_learns_do(classes):
    x = np.random.default_rng(0).standard_normal((180, 4)).astype(np.float32)
    y = x[:, 0].argsort().argsort() * (classes or 180) // 180
    fitted = (HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor)(max_iter=8).fit(
        x, y
    )
    expected = fitted.predict_proba(x) if classes else fitted.predict(x)[:, None]
    np.testing.assert_allclose(forest_outputs(forest_of(fitted, y, classes), x), expected)


@pytest.mark.parametrize(("modality", "count"), [("eeg", 430), ("fmri", 60)])
def test_every_baseline_answers_alike_once_it_is_saved(modality, count):
    signals, target = planted("coupling", count)
    data, (fit, test) = Recordings(signals, modality), np.split(np.arange(count), [-5])
    baselines = data.baselines(fit)
    found = baselines.predict(target, fit, test, np.arange(count) // 4)
    assert len(found) > 3 and any("trees" in each.name for each in found) == (modality == "eeg")
    for each in found:
        saved = SavedBaseline(baselines.saved(each), data.input_spec.units)
        outputs = saved(Batch.of([data[index] for index in test]), np.empty((5, 0)))
        np.testing.assert_allclose(outputs, each.outputs, atol=1e-4)


def test_trees_are_judged_on_whole_groups():
    person = np.arange(400) // 40
    x, y = person[:, None], person % 2 * 1.0
    assert fit_trees(x, y, 0, person)[1].mean() > 0.5
    assert fit_trees(x, y, 0, np.arange(400))[1].mean() < 0.1


def test_trees_count_a_rare_class_as_equally_likely():
    x, y = np.zeros((100, 1)), (np.arange(100) % 10 == 0) * 1.0
    logits = tree_outputs(fit_trees(x, y, 2, np.arange(100) // 10)[0], x)
    assert logits[:, 0] == pytest.approx(logits[:, 1])


def test_trees_give_logits_where_each_group_has_one_class():
    y = np.arange(40) // 20 * 2.0
    model, losses = fit_trees(y[:, None], y, 3, y)
    assert (
        np.isfinite(tree_outputs(model, y[:, None])).all(0).tolist() == [True, False, True] and losses.empty
    )


def test_test_samples_change_neither_the_choice_nor_each_other():
    signals, target = planted("coupling")
    before = predict(Recordings(signals.copy()), target)
    signals[-10:] *= 50
    target.values[-20:] = 0
    for one, other in zip(before, predict(Recordings(signals), target), strict=True):
        assert (one.name, one.penalty) == (other.name, other.penalty)
        assert one.outputs[:10] == pytest.approx(other.outputs[:10])


def test_the_choice_holds_out_whole_groups():
    """Each person's windows are alike, and the label is arbitrary."""
    rng, person = np.random.default_rng(0), np.arange(400) // 10
    x = rng.standard_normal((40, 60))[person] + 0.1 * rng.standard_normal((400, 60))
    assert fit_linear(x, person % 2, 2, person).loss > 0.55
    assert fit_linear(x, person % 2, 2, np.arange(400)).loss < 0.1


@pytest.mark.parametrize("groups", [np.zeros(24, int), np.arange(24) % 2, np.arange(24)])
def test_few_groups_and_an_unseen_class_still_give_probabilities(groups):
    signals, target = planted("level", 24)
    target = Target(target.values, ["a", "b", "c"], "sample")
    for each in predict(Recordings(signals, "fmri"), target, groups):
        assert each.outputs.sum(1) == pytest.approx(1) and not each.outputs[:, 2].any()


def test_heads_share_features_and_units_do_not_matter():
    signals, target = planted("coupling", 40)
    data, fit, test = Recordings(signals), np.arange(30), np.arange(30, 40)
    shared = data.baselines(fit)
    first = shared.predict(target, fit, test, np.arange(40))
    reads = data.reads
    shared.predict(Target(target.values, None, "sample"), fit, test, np.arange(40))
    assert data.reads == reads
    in_tesla = Recordings(signals * 1e-13).baselines(fit).predict(target, fit, test, np.arange(40))
    for one, other in zip(first, in_tesla, strict=True):
        assert one.outputs == pytest.approx(other.outputs, abs=1e-3)


def test_memory_does_not_grow_with_the_cohort(monkeypatch):
    for name in ("linear._MOST_NARROW", "baselines._MOST_KEPT", "baselines._MOST_AT_ONCE"):
        monkeypatch.setattr(f"brainscale.evaluation.{name}", 2**15)
    peaks = []
    for count in (400, 400, 1600):  # the first call imports
        signals = np.random.default_rng(0).standard_normal((count, 500, 1))
        target = Target((np.arange(count) < 3) * 1.0, ["usual", "rare"], "sample", 1)
        data = Recordings(signals, "fmri")
        tracemalloc.start()
        (best,) = predict(data, target, np.arange(count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert best.name.endswith("unit means of 62 samples") and best.outputs[:, 1].any()
    assert peaks[2] < 1.3 * peaks[1]


def test_large_regions_are_tried_for_fmri_of_many_units():
    target = Target(np.arange(60) % 2.0, ["a", "b"], "sample", 1)
    for units, is_tried in ((64, False), (100, True)):
        signals = np.random.default_rng(0).standard_normal((60, units, RATE))
        tried = [each.features for each in predict(Recordings(signals, "fmri"), target)]
        assert ("tangent connectivity of 32 regions" in tried) == is_tried
