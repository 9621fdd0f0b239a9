import runpy
import sys

import pytest
import torch

from brainscale.kernels import check
from tests.kernels import mamba_ssm_stand_in as stand_in


@pytest.fixture
def backend(monkeypatch):
    """The globals of a private copy of the back end, on the stand-in, with the arguments of its calls."""
    for name, module in stand_in.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    names = runpy.run_module("brainscale.kernels.mamba_ssm")["block"].__globals__

    def recorded(*arguments, **options):
        names["calls"].append(arguments)
        return stand_in.selective_scan_fn(*arguments, **options)

    names.update(calls=[], selective_scan_fn=recorded)
    return names


@pytest.mark.parametrize(
    ("length", "values", "channels", "calls"),
    [(9, 2**31, 99, 1), (9, 130, 99, 3), (9, 40, 99, 10), (9, 2**31, 3, 3), (1, 90, 99, 3)],
)
def test_pieces_stay_within_the_limits_and_add_up(backend, length, values, channels, calls):
    backend.update(_MAX_VALUES=values, _MAX_CHANNELS=channels)
    assert max(check.errors(backend["block"], *check.example(5, length, 4, 7, 3), "cpu").values()) < 1e-5
    assert len(backend["calls"]) == calls
    for u, _, A, B, *_ in backend["calls"]:
        saved_states = len(u) * A.numel() * 2
        assert max(u.numel(), B.numel(), saved_states) <= values and u.shape[1] <= channels


def test_the_step_size_stays_fp32_under_autocast(backend):
    with torch.autocast("cpu", torch.bfloat16):
        assert backend["block"](*check.example(2, 5, 4, 8)).dtype == torch.bfloat16
    assert backend["calls"][0][1].dtype == torch.float32


def test_a_sequence_that_cannot_be_split_is_refused(backend):
    backend.update(_MAX_VALUES=100)
    with pytest.raises(ValueError, match="16 states over 9 steps"):
        backend["block"](*check.example(1, 9, 4, 8))
