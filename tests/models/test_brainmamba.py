"""The default encoder and its objective."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from brainscale.config.job import Finetune, Pretrain
from brainscale.config.model import BrainMambaConfig
from brainscale.data.units import UnitSet
from brainscale.errors import UserError
from brainscale.models import geometry, masked
from brainscale.models.architecture import Architecture, InputSpec, Shape
from brainscale.models.brainmamba import BrainMamba
from brainscale.models.building import build_model
from brainscale.models.classical import ClassicalFeatures
from brainscale.models.encoder import Amount, sized
from brainscale.models.gaussian import GaussianPredictor
from brainscale.models.inputs import Batch, average_over
from brainscale.models.masked import predict
from brainscale.models.sources import estimate_sources, resample
from tests.support import models
from tests.support.models import UNITS, batch, sample, unit_set


def model(kind="pretrained", **changes):
    return models.model(kind, "sources", **changes)


def timed(samples, seconds, seeds=None):
    return replace(batch(samples, seeds), repetition_time=np.array(seconds))


@pytest.mark.parametrize("time", [12, 150])
@pytest.mark.parametrize(("windows", "rate"), [(1, None), (2, None), (1, 16)])
def test_changing_hidden_values_changes_no_prediction(windows, rate, time):
    net, seconds = model(windows=windows, rate=rate), np.array([1, 0.35]) / (rate or 0.5)
    given = timed([sample(i, time - i, windows, [i]) for i in (0, 1)], seconds)
    hidden = torch.rand(given.signal.shape, generator=torch.Generator().manual_seed(0)) < 0.4
    # The stored graph was made from the hidden values too.
    changed = replace(
        given, signal=given.signal.masked_fill(hidden, torch.nan), neighbours=given.neighbours * 0
    )
    assert torch.equal(net.predict(given, hidden), net.predict(changed, hidden))
    seen = replace(given, signal=given.signal + ~hidden)
    assert not torch.allclose(net.predict(given, hidden), net.predict(seen, hidden))


@pytest.mark.parametrize("rate", [None, 16])
def test_a_loud_windows_prediction_grows_no_faster_than_the_window(rate):
    net, given = model(rate=rate), batch([sample(0, 20), sample(1, 20)], seconds=1 / (rate or 0.5))
    hidden = torch.arange(UNITS)[:, None] % 3 == 0
    drifted = given.signal + torch.linspace(-2, 2, UNITS)[:, None]
    usual, loud = (net.predict(replace(given, signal=gain * drifted), hidden) / gain for gain in (1, 1e4))
    assert loud.norm() < 3 * usual.norm()


@pytest.mark.parametrize("kind", ["pretrained", "brainmamba", "unit-anomaly"])
@pytest.mark.parametrize("training", [False, True])
def test_a_samples_result_does_not_depend_on_its_company(kind, training):
    net = model(kind, windows=2).train(training)
    samples, seconds = [sample(0, 11, 2, [3]), sample(1, 20, 2), sample(2, 17, 2)], [2.0, 0.8, 3.1]

    def result(given):
        return net.losses(given)["loss"] if kind == "pretrained" else net(given)

    alone = [result(timed([samples[i]], [seconds[i]], (i,))) for i in range(3)]
    torch.testing.assert_close(result(timed(samples, seconds, (0, 1, 2))), torch.cat(alone))


@pytest.mark.parametrize("kind", ["pretrained", "brainmamba", "unit-anomaly"])
def test_a_step_stays_on_its_device_reads_no_value_and_reaches_every_weight(kind, monkeypatch):
    """The meta device has no values, and refuses to mix with tensors on the CPU."""
    monkeypatch.setenv("BRAINSCALE_SCAN", "reference")
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which knows no such device
    net = (
        model(kind, unit_sets=[unit_set(), unit_set(5)] if kind == "pretrained" else None).to("meta").train()
    )
    given = timed([sample(0, 12), sample(1, 9)], [2.0, 1.0], (0, 1)).to("meta")
    (net.losses(given)["loss"] if kind == "pretrained" else net(given)).sum().backward()
    assert [name for name, each in net.named_parameters() if each.requires_grad and each.grad is None] == []


def test_a_long_window_is_predicted_in_spans_that_overlap_and_end_with_it():
    net, samples = model(), [sample(0, 65), sample(1, 150), sample(2, 40)]
    hidden = torch.arange(150) % 64 == 0
    together = net.predict(batch(samples), hidden)
    for row, each in zip(together, samples, strict=True):
        time = each.signal.shape[-1]
        torch.testing.assert_close(row[None, ..., :time], net.predict(batch([each]), hidden[:time]))
    last = net.predict(batch([replace(samples[0], signal=samples[0].signal[..., 1:])]), hidden[1:65])
    torch.testing.assert_close(together[0, ..., 64], last[0, ..., -1])
    torch.testing.assert_close(predict(net.encoder, net.decoder, batch(samples), hidden, 1), together)


def test_a_samples_rate_counts_and_must_be_known():
    net, samples = model(time_step=3.0), [sample(0, 20)]
    assert not torch.allclose(net(timed(samples, [2.0])), net(timed(samples, [3.0])))
    with pytest.raises(UserError, match="no repetition time"):
        net(timed(samples, [np.nan]))


@pytest.mark.parametrize("time", [2, 30, 39, 59])
def test_the_time_course_reads_the_whole_window(time):
    shape = Shape(1, time, time, at_events=True)
    course = ClassicalFeatures(InputSpec(unit_set(), shape), blocks=["time course"]).course
    assert course(torch.eye(time)[:, None, None].expand(-1, 1, UNITS, -1)).sum((1, 2)).all()


def test_the_order_of_the_units_does_not_matter():
    net, given, order = model(), batch([sample(0, missing=[2])]), np.random.default_rng(0).permutation(UNITS)
    units = UnitSet(unit_set().table.iloc[order].reset_index(drop=True))
    shuffled = replace(given, signal=given.signal[:, :, order], present=given.present[:, order], units=units)
    (brain, each), (other_brain, other_each) = net.embed(given), net.embed(shuffled)
    torch.testing.assert_close(other_brain, brain)
    torch.testing.assert_close(other_each, each[:, order])


def test_a_new_unit_gets_the_weights_of_its_place():
    places, table = model().encoder.places, unit_set().table
    known = places(unit_set()).loadings
    near = places(UnitSet(table.assign(name="new" + table.name, x=table.x + 0.6))).loadings
    assert torch.equal(torch.cdist(near, known).argmin(1), torch.arange(UNITS))
    assert not places.offsets_at(UnitSet(table.assign(x=table.x + 900))).abs().max() > 1e-6


def test_units_without_positions_are_known_by_name():
    table = unit_set().table.assign(x=np.nan, y=np.nan, z=np.nan)
    places = model(unit_sets=[UnitSet(table)]).encoder.places
    loadings = places(UnitSet(table)).loadings
    assert torch.pdist(loadings).min() > 0.01
    torch.testing.assert_close(places(UnitSet(table.iloc[::-2])).loadings, loadings.flip(0)[::2])


def test_many_units_have_offsets_of_their_own_unless_these_are_bounded(monkeypatch):
    assert len(model(unit_sets=[unit_set(20_001)]).encoder.places.offsets) == 20_001
    monkeypatch.setattr(geometry, "_CLUSTERS", 8)
    places = model(unit_sets=[unit_set(200)], most_offsets=50).encoder.places
    assert len(places.offsets) == 8 and places.offsets_at(unit_set(200)).abs().sum(1).min() > 0


def test_a_transfer_to_other_units_embeds_them_as_the_old_model_does():
    table = unit_set().table
    units = UnitSet(pd.concat([table[:5], table[5:].assign(name=list("abcdef"), y=table.y + 9)]))
    old, new = model(), model(unit_sets=[units])
    with torch.no_grad():
        for weight in new.parameters():
            weight.normal_()
    assert (
        "5 of 11 units keep their own weights. 6 of 11"
        in new.encoder.load_from(old.encoder, same_cleaning=True).summary
    )
    given = replace(batch([sample(0)]), units=units)
    torch.testing.assert_close(new.embed(given), old.embed(given))


def test_a_signal_has_nearly_one_encoding_at_any_rate():
    def at(seconds, told):
        phases = np.random.default_rng(0).uniform(0, 6, (1, UNITS, 1))
        signal = np.sin(np.arange(0, 118.1, seconds) / 8 + phases)
        return net.embed(timed([replace(sample(0), signal=signal)], [told]))[0]

    net = model(views="series")
    assert (at(0.5, 0.5) - at(2, 2)).norm() < 0.1 * (at(0.5, 2) - at(2, 2)).norm()


@pytest.mark.parametrize("ratio", [0.4, 1.0, 2.5])
def test_resampling_keeps_a_line(ratio):
    line = torch.arange(40.0)[None, :, None]
    found = resample(line, torch.tensor([40]), np.array([ratio]), 12)[0, 2:, 0]
    torch.testing.assert_close(found, ratio * torch.arange(2.0, 12), atol=0.1, rtol=0)


def test_the_sources_approach_the_ridge_solution_on_the_visible_units():
    encoder, given = model().encoder, batch([sample(0)])
    hidden = (torch.arange(UNITS) % 3 == 0)[:, None]
    series, weights = encoder.series(given, hidden), encoder.places(unit_set())
    weighted = weights.loadings * weights.precision * ~hidden
    exact = torch.linalg.solve(weighted.T @ weights.loadings + torch.eye(4), weighted.T @ series.values[0])
    first, refined = (
        estimate_sources(series.values, series.visible, weights, refine)[0] - exact
        for refine in (False, True)
    )
    assert refined.norm() < 0.3 * first.norm()


def test_the_linear_predictors_are_the_conditional_means():
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((5, 5))
    signals = torch.tensor(mixing @ rng.standard_normal((300, 5, 4)).cumsum(2)[..., :])
    batches = [
        Batch(each[None, None], each, torch.ones(1, 5, dtype=bool), torch.tensor([4])) for each in signals
    ]
    predictor = GaussianPredictor(5, 4)
    predictor.fit(average_over(batches), torch.tensor(1.0, dtype=torch.float64), 4)
    visible = torch.tensor(rng.random((1, 5, 4)) < 0.6)
    of_units = torch.einsum("sut,svt->uv", signals, signals) / 1200 + predictor.floor * torch.eye(5)

    seen, values = visible.flatten(), signals[0].flatten()
    for found, of_time in zip(
        predictor.predict(signals[:1], visible.double()),
        (torch.eye(4), predictor.time_precision.inverse()),
        strict=True,
    ):
        covariance = torch.kron(of_units, of_time.contiguous())
        exact = covariance[:, seen] @ torch.linalg.solve(covariance[seen][:, seen], values[seen])
        torch.testing.assert_close(found.flatten(), exact, atol=1e-4, rtol=1e-4)


def test_the_presets_rise_to_over_300_million_parameters():
    shape, counts = Shape(1, 64, 64, repetition_time=2.0), []
    for preset in ("tiny", "small", "medium", "base", "large", "huge"):
        architecture = Architecture("pretrained", shape, sized(BrainMambaConfig(preset=preset), shape))
        with torch.device("meta"):
            counts.append(sum(each.numel() for each in build_model(architecture, [unit_set()]).parameters()))
    assert counts == sorted(counts) and counts[0] < 10**5 and counts[-1] > 3 * 10**8


def use_parts(monkeypatch):
    """A pretraining step then takes about a third of the units."""
    for name, value in {"MOST_UNITS": 5, "_SHARE_OF_UNITS": 0.3, "_PATCH_UNITS": 2}.items():
        monkeypatch.setattr(masked, name, value)


def test_a_step_on_many_units_reads_and_trains_a_part_that_its_seed_alone_decides(monkeypatch):
    use_parts(monkeypatch)
    net, samples, trained = model().train(), [sample(0, missing=[3]), sample(1)], []
    for step in range(20):
        given = replace(batch(samples, (0, 1)), step_seed=step)
        losses = net.losses(given)["loss"]
        signal, offsets = given.signal.requires_grad_(), net.encoder.places.offsets
        read, own = torch.autograd.grad(net.losses(given)["loss"].sum(), [signal, offsets])
        trained.append(own.any(1))
        assert 2 <= trained[-1].sum() <= 4 and not read[:, :, ~trained[-1]].any()
    assert torch.stack(trained).any(0).all()
    alone = [net.losses(replace(batch([samples[i]], (i,)), step_seed=step))["loss"] for i in (0, 1)]
    torch.testing.assert_close(losses, torch.cat(alone))
    whole = replace(given, step_seed=None)
    assert torch.equal(net.eval().losses(given)["loss"], net.losses(whole)["loss"])


def test_a_part_of_the_units_keeps_its_weights_and_its_hidden_values():
    net, given, patches = model(), batch([sample(0)], (0,)), np.array([[0, 2, 3], [7, 9, 4]])
    part, rows = given.of_part(patches), patches.flatten()
    hidden = net._hidden(part, 0)
    assert torch.equal(hidden, net._hidden(given, 0)[:, rows])
    changed = replace(part, signal=part.signal.masked_fill(hidden[:, None], torch.nan))
    assert torch.equal(net.predict(part, hidden), net.predict(changed, hidden))
    alone = replace(part, part=None, units=UnitSet(unit_set().table.iloc[rows]))
    torch.testing.assert_close(net.embed(part), net.embed(alone))


def test_a_patch_has_the_nearest_units_and_they_are_each_others_neighbours():
    geometry = model().encoder.places.geometry(unit_set())
    patches = geometry.random_patches(4, 3, seed=0)
    distances = np.linalg.norm(geometry.points[:, None] - geometry.points, axis=2)
    np.testing.assert_array_equal(patches, distances.argsort(1)[patches[:, 0], :3])
    edges, lengths = geometry.part(patches).neighbours
    assert edges.sources[3:6].tolist() == [[4, 5], [5, 3], [3, 4]]
    rows = patches.flatten()
    expected = distances[rows[:, None], rows[edges.sources]] / geometry.spacing
    np.testing.assert_allclose(lengths, expected, rtol=1e-5)


def test_steps_on_a_part_of_the_units_are_more_by_default():
    amounts = (Amount(100, 600, "fmri", units) for units in (20_000, 20_001))
    found = [BrainMamba.pretrain_defaults(BrainMambaConfig(), Pretrain(), each)["steps"] for each in amounts]
    assert found == [200, 2000]


@pytest.mark.parametrize(
    ("shape", "loss"),
    [
        (Shape(1, 9, 9, repetition_time=2.5), "squared"),
        (Shape(1, 30, 30, repetition_time=0.72, at_events=True), "squared"),
        (Shape(1, 30, 30, repetition_time=2.0, at_events=True), None),
        (Shape(1, 2, 2, repetition_time=2.0, at_events=True), None),
        (Shape(1, 9, 9, 100, 0.01, at_events=True), None),
    ],
)
def test_only_trials_of_fmri_get_the_squared_loss(shape, loss):
    amount = Amount(100, 100 * shape.longest, "fmri", are_fmri_trials=shape.is_fmri_trial)
    found = BrainMamba.head_defaults(BrainMambaConfig(), Finetune(target="y"), "classes", amount)
    assert found.get("loss") == loss
