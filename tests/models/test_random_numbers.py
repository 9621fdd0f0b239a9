"""What a GPU computes from counters, here on the CPU, is what NumPy draws."""

import numpy as np
import pytest
import torch

from brainscale.models import inputs
from tests.support.models import batch, sample


@pytest.mark.parametrize("count", [1, 7, 1000, 2**17, 2**17 + 1, 300_001])
def test_counters_give_numpys_numbers_bitwise(count, monkeypatch):
    monkeypatch.setattr(inputs, "_STRETCHES_AT_ONCE", 4)
    seeds = [0, 5, 2**60 - 1]
    found = inputs.by_counter([np.random.PCG64(seed) for seed in seeds], count, torch.device("cpu"))
    drawn = [np.random.default_rng(seed).random(count, np.float32) for seed in seeds]
    np.testing.assert_array_equal(found, drawn, strict=True)


def test_a_samples_numbers_follow_from_its_seed_and_their_purpose():
    together, alone = batch([sample(0)] * 2, (3, 4)), batch([sample(1)], (4,))
    assert torch.equal(together.uniform("a", 2, 5)[1:], alone.uniform("a", 2, 5))
    assert not torch.equal(alone.uniform("a", 2, 5), alone.uniform("b", 2, 5))
    assert together.uniform("a").shape == (2,)
