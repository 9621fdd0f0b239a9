import pytest
import torch
from mambapy.mamba import MambaBlock, MambaConfig

from brainscale import Mamba, kernels
from brainscale.errors import UserError
from brainscale.kernels import cpu, reference


def outputs_and_gradients(block, x, upstream):
    x = x.clone().requires_grad_()
    block.zero_grad()
    out = block(x)
    out.backward(upstream)
    return {"output": out.detach(), "input": x.grad} | {name: p.grad for name, p in block.named_parameters()}


def assert_relative(ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    for name in theirs:
        assert (ours[name] - theirs[name]).abs().max() <= tolerance * theirs[name].abs().max(), name


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("batch", "length", "width", "state", "conv", "expand"),
    [
        (3, 32, 32, 16, 4, 2),
        (2, 1, 5, 16, 4, 2),
        (1, 2, 1, 1, 1, 1),
        (2, 17, 7, 3, 2, 1),
        (5, 33, 19, 5, 7, 3),
        (1, 601, 24, 16, 4, 2),
    ],
)
def test_block_agrees_with_mambapy(monkeypatch, backend, batch, length, width, state, conv, expand):
    monkeypatch.setenv("BRAINSCALE_SCAN", backend)
    torch.manual_seed(0)
    ours = Mamba(width, state, conv, expand)
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    theirs = MambaBlock(MambaConfig(width, 1, d_state=state, d_conv=conv, expand_factor=expand))
    theirs.load_state_dict(ours.state_dict())
    x, upstream = torch.randn(2, batch, length, width)
    assert_relative(
        outputs_and_gradients(ours, x, upstream), outputs_and_gradients(theirs, x, upstream), 1e-4
    )


@pytest.mark.parametrize("shape", [(1, 2100, 32), (2, 1100, 32), (70, 33, 32)])
def test_threads_split_the_work_and_repeat_exactly(threads, shape):
    torch.manual_seed(0)
    block, (x, upstream) = Mamba(shape[2]), torch.randn(2, *shape)
    threads(1)
    alone = outputs_and_gradients(block, x, upstream)
    threads(4)
    assert len(cpu._tiles(torch.empty(*shape[:2], 64))) == 4
    first, second = (outputs_and_gradients(block, x, upstream) for _ in range(2))
    assert_relative(first, alone, 1e-4)
    assert_relative(first, second, 0)


def scan_inputs(length, dt):
    torch.manual_seed(0)
    x, z = torch.randn(2, 1, length, 8)
    B, C = torch.randn(2, 1, length, 4)
    return [x, torch.as_tensor(dt).expand(1, length, 8), -torch.rand(8, 4) - 0.1, B, C, torch.ones(8), z]


@pytest.mark.parametrize("dt", [-200.0, -9.0, 0.0, 30.0, 5000.0])
def test_very_slow_and_very_fast_decays_match_float64(dt):
    inputs = scan_inputs(3000, dt)
    inputs[5] = torch.full((8,), 1e-3)  # so that the skip does not hide the state
    exact = reference.selective_scan(*(tensor.double() for tensor in inputs))
    assert_relative({"y": cpu.selective_scan(*inputs)}, {"y": exact}, 1e-4)


@pytest.mark.parametrize("position", range(7))
def test_nan_in_any_input_reaches_the_output(position):
    inputs = [tensor.clone() for tensor in scan_inputs(5, 0.0)]
    inputs[position].view(-1)[0] = torch.nan
    assert cpu.selective_scan(*inputs).isnan().any()


def test_later_inputs_do_not_change_earlier_outputs():
    block, x = Mamba(12), torch.randn(2, 40, 12)
    changed = torch.cat([x[:, :23], torch.randn(2, 17, 12)], 1)
    assert torch.equal(block(x)[:, :23], block(changed)[:, :23])


def test_step_sizes_start_in_mambas_range():
    steps = torch.nn.functional.softplus(Mamba(64).dt_proj.bias)
    assert 0.00099 < steps.min() < 0.003 and 0.03 < steps.max() < 0.101


def test_bf16_autocast_leaves_decay_and_step_in_fp32(monkeypatch):
    seen, scan = [], cpu.selective_scan
    monkeypatch.setattr(cpu, "selective_scan", lambda *inputs: seen.extend(inputs) or scan(*inputs))
    block, x = Mamba(16), torch.randn(2, 50, 16)
    with torch.autocast("cpu", torch.bfloat16):
        narrow = block(x)
    assert (seen[1].dtype, seen[2].dtype, seen[3].dtype) == (torch.float32, torch.float32, torch.bfloat16)
    assert_relative({"y": narrow.float()}, {"y": block(x)}, 0.03)


def test_the_fused_scan_is_the_default_and_an_unknown_one_is_refused(monkeypatch):
    monkeypatch.delenv("BRAINSCALE_SCAN", raising=False)
    assert kernels.backend(torch.device("cpu")) is cpu
    monkeypatch.setenv("BRAINSCALE_SCAN", "quick")
    with pytest.raises(UserError, match="cpu or reference"):
        Mamba(4)(torch.zeros(1, 1, 4))
