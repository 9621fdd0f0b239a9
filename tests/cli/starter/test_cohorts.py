"""`brainscale init` at the first try, on cohorts as they are published and as labs keep them."""

import re
import shlex
from pathlib import Path

import mne
import numpy as np
import pandas as pd
import pytest

from brainscale.data.planning import plan_store
from brainscale.errors import UserError
from tests.support.cohorts import save_image, write
from tests.support.commands import invoke
from tests.support.formats import digital, save_edf
from tests.support.starter import init, targets

PEOPLE = range(12)


def save_series(path, shape=(20, 6), smooth=False, **options):
    values = np.random.default_rng(list(path.encode())).standard_normal(shape)
    values = values.cumsum(axis=1) if smooth else values
    write(path, "")
    np.save(path, values) if path.endswith(".npy") else np.savetxt(path, values, "%.4f", **options)


def save_table(path, **columns):
    write(path, pd.DataFrame(columns).to_csv(index=False))


def save_atlas(path, labels):
    save_image(path, np.array(labels, np.int16).reshape(-1, 1, 1).repeat(2, axis=1).repeat(2, axis=2))


def cycle(*values):
    return np.resize(values, len(PEOPLE))


def offered(text):
    """The overrides in a message, as a shell would pass them on."""
    return [shlex.split(each)[0] for each in re.findall(r"source\.recordings=\S+", text)]


def test_three_atlases_with_regions_in_rows_and_a_table_in_another_folder(capsys):
    ids = [f"sub-{44 + 2 * person:03d}" for person in PEOPLE]
    for person, name in enumerate(ids):
        for atlas, regions in (("aal", 8), ("cc200", 12), ("ho", 7)):
            save_series(f"cni/Training/{name}/timeseries_{atlas}.csv", (regions, 30), delimiter=",")
        save_table(f"cni/Training/{name}/phenotypic.csv", Subj=[name], DX=[("ADHD", "Control")[person % 2]])
    columns = {
        "Subj": ids,
        "Sex": cycle("M", "M", "F"),
        "Age": cycle(8.5, 9, 10, 11),
        "DX": cycle("ADHD", "Control"),
    }
    save_table("cni/SupportingInfo/phenotypic_training.csv", **columns)
    write("cni/SupportingInfo/labels_aal.csv", "\n".join(map(str, range(2001, 2009))))
    save_atlas("cni/SupportingInfo/aal_MNI_V4.nii", range(2001, 2009))
    save_atlas("cni/SupportingInfo/cc200_atlas_2mm.nii.gz", range(1, 13))
    job, spec = init("cni")
    assert targets(job) == [("DX", "ADHD"), ("Sex", None), ("Age", None)]
    assert (spec.source.id_column, spec.source.transpose) == ("Subj", True)
    units = plan_store(spec).units.table
    assert len(units) == 8 and units.x.notna().all()
    cc200, ho = offered("".join(capsys.readouterr()))
    assert ho.endswith("timeseries_ho.csv")
    for name in ("spec", "job"):
        Path(f"x-{name}.yaml").unlink()
    assert init("cni", cc200)[1].units.atlas == ["SupportingInfo/cc200_atlas_2mm.nii.gz"]


@pytest.mark.parametrize(
    ("name", "shapes", "smooth"),
    [("tc", [(6, 30)] * 3 + [(6, 25)], False), ("tc", [(6, 30)] * 4, True), ("aal", [(116, 30)] * 4, False)],
    ids=["by the lengths", "by the signal", "by the atlas"],
)
def test_regions_in_rows_are_recognised_with_no_table(name, shapes, smooth):
    for person, shape in enumerate(shapes):
        save_series(f"raw/{1001 + person}_{name}.npy", shape, smooth)
    plan = plan_store(init("raw")[1])
    assert (len(plan.units.table), plan.recordings.time_points[0], plan.failures) == (*shapes[0], {})


def test_atlases_with_unknown_names_are_told_apart_by_shape():
    for person in PEOPLE:
        for atlas, regions in (("coarse", 6), ("fine", 9)):
            save_series(f"raw/{1001 + person}/{atlas}.npy", (20, regions))
    assert init("raw")[1].source.recordings == "{subject}/coarse.npy"


def test_a_published_division_is_kept_and_subjects_own_tables_are_joined():
    for person in PEOPLE:
        folder = f"raw/{'Training' if person < 8 else 'Validation'}/sub-{person:03d}"
        save_series(f"{folder}/timeseries.csv", delimiter=",")
        save_table(
            f"{folder}/phenotypic.csv", Subj=[f"sub-{person:03d}"], DX=[("ADHD", "Control")[person % 2]]
        )
    job, spec = init("raw")
    assert (job.split.folds, job.split.test, targets(job)) == ("subset", "Validation", [("DX", "ADHD")])
    assert spec.source.participants == ["*/*/phenotypic.csv"]


def test_abide_as_nilearn_downloads_it():
    sites = cycle("Pitt", "MaxMun_a", "UM_1")
    files = [f"{site}_{50003 + person:07d}" for person, site in enumerate(sites)]
    for name in files:
        for strategy in ("filt_noglobal", "nofilt_noglobal"):
            header = "\t".join(f"#{label}" for label in range(1, 7))
            save_series(
                f"pcp/cpac/{strategy}/{name}_rois_cc200.1D", delimiter="\t", header=header, comments=""
            )
    ids = [50003 + person for person in PEOPLE]
    columns = {
        "Unnamed: 0": PEOPLE,
        "SUB_ID": ids,
        "X": PEOPLE,
        "subject": ids,
        "SITE_ID": sites,
        "FILE_ID": files,
    }
    save_table(
        "pcp/Phenotypic_V1_0b_preprocessed1.csv", **columns, DX_GROUP=cycle(1, 2), SEX=cycle(1, 1, 2, 2)
    )
    job, spec = init("pcp")
    assert targets(job) == [("DX_GROUP", None), ("SEX", None)]
    assert sorted(map(int, plan_store(spec).recordings.subject)) == ids


def test_adhd_200_with_a_table_for_each_site():
    for site, ids in {"KKI": range(1018959, 1018965), "Peking_1": range(2207418, 2207424)}.items():
        for number in ids:
            for version in ("sfnwmrda", "snwmrda"):
                for run in range(1, 2 + number % 2):
                    save_series(f"adhd/{site}/{number}/{version}{number}_session_1_rest_{run}_aal_TCs.1D")
        columns = {"ScanDir ID": ids, "Gender": [0, 1, 1] * 2, "DX": [0, 1] * 3}
        save_table(f"adhd/{site}/{site}_phenotypic.csv", **columns)
    job, spec = init("adhd")
    recordings = plan_store(spec).recordings
    assert (len(recordings), recordings.subject.nunique(), targets(job)[0]) == (18, 12, ("DX", None))
    assert recordings.DX.notna().all() and "sfnwmrda" in spec.source.recordings


def test_hcps_node_time_series_get_their_families_from_a_second_table():
    ids = [100206, 100307, 100408, 100610, 101006, 101107, 110411, 110613, 111009, 111211, 120111, 120212]
    for number in ids:
        for size in (15, 25):
            save_series(f"hcp/node_timeseries/3T_HCP1200_MSMAll_d{size}_ts2/{number}.txt", (30, size))
    save_table(
        "hcp/unrestricted_me.csv", Subject=ids, Gender=cycle("F", "M"), Age=cycle("22-25", "26-30", "31-35")
    )
    save_table("hcp/sheet2.csv", Code=ids, Family_ID=[f"5{person // 2}_8" for person in PEOPLE])
    job, spec = init("hcp")
    assert (job.split.group, targets(job)[0]) == ("Family_ID", ("Gender", None))
    assert len(plan_store(spec).recordings) == 12


@pytest.mark.parametrize("column", ["FamID", "rel_family_id", "Twin pair"])
def test_a_blank_family_is_refused_and_either_remedy_works(column):
    for person in PEOPLE:
        save_series(f"raw/sub-{person}.npy")
    families = [None, *(f"f{person // 2}" for person in PEOPLE[1:])]
    save_table("raw/people.csv", id=PEOPLE, family_history=cycle("y", "n"), **{column: families})
    with pytest.raises(UserError, match=r"blank for 1 subject.*split\.group=subject") as error:
        invoke("init", "raw")
    assert init("raw", re.search(r"'(source.where.*)'", str(error.value))[1])[0].split.group == column
    invoke("init", "raw", "split.group=subject")
    assert "group: subject" in Path("raw-job.yaml").read_text()


def test_openneuro_eeg_with_events_for_one_task_and_no_trial_type():
    for person in range(1, 4):
        for task in ("oddball", "rest", "sleep"):
            stem = f"ds000001/sub-0{person}/eeg/sub-0{person}_task-{task}"
            signals = [
                (name, digital([person, len(task), i], 3000)) for i, name in enumerate(["Fz", "Cz", "Pz"])
            ]
            save_edf(f"{stem}_eeg.edf", signals, 30)
            if task == "oddball":
                rows = "".join(f"{onset}\tn/a\tS {1 + onset % 3 // 2}\n" for onset in range(1, 25))
                write(f"{stem}_events.tsv", f"onset\tduration\tvalue\n{rows}")
    job, spec = init("ds000001")
    assert (spec.source.where, targets(job)) == ({"task": ["oddball"]}, [("value", None)])
    assert (spec.windows.at, spec.clean.high_pass) == ("events", 0.3)


@pytest.mark.parametrize("epoched", [False, True])
def test_trials_are_found_on_a_trigger_channel_and_in_epoched_files(epoched):
    Path("raw").mkdir()
    for person in range(1, 4):
        values = np.random.default_rng(person).standard_normal((4, 3000)) * 1e-5
        values[3] = 0
        values[3, 100:2500:100] = np.resize([1, 2], 24)
        info = mne.create_info(["Fz", "Cz", "Pz", "STI 014"], 100, ["eeg"] * 3 + ["stim"])
        raw = mne.io.RawArray(values, info)
        if epoched:
            mne.Epochs(raw, mne.find_events(raw), tmin=-0.1, tmax=0.5).save(f"raw/P{person}-epo.fif")
        else:
            raw.save(f"raw/P{person}_raw.fif")
    job, spec = init("raw")
    assert (targets(job), len(plan_store(spec).samples)) == ([("trial_type", None)], 72)


def visits(form):
    """Writes three visits of each person, and returns their table."""
    rows = [
        {
            "patient": 1001 + person,
            "scan": 83421 + 7 * (3 * person + visit),
            "day": f"201{5 + visit}05{10 + person}",
        }
        | {"dx": ("AD", "CN")[person % 2]}
        for person in PEOPLE
        for visit in range(3)
    ]
    for row in rows:
        save_series("raw/" + form.format(**row))
    return pd.DataFrame(rows)


def people_in(spec):
    return plan_store(spec).recordings.subject.astype(int).value_counts().to_dict()


THREE_EACH = {1001 + person: 3 for person in PEOPLE}


def test_visits_by_date_are_one_persons():
    visits("{dx}/{patient}_{day}.npy")
    job, spec = init("raw")
    assert (people_in(spec), job.split.group, targets(job)) == (THREE_EACH, "subject", [("group", "AD")])


def test_two_numbers_are_refused_with_a_pattern_for_each():
    visits("{dx}/{scan}_{patient}.npy")
    with pytest.raises(UserError, match="Cannot tell who the person is") as error:
        invoke("init", "raw")
    assert not list(Path().glob("*.yaml"))
    assert people_in(init("raw", offered(str(error.value))[1])[1]) == THREE_EACH


@pytest.mark.parametrize("form", ["{scan}.npy", "scan{scan}.npy", "{patient}_{scan}.npy", "sub-{scan}.npy"])
def test_a_table_of_scans_says_whose_each_is(form):
    visits(form).rename(columns={"scan": "ImageID", "patient": "PatientID"}).to_csv(
        "raw/list.csv", index=False
    )
    job, spec = init("raw")
    assert (people_in(spec), targets(job)[0]) == (THREE_EACH, ("dx", "AD"))


def test_a_table_among_the_recordings_is_not_one_and_row_numbers_are_not_ids():
    for person in PEOPLE:
        save_series(f"raw/{person + 1}.csv", delimiter=",")
    save_table("raw/info.csv", row=range(1, 13), code=range(12, 0, -1), dx=cycle("AD", "CN"))
    save_table("raw/extra/regions.csv", id=range(1, 41), lobe=["frontal", "parietal"] * 20)
    recordings = plan_store(init("raw")[1]).recordings.set_index("subject")
    assert len(recordings) == 12 and recordings.dx["12"] == "AD" and "lobe" not in recordings


def test_the_family_and_the_diagnosis_are_found_at_the_end_of_a_wide_table():
    for person in PEOPLE:
        save_series(f"raw/sub-{person}.npy")
    scores = {f"score{number}": np.arange(12) * 1.5 + number for number in range(300)}
    families = [f"f{person // 2}" for person in PEOPLE]
    save_table("raw/people.csv", eid=PEOPLE, **scores, family=families, dx=cycle("AD", "CN"))
    job, _ = init("raw")
    assert (job.split.group, targets(job)[0]) == ("family", ("dx", "AD"))
