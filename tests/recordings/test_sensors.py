import shutil

import mne
import numpy as np
import pytest
from scipy.io import savemat

from brainscale.errors import UserError
from tests.support.cohorts import RAW, build, plan, write
from tests.support.formats import digital, save_edf, spec_for

FP1, T7, CZ = (digital(seed, 1000) for seed in range(3))
PLAIN = [("Fp1", FP1), ("T7", T7), ("Cz", CZ)]
VOLTS = 1e-6 * np.array([FP1, T7, CZ])
mne.set_log_level("error")


@pytest.fixture
def spec(tmp_path):
    save_edf(tmp_path / "sub-1_eeg.edf", PLAIN, 10)
    return spec_for(tmp_path, "sub-*_eeg.edf", clean=RAW)


def test_channels_match_by_canonical_name_in_any_order_and_unit(tmp_path, spec):
    clinical = [("EEG CZ-REF", CZ), ("EEG EKG1-REF", digital(5, 4000)), ("EEG T3-REF", T7), ("Fp1.", FP1)]
    save_edf(tmp_path / "sub-2_eeg.edf", clinical, 10, units=["UV", "mV", "mV", "nV"])
    save_edf(tmp_path / "sub-3_eeg.edf", PLAIN[:2], 10)
    store = build(spec)
    assert store.units.name.tolist() == ["Fp1", "T7", "Cz"] and store.manifest["modality"] == "eeg"
    np.testing.assert_allclose(store.recording(1), VOLTS * [[1e-3], [1e3], [1]], rtol=1e-6, atol=1e-15)
    assert store[2].present.tolist() == [True, True, False]
    assert store.units.x[1] < -60 and store.units.y[0] > 60 and store.units.z[2] > 60


def test_what_is_not_over_the_brain_is_no_unit(tmp_path, spec):
    others = ["ECG ECG", "EEG A2-A1", "EEG 26-REF", "Status", "PHOTIC-REF", "EEG A1-REF"]
    save_edf(tmp_path / "sub-1_eeg.edf", [*PLAIN, ("FP1-F7", FP1), *((name, CZ) for name in others)], 10)
    assert plan(spec).units.table.name.tolist() == ["Fp1", "T7", "Cz", "Fp1-F7"]


def test_a_numbered_cap_needs_its_montage_and_keeps_every_electrode(tmp_path, spec):
    names = [f"{bank}{number}" for bank in "ABCD" for number in range(1, 33)]
    save_edf(tmp_path / "sub-1_eeg.edf", [(name, CZ) for name in names], 10)
    with pytest.raises(UserError, match="only 8 of the 128 channels"):
        plan(spec)
    assert plan(spec, units={"montage": "biosemi128"}).units.table.name.tolist() == names


def test_an_absent_contact_is_missing_and_not_its_neighbour(tmp_path, spec):
    save_edf(tmp_path / "sub-1_eeg.edf", [("LA-1", FP1), ("LA-2", T7), ("LA-3", CZ)], 10)
    save_edf(tmp_path / "sub-2_eeg.edf", [("LA-3", CZ), ("LA-1", FP1)], 10)
    np.testing.assert_allclose(build(spec).recording(1), VOLTS * [[1], [0], [1]], rtol=1e-6, atol=1e-15)


def test_cleaning_equals_mnes(tmp_path, spec):
    raw = mne.io.read_raw(tmp_path / "sub-1_eeg.edf", preload=True).set_eeg_reference("average")
    expected = raw.notch_filter(30).filter(2, 20).resample(50).get_data()
    clean = {"reference": "average", "notch": 30, "high_pass": 2, "low_pass": 20, "resample": "50 Hz"}
    store = build(spec, clean=clean, windows={"length": "2s"})
    np.testing.assert_allclose(store.recording(0), expected, atol=1e-9)
    assert store.samples.length.tolist() == [100] * 5 and store.recordings.repetition_time[0] == 0.02


def test_a_named_reference_need_not_be_a_unit(spec):
    store = build(spec, units={"channels": ["t3", "FP1"]}, clean={"reference": "Cz"})
    assert store.units.name.tolist() == ["T7", "Fp1"]
    np.testing.assert_allclose(store.recording(0), VOLTS[[1, 0]] - VOLTS[2], atol=1e-9)


def test_meg_gets_one_scale_per_channel_type_and_survives_float16(tmp_path):
    scales = np.array([[1e-13], [3e-13], [2e-11], [1e-11], [1], [1e-13]])
    values = np.random.default_rng(0).standard_normal((6, 4000)) * scales
    info = mne.create_info(
        [f"MEG 0{n}" for n in range(111, 117)], 200, ["mag", "mag", "grad", "grad", "stim", "mag"]
    )
    info["bads"] = ["MEG 0116"]
    raw = mne.io.RawArray(values, info, first_samp=500).set_annotations(mne.Annotations([3], [1], ["tone"]))
    raw.save(tmp_path / "sub-1_meg.fif")
    store = build(spec_for(tmp_path, "*.fif", float16=True, windows={"at": "events"}))
    assert store[0].signal.dtype == np.float16 and store.manifest["modality"] == "meg"
    expected = [1 / np.sqrt(5), 3 / np.sqrt(5), 2 / np.sqrt(2.5), 1 / np.sqrt(2.5), 0]
    np.testing.assert_allclose(store.recording(0).std(1), expected, rtol=0.05)
    assert store.samples[["start", "length", "trial_type"]].to_numpy().tolist() == [[600, 200, "tone"]]


@pytest.mark.parametrize("naming", ["neuromag", "bids"])
def test_a_fif_file_in_parts_is_one_recording(tmp_path, naming):
    values = np.random.default_rng(0).standard_normal((2, 300_000))
    raw = mne.io.RawArray(values, mne.create_info(["Cz", "Pz"], 1000, "eeg"))
    assert len(raw.save(tmp_path / "sub-1_meg.fif", split_size="2MB", split_naming=naming)) == 3
    store = build(spec_for(tmp_path, "*.fif", clean=RAW))
    assert len(store) == 1
    np.testing.assert_allclose(store.recording(0), values, rtol=1e-6)


def test_a_channel_too_faint_for_float16_keeps_the_recording_in_float32(tmp_path, spec):
    save_edf(tmp_path / "sub-1_eeg.edf", PLAIN, 10, units=["V", "nV", "V"])
    signal = build(spec, float16=True, clean={"standardize": True})[0].signal[0]
    assert signal.dtype == np.float32 and np.corrcoef(signal[1], T7)[0, 1] > 0.9999


def test_no_window_spans_a_gap_and_events_stay_aligned(tmp_path, spec):
    onsets, notes = (
        [0, 1, 2, 20, 21, 22, 23, 24, 25, 26],
        [(2.5, 1, "cut"), (10, 1, "in gap"), (21, 1, "after")],
    )
    save_edf(tmp_path / "sub-1_eeg.edf", PLAIN, 10, onsets=onsets, notes=notes)
    assert plan(spec, windows={"length": "2s"}).samples.start.tolist() == [0, 300, 500, 700]
    assert plan(spec).samples.length.tolist() == [300, 700]
    store = build(spec, windows={"at": "events"}, clean={"high_pass": 5})
    assert store.samples[["start", "trial_type"]].to_numpy().tolist() == [[400, "after"]]
    expected = mne.filter.filter_data(VOLTS[:, 300:], 100, 5, None)[:, 100:200]
    np.testing.assert_allclose(store[0].signal[0], expected, atol=1e-9)


def test_bad_stretches_and_bad_channels_are_left_out(tmp_path, spec):
    save_edf(tmp_path / "sub-1_eeg.edf", PLAIN, 10, notes=[(3.5, 0.5, "BAD_blink")])
    write(
        tmp_path / "sub-1_channels.tsv", "name\ttype\tstatus\nFp1\tEEG\tgood\nT7\tEEG\tbad\nCz\tEOG\tgood\n"
    )
    store = build(spec, windows={"length": "2s"})
    assert store.samples.start.tolist() == [0, 400, 600, 800] and store.manifest["left_out"] == 1
    assert store[0].present.tolist() == [True, False]


def test_a_grid_window_takes_the_label_that_covers_most_of_it(tmp_path, spec):
    rows = [
        "FP1-F7,1.2,4.6,seiz,1",
        "F7-T3,4.0,4.6,seiz,1",
        "TERM,6.0,6.4,spike,1",
        "TERM,6.4,7.7,artf,1",
        "TERM,8,9,seiz,1",
    ]
    lines = [
        "# version = csv_v1.0.0",
        "# duration = 10.00 secs",
        "#",
        "channel,start_time,stop_time,label,confidence",
    ]
    write(tmp_path / "sub-1_eeg.csv_bi", "\n".join(lines + rows))
    samples = plan(
        spec, source={"events": "{stem}.csv_bi"}, windows={"length": "2s", "background": "bckg"}
    ).samples
    assert samples.label.tolist() == ["bckg", "seiz", "bckg", "artf", "seiz"]


def test_eeglab_boundaries_are_gaps(tmp_path):
    channels = np.array([(name,) for name, _ in PLAIN], [("labels", "O")])
    events = np.array(
        [("boundary", 350.5, 0), ("go", 401.0, 0)], [("type", "O"), ("latency", "O"), ("duration", "O")]
    )
    fields = {"nbchan": 3, "pnts": 1000, "trials": 1, "srate": 100.0, "xmin": 0.0, "data": "sub-1.fdt"}
    savemat(tmp_path / "sub-1.set", fields | {"chanlocs": channels, "event": events})
    write(tmp_path / "sub-1.fdt", (1e6 * VOLTS).T.astype("<f4").tobytes())
    spec = spec_for(tmp_path, "*.set", clean=RAW, windows={"length": 300})
    store = build(spec)
    np.testing.assert_allclose(store.recording(0), VOLTS, rtol=1e-6)
    assert store.samples.start.tolist() == [0, 350, 650]
    write(tmp_path / "sub-1.fdt", (2e6 * VOLTS).T.astype("<f4").tobytes())
    np.testing.assert_allclose(build(spec).recording(0), 2 * VOLTS, rtol=1e-6)


@pytest.mark.parametrize(
    ("signals", "options", "message", "remedy"),
    [
        (
            [(f"EEG {name}-LE", values) for name, values in PLAIN],
            {},
            "different references.*clean.reference",
            {"reference": "average"},
        ),
        (PLAIN, {"seconds": 5}, "different rates.*clean.resample", {"resample": 100}),
        (PLAIN, {"units": ["uV", "counts", "uV"]}, "T7 is in 'counts'", None),
        (PLAIN, {"units": [""] * 3}, "not a known voltage", {"standardize": True}),
        ([*PLAIN, ("T7", CZ)], {}, "T7-0 and T7-1 are one channel with different signals", None),
        ([("Fp1-REF", FP1), ("T7-LE", T7)], {}, "mixes the references", None),
    ],
)
def test_recordings_that_would_not_compare_are_refused(tmp_path, spec, signals, options, message, remedy):
    save_edf(tmp_path / "sub-2_eeg.edf", signals, **{"seconds": 10} | options)
    with pytest.raises(UserError, match=message):
        build(spec)
    assert remedy is None or len(build(spec, clean=remedy)) == 2


def test_a_channel_recorded_twice_counts_once_and_a_short_file_is_refused(tmp_path, spec):
    save_edf(path := tmp_path / "sub-1_eeg.edf", [*PLAIN, ("T7", T7)], 10)
    np.testing.assert_allclose(build(spec).recording(0), VOLTS, rtol=1e-6, atol=1e-15)
    write(path, path.read_bytes()[:-50])
    with pytest.raises(UserError, match="9 of its 10 records"):
        plan(spec)


@pytest.mark.parametrize(
    ("file", "channels", "count"),
    [
        ("eeg/test.vhdr", None, 26),
        ("eeg/test.bdf", None, 64),
        ("eeg/test_generator.bdf", None, 5),
        ("eeg/test_uneven_samp.edf", None, 2),
        ("eeg/test_utf8.edf", None, 1),
        ("eeg/duplicate_channel_labels.edf", ["EEG F1-Ref-0", "F2", "EEG F1-Ref-1"], 3),
        ("meg/test_ctf_comp_raw.fif", None, 274),
    ],
)
def test_the_public_recordings_give_mnes_values(tmp_path, shared_data, file, channels, count):
    path = shared_data / "formats" / file
    spec = spec_for(
        path.parent, "{subject}" + path.suffix, store=str(tmp_path), clean=RAW, units={"channels": channels}
    )
    spec["source"]["where"] = {"subject": path.stem}
    store, raw = build(spec), mne.io.read_raw(path, preload=True)
    assert len(store.units) == count
    for name, values in zip(store.units.name, store.recording(0), strict=True):
        (index,) = [
            i
            for i, own in enumerate(raw.ch_names)
            if own.upper() in (name.upper(), f"EEG {name}-REF".upper())
        ]
        expected = raw.get_data(index)[0] * (raw.ch_names[index] not in raw.info["bads"])
        np.testing.assert_allclose(values, expected, rtol=1e-6, atol=1e-30)


def test_a_recording_of_several_files_is_read_from_a_bucket(tmp_path, shared_data, bucket, minio_server):
    shutil.copytree(shared_data / "formats/eeg", tmp_path / "raw", copy_function=shutil.copyfile)
    minio_server.client().put(str(tmp_path / "raw"), f"{bucket}/raw", recursive=True)
    spec = spec_for(
        tmp_path / "raw",
        "{subject}.vhdr",
        store=str(tmp_path / "store"),
        windows={"at": "events", "length": 50},
    )
    remote = build(spec, source={"root": f"{bucket}/raw"})
    assert remote.fingerprint == build(spec).fingerprint and "Stimulus/S255" in set(remote.samples.trial_type)
