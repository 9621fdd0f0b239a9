import numpy as np
import pytest

from brainscale.data.graphs import nearest_neighbours
from brainscale.data.store import Sample
from brainscale.evaluation.unit_anomaly import Corrupter, profile_detector, with_own_graphs


def networked(seed, units=40):
    rng = np.random.default_rng(seed)
    signal = rng.standard_normal((4, 80))[np.arange(units) % 4] + 0.5 * rng.standard_normal((units, 80))
    signal = (signal * np.linspace(1, 2, units)[:, None] + np.arange(units)[:, None]).astype(np.float32)
    signal[0] = 0
    return Sample("", signal[None], nearest_neighbours(signal, 5)[None], np.arange(units) > 0)


@pytest.mark.parametrize("kind", ["shuffle", "shift", "swap", "noise"])
def test_only_the_marked_units_change_and_the_graph_follows(kind):
    clean = networked(0)
    sample, marked = Corrupter(0.2, [kind])(clean, 1)
    sample = with_own_graphs(sample)
    assert ((sample.signal != clean.signal).any((0, 2)) == marked).all() and not marked[0]
    assert (sample.neighbours[0] == nearest_neighbours(sample.signal[0], 5)).all()
    assert (sample.neighbours != clean.neighbours).any()
    kept = [
        np.allclose(moment(sample.signal, 2), moment(clean.signal, 2), atol=1e-4)
        for moment in (np.mean, np.std)
    ]
    assert all(kept) == (kind != "noise")


@pytest.mark.parametrize("share", [0.01, 0.05])
def test_the_share_holds_on_average_for_few_units(share):
    clean = networked(0, 20)
    counts = [Corrupter(share, ["shift"])(clean, seed)[1].sum() for seed in range(1000)]
    assert np.mean(counts) == pytest.approx(19 * share, rel=0.15)


def test_the_simple_detector_finds_a_unit_that_has_left_its_network():
    detect = profile_detector(map(networked, range(30)), np.arange(40) % 4)
    sample, marked = Corrupter(0.1, ["shift"])(networked(99), 0)
    assert detect(sample)[marked].min() > detect(sample)[~marked & sample.present].max()
