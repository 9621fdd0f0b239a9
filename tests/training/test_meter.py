import json

import pytest
import torch

from brainscale import kernels
from brainscale.kernels import check
from brainscale.training.meter import Meter
from brainscale.training.ranks import Ranks
from brainscale.training.run_folder import read_metrics
from tests.support.cohorts import small_job
from tests.support.commands import assert_same_run, run


def counted(work, workers=1):
    meter = Meter(Ranks(0, workers, torch.device("cpu"), None, None), False, "", [])
    with meter.watching(1, 0):
        work()
    return meter.rates(0, 1.0)["flops_per_second"]


@pytest.mark.parametrize("bf16", [False, True])
def test_products_count_forward_and_backward_on_all_workers(bf16):
    left, right = torch.ones(2, 3, 5, requires_grad=True), torch.ones(2, 5, 7, requires_grad=True)

    def work():
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            torch.bmm(left, right).sum().backward()

    assert counted(work, 4) == 4 * 3 * 2 * (2 * 3 * 5 * 7)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_block_counts_the_same_whether_or_not_its_products_are_fused(monkeypatch, backend):
    monkeypatch.setenv("BRAINSCALE_SCAN", backend)
    x, weights = check.example(2, 5, width=12, channels=24, states=4, taps=4, rank=2)
    kernels.backend_name(x.device, 4)  # whose own check is not to be counted
    products = 3 * 12 * 24 + (2 + 2 * 4) * 24 + 2 * 24
    per_token = 2 * products + 2 * 4 * 24 + 7 * 4 * 24
    assert counted(lambda: check.results(kernels.block, x, weights, "cpu")) == 3 * 2 * 5 * per_token


def test_a_job_logs_its_rates_and_traces_the_chosen_steps_with_the_same_result(
    small_store, reference, tmp_path
):
    run(small_job(small_store.url, tmp_path, compute={"zero_stage": 0, "trace_steps": [3, 99]}), "pretrain")
    assert_same_run(tmp_path, reference, ["pretrain"])
    (trace,) = (tmp_path / "pretrain/traces").iterdir()
    names = {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}
    assert trace.name == "step-00000003-rank-0.json" and {"aten::mm", "aten::_fused_adamw_"} <= names
    lines = read_metrics(f"{tmp_path}/pretrain")
    assert len({round(line["flops_per_second"] * line["seconds"]) for line in lines}) == 1
    assert all(0 < line["utilisation"] < 1 and 0 < line["data_wait_share"] < 1 for line in lines)
