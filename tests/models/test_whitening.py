import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import scipy
import torch
from torch.testing import assert_close

from brainscale.migrations.per_unit import Frontend
from brainscale.models.architecture import InputSpec, Shape
from brainscale.models.inputs import Product, total_of
from brainscale.models.whitening import TangentSpace, soft_log
from tests.support.models import UNITS, average_of, batch, config, sample, unit_set


def fitted(samples):
    frontend = Frontend(config(), InputSpec(unit_set(), Shape(1, 9, 200))).double()
    frontend.fit(average_of(samples))
    return frontend


def cohort(signal_of, count=60, length=200):
    rng = np.random.default_rng(0)
    return [
        replace(sample(0, length), signal=signal_of(rng, length)[None].astype(np.float32))
        for _ in range(count)
    ]


def test_soft_log_is_the_logarithm_near_the_identity():
    noise = 0.02 * np.random.default_rng(0).standard_normal((6, 6))
    np.testing.assert_allclose(
        soft_log(torch.tensor(scipy.linalg.expm(noise + noise.T))), noise + noise.T, atol=3e-4
    )


def test_band_covariances_are_welchs_cross_spectra():
    tangent, one = TangentSpace(UNITS, Shape(1, 300, 300, 100.0)), sample(0, 300)
    signal = one.signal[0].astype(float) - one.signal[0].mean(1, keepdims=True)
    hertz, spectra = scipy.signal.csd(signal[:, None], signal[None], 100, nperseg=100, detrend=False)
    alpha = spectra[..., (hertz >= 8) & (hertz < 13)].real.sum(-1)
    ours = tangent.covariances(batch([one]).signal, batch([one]))[0, 0, 2].numpy()
    assert tangent.bands == 6
    np.testing.assert_allclose(ours / ours.trace(), alpha / alpha.trace(), atol=1e-6)


def test_the_tangent_is_standardised_and_the_scale_of_the_data_does_not_matter():
    samples = cohort(lambda rng, length: rng.standard_normal((UNITS, length)) * rng.uniform(1, 2, (UNITS, 1)))
    frontend = fitted(samples)
    tangent = frontend(batch(samples))[1] / frontend.weights[1]
    assert tangent.mean(0).abs().max() < 1e-6 and tangent.square().mean() == pytest.approx(1)
    scaled = [replace(each, signal=each.signal * 1024) for each in samples]
    assert_close(fitted(scaled)(batch(scaled)), frontend(batch(samples)))


def test_what_both_halves_of_a_sample_share_counts_and_noise_does_not():
    evoked = fitted(
        cohort(lambda rng, length: rng.standard_normal((UNITS, length)) + rng.standard_normal((UNITS, 1)))
    )
    coupled = fitted(
        cohort(lambda rng, length: rng.standard_normal((UNITS, UNITS)) @ rng.standard_normal((UNITS, length)))
    )
    assert evoked.weights[0] > 0.9 > 0.2 > evoked.weights[1]
    assert coupled.weights[1] > 0.9 > 0.2 > coupled.weights[0]


def test_the_evoked_response_loses_the_pattern_of_the_noise():
    shared = np.ones(UNITS)
    frontend = fitted(
        cohort(lambda rng, n: rng.standard_normal((UNITS, n)) + 5 * np.outer(shared, rng.standard_normal(n)))
    )

    def kept(pattern):
        given = batch([replace(sample(0), signal=np.tile(100 * pattern[:, None], (1, 1, 12)))])
        return frontend.evoked(given, given.signal).norm() / np.linalg.norm(pattern)

    assert kept(shared) < 0.35 * kept(np.arange(UNITS) - 5.0)


def test_products_of_any_widths_add_up_as_their_matrices_do():
    torch.manual_seed(0)
    terms = [Product(torch.randn(5, width), torch.randn(width, 3)) for width in [25, 7, 100, 2, 70, 1]]
    torch.testing.assert_close(total_of(terms), sum(left.double() @ right.double() for left, right in terms))


def test_large_matrices_are_inverted_on_several_threads():
    code = """
import torch
from brainscale.models.whitening import inverses
torch.set_num_threads(2)
series = torch.randn(13, 2, 200, 200, generator=torch.Generator().manual_seed(0))
matrices = series @ series.mT / 200 + torch.eye(200)
print(float((inverses(matrices) @ matrices - torch.eye(200)).abs().max()))
"""
    # In a process of its own, since setting the threads cannot be undone.
    assert float(subprocess.check_output([sys.executable, "-c", code], timeout=120)) < 1e-4
