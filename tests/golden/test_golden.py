"""A change that is not meant to alter what a model learns leaves these numbers as they are."""

import json

import numpy as np
import pytest

from tests.golden.jobs import JOBS, VALUES, values_of


@pytest.mark.parametrize("name", JOBS)
def test_losses_and_predictions_are_the_recorded_ones(name, tmp_path):
    expected, found = json.loads(VALUES.read_text())[name], values_of(name, tmp_path)
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(found[key], values, rtol=2e-3, err_msg=key)
