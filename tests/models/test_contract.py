"""What holds for every encoder, built in or a user's, under every objective and head."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from brainscale.config.model import BrainMambaConfig, PaperConfig, validate_model
from brainscale.errors import UserError
from brainscale.models import encoder as encoders
from brainscale.models.building import build_model
from brainscale.models.mamba import SelectiveSSM
from tests.support.models import (
    ENCODERS,
    UNITS,
    average_of,
    batch,
    built,
    model,
    outputs_of,
    randomised,
    sample,
    unit_set,
)

every_encoder = pytest.mark.parametrize("encoder", ENCODERS)
every_kind = pytest.mark.parametrize("kind", ["pretrained", "brainmamba", "fst-mamba", "unit-anomaly"])
every_shape = pytest.mark.parametrize(("windows", "rate"), [(1, None), (3, 8)])


def test_the_contract_covers_every_built_in_encoder():
    assert encoders.ENCODERS.keys() < ENCODERS.keys()


@every_encoder
def test_an_encoding_has_the_declared_widths_and_is_zero_for_missing_units(encoder):
    net = model("pretrained", encoder).encoder
    units, brain, _ = net(batch([sample(0, missing=[2]), sample(1)]))
    assert units.shape == (2, UNITS, net.unit_width) and not units[0, 2].any() and units[1, 2].any()
    assert (0 if brain is None else brain.shape[1]) == net.brain_width


@every_encoder
@every_kind
@every_shape
@pytest.mark.parametrize("training", [False, True])
def test_padding_and_company_change_no_output(encoder, kind, windows, rate, training):
    net, short = model(kind, encoder, windows, rate).train(training), sample(0, 10, windows, missing=[6])
    seconds = 1 / (rate or 0.5)
    alone = outputs_of(net, batch([short], (7,), seconds))
    padded = batch([sample(1, 19, windows), short], (3, 7), seconds)
    padded.signal[1, ..., 10:] = torch.nan
    assert_close(outputs_of(net, padded)[1], alone[0])


@every_encoder
@every_kind
def test_a_missing_unit_has_no_effect(encoder, kind):
    net, given = model(kind, encoder, 2), batch([sample(0, 12, 2, missing=[2])], (0,))
    expected = outputs_of(net, given)
    given.signal[:, :, 2] = torch.nan
    given.neighbours[:, :, 2] = torch.tensor([0, 1, 3])
    to_it = torch.full_like(given.neighbours[..., :1], 2)
    assert_close(
        outputs_of(net, replace(given, neighbours=torch.cat([given.neighbours, to_it], -1))), expected
    )


_READS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
    "equal",
    "_linalg_check_errors",
}


class _Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        by_mask = (
            name.startswith("index")
            and isinstance(arguments[1], list)
            and any(each is not None and each.dtype == torch.bool for each in arguments[1])
        )
        if name in _READS or by_mask:
            self.waits.add(name)
        return operation(*arguments, **options or {})


@every_encoder
@every_kind
@every_shape
def test_a_step_reads_no_value_and_gives_every_weight_a_finite_gradient(encoder, kind, windows, rate):
    """A GPU would idle while the host waits for a value, and ZeRO's stages treat an unused weight
    differently."""
    net = model(kind, encoder, windows, rate).train()
    given = batch([sample(0, 20, windows, missing=[2]), sample(1, 9, windows)], (0, 1), 1 / (rate or 0.5))
    given.signal[1] = 0
    with _Watch() as watch:
        outputs_of(net, given).square().sum().backward()
        assert not watch.waits
        given.lengths[0].item(), given.lengths[given.lengths > 9]
    assert watch.waits == {"_local_scalar_dense", "index"}
    for name, weight in net.named_parameters():
        assert not weight.requires_grad or weight.grad.isfinite().all(), name


def test_the_spectral_peaks_of_a_trial_keep_the_contract():
    architecture = model("brainmamba", "sources", 2, 8).architecture
    trials = replace(architecture, shape=replace(architecture.shape, at_events=True))
    net, short = randomised(build_model(trials, [unit_set()])).network.train(), sample(0, 10, 2, missing=[6])
    padded = batch([sample(1, 45, 2), short], (3, 7), 1 / 8)
    padded.signal[0], padded.signal[1, ..., 10:] = 0, torch.nan
    with _Watch() as watch:
        outputs = net(padded)
        outputs.square().sum().backward()
    assert not watch.waits and all(each.grad.isfinite().all() for each in net.peaks.parameters())
    assert_close(outputs[1], net(batch([short], (7,), 1 / 8))[0])


@every_encoder
def test_an_encoder_takes_all_of_one_like_itself(encoder):
    old, given = model("pretrained", encoder).encoder, batch([sample(0)])
    old.fit(old.specs[0], average_of([sample(seed) for seed in range(4)]))
    new = type(old)(old.config, old.specs).double().eval()
    transfer = new.load_from(old, same_cleaning=True)
    assert transfer.fitted and set(transfer.loaded) == dict(new.named_parameters()).keys()
    assert_close(new(given).units, old(given).units)


@every_encoder
@pytest.mark.parametrize("kind", ["brainmamba", "fst-mamba"])
def test_a_network_answers_by_its_weights_and_the_other_members_by_none_of_them(encoder, kind):
    whole = built(kind, encoder, members=("network", "probe", "linear"))
    given, average = batch([sample(0), sample(1)]), average_of([sample(seed) for seed in range(6)])
    whole.probe.features.fit(whole.encoder, average)
    whole.linear.features.fit(average)
    before = [member.features(given) for member in (whole.probe, whole.linear)]
    assert not torch.allclose(*whole.network(given))
    with torch.no_grad():
        for weight in whole.network.parameters():
            weight.zero_()
    assert torch.equal(*whole.network(given))
    assert_close([member.features(given) for member in (whole.probe, whole.linear)], before)


@pytest.mark.parametrize("encoder", ["sources", "paper"])
@pytest.mark.parametrize("kind", ["brainmamba", "fst-mamba"])
def test_without_scans_a_network_has_its_size_and_all_its_other_weights(encoder, kind):
    architecture = model(kind, encoder).architecture
    scans, mlps = (build_model(replace(architecture, scans=each), [unit_set()]) for each in (True, False))
    assert not any(isinstance(each, SelectiveSSM) for each in mlps.modules())
    ours, theirs = (dict(each.named_parameters()) for each in (scans, mlps))
    assert sum(map(torch.numel, theirs.values())) == pytest.approx(
        sum(map(torch.numel, ours.values())), rel=0.02
    )
    assert all(torch.equal(ours[name], weight) for name, weight in theirs.items() if ".mlp." not in name)
    assert mlps.double().eval()(batch([sample(0)])).shape == (1, 3)


def test_a_key_belongs_to_its_encoder_and_never_selects_one():
    assert type(validate_model({"width": 20}, "job")) is BrainMambaConfig
    assert type(validate_model({"preset": "paper", "messages": "none"}, "job")) is PaperConfig
    for written, message in [
        ({"messages": "none"}, "messages is a key of the encoder paper, and not of sources"),
        ({"noise": 0.7}, "noise is a key of the encoder per-unit"),
        ({"preset": "paper", "sources": 3}, "sources is a key of the encoder sources"),
        ({"widht": 3}, "unknown key model.widht. Did you mean width"),
    ]:
        with pytest.raises(UserError, match=message):
            validate_model(written, "job")


def test_training_mode_is_random_and_evaluation_mode_is_not():
    head, given, seeded = model("brainmamba", dropout=0.1), batch([sample(0)]), batch([sample(0)], (4,))
    assert_close(head(given), head(seeded))
    head.train()
    assert not torch.allclose(head(given), head(given))
    assert_close(head(seeded), head(seeded))


def test_a_frozen_encoder_is_among_the_parameters_and_can_be_thawed():
    frozen, full = model("brainmamba", mode="frozen").train(), model("brainmamba", dropout=0.1)
    assert dict(frozen.named_parameters()).keys() == dict(full.named_parameters()).keys()
    assert not frozen.encoder.training and not any(each.requires_grad for each in frozen.encoder.parameters())
    frozen.requires_grad_(True).train()(batch([sample(0)])).sum().backward()
    assert frozen.encoder.training and all(each.grad.any() for each in frozen.encoder.parameters())


def test_a_pretrained_model_gives_the_brains_encoding():
    pretrained, given = model("pretrained"), batch([sample(0), sample(1)])
    assert_close(pretrained(given), pretrained.embed(given)[0])


_GLOBALS = """
import gc, os, sys, numba, torch, torch_geometric

def state():
    settings = {name: value for name, value in vars(numba.config).items() if name.isupper()}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KMP_")}
    torch_state = torch.get_rng_state().tolist(), torch.get_num_threads(), torch.is_grad_enabled()
    collector = gc.isenabled(), gc.get_freeze_count()
    return [settings, environment, torch_state, collector, "deepspeed" in sys.modules]

before = state()
import brainscale
folder = "tests/formats/version-1"
batch = brainscale.Batch.of([brainscale.open_store(f"{folder}/store")[0]])
brainscale.load_model(f"{folder}/brainmamba")(batch)
assert state() == before, [place for place, value in enumerate(state()) if value != before[place]]
"""


def test_importing_and_loading_change_nothing_global(pytestconfig):
    subprocess.run([sys.executable, "-c", _GLOBALS], check=True, cwd=pytestconfig.rootpath)
