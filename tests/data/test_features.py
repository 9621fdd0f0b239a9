import numpy as np
import pandas as pd
import pytest

from brainscale.data import graphs
from brainscale.data.units import anchor_distances, complete_systems, components
from brainscale.data.windows import Span, grid_spans, to_points


@pytest.mark.parametrize("block", [1024, 5])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_neighbours_are_the_most_correlated_others(monkeypatch, block, device):
    monkeypatch.setattr(graphs, "_DEVICE_BLOCK_VALUES", 150 * block)
    monkeypatch.setattr(graphs, "_BLOCK", block)
    signal = 10_000 + np.random.default_rng(0).standard_normal((150, 15)).astype(np.float32)
    correlations = np.corrcoef(signal) - 3 * np.eye(150)
    np.testing.assert_array_equal(
        graphs.nearest_neighbours(signal, 5, device), np.argsort(-correlations)[:, :5]
    )


def test_a_constant_unit_has_no_edges_and_spare_places_are_minus_one():
    signal = np.array([[1, 2, 3], [5, 5, 5], [3, 2, 1], [1, 2, 4]], np.float32)
    assert graphs.nearest_neighbours(signal, 3).tolist() == [[3, 2, -1], [-1, -1, -1], [3, 0, -1], [0, 2, -1]]


def test_grid_samples_share_no_window_and_stay_inside():
    spans = grid_spans(22, Span(1, 4, 3, 2))
    assert [span.start for span in spans] == [1, 7, 13]
    assert spans[1].cut(np.arange(22)[None]).tolist() == [[[7, 8, 9, 10]], [[10, 11, 12, 13]]]


def test_seconds_round_to_the_nearest_time_point():
    assert [to_points(seconds, 0.72) for seconds in (0.3, 0.36, 2.16, 2.52)] == [0, 1, 3, 4]


@pytest.mark.parametrize("seed", range(5))
def test_components_fill_the_count_within_systems(seed):
    rng = np.random.default_rng(seed)
    positions, system = rng.normal(size=(300, 3)), np.r_[0, rng.integers(1, 6, 299)]
    component = components(positions, system, 56)
    assert set(component) == set(range(56))
    assert (np.diff(system[np.argsort(component)]) >= 0).all()
    assert np.bincount(component).max() <= 7


def test_unlabelled_units_form_further_systems_by_position():
    positions = np.c_[np.arange(12.0), np.zeros((12, 2))]
    systems = complete_systems(
        pd.DataFrame(positions, columns=list("xyz")), pd.Series(["a"] * 4 + [None] * 8, dtype="str")
    )
    assert systems.tolist() == ["a"] * 4 + ["cluster-1"] * 4 + ["cluster-2"] * 4


def test_positions_are_distances_to_anchors_of_the_units_own_system():
    positions = np.c_[[0.0, 1, 4, 50, 53], np.zeros((5, 2))]
    distances = anchor_distances(positions, np.array([0, 0, 0, 1, 1]), 2) * positions[:, 0].std()
    np.testing.assert_allclose(distances, [[4, 0], [3, 1], [0, 4], [0, 3], [3, 0]])
