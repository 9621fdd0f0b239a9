"""A whole brain goes through the default model in blocks of units, with the results that it has whole."""

import pytest
import torch
from torch.testing import assert_close

from brainscale.models import blocks
from brainscale.models import sources as ridge
from tests.models.test_brainmamba import model, timed
from tests.support.models import UNITS, sample, unit_set


def use_blocks(monkeypatch, units):
    monkeypatch.setattr(blocks, "WHOLE_UNITS", 0)
    monkeypatch.setattr(blocks, "WHOLE_VALUES", 0)
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 128 * units)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)


def results(net, given, function):
    """The value, the gradients of the signal and of every weight, and the values kept for them."""
    saved, inputs = [], [given.signal.requires_grad_(), *(p for p in net.parameters() if p.requires_grad)]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        value = function(given)
    gradients = torch.autograd.grad(value.square().sum(), inputs, allow_unused=True)
    kept = {each.untyped_storage().data_ptr(): each.numel() for each in saved if UNITS in each.shape}
    return (value, gradients), sum(kept.values())


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("pretrained", {}),
        ("pretrained", {"views": "network"}),
        ("pretrained", {"views": "series"}),
        ("brainmamba", {}),
        ("unit-anomaly", {}),
    ],
)
def test_blocks_change_no_output_or_gradient_and_keep_less(kind, changes, monkeypatch):
    net = model(kind, **changes).train()
    given = timed([sample(0, 20, missing=[3]), sample(1, 17)], [2.0, 0.8], (0, 1))
    function = (lambda batch: net.losses(batch)["loss"]) if kind == "pretrained" else net
    whole, kept = results(net, given, function)
    use_blocks(monkeypatch, 4)
    in_blocks, fewer = results(net, given, function)
    assert_close(in_blocks, whole)
    assert fewer < 0.6 * kept


def test_units_that_share_a_mask_give_the_sources_without_a_pass_over_them(monkeypatch):
    net, given = model(sources=2), timed([sample(0, 70, missing=[3]), sample(1, 67)], [2.0, 2.0])
    moments, units = torch.arange(70), torch.arange(UNITS)[:, None]
    hidden = ((units % 3 == 0) & (moments < 9)) | ((units % 2 == 0) & (moments == 66))

    def sources(batch):
        series = net.encoder.series(batch, hidden)
        return ridge.estimate_sources(
            series.values, series.visible, net.encoder.places(series.units), refine=True
        )

    whole, _ = results(net, given, sources)
    use_blocks(monkeypatch, 4)
    monkeypatch.delattr(ridge, "_projected_error")
    assert_close(results(net, given, sources)[0], whole)


def test_the_blocks_gradients_are_summed_in_float32(monkeypatch):
    use_blocks(monkeypatch, 1)
    weight = torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        total = blocks.summed_over_units(lambda rows, each: (rows @ each).sum(), [torch.ones(512, 1)], weight)
    total.backward()
    assert total == 512 and weight.grad == 512  # in bf16, 256 + 1 is 256


def test_the_units_weights_are_computed_once_in_a_pass_and_anew_after_it():
    places, other, units = model().encoder.places, model().encoder.places, unit_set()
    with blocks.fixed_weights():
        first = places(units)
        assert places(units) is first and other(units) is not first and not first.loadings.requires_grad
    places.offsets.data[3] += 1
    with blocks.fixed_weights():
        assert (places(units).loadings != first.loadings).any(1).nonzero().tolist() == [[3]]
    assert places(units).loadings.requires_grad
