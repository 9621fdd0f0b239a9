"""What is marked bad, censored, zeroed or padded has no effect on the samples that are kept."""

import json

import mne
import numpy as np
import pandas as pd
import pytest

from brainscale.errors import UserError
from brainscale.recordings.formats import gaps
from brainscale.training.run import _source
from tests.support.cohorts import build, plan, save_image, write
from tests.support.formats import cortex, digital, save_cifti, save_confounds, save_edf, spec_for

NAMES = ["Fz", "Cz", "Pz", "Oz", "C3"]


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def assert_same_samples(first, second):
    assert first.samples.start.tolist() == second.samples.start.tolist()
    for index in range(len(first)):
        np.testing.assert_allclose(first[index].signal, second[index].signal, atol=1e-5)
        np.testing.assert_array_equal(first[index].neighbours, second[index].neighbours)


@pytest.mark.parametrize("length", ["2s", None])
@pytest.mark.parametrize(
    "clean",
    [
        {},
        {"standardize": "unit", "high_pass": 1, "notch": 25, "resample": 64, "reference": "average"},
        {"detrend": False, "high_pass": 0.5},
    ],
)
def test_a_movement_in_a_bad_stretch_of_eeg_changes_no_sample(tmp_path, clean, length):
    def store(movement):
        volts = 1e-5 * noise(5, 2000) + 1e-2
        volts[4] = 0  # a channel that is dead but for the movement
        volts[:, 430:700] += movement * noise(270)
        raw = mne.io.RawArray(volts, mne.create_info(NAMES, 100, "eeg"))
        # They leave stretches of one sample and of four.
        raw.set_annotations(mne.Annotations([4.3, 7.01, 7.15], [2.7, 0.1, 0.1], "BAD_movement"))
        raw.save(tmp_path / "sub-1_eeg.fif", overwrite=True, fmt="double")
        graph = {"neighbours": 2, "over": "recording"}
        return build(spec_for(tmp_path, "*.fif", clean=clean, graph=graph, windows={"length": length}))

    still, moved = store(0), store(1e-2)
    assert_same_samples(still, moved)
    assert moved[0].signal[0, :4].std() == pytest.approx(1, abs=0.1) and not moved[0].present[4]


def save_run(folder, ending, values):
    """Saves time × 6 as a run, and returns the keys that read it."""
    path, units = folder / f"sub-1_task-a_bold{ending}", {}
    if ending == ".npy":
        np.save(path, values)
    elif ending == ".dtseries.nii":
        save_cifti(path, values, cortex([0, 1, 2]))
        save_cifti(
            folder / "a.dlabel.nii", [[1, 1, 2, 3, 4, 5]], cortex([0, 1, 2]), dict(enumerate("?abcde"))
        )
        units = {"atlas": "a.dlabel.nii"}
    else:
        save_image(path, values.T.reshape(6, 1, 1, -1))
        save_image(folder / "units.nii", np.array([1, 1, 2, 3, 4, 5], np.int16).reshape(6, 1, 1))
        units = {"mask" if ending == ".nii" else "atlas": "units.nii"}
    return spec_for(folder, path.name, source={"repetition_time": 2}, units=units)


@pytest.mark.parametrize(
    ("ending", "marked_in", "length", "clean"),
    [
        (".npy", "events", 10, {}),
        (".npy", "events", None, {"low_pass": 0.1, "confounds": ["trans_x"]}),
        (".nii", "events", 10, {"high_pass": 0.01, "confounds": ["trans_x"], "resample": "1s"}),
        (".nii.gz", "events", 10, {"confounds": ["trans_x"], "detrend": False}),
        (".dtseries.nii", "outliers", 10, {"high_pass": 0.01, "confounds": ["trans_x"]}),
    ],
)
def test_a_jolt_in_bad_or_censored_volumes_changes_no_sample(tmp_path, ending, marked_in, length, clean):
    # Some are each other's mirror images in time, and of those nilearn interpolates neither.
    bad = np.isin(np.arange(120), [0, *range(10, 40), 50, 51, 68, 69, *range(100, 120)])
    if marked_in == "events":
        rows = "".join(f"{2 * first}\t{2 * count}\tBAD\n" for first, count in gaps.stretches(bad))
        write(tmp_path / "sub-1_task-a_events.tsv", f"onset\tduration\ttrial_type\n{rows}")
    else:
        write(tmp_path / "sub-1_task-a_outliers.tsv", "denoising\n" + "\n".join(map(str, 1 * bad)))

    def store(jolt):
        values = 100 + noise(120, 7) + jolt * bad[:, None]
        values[bad, 0] = np.nan if jolt else 100
        save_confounds(
            tmp_path / "sub-1_task-a_desc-confounds_timeseries.tsv", pd.DataFrame({"trans_x": values[:, 6]})
        )
        spec = save_run(tmp_path, ending, values[:, :6])
        return build(
            spec, clean=clean, windows={"length": length}, graph={"neighbours": 2, "over": "recording"}
        )

    still, jolted = store(0), store(500)
    assert_same_samples(still, jolted)
    # A spline through the long gaps would swamp the volumes beside them, and shrink the others.
    assert all(0.5 < jolted[index].signal.std() < 1.5 for index in range(len(jolted)))


def test_other_marks_clean_a_stored_recording_again(tmp_path):
    values = noise(60, 6) * np.where(np.arange(60) < 50, 1, 100)[:, None]
    spec = save_run(tmp_path, ".npy", values) | {"windows": {"length": 10}}
    assert build(spec)[0].signal.std() < 0.7
    write(tmp_path / "sub-1_task-a_events.tsv", "onset\tduration\ttrial_type\n100\t20\tBAD\n")
    assert build(spec)[0].signal.std() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("ending", [".npy", ".nii", ".nii.gz", ".dtseries.nii"])
def test_volumes_of_zeros_are_gaps(tmp_path, monkeypatch, ending):
    values = digital(0, (40, 6)).astype(np.int16)
    values[12:17] = 0
    spec = save_run(tmp_path, ending, values) | {"windows": {"length": 10}}
    assert (planned := plan(spec)).recordings.time_points[0] == 35 and len(planned.samples) == 3
    monkeypatch.setattr(gaps, "MOST_SEARCHED", 10)
    with pytest.raises(UserError, match=r"zero or NaN at 5 time point.*source\.find_gaps"):
        build(spec)


def test_flat_padding_in_every_channel_is_a_gap(tmp_path):
    microvolts = digital(0, (5, 1000))
    microvolts[:, 250:300], microvolts[:, 830:], microvolts[0, :200] = 7, 0, 0
    save_edf(tmp_path / "sub-1_eeg.edf", list(zip(NAMES, microvolts, strict=True)), 10)
    assert plan(spec_for(tmp_path, "*.edf")).samples.length.tolist() == [250, 530]
    # Alone, a channel may have clipped.
    assert plan(spec_for(tmp_path, "*.edf", units={"channels": "Cz"})).samples.length.tolist() == [830]


def test_a_job_on_an_earlier_releases_store_is_told_of_its_bad_stretches(tmp_path, caplog):
    write(tmp_path / "sub-1_task-a_events.tsv", "onset\tduration\ttrial_type\n100\t20\tBAD\n")
    store = build(save_run(tmp_path, ".npy", noise(60, 6)), windows={"length": 10})
    _source(store.url, None)
    assert "earlier release" not in caplog.text
    del store.manifest["bad_stretches_excluded"]
    write(tmp_path / "store/manifest.json", json.dumps(store.manifest))
    _source(store.url, None)
    assert "earlier release" in caplog.text
