"""Bad stretches wherever they are marked, and events from triggers, hypnograms and epochs."""

import mne
import numpy as np
import pytest
from scipy.io import savemat

from brainscale.errors import UserError
from brainscale.recordings import markers
from brainscale.recordings.formats import sensors
from tests.support.cohorts import RAW, build, plan, write
from tests.support.formats import digital, save_brainvision, save_edf, save_gdf, spec_for

NAMES = ["Fz", "Cz", "Pz"]
MICROVOLTS = np.array([digital(seed, 1000) for seed in range(3)])
SIGNALS = list(zip(NAMES, MICROVOLTS, strict=True))
GRID, AT_EVENTS = {"length": "2s"}, {"at": "events", "length": "1s"}


def spec_of(tmp_path, pattern="sub-1_eeg.*", **source):
    return spec_for(tmp_path, pattern, source=source, clean=RAW)


def found(planned):
    return list(zip(planned.samples.start, planned.samples.trial_type, strict=True))


def test_conditions_are_not_taken_for_marks():
    bad = {"BAD_blink", "bad", "Bad Interval/Userdefined", "Comment/BAD_muscle", "BadSegment", "BAD_ACQ_SKIP"}
    joints = {"boundary", "EDGE boundary", "BAD boundary", "New Segment/", "Comment/boundary"}
    labels = {*bad, *joints, "badminton", "BADGE", "edge", "edges", "boundary_scene", "bad_news", "good_news"}
    assert markers.bad_labels(labels, None) == bad and set(filter(markers.is_joint, labels)) == joints
    assert markers.bad_labels(labels, ["edge?"]) == {"edges"}


@pytest.mark.parametrize("place", ["trial_type", "value", "point", "vmrk", "gdf", "listed"])
def test_a_bad_stretch_costs_its_window_wherever_it_is_marked(tmp_path, place):
    marks = [("Bad Interval", "Userdefined", 450, 20)] * (place == "vmrk")
    save_brainvision(tmp_path / "sub-1_eeg.vhdr", NAMES, MICROVOLTS, marks)
    save_gdf(tmp_path / "sub-1_eeg.gdf", SIGNALS, [(450, 1023, 20)])
    row = {
        "trial_type": "4.5\t0.2\tBAD_muscle\t1",
        "value": "4.5\t0.2\tn/a\tbad",
        "point": "4\tn/a\tBAD\t1",
        "listed": "4.5\t0.2\tartefact\t1",
    }
    if place in row:
        write(tmp_path / "sub-1_events.tsv", f"onset\tduration\ttrial_type\tvalue\n0\t10\ta\t2\n{row[place]}")
    spec = spec_of(
        tmp_path, "*.gdf" if place == "gdf" else "*.vhdr", bad_stretches="art*" if place == "listed" else None
    )
    assert plan(spec, windows=GRID).samples.start.tolist() == [0, 200, 600, 800]
    whole = plan(spec).samples
    assert (whole.start + whole.length).tolist() == [400 if place == "point" else 450, 1000]


def test_a_boundary_in_the_events_table_is_a_gap(tmp_path):
    save_edf(tmp_path / "sub-1_eeg.edf", SIGNALS, 10)
    write(tmp_path / "sub-1_events.tsv", "onset\tvalue\n2.5\tgo\n3\tboundary\n5\tgo")
    assert plan(spec_of(tmp_path), windows=AT_EVENTS).samples.start.tolist() == [500]


@pytest.mark.parametrize("channels", [slice(None), 1])
def test_a_dropout_costs_its_window_and_no_channel(tmp_path, channels):
    holed = MICROVOLTS.astype(float)
    holed[channels, 230:260] = np.nan
    save_brainvision(tmp_path / "sub-1_eeg.vhdr", NAMES, holed)
    store = build(spec_of(tmp_path, "*.vhdr"), windows=GRID, clean={"reference": "average"})
    expected = 1e-6 * (MICROVOLTS - MICROVOLTS.mean(0))
    for sample, start in zip(map(store.__getitem__, range(len(store))), [0, 400, 600, 800], strict=True):
        np.testing.assert_allclose(sample.signal[0], expected[:, start : start + 200], atol=1e-9)


def test_a_channel_that_is_mostly_nan_costs_no_window(tmp_path):
    save_brainvision(
        tmp_path / "sub-1_eeg.vhdr",
        NAMES,
        np.where(np.tri(3, 1000, 500) < [[0], [1], [0]], np.nan, MICROVOLTS),
    )
    store = build(spec_of(tmp_path, "*.vhdr"), windows=GRID)
    assert len(store) == 5 and store[0].present.tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("levels", "is_biosemi", "expected"),
    [
        ([0, 5, 0, 0, 3, 0], False, [(10, 5), (40, 3)]),
        ([1, 3, 3, 1, 2, 2], False, [(0, 1), (10, 3), (30, 1), (40, 2)]),
        ([0, 0, 1, 5, 1, 0, 0], False, [(20, 1), (30, 5)]),
        ([255] * 5 + [7] + [255] * 5, False, [(50, 7)]),
        ([0x1FF00, 0xFF00, 0xFF02, 0xFF00], True, [(20, 2)]),
        ([0, 4e-6, 0], False, [(10, 4)]),
    ],
)
def test_each_step_on_a_trigger_channel_is_one_event(levels, is_biosemi, expected):
    assert [
        (start, code) for start, _, code in sensors.trigger_steps(np.repeat(levels, 10), is_biosemi)
    ] == expected


def test_triggers_are_events_where_there_are_no_others_or_on_request(tmp_path):
    pulses = np.zeros(1000)
    pulses[300:305], pulses[700:705] = 12, 3
    info = mne.create_info([*NAMES, "STI 001", "STI 014"], 100, ["eeg"] * 3 + ["stim"] * 2)
    raw = mne.io.RawArray(np.vstack([MICROVOLTS, pulses > 0, pulses]), info, first_samp=77)
    raw.save(tmp_path / "sub-1_eeg.fif")
    assert found(plan(spec_of(tmp_path), windows=AT_EVENTS)) == [(300, 12), (700, 3)]
    # At half the rate, and after a pause of ten seconds.
    onsets, notes = [0, 1, 2, 3, 4, 15, 16, 17, 18, 19], [(1, 0, "start")]
    save_edf(tmp_path / "sub-2_eeg.edf", [*SIGNALS, ("DC01", pulses[::2])], 10, onsets=onsets, notes=notes)
    spec = spec_of(tmp_path, "*.edf")
    assert found(plan(spec, windows=AT_EVENTS)) == [(100, "start")]
    assert found(plan(spec, windows=AT_EVENTS, source={"trigger_channel": "dc01"})) == [(300, 12), (700, 3)]
    write(tmp_path / "sub-2_channels.tsv", "name\ttype\nDC01\tTRIG")
    assert "also have triggers" in plan(spec, windows=AT_EVENTS).notes[0]
    assert found(plan(spec, windows=AT_EVENTS, source={"events": "triggers"})) == [(300, 12), (700, 3)]


def test_a_hypnogram_labels_the_grid_from_its_own_start(tmp_path):
    save_edf(tmp_path / "sub-1_eeg.edf", SIGNALS, 10, clock="23.59.59")
    stages = [(0, 4, "Éveil"), (4, 4, "N1")]
    save_edf(tmp_path / "sub-1_stages.edf", [], 2, notes=stages, encoding="latin-1", clock="00.00.01")
    samples = plan(spec_of(tmp_path, events="sub-{subject}_stages.edf"), windows=GRID).samples
    assert samples.trial_type.tolist() == ["background", "Éveil", "Éveil", "N1", "N1"]
    assert (
        "name it in source.events"
        in plan(spec_of(tmp_path, "sub-{subject}_{kind}.edf")).failures["sub-1_stages.edf"]
    )


def test_markers_that_label_no_window_are_reported(tmp_path):
    save_edf(tmp_path / "sub-1_eeg.edf", SIGNALS, 10, notes=[(1, 0, "go")])
    (note,) = plan(spec_of(tmp_path, events="annotations"), windows=GRID).notes
    assert "all are labelled background (windows.at=events" in note


@pytest.mark.parametrize("ending", ["fif", "set"])
def test_an_epoched_file_gives_its_trials_with_their_labels(tmp_path, ending):
    trials, labels = MICROVOLTS.reshape(3, 5, 200).swapaxes(0, 1), list("abbab")
    if ending == "fif":
        events = np.c_[np.arange(5) * 900 + 70, np.zeros(5, int), [1, 2, 2, 1, 2]]
        epochs = mne.EpochsArray(
            1e-6 * trials, mne.create_info(NAMES, 100, "eeg"), events, -0.5, {"a": 1, "b": 2}
        )
        epochs.save(tmp_path / "sub-1_eeg.fif")
    else:
        events = [
            (kind, 200 * n + at) for n, label in enumerate(labels) for kind, at in (("cue", 9), (label, 51))
        ]
        fields = {
            "nbchan": 3,
            "pnts": 200,
            "trials": 5,
            "srate": 100.0,
            "xmin": -0.5,
            "data": trials.transpose(1, 2, 0),
        }
        fields["chanlocs"] = np.array([(name,) for name in NAMES], [("labels", "O")])
        savemat(
            tmp_path / "sub-1_eeg.set",
            {"EEG": fields | {"event": np.array(events, [("type", "O"), ("latency", "O")])}},
        )
    write(tmp_path / "sub-1_events.tsv", "onset\tduration\ttrial_type\n0\t99\tof the raw file")
    store = build(spec := spec_of(tmp_path))
    assert store.samples.trial_type.tolist() == labels
    np.testing.assert_allclose(store[3].signal[0], 1e-6 * trials[3], rtol=1e-6)
    assert found(plan(spec, windows=AT_EVENTS)) == list(zip(range(50, 1000, 200), labels, strict=True))
    with pytest.raises(UserError, match=r"from -0\.5 s to 1\.5 s.*windows\.delay"):
        plan(spec, windows={"at": "events", "length": "2s"})
