from tests.gpu.bare import run_bare


def test_the_gpu_tests_are_collected_and_run_without_ray_or_zarr():
    # Zarr has a pytest plugin.
    arguments = ["tests/gpu", "-k", "fp32_state", "--disable-plugin-autoload"]
    assert " 1 passed" in run_bare(f"import pytest; sys.exit(pytest.main({arguments}))")
