import random
import threading

import pytest
import torch
from mambapy.mamba import MambaBlock, MambaConfig

from brainscale import Mamba
from brainscale.kernels import check, cpu, reference
from brainscale.kernels.reference import Weights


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


@pytest.mark.parametrize("seed", range(16))
def test_any_size_on_any_number_of_threads_agrees_and_repeats(monkeypatch, threads, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(cpu.threads, "TILE", draw.choice([3, 8, 64]))
    monkeypatch.setattr(cpu.threads, "_MIN_TILES", 1)
    batch, length = draw.choice([(1, 150), (2, 67), (3, 130), (41, 3), (9, 1), (5, 8)])
    x, weights = check.example(batch, length, *(draw.randint(1, most) for most in (20, 26, 18, 6, 10)))
    if seed % 2:
        x, weights = x @ weights.in_proj.T, weights._replace(in_proj=None, out_proj=None)
    if seed % 3 == 0:
        weights = weights._replace(x_proj=None, x_bias=weights.x_proj[:, 0])
    threads(draw.randint(1, 7))
    first, second = (check.results(cpu.block, x, weights, "cpu") for _ in range(2))
    assert_relative(first, second, 0)
    threads(1)
    assert_relative(first, check.results(reference.block, x, weights, "cpu", torch.float64), 1e-4)


@pytest.mark.parametrize("openmp", [cpu.threads._openmp, None], ids=["torch's threads", "a pool"])
def test_jobs_run_at_once_and_their_failures_are_raised(monkeypatch, threads, openmp):
    monkeypatch.setattr(cpu.threads, "_openmp", openmp)
    threads(3)
    meeting = threading.Barrier(3, timeout=60)
    assert sorted(cpu.threads.side_by_side(lambda _: meeting.wait(), range(3))) == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        cpu.threads.side_by_side(lambda job: 1 / job, [2, 1, 0])


def test_projections_too_wide_to_fuse_agree():
    x, weights = check.example(2, 5, 136, 272, 2)
    assert weights.in_proj.numel() > cpu.MAX_FUSED_PROJECTION
    assert max(check.errors(cpu.block, x, weights, "cpu").values()) < 1e-4


@pytest.mark.parametrize(("batch", "length"), [(1, 6400), (3, 3200), (4, 1600), (3000, 5)])
def test_every_thread_gets_an_even_part(threads, batch, length):
    threads(4)
    plan = cpu.threads.Plan(batch, length, 4)
    sizes = [len(part) for part in plan.parts]
    assert len(sizes) == 4 and max(sizes) - min(sizes) <= 1
    assert [tile for part in plan.parts for tile in part] == list(plan.tiles)
    assert bool(plan.handovers(backward=False)) == (batch < 4)


@pytest.mark.parametrize(("shape", "limit"), [((200, 16, 32), 1.1), ((1, 3200, 32), 1.6)])
def test_little_but_the_input_is_saved(shape, limit):
    x, saved = torch.randn(shape), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.numel()), lambda _: None):
        Mamba(32)(x)
    assert x.numel() < sum(saved) < limit * x.numel() + 2048


@pytest.mark.parametrize("dt", [-200.0, -9.0, 0.0, 30.0, 5000.0])
def test_very_slow_and_very_fast_decays_match_float64(threads, dt):
    x, weights = check.example(1, 3000, 4, 8, 4)
    # The small skip does not hide the state.
    weights = weights._replace(dt_bias=torch.full((8,), dt), D=torch.full((8,), 1e-3))
    exact = reference.block(x.double(), Weights._make(w if w is None else w.double() for w in weights))
    threads(2)
    assert_relative({"y": cpu.block(x, weights)}, {"y": exact}, 1e-4)


@pytest.mark.parametrize("name", ["input", *(name for name in Weights._fields if name != "x_bias")])
def test_nan_in_any_input_reaches_the_output(name):
    x, weights = check.example(1, 5, 4, 8)
    getattr(weights, name, x).view(-1)[0] = torch.nan
    assert cpu.block(x, weights).isnan().any()


def test_a_sequence_is_untouched_by_nan_in_its_neighbours():
    x, weights = check.example(3, 5, 8, 8)
    spoilt = x.index_fill(0, torch.tensor([0, 2]), torch.nan)
    ours, clean = (check.results(cpu.block, each, weights, "cpu") for each in (spoilt, x))
    assert torch.equal(ours["output"][1], clean["output"][1])
    assert torch.equal(ours["input"][1], clean["input"][1])


def test_later_inputs_do_not_change_earlier_outputs():
    block, x = Mamba(12), torch.randn(2, 40, 12)
    changed = torch.cat([x[:, :23], torch.randn(2, 17, 12)], 1)
    assert torch.equal(block(x)[:, :23], block(changed)[:, :23])


def test_step_sizes_start_in_mambas_range():
    steps = torch.nn.functional.softplus(Mamba(64).dt_proj.bias)
    assert 0.00099 < steps.min() < 0.003 and 0.03 < steps.max() < 0.101


def test_bf16_autocast_leaves_decay_and_step_in_fp32():
    seen, (x, weights) = [], check.example(2, 50, 16, 32)

    def scan(*inputs):
        seen.extend(each.dtype for each in inputs)
        return reference.selective_scan(*inputs)

    with torch.autocast("cpu", torch.bfloat16):
        narrow, fused = reference.block(x, weights, scan=scan), cpu.block(x, weights)
    assert seen[1:4] == [torch.float32, torch.float32, torch.bfloat16]
    assert torch.equal(fused, cpu.block(x, weights))
    assert_relative({"y": narrow.float()}, {"y": fused}, 0.05)


def test_a_wrong_shape_is_refused_and_an_empty_batch_is_not():
    block = Mamba(8)
    for shape in [(2, 3, 16), (3, 8), (2, 0, 8)]:
        with pytest.raises(ValueError, match="batch × length × 8"):
            block(torch.zeros(shape))
    assert block(torch.zeros(0, 3, 8)).shape == (0, 3, 8)
