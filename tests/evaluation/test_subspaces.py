import numpy as np
import pytest

from brainscale.evaluation import linear


@pytest.mark.parametrize(("rank", "columns"), [(500, 1), (500, 3), (7, 2)])
def test_few_axes_solve_every_larger_penalty(monkeypatch, rank, columns):
    monkeypatch.setattr(linear, "_FEWEST_FEATURES", 0)
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((500, rank)) / np.arange(1, rank + 1) @ rng.standard_normal((rank, 600))
    directions = rng.standard_normal((600, columns))
    variances, axes = linear.scatter_axes(rows, directions, 1.0)
    assert len(variances) <= 150
    for penalty in (1.0, 100.0):
        expected = np.linalg.solve(rows.T @ rows / 500 + penalty * np.eye(600), directions)
        found = axes @ (axes.T @ directions / (variances + penalty)[:, None])
        np.testing.assert_allclose(found, expected, atol=1e-5 / penalty)
    assert len(linear.scatter_axes(rows, directions, 1e-7)[0]) == 600 or rank == 7


def test_coordinates_keep_products_and_predictions_with_a_repeated_sample():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((20, 50), np.float32)[[0, *range(20)]]
    coordinates, on_features = linear.sample_coordinates(x)
    weights = rng.standard_normal((20, 2))
    np.testing.assert_allclose(coordinates @ coordinates.T, x @ x.T, atol=1e-4)
    np.testing.assert_allclose(x @ on_features(weights), coordinates @ weights, atol=1e-4)
