"""The GPU back ends against the reference. Without a GPU, the Triton kernels run in Triton's interpreter."""

import pytest
import torch

from brainscale import kernels
from brainscale.kernels import check, reference, triton
from brainscale.kernels.triton import scan

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
needs_gpu = pytest.mark.skipif(DEVICE.type == "cpu", reason="needs a GPU")


def assert_agrees(block, x, weights, tolerance=1e-4):
    errors = check.errors(block, x, weights, DEVICE)
    assert all(error < tolerance for error in errors.values()), errors


@pytest.mark.parametrize(
    "sizes",  # batch, length, width, channels, states, taps, rank
    [
        (2, 1, 1, 1, 1, 1, 1),
        (3, 6, 8, 40, 16, 4, 2),
        (2, 3, 5, 19, 33, 7, 3),
        (2, 65, 5, 7, 3, 2, 1),
        pytest.param((3000, 3, 16, 32, 16, 4, 1), marks=needs_gpu),
        pytest.param((300, 64, 24, 48, 16, 4, 2), marks=needs_gpu),
        pytest.param((2, 4500, 32, 64, 16, 4, 2), marks=needs_gpu),
    ],
    ids=str,
)
def test_triton_agrees_in_outputs_and_all_gradients(sizes):
    assert_agrees(triton.block, *check.example(*sizes))


@pytest.mark.parametrize("shape", [(5, 5), (1, 150)])
def test_a_program_takes_many_chunks_and_a_chain_has_many_spans(monkeypatch, shape):
    monkeypatch.setattr(scan, "_PROGRAMS", 2)
    monkeypatch.setattr(scan, "_CHAIN_SPAN", 2)
    monkeypatch.setattr(scan, "_CHAIN_TILE", 16)
    x, weights = check.example(*shape, 4, 5, 2)
    assert_agrees(triton.block, x, weights._replace(dt_bias=weights.dt_bias - 2))


def test_a_time_invariant_scan_without_projections_takes_a_strided_input():
    x, weights = check.example(2, 5, 16, 8)
    weights = weights._replace(in_proj=None, out_proj=None, x_proj=None, x_bias=weights.x_proj[:, 0])
    assert_agrees(lambda x, weights: triton.block(x.mT.contiguous().mT, weights), x, weights)


@pytest.mark.parametrize("dt", [-200.0, -12.0, 30.0])
def test_very_small_and_very_large_steps_keep_their_precision(dt):
    x, weights = check.example(1, 8, 4, 8, 4)
    weights = weights._replace(dt_bias=torch.full((8,), dt), D=torch.full((8,), 1e-7))
    errors = check.errors(triton.block, x, weights, DEVICE)
    assert errors["output"] < 1e-4 and errors["input"] < 1e-4


def test_bf16_inputs_keep_an_fp32_state():
    # Each step adds a thousandth of the state, which bf16 would round away.
    length, ones = 64, torch.ones(1, 64, 1, dtype=torch.bfloat16, device=DEVICE)
    x, dt = (
        ones.index_fill(1, torch.tensor([0], device=DEVICE), 1000),
        torch.zeros(1, length, 1, device=DEVICE),
    )
    inputs = x, dt, dt.new_zeros(1, 1), ones, ones, dt.new_zeros(1), ones
    out = triton.selective_scan(*inputs)
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(out.float(), reference.selective_scan(*inputs), rtol=2**-7, atol=0)


def test_bf16_autocast_follows_fp32():
    def narrow(x, weights):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return triton.block(x, weights)

    assert_agrees(narrow, *check.example(3, 9, 16, 32), tolerance=0.1)


@needs_gpu
@pytest.mark.parametrize("shape", [(70_000, 16), (2, 235_000)])
def test_results_repeat_bitwise_at_full_size(shape):
    first, second = (check.results(triton.block, *check.example(*shape, 32, 64), DEVICE) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@needs_gpu
def test_offsets_pass_32_bits():
    if torch.cuda.mem_get_info()[0] < 60e9:
        pytest.skip("needs 60 GB of GPU memory")
    x, weights = check.example(1, 64, 256, 128)
    weights = reference.Weights._make(each if each is None else each.to(DEVICE) for each in weights)
    # The gate's rows are 256 values apart.
    x = x.to(DEVICE, torch.bfloat16).repeat(2**31 // x.numel() + 2, 1, 1).requires_grad_()
    with torch.autocast("cuda", torch.bfloat16):
        out = triton.block(x, weights._replace(in_proj=None, out_proj=None))
    out.backward(torch.ones_like(out))
    for result in (out, x.grad):
        assert (result[-1] - result[0]).abs().max() < 0.02 * result[0].abs().max()


@needs_gpu
def test_triton_is_the_default(monkeypatch):
    monkeypatch.delenv("BRAINSCALE_SCAN", raising=False)
    assert kernels.fault("triton", DEVICE) is None and kernels.backend_name(DEVICE) == "triton"


@needs_gpu
@pytest.mark.parametrize("sizes", [(70, 1, 8, 16), (3, 37, 5, 7, 3), (1, 2100, 16, 32)], ids=str)
def test_mamba_ssm_agrees(sizes):
    pytest.importorskip("mamba_ssm")
    from brainscale.kernels import mamba_ssm

    assert_agrees(mamba_ssm.block, *check.example(*sizes), tolerance=2e-3)  # cuDNN convolves in TF32
