"""Each of the paper's equations against a literal version, in loops."""

import itertools
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from brainscale.models import paper
from brainscale.models.contrastive import contrastive_losses
from brainscale.models.paper import (
    AcrossWindows,
    BNMamba,
    BTMamba,
    CrossVariateMLP,
    Graphs,
    MessagePassing,
    functional_order,
    standardised_across_units,
)
from brainscale.models.sequences import NormedMamba, Readout
from tests.support.models import UNITS, anatomy, batch, config, model, randomised, sample

PAPER = config("paper")


def across(given):
    return standardised_across_units(given.signal, given)


def tokens(*shape):
    return torch.randn(*shape, PAPER.width, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_eq5_selective_ssm():
    block, phi = randomised(NormedMamba(PAPER)), tokens(1, 6)
    m, normed = block.mamba, F.layer_norm(phi[0], [8], block.norm.weight, block.norm.bias)
    w_input, w_gate = m.in_proj.weight.chunk(2)
    w_delta, w_b, w_c = m.x_proj.weight.split([1, 3, 3])
    state, expected = torch.zeros(16, 3).double(), []
    for t in range(6):
        past = sum(
            m.conv1d.weight[:, 0, 3 - lag] * (w_input @ normed[t - lag]) for lag in range(min(t, 3) + 1)
        )
        x = F.silu(past + m.conv1d.bias)
        delta = F.softplus(m.dt_proj(w_delta @ x))
        state = torch.exp(delta[:, None] * -m.A_log.exp()) * state + torch.outer(delta * x, w_b @ x)
        expected.append(m.out_proj.weight @ ((state @ (w_c @ x) + m.D * x) * F.silu(w_gate @ normed[t])))
    assert_close(block(phi)[0], torch.stack(expected))


def test_eq6_message_passing():
    layer, psi = randomised(MessagePassing(PAPER)), tokens(2, UNITS)
    samples = [sample(0), sample(1, missing=[4])]
    expected = psi.clone()
    for b, u in itertools.product(range(2), range(UNITS)):
        around = [v for v in samples[b].neighbours[0, u] if v >= 0]
        for v in around:
            message = layer.local.weight @ torch.cat([psi[b, u], psi[b, v]])
            expected[b, u] += message
    assert_close(layer(psi, Graphs(batch(samples))), expected)


def test_functional_order_sorts_systems_by_boundary_edges_and_shuffles_only_in_training():
    layout, one = anatomy(), sample(3, missing=[2])
    system = layout.system.numpy()
    edges = [(u, v) for u in range(UNITS) for v in one.neighbours[0, u] if v >= 0]
    boundary = [sum((system[u] == s) != (system[v] == s) for u, v in edges) for s in range(3)]
    assert len(set(boundary)) > 1
    expected = sorted(range(UNITS), key=lambda u: (u == 2, boundary[system[u]], system[u], u))

    def order(seeds):
        given = batch([one], seeds)
        return functional_order(given, Graphs(given), layout, seeds is not None)[0].tolist()

    assert order(None) == expected
    assert order((5,)) == order((5,)) != order((6,))
    assert system[order((5,))].tolist() == system[expected].tolist()


def test_eq7_adds_messages_to_a_scan_along_the_order():
    encoder, phi, graphs = randomised(BNMamba(PAPER)), tokens(1, UNITS), Graphs(batch([sample(0)]))
    order = torch.tensor(np.random.default_rng(0).permutation(UNITS))
    expected = encoder.messages[0](phi, graphs).clone()
    for output, unit in zip(encoder.scans[0](phi[:, order])[0], order, strict=True):
        expected[0, unit] += output
    assert_close(encoder(phi, graphs, order[None]), expected)


def test_tokens_are_the_position_beside_the_mean_patch():
    tokenizer, given = model("pretrained", "paper").encoder.tokenizer, batch([sample(0)])
    mean_patch = sum(given.signal[0, 0, :, start : start + 4] for start in (0, 4, 8)) / 3
    expected = tokenizer.embed(torch.cat([anatomy().position_code, mean_patch], 1))
    assert_close(tokenizer(given.signal, given, anatomy())[0, 0], expected)


def test_eq8_cross_variate_mlp():
    mixer, given = randomised(CrossVariateMLP(UNITS, PAPER)), batch([sample(0)])
    columns = [mixer.up.weight @ F.gelu(mixer.down(F.layer_norm(x, [UNITS]))) for x in given.signal[0, 0].T]
    assert_close(mixer(across(given), given)[0, 0], torch.stack(columns, 1))


def test_each_units_series_is_scanned_alone():
    encoder, given = randomised(BTMamba(UNITS, 4, PAPER)), batch([sample(0)])
    for unit, series in enumerate(encoder.mixer(across(given), given)[0, 0]):
        embedded = encoder.variates.embed(series.view(1, 3, 4))
        assert_close(
            encoder(given.signal, across(given), given)[0, 0, unit],
            (embedded + encoder.variates.scans[0](embedded))[0, -1],
        )


def test_windows_are_scanned_per_unit():
    layer, encodings = randomised(AcrossWindows(PAPER, 3)), tokens(2, 3, UNITS)
    history = encodings[1, :, 7][None]
    assert_close(layer(encodings)[1, 7], layer.norm(history + layer.scan(history))[0, -1])


def test_readout_adds_the_last_output_of_each_direction():
    readout, encodings = randomised(Readout(PAPER, bidirectional=True, adds_mean=False)), tokens(1, 5)
    order, present = torch.tensor([[3, 0, 4, 1, 2]]), torch.tensor([[True, True, False, True, True]])
    expected = readout.forwards(encodings[:, [3, 0, 4, 1]]) + readout.backwards(encodings[:, [1, 4, 0, 3]])
    assert_close(readout(encodings, order, present), expected[:, -1])


def test_eq9_fuses_the_two_views():
    head, given = model("brainmamba", "paper"), batch([sample(0)])
    encoding = head.encoder(given)
    omega = head.fusion(encoding.units)
    assert_close(head(given), head.output(head.readout(omega, encoding.order, given.present)))


def test_eq10_contrastive_loss():
    units, summaries = tokens(3, 2, 4), tokens(5, 2).flip(0)
    chosen = torch.ones(3, 4, dtype=torch.bool)
    chosen[1, 3] = False
    real, own = torch.tensor([True, True, True, False, True]), torch.tensor([4, 0, 2])
    expected = torch.zeros(3).double()
    for b, view, u in itertools.product(range(3), range(2), range(4)):
        scores = torch.exp(F.cosine_similarity(units[b, view, u][None], summaries[:, 1 - view]) / 0.3)
        expected[b] -= chosen[b, u] * torch.log(scores[own[b]] / scores[real].sum()) / chosen[b].sum()
    assert_close(contrastive_losses(units, chosen, summaries, real, own, 0.3), expected)


def test_blocks_of_units_with_recomputation_change_no_output_or_gradient(monkeypatch):
    net, given = model("brainmamba", windows=2), batch([sample(0, 12, 2), sample(1, 9, 2, [3])])

    def results():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
            outputs = net(given)
        return (outputs, torch.autograd.grad(outputs.square().sum(), list(net.parameters()))), sum(saved)

    whole, kept = results()
    monkeypatch.setitem(paper.BLOCK_VALUES, "cpu", 300)
    monkeypatch.setitem(paper.KEPT_VALUES, "cpu", 0)
    in_blocks, fewer = results()
    assert_close(in_blocks, whole)
    assert fewer < 0.7 * kept


def test_empty_places_for_neighbours_add_nothing():
    given = batch([sample(0)])
    padded = replace(given, neighbours=torch.nn.functional.pad(given.neighbours, (0, 27), value=-1))
    identity = torch.eye(UNITS).double()[None]
    assert torch.equal(Graphs(padded).summed(identity), Graphs(given).summed(identity))
    assert torch.equal(Graphs(padded).summed(identity).sum(2), torch.full((1, UNITS), 3))
