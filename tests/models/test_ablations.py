"""Each switch of the papers' ablation tables changes what it names."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from brainscale.config.model import FSTMambaConfig
from brainscale.models.anatomy import ConnectivityMeans
from brainscale.models.fst_mamba import ComponentMerging, FSTMamba, Masks, Stage, connectivity_orders
from brainscale.models.mamba import Mamba
from brainscale.models.rope import rope, sinusoids, sym_rope
from tests.support.cohorts import TINY_FST
from tests.support.models import UNITS, anatomy, batch, model, outputs_of, randomised, sample


def encode(given, **switches):
    return model("pretrained", "paper", **switches).train(given.seeds is not None).encoder(given)


@pytest.mark.parametrize(
    ("switch", "gone"),
    [
        ({"views": "network"}, {"encoder.bt", "encoder.bt_windows"}),
        ({"views": "series"}, {"encoder.tokenizer", "encoder.bn", "encoder.bn_windows"}),
        ({"messages": "none"}, {"encoder.bn.messages"}),
        ({"mixer": "none"}, {"encoder.bt.mixer"}),
        ({"readout": "unidirectional"}, {"readout.backwards"}),
    ],
)
@pytest.mark.parametrize("kind", ["pretrained", "brainmamba"])
def test_a_part_of_brainmamba_is_removed_and_the_rest_trains(kind, switch, gone):
    whole, ablated = model(kind, "paper"), model(kind, "paper", **switch)
    kept = [
        name
        for name, _ in whole.named_parameters()
        if not name.startswith(tuple(f"{each}." for each in gone))
    ]
    assert [name for name, _ in ablated.named_parameters()] == kept != list(dict(whole.named_parameters()))
    outputs = outputs_of(ablated.train(), batch([sample(0), sample(1)], (0, 1)))
    outputs.square().sum().backward()
    assert all(parameter.grad.any() for parameter in ablated.parameters())


def test_without_messages_and_functional_order_the_edges_do_not_matter():
    given = batch([sample(0)])
    rewired = replace(given, neighbours=batch([sample(5)]).neighbours)
    for switches, matter in [({"order": "random"}, True), ({"order": "random", "messages": "none"}, False)]:
        assert torch.equal(encode(given, **switches).units, encode(rewired, **switches).units) != matter


def test_a_random_order_breaks_up_the_systems():
    def changes_of_system(**switches):
        order = encode(batch([sample(0)], (3,)), **switches).order[0]
        assert sorted(order.tolist()) == list(range(UNITS))
        return int(anatomy().system[order].diff().count_nonzero())

    assert changes_of_system() == 2 < changes_of_system(order="random")


def test_without_the_cross_variate_mlp_a_units_series_encoding_is_its_own():
    given, other = batch([sample(0)]), batch([sample(0)])
    other.signal[:, :, 1:] = batch([sample(1)]).signal[:, :, 1:]
    for mixer, alone in [("replace", False), ("none", True)]:
        first, second = (encode(each, mixer=mixer).units[0, 0, 8:] for each in (given, other))
        assert torch.allclose(first, second) == alone


@pytest.mark.parametrize("selective", [True, False])
def test_without_selection_no_step_changes_what_is_kept_of_another(selective):
    blocks = [
        module
        for module in model("pretrained", "paper", selective=selective).modules()
        if isinstance(module, Mamba)
    ]
    assert len(blocks) == 4 and all((block.weights().x_proj is not None) == selective for block in blocks)
    block = blocks[0]
    with torch.no_grad():  # one tap, so that a step's input reaches later steps through the state alone
        block.conv1d.weight[..., :-1] = 0
    a, b, c, d, last = torch.randn(5, 8).double()

    def output(first, second):
        return block(torch.stack([first, second, last])[None])[0, -1]

    # Without selection, what each earlier step adds does not depend on the other.
    assert (
        torch.allclose(output(a, b) + output(c, d), output(a, d) + output(c, b), atol=1e-12, rtol=0)
        != selective
    )


def fst_config(**switches):
    return FSTMambaConfig(**TINY_FST | switches)


@pytest.mark.parametrize(
    ("branches", "gone"), [("connectivity", ".temporal."), ("temporal", ".connectivity.")]
)
def test_table_2_keeps_one_branch(branches, gone):
    names = [
        list(dict(FSTMamba(fst_config(branches=each)).named_parameters())) for each in ("both", branches)
    ]
    assert names[1] == [name for name in names[0] if gone not in name] != names[0]


def test_table_3_orders():
    def orders(**switches):
        cells = torch.ones(1, 4, 4, dtype=torch.bool)
        return [order[0].tolist() for order in connectivity_orders(cells, 2, fst_config(**switches))]

    assert orders(cva=False)[0] == [[10, 11, 8, 9, 14, 15, 12, 13, 2, 3, 0, 1, 6, 7, 4, 5]]
    assert orders(cvr=False)[0] == [[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]]
    assert orders(cva=False, cvr=False)[0] == [list(range(16))]
    assert orders(component_scan=False) == orders()[:2]


def test_table_3_merging_by_a_strided_convolution():
    merge, cells = ComponentMerging(4, 8, fst_config(merging="convolution")), torch.randn(1, 6, 6, 4)
    masks = Masks(torch.ones(1, 6, 6, dtype=torch.bool), torch.ones(1, 3, dtype=torch.bool))
    kernel = merge.weight.view(8, 2, 2, 4).permute(0, 3, 1, 2)
    expected = F.conv2d(cells.permute(0, 3, 1, 2), kernel, stride=2).permute(0, 2, 3, 1)
    assert_close(merge(cells, torch.ones(1, 3, 4), masks)[0], expected)


@pytest.mark.parametrize("switch", [{}, {"unrope": False}, {"positions": "none"}, {"positions": "absolute"}])
def test_table_5_position_codes(switch):
    """With blocks that add nothing, a stage returns its input with whatever code is left on it."""
    stage = Stage(1, 8, 2, fst_config(**switch))
    for mamba in (stage.blocks[0].connectivity, stage.blocks[0].temporal):
        torch.nn.init.zeros_(mamba.out_proj.weight)
    cells, frames, times = torch.randn(1, 4, 4, 8), torch.randn(1, 3, 8), torch.arange(3)[None]
    seen = []
    stage.blocks[0].register_forward_pre_hook(lambda _, arguments: seen.extend(arguments[:2]))
    out = stage(cells, frames, Masks(torch.ones(1, 4, 4, dtype=torch.bool), times >= 0))
    coded = {
        "symrope": [sym_rope(cells), rope(frames, times)],
        "none": [cells, frames],
        "absolute": [
            cells + sinusoids(torch.arange(16).view(4, 4), cells),
            frames + sinusoids(times, frames),
        ],
    }[switch.get("positions", "symrope")]
    assert_close(seen, coded)
    left = coded if switch else [cells, frames]
    assert_close(out, (left[0], left[1].sigmoid()))


@pytest.mark.parametrize(
    "switch",
    [
        {"branches": "connectivity"},
        {"branches": "temporal"},
        {"cva": False},
        {"cvr": False},
        {"component_scan": False},
        {"merging": "convolution"},
        {"steps": [4, 1]},
        {"positions": "none"},
        {"positions": "absolute"},
        {"unrope": False},
    ],
)
def test_each_switch_of_fst_mamba_changes_the_output_of_the_same_weights(switch):
    whole, ablated = randomised(FSTMamba(fst_config())), FSTMamba(fst_config(**switch)).double()
    assert not ablated.load_state_dict(whole.state_dict(), strict=False).missing_keys
    given = ConnectivityMeans.of_dfnc(
        torch.randn(1, 4, 8, 8).double(),
        torch.ones(1, 4, dtype=torch.bool),
        torch.ones(1, 8, dtype=torch.bool),
    )
    assert not torch.allclose(ablated(given), whole(given))
