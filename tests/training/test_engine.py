"""The engine on models that work in blocks."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
from torch import nn

from brainscale.config.compute import Compute
from brainscale.config.job import Stage
from brainscale.config.model import read_model
from brainscale.launch.direct_launcher import DirectLauncher
from brainscale.models.architecture import Architecture, Shape
from brainscale.models.building import build_model
from brainscale.models.encoder import sized
from brainscale.training.loader import Layout
from tests.models.test_blocks import use_blocks
from tests.models.test_brainmamba import model, timed, use_parts
from tests.support.cohorts import small_job
from tests.support.commands import assert_same_run, history, run
from tests.support.models import sample, unit_set


def engine_of(net, **options):
    compute = Compute(device="cpu", threads=1, persistence_threshold=0, **options)
    ranks = DirectLauncher(compute).ranks
    from brainscale.training.engine import Engine  # after the ranks, which tell DeepSpeed its device

    return closing(Engine(net, Stage(batch_size=2), compute, Layout(2, 1), ranks))


@pytest.mark.parametrize("kind", ["pretrained", "unit-anomaly"])
def test_zero3_gives_blocks_of_units_their_weights_in_both_passes(kind, monkeypatch):
    given = timed([sample(0, 20, missing=[3]), sample(1, 17)], [2.0, 0.8], (0, 1))
    given = replace(given, signal=given.signal.float())

    def norms(stage):
        net, found = model(kind).float().train(), []
        with engine_of(net, zero_stage=stage) as engine:
            for _ in range(3):  # ZeRO-3 prefetches from the second on
                values = engine.run(net.losses, given)["loss"] if kind == "pretrained" else engine(given)
                engine.backward(values.square().mean())
                found.append(engine.gradient_norm())
        return found

    whole = norms(0)
    use_blocks(monkeypatch, 6)
    assert norms(3) == pytest.approx(whole, rel=1e-3)


class _Often(nn.Linear):
    def forward(self, blocks):
        return torch.cat([nn.Linear.forward(self, block) for block in blocks])


def test_under_bf16_the_gradients_of_a_weights_many_uses_are_summed_in_float32():
    with engine_of(_Often(1, 1, bias=False), zero_stage=0, precision="bf16") as engine:
        outputs = engine(torch.ones(920, 1, 1))
        engine.backward(outputs.float().sum())
        assert outputs.dtype == torch.bfloat16
        assert engine.gradient_norm() == 920  # in bf16, the sum would stop at 256


@pytest.mark.parametrize("offload", [False, True])
def test_zero3_in_many_sub_groups_trains_and_resumes_as_in_one(
    small_store, reference, tmp_path, monkeypatch, offload
):
    monkeypatch.setattr("brainscale.training.engine._BUCKET_VALUES", (2**9, 2**9))
    job = small_job(small_store.url, tmp_path, compute={"zero_stage": 3, "offload": offload})
    run(job, "pretrain", 3)
    run(job, "pretrain")
    assert_same_run(tmp_path, reference, ["pretrain"], 1e-4)


def test_steps_on_a_part_of_the_units_resume_under_zero3_in_other_micro_batches(
    small_store, reference, tmp_path, monkeypatch
):
    use_parts(monkeypatch)
    run(small_job(small_store.url, tmp_path / "once"), "pretrain")
    run(small_job(small_store.url, tmp_path / "twice", compute={"micro_batch_size": 4}), "pretrain", 3)
    run(small_job(small_store.url, tmp_path / "twice", compute={"zero_stage": 3}), "pretrain")
    assert_same_run(tmp_path / "twice", tmp_path / "once", ["pretrain"], 1e-4)
    assert history(tmp_path / "once", "pretrain")[0]["loss"] != history(reference, "pretrain")[0]["loss"]


def test_zero3_leaves_torchs_linear_layer_as_it_was():
    with engine_of(nn.Linear(3, 2), zero_stage=3) as engine:
        engine.backward(engine(torch.ones(2, 3)).sum())
    assert nn.functional.linear is torch._C._nn.linear


@pytest.fixture(scope="module")
def sizes_of_presets():
    """The parameters of each preset. Other units add a few, which may make a share of them odd."""
    shape, sizes = Shape(1, 9, 20, repetition_time=2.0), []
    for preset in ("tiny", "small", "medium", "base", "large", "huge", "paper"):
        objective = "contrastive" if preset == "paper" else "masked"
        config = sized(read_model({"preset": preset}), shape)
        with torch.device("meta"):
            net = build_model(Architecture("pretrained", shape, config, objective=objective), [unit_set()])
        sizes.append(sum(parameter.numel() for parameter in net.parameters()))
    return [*sizes, sizes[-2] + 32]


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_deepspeed_takes_the_options_of_every_preset(sizes_of_presets, stage, monkeypatch):
    """A small layer stands in for each model, under the options that the model's size gives."""
    from brainscale.training import engine as module

    options = module._zero_options
    for size in sizes_of_presets:
        monkeypatch.setattr(
            module, "_zero_options", lambda compute, _, device, size=size: options(compute, size, device)
        )
        with engine_of(nn.Linear(3, 2), zero_stage=stage) as engine:
            engine.backward(engine(torch.ones(2, 3)).sum())
            assert engine.gradient_norm() > 0
