"""Tables meet their recordings as BIDS matches them, and planning says which found nothing."""

import numpy as np
import pandas as pd
import pytest

from brainscale.errors import UserError
from brainscale.recordings.bids import Notes
from brainscale.recordings.joins import without_codes
from tests.support.cohorts import bold, plan, save_image, write
from tests.support.formats import spec_for

EVENTS = "onset\tduration\ttrial_type\n0\t10\t{}\n"


def planned(root, paths, pattern="**/*.npy", **source):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        np.save(root / path, np.random.default_rng(0).standard_normal((10, 3)))
    return plan(spec_for(root, pattern, source={"repetition_time": 1} | source, windows={"length": 10}))


def test_leading_zeros_do_not_part_a_run_from_its_tables(tmp_path):
    for run in (1, 10):
        write(tmp_path / f"sub-1_run-{run:02d}_events.tsv", EVENTS.format(f"r{run}"))
    write(tmp_path / "sub-1_scans.tsv", "filename\tfold\nsub-1_run-01_bold.nii\t3\nsub-1_run-10_bold.nii\t4")
    paths = ["sub-1_run-1_seg-a_timeseries.npy", "sub-1_run-10_seg-a_timeseries.npy"]
    for source in ({}, {"events": "sub-{subject}_run-{run}_events.tsv"}):
        samples = planned(tmp_path, paths, **source).samples.sort_values("fold")
        assert samples[["trial_type", "fold"]].to_numpy().tolist() == [["r1", 3], ["r10", 4]]


@pytest.mark.parametrize("root", ["", "derivatives/xcp_d"])
def test_a_derivative_gets_the_raw_tables_from_either_root(tmp_path, root):
    stem = "sub-1/ses-a/func/sub-1_ses-a_task-x"
    write(tmp_path / "participants.tsv", "participant_id\tsex\nsub-1\tF")
    write(tmp_path / "sub-1/sub-1_sessions.tsv", "session_id\tage\nses-a\t9")
    write(tmp_path / "task-x_events.tsv", EVENTS.format("general"))
    write(tmp_path / f"{stem}_events.tsv", EVENTS.format("raw"))
    path = f"derivatives/xcp_d/{stem}_timeseries.npy".removeprefix(f"{root}/")
    samples = planned(tmp_path / root, [path]).samples
    assert samples[["sex", "age", "trial_type"]].to_numpy().tolist() == [["F", 9, "raw"]]
    save_image(tmp_path / f"{stem}_bold.nii.gz", bold(volumes=14))
    with pytest.raises(UserError, match=r"10 volumes, and the raw run .* has 14.*source\.start_time"):
        planned(tmp_path / root, [path])
    write(tmp_path / f"derivatives/xcp_d/{stem}_events.tsv", EVENTS.format("own"))
    assert planned(tmp_path / root, [path]).samples.trial_type.tolist() == ["own"]


def test_recordings_with_no_row_or_no_events_are_counted_and_named(tmp_path):
    paths = [f"sub-{n}.npy" for n in range(1, 7)]
    assert planned(tmp_path, paths).notes == []
    write(tmp_path / "participants.tsv", "participant_id\tage\n1\t30\n2\t31")
    write(tmp_path / "sub-1_events.tsv", EVENTS.format("a"))
    no_events, no_row = planned(tmp_path, paths, where={"subject": "!= 6"}).notes
    assert no_events.startswith("4 recording(s) have no events") and no_events.endswith("sub-4.npy, ...")
    assert no_row.startswith("3 recording(s) have no row in participants.tsv") and "sub-5.npy" in no_row


def test_an_id_joins_without_the_signs_that_bids_forbids(tmp_path):
    write(tmp_path / "participants.tsv", "participant_id,age\nNDAR_INV01,1\n002_S_0295,2\n1_11,3\nsub_07,4")
    paths = ["sub-002S0295.npy", "sub-07.npy", "sub-111.npy", "sub-NDARINV01.npy"]
    assert planned(tmp_path, paths).samples.age.fillna(0).tolist() == [2, 4, 0, 1]


def test_a_row_for_each_session_labels_its_own_recording(tmp_path):
    write(tmp_path / "participants.tsv", "participant_id,Visit,sex,age\n1,01,F,9\n1,02,F,11\n2,01,M,8")
    paths = ["1_1.npy", "1_2.npy", "2_1.npy", "2_2.npy"]
    found = planned(tmp_path, paths, "{subject}_{session}.npy")
    assert found.samples.age.fillna(0).tolist() == [9, 11, 8, 0] and "2_2.npy" in found.notes[0]
    assert found.participant_columns == ["sex"]
    with pytest.raises(UserError, match=r"by Visit, put \{session\} in source\.recordings"):
        planned(tmp_path, paths, "{subject}_1.npy")


def test_a_table_of_scans_names_their_people_and_a_glob_joins_many_tables(tmp_path):
    for scan, person in enumerate(["07", "7", "8"]):
        write(tmp_path / f"{scan}/about.csv", f"Image,Subject,age,sex\n{scan},{person},{20 + scan},F")
    paths, source = [f"{scan}/a.npy" for scan in range(3)], {"participants": "*/about.csv"}
    found = planned(
        tmp_path, paths, "{scan}/a.npy", id_column=["x", "Image"], subject_column="Subject", **source
    )
    assert found.samples.subject.tolist() == ["07", "07", "8"] and found.participant_columns == ["sex"]
    write(tmp_path / "0/about.csv", "Image,age\n0,20")
    with pytest.raises(UserError, match=r"Name the column of ids in source\.id_column"):
        planned(tmp_path, paths, "{subject}/a.npy", **source)


@pytest.mark.parametrize(
    ("cells", "missing"),
    [
        ("101 95 -9999 120 -9999.0", "-9999 -9999.0"),
        ("1203500 998000 -999", "-999"),
        ("3 4 999 888 5 2", "999 888"),
        ("21 25 30 22 24 99", "99"),
        ("1 2 5 4 3 -9", "-9"),
        ("101 95 120 88 110 -1", "-1"),
        ("-0.5 1.2 -99 0.3", "-99"),
        ("R L -9999 R", "-9999"),
        ("7 . 8", "."),
        # These are values.
        ("99 120 125", ""),
        ("61 70 85 77 64 99", ""),
        ("850 999 1100 910 760", ""),
        ("-1 1 1 1 1 1 -1", ""),
        ("-1 0 1 2 3 4", ""),
        ("-100 -99 40 100", ""),
    ],
)
def test_a_usual_code_is_missing_only_far_from_the_other_values(cells, missing):
    table, notes = pd.DataFrame({"score": cells.split()}), Notes()
    assert table.score[without_codes(table, None, notes, "t").score.isna()].tolist() == missing.split()
    assert all(code in "".join(notes.lines()) for code in missing.split())


def test_codes_go_before_filters_and_the_spec_can_list_or_keep_them(tmp_path):
    def ages(**source):
        return planned(tmp_path, [f"sub-{n}.npy" for n in range(4)], **source).samples.age.fillna(-1).tolist()

    write(tmp_path / "participants.tsv", "participant_id,age\n0,-9999\n1,0\n2,15\n3,90+")
    assert ages(where={"age": "< 18"}) == [0, 15]
    assert ages(missing=["0"]) == ages(missing={"Age": "0.0"}) == [-1, -1, 15, 90]
    assert ages(missing={"age": []}) == [-9999, 0, 15, 90]


def test_null_is_a_condition_but_no_number(tmp_path):
    write(tmp_path / "sub-1_events.tsv", "onset\tduration\ttrial_type\trt\n0\t10\tnull\tnull")
    assert planned(tmp_path, ["sub-1.npy"]).samples.trial_type.tolist() == ["null"]
