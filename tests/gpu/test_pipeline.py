"""Graphs and whole jobs on a GPU. The jobs need the full installation, and are skipped without it."""

import numpy as np
import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("rows", [1024, 5])
def test_a_gpu_finds_the_neighbours_that_the_cpu_finds(monkeypatch, rows):
    graphs = pytest.importorskip("brainscale.data.graphs")
    monkeypatch.setattr(graphs, "_DEVICE_BLOCK_VALUES", 150 * rows)
    signal = 10_000 + np.random.default_rng(0).standard_normal((150, 15)).astype(np.float32)
    np.testing.assert_array_equal(
        graphs.nearest_neighbours(signal, 5, "cuda"), graphs.nearest_neighbours(signal, 5)
    )


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (2, False), (3, False), (2, True), (3, True)])
def test_a_gpu_gives_the_losses_of_the_cpu(request, tmp_path, stage, offload):
    for package in ("ray", "zarr"):
        pytest.importorskip(package)
    from tests.support.cohorts import save_yaml, small_job
    from tests.support.commands import assert_same_run, command

    store, reference = map(request.getfixturevalue, ("small_store", "reference"))
    compute = {"launcher": "ray", "device": "cuda", "zero_stage": stage, "offload": offload}
    job = save_yaml(tmp_path / "job.yaml", small_job(store.url, tmp_path / "run", compute=compute))
    assert command("pretrain", job, "--max-steps", 3).returncode == command("run", job).returncode == 0
    assert_same_run(tmp_path / "run", reference, tolerance=1e-2)
