"""Events as other tools write them, and rows that are for one channel or one of several recordings."""

import mne
import numpy as np
import pytest
from scipy.io import savemat

from brainscale.errors import UserError
from tests.support.cohorts import plan, write
from tests.support.formats import cells, digital, save_edf, spec_for

AT_EVENTS, GRID = {"at": "events", "length": 2}, {"length": "2s"}


def fmri(tmp_path, events, **source):
    """One run of 50 volumes, 2 s apart."""
    np.save(tmp_path / "sub-1_run-2.npy", digital(0, (50, 3)))
    source |= {"events": events, "repetition_time": 2}
    return spec_for(tmp_path, "*.npy", source=source, windows=AT_EVENTS)


def eeg(tmp_path, events=None, names=("sub-1",), pattern="*.edf"):
    signals = [
        (f"EEG {name}-REF", digital(seed, 1000)) for seed, name in enumerate(["FP1", "F7", "FP2", "F8"])
    ]
    for name in names:
        save_edf(tmp_path / f"{name}.edf", signals, 10)
    return spec_for(tmp_path, pattern, source={"events": events}, windows=GRID)


def found(planned):
    return list(zip(planned.samples.start, planned.samples.trial_type, strict=True))


def test_each_three_column_file_is_a_condition(tmp_path):
    files = {
        "left_hand": "10\t12\t1\r\n 5.0e+01  12  1\r\n",
        "foot": "30,12,1\n",
        "correct": "12 2 1\n34 2 1\n",  # trials within the blocks
        "bad_motion": "50 2 1\n",
        "missed": "0 0 0\n",
        "error": "",
        "Sync": "12345\n",
    }
    for name, text in files.items():
        write(tmp_path / f"onsets/run2_{name}.txt", text)
    planned = plan(fmri(tmp_path, "{folder}/onsets/run{run}_*.txt"))
    assert found(planned) == [(5, "left_hand"), (15, "foot")] and "lie within" in planned.notes[0]
    assert found(plan(fmri(tmp_path, "onsets/run{run}_correct.txt"))) == [
        (6, "run2_correct"),
        (17, "run2_correct"),
    ]
    write(tmp_path / "onsets/run2_notes.txt", "Moved a lot.")
    with pytest.raises(UserError, match="8 files match"):
        plan(fmri(tmp_path, "onsets/run{run}_*.txt"))


def test_spms_conditions_are_read_in_the_unit_that_fits_or_is_given(tmp_path):
    def save(names, onsets, durations):
        savemat(
            tmp_path / "design.mat",
            {"names": cells(*names), "onsets": cells(*onsets), "durations": cells(*durations)},
        )

    save(["face", "none", "house"], [np.array([10.0, 80]), np.zeros(0), 30.0], [4.0, 0.0, 6.0])
    planned = plan(fmri(tmp_path, "design.mat"))
    assert found(planned) == [(5, "face"), (15, "house"), (40, "face")]
    assert planned.samples.duration.tolist() == [4, 6, 4]
    save(["face"], [np.array([[10.0], [20]])], [np.array([2.0, 3])])
    with pytest.raises(UserError, match=r"both in seconds and in scans.*source\.onsets_in"):
        plan(fmri(tmp_path, "design.mat"))
    in_scans = plan(fmri(tmp_path, "design.mat", onsets_in="scans"))
    assert found(in_scans) == [(10, "face"), (20, "face")] and in_scans.samples.duration.tolist() == [4, 6]
    assert found(plan(fmri(tmp_path, "design.mat", onsets_in="seconds"))) == [(5, "face"), (10, "face")]


@pytest.mark.parametrize("ending", ["fif", "txt"])
def test_mnes_events_count_from_the_start_of_the_acquisition(tmp_path, ending):
    info = mne.create_info(["Fz", "Cz"], 100, "eeg")
    mne.io.RawArray(digital(0, (2, 1000)), info, first_samp=4000).save(tmp_path / "sub-1_raw.fif")
    mne.write_events(tmp_path / f"sub-1_raw-eve.{ending}", np.array([[4200, 0, 3], [4700, 0, 12]]))
    spec = spec_for(tmp_path, "*_raw.fif", source={"events": "{stem}-eve." + ending}, windows=AT_EVENTS)
    assert found(plan(spec)) == [(200, 3), (700, 12)]


@pytest.mark.parametrize(
    ("ending", "text"),
    [
        (
            "tse_bi",
            "# a note\nversion = tse_v1.0.0\n\n0 2.5 bckg 1.0\n2.5\t6.2\tseiz\t1.0\n6.2 10 bckg 1.0\n",
        ),
        (
            "csv_bi",
            "# version = csv_v1.0.0\nchannel,start_time,stop_time,label,confidence\nTERM,2.5,6.2,seiz,1\n",
        ),
        ("csv", "channel,start_time,stop_time,label,confidence\nFP2-F8,0,10,bckg,1\nFP1-F7,2.5,6.2,seiz,1\n"),
    ],
)
def test_a_seizure_has_its_time_and_the_rest_is_background(tmp_path, ending, text):
    write(tmp_path / f"sub-1.{ending}", text)
    assert plan(eeg(tmp_path, "{stem}." + ending)).samples.label.tolist() == [
        "bckg",
        "seiz",
        "seiz",
        "bckg",
        "bckg",
    ]


def test_a_row_for_a_channel_applies_where_the_units_show_it(tmp_path):
    rows = [
        "2\t2\tspike\tFP1-F7",
        "2\t2\tspike\tF7-T3",
        "6\t2\tspike\tFP2-F8",
        "0\t2\tBAD\tECG",
        "8\t2\tBAD\tF8",
    ]
    write(tmp_path / "sub-1_events.tsv", "\n".join(["onset\tduration\ttrial_type\tchannel", *rows]))
    spec = eeg(tmp_path)
    assert found(plan(spec, windows=AT_EVENTS)) == [(200, "spike"), (600, "spike")]
    assert plan(spec).samples.start.tolist() == [0, 200, 400, 600]
    left = plan(spec, units={"channels": ["Fp1", "F7"]}).samples.trial_type
    assert left.tolist() == ["background", "spike", *["background"] * 3]


@pytest.mark.parametrize(
    ("columns", "first", "second"),
    [
        ("File Name", "data/p1_2.edf", "P2_1.EDF"),
        ("record", "p1_2", "p2_1"),
        ("subject,run", "p1,02", "p2,1"),
    ],
)
def test_a_shared_table_gives_each_recording_its_own_rows(tmp_path, columns, first, second):
    write(
        tmp_path / "seizures.csv", f"{columns},start,end,label\n{first},2,4,seizure\n{second},6,10,seizure\n"
    )
    samples = plan(eeg(tmp_path, "seizures.csv", ["p1_1", "p1_2", "p2_1"], "{subject}_{run}.edf")).samples
    seizures = samples[samples.label == "seizure"]
    assert list(zip(seizures.path, seizures.onset, strict=True)) == [
        ("p1_2.edf", 2),
        ("p2_1.edf", 6),
        ("p2_1.edf", 8),
    ]
    assert len(samples) == 15


def test_a_table_of_several_runs_needs_the_recordings_run(tmp_path):
    write(tmp_path / "p1.csv", "run,filename,onset,duration,label\n1,a.png,2,2,a\n2,b.png,2,2,b\n")
    with pytest.raises(UserError, match=r"Put \{run\} in source\.recordings"):
        plan(eeg(tmp_path, "{subject}.csv", ["p1_2"], "{subject}_?.edf"))
    assert plan(eeg(tmp_path, "{subject}.csv", ["p1_2"], "{subject}_{run}.edf")).samples.label[1] == "b"


@pytest.mark.parametrize("blank", ["", "\ttrial_type"])
def test_labels_under_other_names_reach_the_grid(tmp_path, blank):
    write(
        tmp_path / "sub-1_events.tsv",
        f"onset\tduration\teyes\tdepth{blank}\n0\t4\topen\t80.5\n4\t4\tshut\t40\n",
    )
    samples = plan(eeg(tmp_path)).samples
    assert samples.eyes.tolist() == ["open", "open", "shut", "shut", "background"]
    np.testing.assert_array_equal(samples.depth, [80.5, 80.5, 40, 40, np.nan])


@pytest.mark.parametrize("cell", ["#DIV/0!", "inf", "about 10"])
def test_a_row_of_a_condition_that_is_not_numbers_is_refused(tmp_path, cell):
    write(tmp_path / "face.txt", f"# exported\n{cell}\t4\t1\n30\t4\t1\n")
    with pytest.raises(UserError, match="Nor is each of its lines three numbers"):
        plan(fmri(tmp_path, "face.txt"))
