"""What must not change a sample's outputs."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from brainscale.models.contrastive import Views
from tests.support.models import batch, model, outputs_of, sample

pytestmark = [
    pytest.mark.parametrize("kind", ["pretrained", "brainmamba", "fst-mamba", "unit-anomaly"]),
    pytest.mark.parametrize(
        ("preset", "windows", "rate"), [("small", 1, None), ("small", 3, 8), ("paper", 2, None)]
    ),
]


def row(outputs, index):
    return [part[index] for part in outputs] if isinstance(outputs, Views) else outputs[index]


@pytest.mark.parametrize("training", [False, True])
def test_padding_and_company_change_no_output(kind, preset, windows, rate, training):
    net, short = model(kind, preset, windows, rate), sample(0, 10, windows, missing=[6])
    net.train(training)
    alone = outputs_of(net, batch([short], (7,)))
    padded = batch([sample(1, 19, windows), short], (3, 7))
    padded.signal[1, ..., 10:] = torch.nan
    assert_close(row(outputs_of(net, padded), 1), row(alone, 0))


def test_a_missing_unit_has_no_effect(kind, preset, windows, rate):
    net, given = model(kind, preset, windows, rate), batch([sample(0, 12, windows, missing=[2])])
    expected = row(outputs_of(net, given), 0)
    given.signal[:, :, 2] = torch.nan
    given.neighbours[:, :, 2] = torch.tensor([0, 1, 3])
    to_it = torch.full_like(given.neighbours[..., :1], 2)
    with torch.no_grad():
        net.encoder.frontend.anatomy.position_code[2] += 5
        net.encoder.bt.mixer.down.weight[:, 2] += 5
    assert_close(
        row(outputs_of(net, replace(given, neighbours=torch.cat([given.neighbours, to_it], -1))), 0), expected
    )


def test_every_parameter_gets_a_finite_gradient(kind, preset, windows, rate):
    """ZeRO stages treat an unused parameter differently."""
    net = model(kind, preset, windows, rate)
    given = batch([sample(0, 12, windows, missing=[2]), sample(1, 9, windows)], (0, 1))
    given.signal[1] = 0
    outputs = outputs_of(net.train(), given)
    sum(part.double().square().sum() for part in outputs).backward()
    for name, parameter in net.named_parameters():
        assert parameter.grad.isfinite().all() and parameter.grad.any(), name
