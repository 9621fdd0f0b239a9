from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.image import imread

from brainscale.inference.explain import attribute
from brainscale.models.building import build_model
from brainscale.report.maps import write_maps
from brainscale.report.pictures import scalp_positions
from tests.support.cohorts import merged, plan, small_job
from tests.support.commands import invoke, run
from tests.support.formats import cortex, save_cifti, save_edf, spec_for
from tests.support.models import UNITS, average_of, batch, built, randomised, sample, unit_set
from tests.support.studies import study


def test_attributions_follow_features_that_ignore_the_signals_scale():
    architecture = built("brainmamba", "sources", rate=8).architecture
    trials = replace(architecture, shape=replace(architecture.shape, at_events=True))
    head = randomised(build_model(trials, [unit_set()])).eval()
    found = attribute(head, batch([sample(0, 20)], seconds=1 / 8), 1, 32)
    assert head.network.peaks and found.values.sum() == pytest.approx(found.change, rel=0.02)


@pytest.mark.parametrize(
    ("kind", "encoder", "settings"),
    [
        ("brainmamba", "sources", {"members": ("network", "probe", "linear")}),
        ("brainmamba", "sources", {"windows": 2, "rate": 8, "members": ("network", "linear")}),
        ("brainmamba", "sources", {"mode": "probe"}),
        ("brainmamba", "paper", {}),
        ("fst-mamba", "sources", {"members": ("network", "probe", "linear")}),
        ("fst-mamba", "paper", {}),
    ],
)
def test_attributions_sum_to_the_change_in_output(kind, encoder, settings):
    head, windows = built(kind, encoder, **settings), settings.get("windows", 1)
    given = batch([sample(0, 12, windows, missing=[4])], seconds=1 / settings.get("rate", 0.5))
    average = average_of([sample(seed, 12, windows) for seed in range(9)])
    for member, arguments in [(head.probe, [head.encoder]), (head.linear, [])]:
        if member:
            member.features.fit(*arguments, average)
            member.weight.normal_(std=0.1)
    given = replace(given, signal=given.signal.float())
    found = attribute(head.float(), given, 1, 48)
    assert found.values.sum() == pytest.approx(found.change, rel=0.01) and abs(found.change) > 1e-3
    missing = 4 if kind == "brainmamba" else int(head.network.anatomy.component[4])
    assert found.values.shape == (UNITS,) * (1 + (kind == "fst-mamba")) and not found.values[missing].any()
    weights = dict(head.weights)
    parts = [weight * attribute(head.unstack(name), given, 1, 48).values for name, weight in weights.items()]
    np.testing.assert_allclose(sum(parts), found.values, atol=1e-5)


def test_fst_mambas_own_map_depends_on_its_weights():
    head, given = built("fst-mamba", "sources").float(), batch([sample(0)])
    given = replace(given, signal=given.signal.float())
    before = attribute(head, given, 1, 4).values
    torch.nn.init.normal_(head.network.fst.embed.weight)
    assert not np.allclose(attribute(head, given, 1, 4).values, before, rtol=0.01)


def test_brainmambas_map_is_an_image_that_shows_the_coupled_networks(planted, tmp_path):
    invoke(
        "explain",
        planted / "run/finetune/plain/model",
        planted / "store",
        "--out",
        tmp_path / "map.nii.gz",
        "--samples",
        10,
        "--steps",
        8,
    )
    image, networks = nib.load(tmp_path / "map.nii.gz"), nib.load(planted / "raw/derivatives/networks.nii.gz")
    values, label = image.get_fdata(), networks.get_fdata()
    assert np.array_equal(image.affine, networks.affine) and not values[label == 0].any()
    assert values[np.isin(label, [1, 2])].mean() > 2 * abs(values[label > 2].mean())
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "map.tsv", sep="\t").attribution, values[label > 0], rtol=1e-5
    )


def test_fst_mambas_map_shows_the_planted_connection(planted, tmp_path):
    invoke(
        "explain",
        planted / "run/finetune/fst/model",
        planted / "raw",
        "--out",
        tmp_path / "map",
        "--class",
        "Patient",
        "--samples",
        12,
        "--steps",
        8,
    )
    table = pd.read_csv(tmp_path / "map.tsv", sep="\t", index_col=0)
    system = table.pop("system")
    blocks = table.groupby(system).sum().T.groupby(system).sum().to_numpy()
    # The map is symmetric, but its two halves are summed in different orders.
    assert table.shape == (8, 8) and blocks[0, 1] == pytest.approx(blocks.max())
    assert blocks[0, 1] > 0.3 * blocks.sum() > 0
    assert imread(tmp_path / "map.png").std() > 0


def test_surface_values_become_a_dscalar_on_the_recordings_vertices(tmp_path):
    axis = cortex([1, 4, 6])
    save_cifti(tmp_path / "sub-1_bold.dtseries.nii", np.random.default_rng(0).random((20, 6)), axis)
    units = plan(spec_for(tmp_path, "*.dtseries.nii")).units
    write_maps(str(tmp_path / "map"), np.arange(6.0), units, None, "the network")
    image = nib.load(tmp_path / "map.dscalar.nii")
    assert image.header.get_axis(1) == axis and image.get_fdata().tolist() == [[0, 1, 2, 3, 4, 5]]


def test_a_scalp_map_has_the_nose_up_and_the_left_ear_left(tmp_path):
    names = ["Cz", "Fpz", "Oz", "T7", "T8", "C3"]
    save_edf(
        tmp_path / "sub-1_eeg.edf", [(name, np.arange(200) % (7 + k)) for k, name in enumerate(names)], 2
    )
    units = plan(spec_for(tmp_path, "*.edf", units={"channels": names})).units
    expected = [[0, 0], [0, 1], [0, -1], [-1, 0], [1, 0], [-0.5, 0]]
    np.testing.assert_allclose(scalp_positions(units.table), expected, atol=0.3)
    assert [
        url[-4:] for url in write_maps(str(tmp_path / "map"), np.arange(6.0), units, None, "the network")
    ] == [
        ".tsv",
        ".png",
    ]


def test_the_default_model_of_trials_shows_where_and_when_its_evidence_lies(tmp_path):
    spec, rng = study(tmp_path, "trials"), np.random.default_rng(0)
    events = pd.DataFrame({"onset": 20 * np.arange(6), "duration": 20, "trial_type": ["up", "down"] * 3})
    events.to_csv(tmp_path / "raw/events.tsv", sep="\t", index=False)
    for path in sorted((tmp_path / "raw").glob("*.npy")):
        trials = rng.standard_normal((6, 10, 13))
        trials[:, 6, 2:4] += np.resize([3, -3], 6)[:, None]
        np.save(path, trials.reshape(60, 13))
    spec = merged(spec, source={"events": "events.tsv"}, windows={"at": "events", "length": 10})
    job = small_job(spec, tmp_path / "run", pretrain=None)
    run(job | {"model": {"preset": "tiny"}, "finetune": {"head": {"target": "trial_type", "epochs": 2}}})
    model = tmp_path / "run/finetune/head/model"
    invoke("explain", model, spec["store"], "--out", tmp_path / "map.png", "--samples", 12, "--steps", 4)
    units, times = (pd.read_csv(tmp_path / name, sep="\t") for name in ("map.tsv", "map-time.tsv"))
    assert set(units.nlargest(2, "attribution").name) == {"u2", "u3"}
    assert times.loc[times.attribution.idxmax(), ["start", "end"]].tolist() == [12, 14]
    assert imread(tmp_path / "map-time.png").std() > 0
    invoke("report", tmp_path / "run")
    assert "The attribution over time" in (tmp_path / "run/report.html").read_text()
