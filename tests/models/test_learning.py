"""Each of the networks' parts learns a planted effect that the network cannot learn without it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from brainscale.config.job import Pretrain
from brainscale.config.model import BrainMambaConfig, FSTMambaConfig
from brainscale.data.units import UnitSet
from brainscale.errors import UserError
from brainscale.models import geometry
from brainscale.models.architecture import Architecture, Shape
from brainscale.models.building import build_model
from brainscale.models.encoder import sized
from brainscale.models.inputs import Batch, average_over
from brainscale.models.mamba import remove_scans
from brainscale.training.optimizer import learning_rate, parameter_groups
from tests.support.models import unit_set

SIZES = {"width": 16, "sources": 8, "graph_width": 4, "state": 2, "states": 0}
TRAIN, TEST = np.arange(192), np.arange(192, 320)
CLASSES = np.arange(320) % 2


class Problem:
    """Samples × units × time, of which the first train and the others test."""

    def __init__(self, signals, rate=None, at_events=False):
        self.signals, (_, units, time) = torch.tensor(signals).float(), signals.shape
        self.shape = Shape(1, time, time, rate, 1 / (rate or 0.5), 0, at_events, units if rate else None)
        self.units = UnitSet(unit_set(units).table, "eeg" if rate else "fmri")

    def batch(self, indices):
        signal = self.signals[indices, None]
        present, lengths = (
            torch.ones(signal.shape[::2], dtype=bool),
            torch.full([len(signal)], signal.shape[3]),
        )
        seconds = np.full(len(signal), self.shape.repetition_time)
        return Batch(signal, signal[..., :0], present, lengths, repetition_time=seconds)

    def build(self, kind, fields, **keys):
        config = sized(BrainMambaConfig(**SIZES | keys), self.shape)
        return build_model(Architecture(kind, self.shape, config, **fields), [self.units])

    def train(self, model, loss, steps):
        stage, rng = Pretrain(lr=0.01, batch_size=16), np.random.default_rng(0)
        optimizer = torch.optim.AdamW(parameter_groups(model.train(), stage))
        torch.manual_seed(0)
        for step in range(steps):
            loss(rng.choice(TRAIN, 16)).backward()
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(stage, step + 1, steps) * group["lr_factor"]
            optimizer.step()
            optimizer.zero_grad()
        model.eval()

    def accuracy(self, kind="brainmamba", steps=50, fields=None, **keys):
        head = self.build(kind, {"outputs": 2} | (fields or {}), **keys).network
        head.prepare(
            average_over(self.batch([each]) for each in TRAIN), lambda rows, _: rows(self.batch(TRAIN))
        )
        truth = torch.tensor(CLASSES)
        self.train(head, lambda rows: F.cross_entropy(head(self.batch(rows)), truth[rows]), steps)
        return (head(self.batch(TEST)).argmax(1) == truth[TEST]).float().mean()


def test_spectra_tell_faint_rhythms_half_a_hertz_apart():
    rng, seconds = np.random.default_rng(0), np.arange(128) / 32
    phases = 2 * np.pi * (np.outer(10 + 0.5 * CLASSES, seconds) + rng.random((320, 1)))
    problem = Problem(rng.standard_normal((320, 2, 128)) + 0.45 * np.sin(phases)[:, None], 32, at_events=True)
    assert problem.accuracy() > 0.9 and problem.accuracy(spectra=False) < 0.7


def test_only_the_scans_know_the_spectrum_of_a_hidden_stretch():
    rng = np.random.default_rng(0)
    problem = Problem(rng.standard_normal((320, 1, 128)) * np.exp(rng.uniform(-2, 1, (320, 1, 1))), rate=32)

    def loss_of(objective):
        problem.train(objective, lambda rows: objective.losses(problem.batch(rows))["loss"].mean(), 60)
        held_out = replace(problem.batch(TEST), seeds=tuple(TEST.tolist()))
        return objective.losses(held_out)["spectrum_loss"].mean()

    scans, mlps = (problem.build("pretrained", {"objective": "masked"}) for _ in range(2))
    remove_scans(mlps)
    assert loss_of(scans) < 0.9 * loss_of(mlps)


def test_offsets_of_their_own_learn_a_pattern_that_changes_from_unit_to_unit(monkeypatch):
    monkeypatch.setattr(geometry, "_CLUSTERS", 4)
    rng = np.random.default_rng(0)
    waves = np.sin(unit_set(600).positions @ rng.normal(0, 0.05, (3, 100)) + rng.uniform(0, 6, 100))
    pattern = rng.choice([-1, 1], 600) * (np.arange(600) < 40)
    noise = waves @ rng.standard_normal((320, 100, 2)) / 7 + 0.2 * rng.standard_normal((320, 600, 2))
    problem = Problem(noise + 0.35 * np.outer(2 * CLASSES - 1, pattern)[..., None], at_events=True)
    assert problem.accuracy(steps=80) > 0.9 and problem.accuracy(steps=80, most_offsets=100) < 0.7


def test_fst_mamba_learns_which_of_two_connections_is_there():
    signals = np.random.default_rng(0).standard_normal((320, 8, 30))
    signals[np.arange(320), 3 + 2 * CLASSES] += signals[:, 0]

    def accuracy(connections):
        fst = FSTMambaConfig(depths=(1, 1), widths=(4, 8), steps=(2, 1), state=2, connections=connections)
        return Problem(signals).accuracy("fst-mamba", 30, {"fst": fst, "has_encoder": False})

    assert accuracy(True) > 0.9 and accuracy(False) < 0.7


def test_spectra_are_the_default_for_sensors_and_refused_for_fmri():
    fmri, eeg = Shape(1, 9, 9, repetition_time=2.0), Shape(1, 500, 500, 100, 0.01, channels=8)
    assert not sized(BrainMambaConfig(), fmri).spectra
    assert sized(BrainMambaConfig(), eeg).model_dump(include={"spectra", "patch", "sources"}) == {
        "spectra": True,
        "patch": 50,
        "sources": 16,
    }
    with pytest.raises(UserError, match="spectra is for EEG and MEG"):
        sized(BrainMambaConfig(spectra=True), fmri)


def test_spatial_filters_find_a_faint_pattern_under_strong_shared_noise():
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((120, 24)) @ rng.standard_normal((320, 24, 6))
    pattern = np.outer(2 * CLASSES - 1, rng.choice([-0.12, 0.12], 120))[..., None]
    problem = Problem(noise + rng.standard_normal((320, 120, 6)) + pattern, at_events=True)
    assert problem.accuracy() > 0.9 and problem.accuracy(spatial_filters=False) < 0.75


def test_few_resting_recordings_teach_how_fast_the_sources_fluctuate():
    noise = np.random.default_rng(0).standard_normal((320, 8, 49))
    # The two classes have the same covariance, so the graph cannot tell them apart.
    problem = Problem((noise[..., 1:] + (2 * CLASSES - 1)[:, None, None] * noise[..., :-1]) / np.sqrt(2))
    assert problem.accuracy(steps=80) > 0.9 and problem.accuracy(views="network") < 0.7


def test_the_graph_of_the_regions_finds_a_weak_connection_that_the_sources_miss():
    rng = np.random.default_rng(0)
    signals = rng.standard_normal((320, 24, 64))
    signals[:, 1] = 0.9 * signals[:, 1] + 0.4 * (2 * CLASSES - 1)[:, None] * signals[:, 0]
    problem = Problem(signals + rng.standard_normal((24, 8)) @ rng.standard_normal((320, 8, 64)) / 2)
    assert problem.accuracy() > 0.85 and problem.accuracy(region_graph=False) < 0.75


def test_pretraining_keeps_the_slow_waves_in_the_tokens():
    rng = np.random.default_rng(0)
    waves = rng.standard_normal((320, 1, 8)).repeat(16, 2)
    problem = Problem(waves + 0.3 * rng.standard_normal((320, 4, 128)), rate=32)
    objective = problem.build("pretrained", {"objective": "masked"})
    held_out = replace(problem.batch(TEST), seeds=tuple(TEST.tolist()))
    before = objective.eval().losses(held_out)["wave_loss"].mean()
    problem.train(objective, lambda rows: objective.losses(problem.batch(rows))["loss"].mean(), 60)
    assert objective.losses(held_out)["wave_loss"].mean() < 0.6 * before
