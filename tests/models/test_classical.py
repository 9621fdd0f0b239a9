from dataclasses import replace

import numpy as np
import pytest
import scipy
import torch
from torch.testing import assert_close

from brainscale.models.architecture import InputSpec, Shape
from brainscale.models.classical import ClassicalFeatures, suitable_blocks
from tests.support.models import UNITS, average_of, batch, sample, unit_set

RATE = 100.0
EEG, FMRI = Shape(2, 120, 260, RATE, at_events=True), Shape(2, 120, 260, at_events=True)


def fitted(shape, samples, blocks=None):
    spec = InputSpec(unit_set(), shape)
    blocks = blocks or [*suitable_blocks(spec), "band power" if shape.rate else "correlations"]
    features = ClassicalFeatures(spec, blocks=blocks).double()
    features.fit(average_of(samples))
    return features


def cohort(missing=()):
    return [sample(seed, length, 2, missing) for seed, length in enumerate([120, 260, 190])]


@pytest.mark.parametrize(
    ("shape", "blocks"),
    [
        (Shape(1, 9, 9, at_events=True), ["means", "time course"]),
        (Shape(1, 80, 300), ["tangent"]),
        (EEG, ["means", "tangent", "time course", "spectrum", "sinusoids"]),
        (Shape(1, 50, 50, RATE), ["means", "tangent", "spectrum"]),
        (Shape(1, 50, 50, 1.0), ["means", "tangent"]),
    ],
)
def test_the_blocks_suit_the_data(shape, blocks):
    assert list(ClassicalFeatures(InputSpec(unit_set(), shape)).sizes) == blocks


@pytest.mark.parametrize("shape", [EEG, FMRI])
def test_features_depend_on_neither_company_nor_missing_units_nor_scale(shape):
    samples = cohort(missing=[3])
    features = fitted(shape, samples)
    alone = torch.cat([features(batch([each])) for each in samples])
    assert alone.shape == (3, sum(features.sizes.values()))
    together = batch(samples)
    together.signal[:, :, 3] = together.signal[0, ..., 120:] = torch.nan
    assert_close(features(together), alone)
    blocks = [name for name in features.sizes if name != "time course"]
    scaled = [replace(each, signal=each.signal * 2.0**-40) for each in samples]
    assert_close(fitted(shape, scaled, blocks)(batch(scaled)), fitted(shape, samples, blocks)(batch(samples)))


@pytest.mark.parametrize("shape", [EEG, FMRI])
def test_a_flat_sample_and_a_unit_that_training_lacked_have_finite_features_and_gradients(shape):
    features, given = fitted(shape, cohort(missing=[3])), batch(cohort())
    given.signal[0] = 0
    found = features(replace(given, signal=given.signal.requires_grad_()))
    found.sum().backward()
    assert found.isfinite().all() and given.signal.grad.isfinite().all()


def test_correlations_are_pearsons():
    one = sample(0, 40)
    features = fitted(Shape(1, 40, 40), [one], ["correlations"])
    by_region = one.signal[0][features.anatomy.region.argsort()]
    expected = np.corrcoef(by_region)[np.triu_indices(UNITS, 1)]
    np.testing.assert_allclose(features(batch([one]))[0], expected, atol=1e-6)


def test_band_power_is_welchs_over_the_training_samples():
    def alpha_and_total(one):
        signal = one.signal[0] - one.signal[0].mean(1, keepdims=True)
        power = scipy.signal.welch(signal, RATE, nperseg=100, detrend=False)[1]
        return np.log([power[:, 8:13].sum(1), power[:, 1:45].sum(1)])

    train, test = sample(0, 300), sample(1, 300)
    found = fitted(Shape(1, 300, 300, RATE), [train], ["band power"])(batch([test])).view(UNITS, 2, 6)
    alpha, total = alpha_and_total(test) - alpha_and_total(train)
    np.testing.assert_allclose(found[:, :, 2].T, [alpha, alpha - total], atol=1e-3)


@pytest.mark.parametrize("length", [200, 500])
def test_sinusoids_are_canonical_correlations(length):
    one = sample(0, length)
    changes = np.diff(one.signal[0], prepend=one.signal[0, :, :1]).T
    phases = 2 * np.pi * 13 * np.arange(length) / RATE
    angles = scipy.linalg.subspace_angles(changes - changes.mean(0), np.c_[np.sin(phases), np.cos(phases)])
    found = fitted(Shape(1, length, length, RATE), [one], ["sinusoids"])(batch([one]))
    assert found[0, 5 * (13 - 1)] == pytest.approx(np.sqrt(np.mean(np.cos(angles) ** 2)), rel=0.01)


def test_the_hum_of_the_mains_is_not_in_the_spectrum():
    one = sample(0, 500)
    features = fitted(Shape(1, 500, 500, 250.0), [one], ["band power", "spectrum"])
    humming = replace(one, signal=one.signal + np.sin(2 * np.pi * 50 * np.arange(500) / 250))
    assert_close(features(batch([humming])), features(batch([one])), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [EEG, FMRI])
def test_values_by_place_keep_their_sum(shape):
    features = fitted(shape, cohort())
    values = torch.rand(sum(features.sizes.values()), generator=torch.Generator().manual_seed(0)).double()
    units, pairs = features.by_place(values)
    assert_close(units.sum() + pairs.sum(), values.sum())
    assert_close(pairs, pairs.T)


@pytest.mark.parametrize("block", ["time course", "band power", "spectrum", "correlations", "tangent"])
def test_a_change_in_one_unit_is_placed_there(block):
    features, given = fitted(FMRI if block == "correlations" else EEG, cohort(), [block]), batch(cohort()[:1])
    before = features(given)
    given.signal[:, :, 4] = 3 * given.signal[:, :, 4].flip(-1)
    units, pairs = features.by_place((features(given) - before)[0].abs())
    if pairs.numel():
        assert pairs.sum(0).argmax() == features.anatomy.region[4]
    else:
        assert units[4] == units.max() > 0
