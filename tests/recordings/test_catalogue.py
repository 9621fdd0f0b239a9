import numpy as np
import pytest

from brainscale.errors import UserError
from tests.support.cohorts import bold, build, plan, save_image, series_cohort, voxel_cohort, write

EVENTS = "raw/sub-01/func/sub-01_task-a_events.tsv"


def test_placeholders_become_columns_and_ids_join_whatever_their_zeros(tmp_path):
    spec, raw = series_cohort(tmp_path, subjects=1), tmp_path / "raw"
    for name in ("MAX_MUN_0051318", "NYU_0050772"):
        np.savetxt(raw / f"{name}_rois.1D", np.load(raw / "sub-00.npy"), header="1\t2", delimiter="\t")
    write(raw / "people.csv", "SUB_ID,DX,size\n50772,1,tall\n51318,2,short\n9,1,\n")
    store = build(spec, source={"recordings": "{site}_{subject}_rois.1D", "participants": "people.csv"})
    rows = store.samples[["site", "subject", "DX", "label_size"]].to_numpy().tolist()
    assert rows == [["MAX_MUN", "0051318", 2, "short"], ["NYU", "0050772", 1, "tall"]]
    assert store.participant_columns == ["DX", "label_size"]
    np.testing.assert_array_equal(store.recording(0), build(spec).recording(0))


def test_scans_and_sessions_tables_join_and_where_selects(tmp_path):
    spec, raw = voxel_cohort(tmp_path, subjects=0), tmp_path / "raw"
    for session in "12":
        name = f"sub-01_ses-{session}_task-a_space-X_desc-preproc_bold.nii"
        save_image(raw / f"sub-01/ses-{session}/func/{name}", bold())
    write(raw / "participants.tsv", "participant_id\tage\tsex\nsub-01\t30\tF\n")
    write(raw / "sub-01/sub-01_sessions.tsv", "session_id\tAge\nses-2\t32\n")
    write(
        raw / "sub-01/ses-2/sub-01_ses-2_scans.tsv",
        "filename\tfold\nfunc/sub-01_ses-2_task-a_bold.nii.gz\t4\n",
    )
    source = {"recordings": "sub-*/**/*_bold.nii"}
    both = plan(spec, source=source)
    assert both.recordings.Age.tolist() == [30, 32] and both.participant_columns == ["sex"]
    assert plan(spec, source=source | {"where": {"session": "02", "SEX": "f"}}).recordings.fold.tolist() == [
        4
    ]


def test_without_bids_names_a_recording_gets_only_its_own_companions(tmp_path):
    spec, raw = series_cohort(tmp_path, subjects=1), tmp_path / "raw"
    for name in "AB":
        np.save(raw / f"{name}_rest.npy", np.load(raw / "sub-00.npy"))
    write(raw / "B_rest.json", '{"RepetitionTime": 3}')
    write(raw / "scans.tsv", "filename\tfold\nB_rest.npy\t1\n")
    write(raw / "B_events.tsv", "onset\tduration\ttrial_type\n0\t60\ttask\n")
    planned = plan(
        spec, source={"recordings": "{subject}_rest.npy", "participants": []}, windows={"length": 20}
    )
    for column in (planned.recordings.repetition_time, planned.samples.fold, planned.samples.trial_type):
        assert column.isna().tolist() == [True, False]


def test_linked_folders_are_followed(tmp_path):
    spec = voxel_cohort(tmp_path)
    (tmp_path / "raw/sub-02").symlink_to((tmp_path / "raw/sub-02").rename(tmp_path / "elsewhere"))
    assert plan(spec).recordings.subject.tolist() == ["01", "02"]


def test_an_interval_without_a_label_is_not_background(tmp_path):
    spec = voxel_cohort(tmp_path, subjects=1)
    write(tmp_path / EVENTS, "onset\tduration\ttrial_type\n20\t20\tn/a\n45\t15\ta\n65\tn/a\tb\n")
    found = plan(spec, windows={"length": 10}).samples.trial_type
    assert found.fillna("").tolist() == ["background", "", "a", ""]


def test_events_that_do_not_fit_are_left_out_and_counted(tmp_path):
    spec = voxel_cohort(tmp_path, subjects=1)
    rows = ["60\t8\tlast", "10\t12\tfirst", "n/a\t8\tblank", "70\t8\tlate", "-9\t8\tearly", "31\t6\tn/a"]
    write(tmp_path / EVENTS, "\n".join(["Onset\tDuration\tTrial_Type", *rows]))
    store = build(spec, windows={"at": "events", "length": "10s", "delay": 2})
    assert store.samples.start.tolist() == [7, 18, 32] and store.manifest["left_out"] == 3
    assert store.samples.trial_type.fillna("").tolist() == ["first", "", "last"]
    np.testing.assert_array_equal(store[2].signal[0], store.recording(0)[:, 32:37])
    assert plan(spec, windows={"at": "events"}).samples.length.tolist() == [6, 3, 4, 4]


@pytest.mark.parametrize(
    ("file", "text", "changes", "message"),
    [
        (None, "", {"source": {"recordings": "*.xyz"}}, r"no files match \*.xyz under"),
        (None, "", {"source": {"recordings": "mask.nii.gz"}}, "names no subject"),
        (None, "", {"source": {"recordings": "*{subject}.nii"}}, r"cannot match \*\{subject\}"),
        (None, "", {"source": {"recordings": "{0}_bold.nii"}}, "Name a placeholder with a word"),
        (None, "", {"source": {"recordings": "**_bold.nii"}}, "only for whole folders"),
        ("sub-01/func/sub-01_task-a_MSMAll_bold.nii.gz", "", {}, "differ in MSMAll"),
        (None, "", {"source": {"where": {"task": "b"}}}, "no recording has task b"),
        (None, "", {"windows": {"length": 41}}, "gives no sample"),
        (None, "", {"windows": {"at": "events"}}, "has no events.tsv"),
        (None, "", {"clean": {"low_pass": 0.3}}, "only up to 0.25 Hz"),
        ("participants.tsv", "participant_id\nsub-01\n1", {}, "lines 2 and 3 are both for 1"),
        ("participants.tsv", "participant_id\nsub-77", {}, "no row for any"),
        ("sub-01/func/sub-01_task-a_echo-2_bold.nii", "", {}, "differ in echo"),
        ("sub-01/func/sub-01_task-a_bold.nii", "", {}, "differ in gz"),
        ("sub-1/func/sub-1_task-a_bold.nii", "", {}, "one person or two"),
    ],
)
def test_a_mistake_is_explained(tmp_path, file, text, changes, message):
    spec = voxel_cohort(tmp_path)
    if file:
        write(tmp_path / "raw" / file, text)
    with pytest.raises(UserError, match=message):
        plan(spec, **changes)


@pytest.mark.parametrize(
    ("array", "message"), [(np.ones((13, 30)), "source.transpose"), (np.ones((9, 13), object), "object")]
)
def test_an_array_that_is_not_time_by_units_is_refused(tmp_path, array, message):
    spec = series_cohort(tmp_path, subjects=2)
    spec["source"]["recordings"] = "sub-01.npy"
    np.save(tmp_path / "raw/sub-01.npy", array)
    with pytest.raises(UserError, match=message):
        plan(spec)
