from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.image import imread
from nilearn.image import load_img

from brainscale.errors import UserError
from brainscale.inference.explain import attribute
from brainscale.models.building import build_model
from brainscale.recordings.formats import Units, unit_table
from brainscale.report.maps import agreement, map_files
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
    connections = pd.read_csv(tmp_path / "map-connections.tsv", sep="\t").query("member == 'linear'")
    assert {*connections.iloc[0][["first_system", "second_system"]]} == {*sorted(set(system))[:2]}
    assert nib.load(tmp_path / "map.nii.gz").get_fdata().sum() == pytest.approx(blocks.sum(), rel=1e-4)


def test_surface_values_become_a_dscalar_on_the_recordings_vertices(tmp_path):
    axis = cortex([1, 4, 6])
    save_cifti(tmp_path / "sub-1_bold.dtseries.nii", np.random.default_rng(0).random((20, 6)), axis)
    units = plan(spec_for(tmp_path, "*.dtseries.nii")).units
    files = map_files(np.arange(6.0)[None], units, None, "the network")
    image = nib.Cifti2Image.from_bytes(files[".dscalar.nii"])
    assert image.header.get_axis(1) == axis and image.get_fdata().tolist() == [[0, 1, 2, 3, 4, 5]]


def test_a_scalp_map_has_the_nose_up_and_the_left_ear_left(tmp_path):
    names = ["Cz", "Fpz", "Oz", "T7", "T8", "C3"]
    save_edf(
        tmp_path / "sub-1_eeg.edf", [(name, np.arange(200) % (7 + k)) for k, name in enumerate(names)], 2
    )
    units = plan(spec_for(tmp_path, "*.edf", units={"channels": names})).units
    expected = [[0, 0], [0, 1], [0, -1], [-1, 0], [1, 0], [-0.5, 0]]
    np.testing.assert_allclose(scalp_positions(units.table), expected, atol=0.3)
    assert list(map_files(np.arange(6.0)[None], units, None, "the network")) == [".tsv", ".png"]


def test_regions_without_an_atlas_become_balls_that_nilearn_reads_back(tmp_path):
    positions = np.array([[-60, -90, -40], [60, 60, 70], [0, 0, 0], [4, 0, 0]])
    table = unit_table(list("abcd"), positions).assign(system="all")
    files = map_files(np.array([[1.0, -2, 3, 4]]), Units(table, space="MNI152"), None, "the network")
    (tmp_path / "map.nii.gz").write_bytes(files[".nii.gz"])
    image = load_img(tmp_path / "map.nii.gz")
    voxels = nib.affines.apply_affine(np.linalg.inv(image.affine), [*positions, [0, 8, 0]]).astype(int)
    assert image.get_fdata()[*voxels.T].tolist() == [1, -2, 3, 4, 0]


def test_agreement_tells_folds_from_seeds():
    first, second = np.array([[1.0, 0, -1, 0], [0, 1, 0, -1]])
    places = [("0", "a"), ("0", "b"), ("1", "a"), ("1", "b")]
    folds, seeds = agreement(np.stack([first, second, 2 * first, -second]), places)
    assert folds == pytest.approx({"across": "folds", "pairs": 2, "mean_r": 0, "lowest_r": 0})
    assert seeds == pytest.approx({"across": "seeds", "pairs": 2, "mean_r": 0, "lowest_r": -1})


def test_a_runs_folds_agree_on_the_planted_connections(small_store, tmp_path):
    job = small_job(small_store.url, tmp_path / "run", pretrain=None, split={"folds": 2, "test": "all"})
    run(job | {"finetune": {"head": {"target": "group", "epochs": 1}}})
    head, out = tmp_path / "run/finetune/head", tmp_path / "map"
    invoke("explain", head, small_store.url, "--out", out, "--steps", 2)

    def read(suffix):
        return pd.read_csv(f"{out}{suffix}.tsv", sep="\t")

    strongest = read("-connections").head(4)
    assert {*strongest["first"], *strongest["second"]} <= {"u0", "u1", "u2", "u3"}
    assert (strongest.same_sign == 1).all() and (strongest.attribution > 0).all()
    assert set(read("-linear").nlargest(4, "attribution").name) == {"u0", "u1", "u2", "u3"}
    assert read("-network").attribution.any() and read("").sd.any()
    table = read("-agreement").set_index(["member", "of"])
    assert set(table.across) == {"folds"} and table.mean_r["linear", "map"] > 0.5
    with pytest.raises(UserError, match="finetune/other has not been tested"):
        invoke("explain", tmp_path / "run/finetune/other", small_store.url, "--out", out)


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
