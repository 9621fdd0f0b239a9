"""FST-Mamba against a literal version, which forms the whole components × components × time tensor."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from brainscale.config.model import FSTMambaConfig
from brainscale.models.anatomy import ConnectivityMeans, dynamic_connectivity
from brainscale.models.fst_mamba import FSTMamba, connectivity_orders
from brainscale.models.rope import rope, sym_rope
from tests.support.models import UNITS, anatomy, batch, randomised, sample

CONFIG = FSTMambaConfig(depths=(2, 3, 2), widths=(4, 8, 8), steps=(4, 2, 1), state=3)


def eq13(x, y, channels):
    blocks = []
    for group, position in itertools.product(range(channels // 4), (x, y)):
        angle = position * 10_000 ** (-group / (channels // 4))
        blocks.append([[math.sin(angle), math.cos(angle)], [math.cos(angle), -math.sin(angle)]])
    return torch.block_diag(*torch.tensor(blocks, dtype=torch.float64))


def eq9(t, channels):
    angles = [t * 10_000 ** (-pair / (channels // 2)) for pair in range(channels // 2)]
    blocks = [[[math.cos(a), -math.sin(a)], [math.sin(a), math.cos(a)]] for a in angles]
    return torch.block_diag(*torch.tensor(blocks, dtype=torch.float64))


def scans(mamba, tokens, orders):
    """tokens: by key. orders: for each of the block's scans, its sequences of keys."""
    total = dict.fromkeys(tokens, 0)
    for scan, sequences in zip(mamba.scans, orders, strict=True):
        for keys in filter(None, sequences):
            outputs = scan(mamba.in_proj(mamba.norm(torch.stack([tokens[key] for key in keys])))[None])[0]
            total |= {key: total[key] + output for key, output in zip(keys, outputs, strict=True)}
    return {key: tokens[key] + mamba.out_proj(total[key]) for key in tokens}


def literal_stage(stage, z, size):
    """z: frames × channels for each cell that exists."""
    frames, channels = next(iter(z.values())).shape
    times = list(range(frames))
    for index, block in enumerate(stage.blocks):
        h_c = {cell: values.mean(0) for cell, values in z.items()}
        h_t = dict(enumerate(torch.stack(list(z.values())).mean(0)))
        if index == 0:
            h_c = {cell: eq13(*cell, channels) @ value for cell, value in h_c.items()}
            h_t = {t: eq9(t, channels) @ value for t, value in h_t.items()}
        step, roll = (stage.step, stage.step) if index % 2 else (1, 0)
        rows = [[((i - roll) % size, (j - roll) % size) for j in range(size)] for i in range(size)]
        rows = [[cell for cell in row if cell in z] for row in rows]
        groups = [[cell for row in rows[group::step] for cell in row] for group in range(step)]
        y_c = scans(block.connectivity, h_c, [groups, [group[::-1] for group in groups], rows])
        y_t = scans(block.temporal, h_t, [[times], [times[::-1]]])
        if index == len(stage.blocks) - 1:
            y_c = {cell: eq13(*cell, channels).inverse() @ value for cell, value in y_c.items()}
            y_t = {t: eq9(t, channels).inverse() @ value for t, value in y_t.items()}
        z = {cell: value * torch.stack(list(y_t.values())).sigmoid() for cell, value in y_c.items()}
    return z


def literal(fst, dfnc, present, extra):
    size = math.ceil(len(present) / fst.multiple) * fst.multiple
    cells = itertools.product(np.flatnonzero(present).tolist(), repeat=2)
    z = {(i, j): fst.embed(dfnc[:, i, j, None]) + fst.embed_extra(extra[i] + extra[j]) for i, j in cells}
    for index, stage in enumerate(fst.stages):
        if index:
            size, zero = size // 2, torch.zeros_like(next(iter(z.values())))
            corners = [(0, 0), (0, size), (size, 0), (size, size)]
            z = {
                (i, j): torch.cat([z.get((i + a, j + b), zero) for a, b in corners], 1)
                @ fst.merges[index - 1].weight.T
                for i, j in {(i % size, j % size) for i, j in z}
            }
        z = literal_stage(stage, z, size)
    return fst.norm(torch.stack(list(z.values())).mean((0, 1)))


@pytest.mark.parametrize(
    ("size", "missing", "frames"), [(8, [], 5), (7, [], 5), (5, [1], 3), (10, [0, 9], 1)]
)
def test_the_whole_model_equals_the_literal_one(size, missing, frames):
    fst = randomised(FSTMamba(CONFIG, 3))
    dfnc, extra = torch.randn(1, 5, size, size).double(), torch.randn(1, size, 3).double()
    present = torch.tensor([[i not in missing for i in range(size)]])
    ours = fst(ConnectivityMeans.of_dfnc(dfnc, torch.arange(5)[None] < frames, present), extra)[0]
    expected = literal(fst, dfnc[0, :frames], present[0], extra[0])
    assert_close(ours, expected)
    upstream = torch.randn_like(ours)
    gradients = (torch.autograd.grad(out, list(fst.parameters()), upstream) for out in (ours, expected))
    assert_close(*gradients)


def test_figure_1_cva_groups_alternate_rows_and_cvr_rolls_them():
    cells = torch.ones(1, 4, 4, dtype=torch.bool)
    forward, backward, by_component = (order[0].tolist() for order in connectivity_orders(cells, 2, CONFIG))
    assert forward == [[10, 11, 8, 9, 2, 3, 0, 1], [14, 15, 12, 13, 6, 7, 4, 5]]
    assert backward == [group[::-1] for group in forward]
    assert by_component == [[10, 11, 8, 9], [14, 15, 12, 13], [2, 3, 0, 1], [6, 7, 4, 5]]
    assert connectivity_orders(cells, None, CONFIG)[0][0].tolist() == [list(range(16))]


def test_unrope_undoes_both_codes():
    cells, frames, positions = torch.randn(2, 5, 5, 8), torch.randn(2, 6, 8), torch.arange(6)[None]
    assert not torch.allclose(sym_rope(cells), cells)
    assert_close(sym_rope(sym_rope(cells)), cells)
    assert_close(rope(rope(frames, positions), positions, inverse=True), frames)


def test_dfnc_is_pearson_in_a_sliding_window():
    layout, samples = anatomy(), [sample(0, 9, windows=2), sample(1, 7, windows=2, missing=[3])]
    dfnc, in_time, present = dynamic_connectivity(batch(samples), layout, 4)
    by_component = layout.component.argsort()
    for window, start in itertools.product(range(2), range(6)):
        expected = np.corrcoef(samples[0].signal[window, by_component, start : start + 4])
        np.testing.assert_allclose(dfnc[0, 6 * window + start], expected, atol=1e-6)
    assert in_time.tolist() == [[True] * 12, ([True] * 4 + [False] * 2) * 2]
    assert present[1].tolist() == [unit != 3 for unit in by_component] and present.shape[1] == UNITS


def test_a_sample_shorter_than_the_window_has_one_frame():
    layout, short = anatomy(), sample(0, 3)
    for samples in ([short], [short, sample(1, 9)]):
        dfnc, in_time, _ = dynamic_connectivity(batch(samples), layout, 5)
        np.testing.assert_allclose(
            dfnc[0, 0], np.corrcoef(short.signal[0, layout.component.argsort()]), atol=1e-6
        )
        assert in_time[0].sum() == 1


def test_the_means_of_dfnc_need_no_dfnc():
    samples = [sample(0, 9, windows=2), sample(1, 7, windows=2, missing=[3]), sample(2, 3, windows=2)]
    given = batch(samples), anatomy(), 4
    assert_close(ConnectivityMeans.of(*given), ConnectivityMeans.of_dfnc(*dynamic_connectivity(*given)))


def test_the_encoders_channels_start_at_zero():
    fst, dfnc = FSTMamba(CONFIG, 3), torch.randn(1, 4, 8, 8)
    masks = torch.ones(1, 4, dtype=torch.bool), torch.ones(1, 8, dtype=torch.bool)
    means = ConnectivityMeans.of_dfnc(dfnc, *masks)
    assert torch.equal(fst(means, torch.randn(1, 8, 3)), fst(means))


def test_the_defaults_are_the_papers():
    fst = FSTMamba(FSTMambaConfig())
    sizes = [(len(s.blocks), s.blocks[0].temporal.out_proj.in_features, s.step) for s in fst.stages]
    assert sizes == [(2, 24, 4), (2, 48, 4), (6, 96, 2), (2, 192, 1)] and fst.multiple == 8
