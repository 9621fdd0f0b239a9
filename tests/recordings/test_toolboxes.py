"""Recordings, motion and atlases as SPM, FSL, CONN, CTF, TUH and ABCD have them."""

import json

import mne
import nibabel as nib
import numpy as np
import pytest
from scipy.io import savemat

from brainscale.errors import UserError
from tests.support.cohorts import AFFINE, RAW, bold, build, plan, save_image, write
from tests.support.formats import cells, digital, save_ctf, save_edf, spec_for

SHAPE = (5, 6, 4)


def images(tmp_path, pattern, **source):
    save_image(tmp_path / "mask.nii", np.ones(SHAPE, np.uint8))
    return spec_for(tmp_path, pattern, source=source, units={"mask": "mask.nii"}, clean=RAW)


@pytest.mark.parametrize(
    ("volumes", "seconds", "sidecar", "source", "expected"),
    [
        (40, 1, None, {}, [5, 15]),
        (80, 1, None, {}, [10, 30]),  # resampled in time
        (36, 1, None, {}, "of 1 s, and the sidecar of its raw run 2 s"),
        (40, 2, {"RepetitionTime": 1.5}, {}, "of 1.5 s, and the sidecar of its raw run 2 s"),
        (36, 2, None, {}, "36 volumes.*has 40.*start_time"),
        (44, 2, None, {}, "44 volumes.*has 40"),
        (36, 2, None, {"events": "sub-1/func/sub-1_task-a_events.tsv"}, "36 volumes"),
        (36, 2, {"StartTime": 8}, {}, [1, 11]),
        (36, 1, None, {"start_time": 8, "repetition_time": 2}, [1, 11]),
    ],
)
def test_a_derivative_gets_the_raw_events_only_on_the_raw_clock(
    tmp_path, volumes, seconds, sidecar, source, expected
):
    stem = "sub-1/func/sub-1_task-a"
    save_image(tmp_path / f"{stem}_echo-1_bold.nii", bold())
    write(tmp_path / f"{stem}_echo-1_bold.json", '{"RepetitionTime": 2}')
    write(tmp_path / f"{stem}_events.tsv", "onset\tduration\ttrial_type\n10\t4\ta\n30\t4\tb\n")
    save_image(tmp_path / f"derivatives/a/{stem}_bold.nii", bold(volumes=volumes), seconds=seconds)
    write(tmp_path / f"derivatives/a/{stem}_bold.json", json.dumps(sidecar or {}))
    spec = images(tmp_path, "derivatives/a/*/func/*.nii", **source) | {"windows": {"at": "events"}}
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            plan(spec)
    else:
        assert plan(spec).samples.start.tolist() == expected


def test_cropped_eeg_does_not_get_the_raw_events(tmp_path):
    write(tmp_path / "sub-1/sub-1_eeg.json", '{"RecordingDuration": 14}')
    write(tmp_path / "sub-1/sub-1_events.tsv", "onset\tduration\ttrial_type\n5\t1\ta\n")
    save_edf(tmp_path / "derivatives/a/sub-1/sub-1_eeg.edf", [("Cz", digital(0, 1000))], 10)
    spec = spec_for(tmp_path, "derivatives/a/*/*.edf", windows={"at": "events"})
    with pytest.raises(UserError, match=r"lasts 10 s.* 14 s.*source\.events"):
        plan(spec)
    assert plan(spec, source={"events": "sub-1/sub-1_events.tsv"}).samples.start.tolist() == [500]


@pytest.mark.parametrize("without", ["run", "mask"])
def test_an_image_with_no_orientation_is_on_the_masks_grid_only_if_the_user_says_so(tmp_path, without):
    spec = images(tmp_path, "sub-*")
    save_image(tmp_path / "sub-1.nii", bold(), None if without == "run" else AFFINE)
    save_image(tmp_path / "mask.nii", np.ones(SHAPE), None if without == "mask" else AFFINE)
    with pytest.raises(UserError, match=r"has no orientation.*source\.aligned"):
        plan(spec)
    np.testing.assert_allclose(build(spec, source={"aligned": True}).recording(0), bold().reshape(-1, 40))


def test_labels_and_masks_that_scaling_blurred_are_whole(tmp_path):
    labels = np.arange(120.0).reshape(SHAPE)
    nib.save(nib.Nifti1Image(labels, AFFINE, dtype="u1"), tmp_path / "atlas.nii")
    nib.save(nib.Nifti1Image(3.0 * (labels > 99), AFFINE, dtype="i2"), tmp_path / "few.nii")
    save_image(tmp_path / "sub-1.nii", bold())
    spec = images(tmp_path, "sub-*")
    parcels = build(spec, units={"mask": None, "atlas": "atlas.nii"})
    np.testing.assert_allclose(parcels.recording(0), bold().reshape(-1, 40)[1:])
    assert len(plan(spec, units={"mask": "few.nii"}).units.table) == 20


def test_numbered_volumes_are_one_run_in_the_order_of_their_numbers(tmp_path):
    for run in (5, 6):
        for time, volume in enumerate(np.moveaxis(bold(run, 12), 3, 0), 3):
            save_image(tmp_path / f"p1/swfp1-{run:04d}-{time}-{time:06d}-01.nii", volume)
    spec = images(tmp_path, "{subject}/swf*.nii")
    store = build(spec)
    assert len(store.recordings) == 2
    np.testing.assert_allclose(store.recording(1), bold(6, 12).reshape(-1, 12))
    save_image(last := tmp_path / "p1/swfp1-0006-14-000014-01.nii", np.ones(SHAPE), AFFINE + np.eye(4, k=3))
    assert "another grid" in next(iter(plan(spec).failures.values()))
    last.rename(tmp_path / "p1/swfp1-0006-15-000015-01.nii")
    with pytest.raises(UserError, match="lacks volume 14"):
        plan(spec)


@pytest.mark.parametrize(
    ("name", "width", "wanted", "column"),
    [
        ("rp_a.txt", 6, "trans_y", 1),
        ("a.par", 6, "trans_y", 4),
        ("Movement_Regressors.txt", 12, "rot_*", 9),
        ("a.1D", 2, "*", 0),
    ],
)
def test_motion_without_a_header_is_regressed_out(tmp_path, name, width, wanted, column):
    np.savetxt(tmp_path / name, motion := np.random.default_rng(1).standard_normal((40, width)), "%16.7e", "")
    save_image(tmp_path / "sub-1.nii", bold() + 500 * motion[:, column])
    store = build(images(tmp_path, "sub-*", confounds=name), clean={"confounds": wanted})
    assert abs(np.corrcoef(store.recording(0)[0], motion[:, column])[0, 1]) < 1e-3


def test_conns_cells_are_its_regions_without_its_confounds(tmp_path):
    names = ["Grey Matter", "CSF", "atlas.FP r (Frontal Pole Right)", "networks.Visual", "Effect of rest"]
    data = [digital(seed, (30, 16 if name == "CSF" else 1)) / 7 for seed, name in enumerate(names)]
    variables = {"data": cells(*data), "names": cells(*names), "xyz": cells(*np.ones((5, 3)))}
    savemat(tmp_path / "ROI_Subject001_Condition000.mat", variables)
    store = build(spec_for(tmp_path, "ROI_Subject{subject}_*.mat", clean=RAW))
    assert store.units.name.tolist() == names[2:4]
    np.testing.assert_allclose(store.recording(0), np.hstack(data[2:4]).T, rtol=1e-6)


def test_ctf_folders_of_two_grades_are_refused_or_made_alike(tmp_path):
    counts = 10 * digital(0, (4, 400))
    compensated = np.vstack([counts[:3] - counts[3] // 10, counts[3]])
    save_ctf(tmp_path / "sub-1_meg.ds", counts, trials=4, named="before_renaming")
    save_ctf(tmp_path / "sub-2_meg.ds", compensated, grade=3, trials=2, before_trigger=10)
    spec = spec_for(tmp_path, "*.ds", clean=RAW)
    with pytest.raises(UserError, match=r"grades of gradient compensation: 0.* 3.*source\.compensation"):
        plan(spec)
    store = build(spec, source={"compensation": 3})
    assert store.samples.length.tolist() == [400, 200, 200]
    for index in range(2):
        np.testing.assert_allclose(store.recording(index) * 1e15, compensated[:3], atol=0.01)


def test_a_public_ctf_recording_gets_mnes_compensation(tmp_path, shared_data):
    folder = shared_data / "formats/meg"
    spec = spec_for(folder, "{subject}.fif", store=str(tmp_path), clean=RAW, source={"compensation": 3})
    store, raw = build(spec), mne.io.read_raw(folder / "test_ctf_comp_raw.fif", preload=True)
    expected = raw.apply_gradient_compensation(3).get_data(store.units.name[0])[0]
    np.testing.assert_allclose(store.recording(0)[0], expected, rtol=1e-5)


def test_pairs_are_derived_whatever_the_reference_or_taken_as_a_file_holds_them(tmp_path):
    fp1, f7, t4, a2 = microvolts = digital(0, (4, 400))
    for subject, reference in (("1", "REF"), ("2", "LE")):
        names = [f"EEG {name}-{reference}" for name in ("FP1", "F7", "T4", "A2")]
        shifted = microvolts + digital(int(subject), 400)
        save_edf(tmp_path / f"sub-{subject}.edf", list(zip(names, shifted, strict=True)), 4)
    save_edf(tmp_path / "sub-3.edf", [("EEG FP1-REF", fp1), ("EEG F7-REF", f7), ("EEG T4-REF", t4)], 4)
    save_edf(tmp_path / "sub-4.edf", [("FP1-F7", fp1 - f7), ("EEG T4-REF", t4), ("EEG A2-REF", a2)], 4)
    store = build(spec_for(tmp_path, "*.edf", units={"channels": ["FP1-F7", "T4-A2"]}, clean=RAW))
    assert store.units.name.tolist() == ["Fp1-F7", "T8-A2"]
    for index in range(4):
        expected = [fp1 - f7, (t4 - a2) * (index != 2)]
        np.testing.assert_allclose(store.recording(index) * 1e6, expected, atol=1e-3)


def test_a_visit_joins_under_its_spelling_in_a_table(tmp_path):
    for visit in ("baselineYear1Arm1", "2YearFollowUpYArm1"):
        np.save(tmp_path / f"sub-NDARINV01_ses-{visit}.npy", digital(0, (9, 3)))
    rows = "NDAR_INV01,baseline_year_1_arm_1,120\nNDAR_INV01,2_year_follow_up_y_arm_1,144\n"
    write(tmp_path / "participants.tsv", "participant_id,eventname,age\n" + rows)
    assert plan(spec_for(tmp_path, "*.npy")).recordings.age.tolist() == [144, 120]
