"""The approximate graph, against the exact one."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from brainscale.data import graphs
from brainscale.data.graphs import nearest_neighbours
from tests.support.cohorts import build, voxel_cohort

SHAPE, K = (22, 20, 18), 10


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    """So that a few thousand units stand for a brain."""
    for name, value in {"_CANDIDATES": 200, "_NEARBY": 200, "_UNITS_PER_PIVOT": 64}.items():
        monkeypatch.setattr(graphs, name, value)


def correlations(signal, neighbours):
    scaled = signal - signal.mean(1, keepdims=True)
    scaled /= np.linalg.norm(scaled, axis=1, keepdims=True)
    return np.einsum("ut,ukt->uk", scaled, scaled[neighbours])


@pytest.mark.parametrize(
    "positions", [np.indices(SHAPE).reshape(3, -1).T * 2.0, None], ids=["placed", "unplaced"]
)
def test_it_finds_near_and_distant_partners_the_same_each_time(positions):
    noise = gaussian_filter(np.random.default_rng(0).standard_normal((*SHAPE, 60)), (1, 1, 1, 0))
    signal = (noise + 0.7 * noise[::-1]).reshape(-1, 60)
    found, exact = (
        nearest_neighbours(signal, K, exact=False, positions=positions),
        nearest_neighbours(signal, K),
    )
    values = correlations(signal, found)
    assert 0.98 <= values.sum() / correlations(signal, exact).sum() < 1 - 1e-6
    assert (np.diff(values) < 1e-6).all() and (np.diff(np.sort(found)) > 0).all()
    assert (found != np.arange(len(found))[:, None]).all() and found.min() >= 0
    np.testing.assert_array_equal(found, nearest_neighbours(signal, K, exact=False, positions=positions))


def test_without_structure_it_gives_the_exact_graph():
    signal = np.random.default_rng(0).standard_normal((6000, 60))
    signal[5] = 1
    np.testing.assert_array_equal(nearest_neighbours(signal, K, exact=False), nearest_neighbours(signal, K))


def test_a_spec_chooses_the_search(tmp_path, monkeypatch):
    spec, placed = voxel_cohort(tmp_path, subjects=1), []
    monkeypatch.setattr(
        graphs, "approximate_neighbours", lambda scaled, k, positions: placed.append(positions)
    )
    exact = build(spec)
    assert not placed and build(spec, graph={"search": "approximate"}).fingerprint != exact.fingerprint
    np.testing.assert_array_equal(placed, [exact.units[["x", "y", "z"]]])
