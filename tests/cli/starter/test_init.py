"""`brainscale init` on each layout that it knows. What it writes must pass a run's checks and the schemas."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from brainscale.cli.starter.folder import dataset_name
from brainscale.config.job import load_job
from brainscale.data.planning import plan_store
from brainscale.errors import UserError
from brainscale.launch.pipeline import run_job
from brainscale.runtime import storage
from tests.support.cohorts import bold, save_image, series_cohort, voxel_cohort, write
from tests.support.commands import invoke
from tests.support.coupled import coupled_cohort
from tests.support.formats import confounds, cortex, digital, save_cifti, save_confounds, save_edf
from tests.support.starter import init, targets


def test_haxby_is_decoded_at_events_with_runs_as_groups(shared_data):
    job, spec = init(shared_data / "haxby")
    assert (job.split.group, job.split.folds, targets(job)) == ("run", "fold", [("trial_type", None)])
    assert (
        spec.units.mask == "derivatives/mask.nii.gz" and plan_store(spec).samples.length.tolist() == [9] * 96
    )


def test_abide_keeps_amplitudes_and_is_scored_beside_its_sites(shared_data):
    job, spec = init(shared_data / "abide", "source.recordings=timeseries/sub-00501*.npy")
    assert (spec.units.table, spec.source.repetition_time) == ("units.tsv", "repetition_time")
    assert spec.clean.standardize == "recording" and spec.windows.length is None
    assert targets(job) == [("diagnosis", "autism"), ("sex", None), ("age", None)]
    assert job.finetune["age"].task == "regression" and "site" in job.finetune["diagnosis"].covariates


def test_eeg_is_filtered_and_windowed(shared_data):
    job, spec = init(shared_data / "eeg-arithmetic")
    assert (spec.clean.high_pass, spec.clean.low_pass, spec.windows.length) == (1, 45, "4.0s")
    assert targets(job) == [("task", "arithmetic")]


def test_eeg_trials_keep_their_slow_responses_and_the_job_sets_no_sizes(shared_data):
    for person in ("S001", "S002", "S003"):
        for run in ("R03", "R04"):
            Path(f"motor/{person}").mkdir(parents=True, exist_ok=True)
            Path(f"motor/{person}/{person}{run}.edf").symlink_to(
                shared_data / f"eeg-motor/{person}/{person}{run}.edf"
            )
    shutil.copy(shared_data / "eeg-motor/participants.tsv", "motor")
    job, spec = init("motor")
    assert (spec.clean.high_pass, spec.clean.reference) == (0.3, ["average"])
    assert (spec.windows.at, spec.windows.length, job.split.folds) == ("events", "4.0s", "fold")
    written = yaml.safe_load(Path("x-job.yaml").read_text())
    assert "model" not in written and written["pretrain"] == {}
    assert written["finetune"] == {"trial-type": {"target": "trial_type"}}


def test_the_film_is_split_by_family_and_decoded_once_its_repetition_time_is_known(shared_data, capsys):
    some = "source.recordings=timeseries/sub-00[0-4]*.npy"
    job, _ = init(shared_data / "movie", some)
    assert (job.split.group, job.split.folds, targets(job)[0]) == ("family", "fold", ("sex", None))
    assert "source.repetition_time=" in "".join(capsys.readouterr())
    for name in ("spec", "job"):
        Path(f"x-{name}.yaml").unlink()
    job, spec = init(shared_data / "movie", some, "source.repetition_time=2.4")
    assert (spec.windows.at, spec.windows.length, targets(job)) == ("events", "4.8s", [("trial_type", None)])


def test_a_study_has_one_data_set_name_however_it_is_reached(tmp_path):
    series_cohort(tmp_path / "study", subjects=4)
    Path("study/raw").rename("study/series")
    Path("study/series/participants.tsv").rename("study/participants.tsv")
    shutil.copytree("study/series", "study/derivatives/parcels")
    Path("link").symlink_to("study")
    assert dataset_name(f"{tmp_path}/study/Training/cc200") == "study"
    for name, path in enumerate(["study", "link/", "study/series", "study/derivatives/parcels"]):
        invoke("init", path, "--name", name)
        job = load_job(f"{name}-job.yaml")
        assert job.data.source.dataset == "study" and targets(job)[0][0] == "group"


def test_the_simulated_cohort_at_a_url_runs_as_it_is(bucket):
    coupled_cohort(f"{bucket}/cohort", subjects=10, volumes=20, shape=(4, 4, 3))
    job, spec = init(f"{bucket}/cohort")
    assert (spec.units.mask, spec.units.systems) == ("derivatives/mask.nii.gz", "derivatives/networks.nii.gz")
    assert targets(job) == [("group", "patient"), ("age", None)]
    quick = [
        "compute.launcher=direct",
        "pretrain.steps=1",
        *(f"finetune.{name}.epochs=1" for name in job.finetune),
    ]
    scores = run_job(load_job("x-job.yaml", quick))
    assert {name: each["n"] for name, each in scores.items()} == {"group": 2, "group-fst": 2, "age": 2}


@pytest.mark.parametrize("path", ["study", "study/derivatives/fmriprep"])
def test_fmriprep_takes_the_template_space_with_the_raw_labels_and_events(path):
    affine = np.c_[np.eye(4, 3) * 20, [-90, -126, -72, 1]]
    write("study/participants.tsv", "participant_id\tage\nsub-1\t30\nsub-2\t40\n")
    for subject in "12":
        for task in ("faces", "rest"):
            stem = f"sub-{subject}/ses-1/func/sub-{subject}_ses-1_task-{task}"
            save_image(f"study/{stem}_bold.nii.gz", bold())
            save_confounds(f"study/derivatives/fmriprep/{stem}_desc-confounds_timeseries.tsv", confounds(40))
            for space in ("T1w", "MNI152NLin2009cAsym"):
                derived = f"study/derivatives/fmriprep/{stem}_space-{space}"
                save_image(f"{derived}_desc-preproc_bold.nii.gz", bold(0, 40, (10, 12, 10)), affine)
                save_image(f"{derived}_boldref.nii.gz", np.ones((10, 12, 10)), affine)
        write(
            f"study/{stem.replace('rest', 'faces')}_events.tsv", "onset,duration,trial_type\n10,1,a\n30,1,b"
        )
    job, spec = init(path)
    samples = plan_store(spec).samples
    assert (spec.units.mask, spec.clean.confounds, targets(job)) == (
        "mni152",
        ["simple"],
        [("trial_type", None)],
    )
    assert samples.age.tolist() == [30, 30, 40, 40] and samples.path.str.contains("faces_space-MNI").all()


def test_hcp_takes_the_cleaned_files_and_keeps_families_together():
    for subject in range(100301, 100305):
        for run in ("rfMRI_REST1_LR", "rfMRI_REST1_RL"):
            for version in ("Atlas", "Atlas_MSMAll_hp2000_clean"):
                path = f"hcp/{subject}/MNINonLinear/Results/{run}/{run}_{version}.dtseries.nii"
                save_cifti(path, bold(subject, 8, (20,)), cortex(range(4)))
    save_cifti(
        "hcp/parcels.dlabel.nii", [[1, 1, 2, 2, 3, 3, 4, 4]], cortex(range(4)), dict(enumerate("?abcd"))
    )
    write("hcp/restricted.csv", "Subject,Family_ID,Gender\n100301,1,F\n100302,1,M\n100303,2,F\n100304,2,M\n")
    job, spec = init("hcp")
    assert spec.source.recordings.startswith("{subject}/") and "clean" in spec.source.recordings
    assert (spec.units.atlas, job.split.group, targets(job)) == (
        ["parcels.dlabel.nii"],
        "Family_ID",
        [("Gender", None)],
    )


def test_clinical_eeg_in_folders_by_class_gets_one_rate_and_reference():
    for number, (rate, reference) in enumerate([(100, "REF"), (128, "LE")] * 2):
        signals = [
            (f"EEG {name}-{reference}", digital(i, 8 * rate)) for i, name in enumerate(["FP1", "CZ", "O1"])
        ]
        save_edf(f"eeg/{'controls' if number < 2 else 'epilepsy'}/p{number}.edf", signals, 8)
    job, spec = init("eeg")
    assert (spec.source.recordings, targets(job)) == ("{group}/{subject}.edf", [("group", "epilepsy")])
    assert (spec.clean.resample, spec.clean.reference) == (100, ["average"])


@pytest.mark.parametrize(("duration", "labels"), [(4, [("trial_type", "count")]), (0, [])])
def test_annotated_stretches_are_labels_and_a_few_notes_are_not(duration, labels):
    for number in range(2):
        signals = [(name, digital(i, 800)) for i, name in enumerate(["Fp1", "Cz", "O1"])]
        save_edf(f"eeg/s{number}.edf", signals, 8, notes=[(0, duration, "rest"), (4, duration, "count")])
    job, spec = init("eeg")
    assert targets(job) == labels and spec.windows.at == "grid"


def test_the_users_names_stay_text(tmp_path):
    root, column = tmp_path / "a: ${b} #'\"c", 'dx \\${oc.env:HOME} #"é": *'
    series_cohort(root, subjects=6)
    classes = ["${x}", "control", '"one\nfinetune: null"']
    rows = (f"sub-0{n}\t{classes[n % 2]}\t{classes[1 + n % 2]}\n" for n in range(6))
    write(root / "raw/participants.tsv", f"participant_id\t{column}\tno\n" + "".join(rows))
    job, spec = init(root / "raw")
    assert spec.source.root == str(root / "raw")
    assert targets(job) == [(column, "${x}"), ("no", "one\nfinetune: null")]


def test_a_broken_recording_is_named_and_a_single_one_is_only_pretrained_on(tmp_path):
    series_cohort(tmp_path, subjects=4)
    np.save("raw/sub-02.npy", np.zeros(3))
    assert init("raw")[1].source.allow_failures == 1 and "sub-02.npy" in Path("x-spec.yaml").read_text()
    for name in ("spec", "job"):
        Path(f"x-{name}.yaml").unlink()
    job, _ = init("raw", "source.recordings=sub-01.npy")
    assert job.split is None and not job.finetune


def test_nothing_of_the_users_is_overwritten(tmp_path):
    voxel_cohort(tmp_path)
    own = [
        Path(write(f"out/{name}", "mine"))
        for name in ("cluster/ray.yaml", "schemas/job.schema.json", "raw-job.yaml")
    ]
    with pytest.raises(UserError, match=r"raw-job\.yaml exists.*--name"):
        invoke("init", "raw", "--out", "out")
    assert len(storage.sizes(str(tmp_path / "out"))) == len(own)
    write("out/runs/other/job.yaml", "mine")
    invoke("init", "raw", "--out", "out", "--name", "other")
    assert [path.read_text() for path in own] == ["mine"] * 3 and Path("out/cluster/slurm.yaml").exists()
    assert load_job("out/other-job.yaml").output == str(tmp_path / "out/runs/other-2")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent: It is not a folder"),
        (["notes"], "notes: Found no NIfTI.*source.recordings"),
        (["raw"], "raw: With source.recordings=sub-.*no mask or atlas.*units.mask.*KEY=VALUE"),
        (["raw", "units.msak=brain.nii.gz"], "unknown key units.msak"),
        (["raw", "source=3"], "source"),
    ],
)
def test_what_cannot_be_guessed_gets_one_message_and_no_files(tmp_path, arguments, message):
    voxel_cohort(tmp_path)
    Path("raw/mask.nii.gz").rename("raw/brain.nii.gz")
    write("notes/people.csv", "a,b\n1,2\n")
    with pytest.raises(UserError, match=message):
        invoke("init", *arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes", "raw"]
    assert init("raw", "units.mask=brain.nii.gz")[1].units.mask == "brain.nii.gz"
