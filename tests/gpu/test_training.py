"""The GPU benchmark at a small size, where Ray and Zarr cannot be imported. A CPU stands in if need be."""

import pytest

from tests.gpu.bare import run_bare

pytestmark = pytest.mark.gpu

_BENCHMARK = """
import torch
from benchmarks import gpu

gpu.ROUNDS = 1
if torch.cuda.is_available():
    assert gpu.report(torch.device("cuda", 0), gpu.CHECKED, [(500, 16, 3), (2, 300, 2)], 3000)
else:
    from tests.kernels.mamba_ssm_stand_in import selective_scan_fn

    gpu.selective_scan_fn, gpu.CHANNELS, gpu.TIME = selective_scan_fn, 4, 16
    assert gpu.report(torch.device("cpu"), [(2, 3, 4, 4)], [(2, 3, 3)], 40, ("cpu", "reference"))
"""


def test_the_benchmark_runs_and_resumes_are_bitwise_under_zero_in_bf16():
    table = run_bare(_BENCHMARK)
    assert "| Scan, " in table and "| Pretraining step " in table and "| Triton agrees " in table
    for layout in ("ZeRO-2", "ZeRO-3", "ZeRO-3, offloaded"):
        assert f" under {layout} | yes |" in table
