"""`init` and then `run`, and the papers' recipes, on small made-up copies of the big studies' layouts."""

import itertools

import mne
import numpy as np
import pytest
from scipy.io import savemat

from brainscale.config.job import load_job
from brainscale.data.planning import plan_store
from brainscale.errors import UserError
from brainscale.launch.pipeline import check_job, run_job
from tests.support.cohorts import save_image, write
from tests.support.commands import ROOT
from tests.support.formats import cells, cortex, digital, save_cifti, save_ctf, save_edf
from tests.support.starter import init, targets

PEOPLE = range(6)
SEEDS = itertools.count()
HCP_IDS = [100307 + 101 * n for n in PEOPLE]


def noise(*shape):
    return digital(next(SEEDS), shape).astype(np.float32)


def assert_runs(job):
    """Trains the first head for one epoch."""
    name, *others = job.finetune
    quick = ["compute.launcher=direct", "model.preset=tiny", "pretrain=null", f"finetune.{name}.epochs=1"]
    job = load_job("x-job.yaml", [*quick, *(f"finetune.{other}=null" for other in others)])
    assert run_job(job)[name]["n"] > 0


def check_recipe(name, *overrides):
    check_job(load_job(f"{ROOT}/jobs/papers/{name}.yaml", ["data=x-spec.yaml", *overrides]))


def hcp_tables(folder, ids):
    rows = "".join(f"{each},{'FM'[n % 2]},{('22-25', '26-30')[n % 2]}\n" for n, each in enumerate(ids))
    write(f"{folder}/unrestricted.csv", f"Subject,Gender,Age\n{rows}")
    rows = "".join(f"{each},{23 + 3 * (n % 2) + n % 3},5{n}_8{n}\n" for n, each in enumerate(ids))
    write(f"{folder}/RESTRICTED.csv", f"Subject,Age_in_Yrs,Family_ID\n{rows}")


def hcp(rest_versions):
    hcp_tables("hcp", HCP_IDS)
    conditions = {"tfMRI_MOTOR": ["lh", "rf"], "tfMRI_WM": ["0bk_body", "2bk_body"], "rfMRI_REST1": []}
    for subject, (task, names), direction in itertools.product(HCP_IDS, conditions.items(), ("LR", "RL")):
        folder = f"hcp/{subject}/MNINonLinear/Results/{(run := f'{task}_{direction}')}"
        for version in ["Atlas_MSMAll"] if names else rest_versions:
            save_cifti(f"{folder}/{run}_{version}.dtseries.nii", noise(50, 8), cortex(range(4)))
        for image in (f"{run}_SBRef", f"{run}_Jacobian", "PhaseOne_gdc_dc"):
            save_image(f"{folder}/{image}.nii.gz", noise(2, 2, 2))
        for number, name in enumerate(names):
            write(f"{folder}/EVs/{name}.txt", f"{3.6 + 14.4 * number}\t8.64\t1\n")
            write(f"{folder}/EVs/all_bk_cor.txt", "5\t2.5\t1\n")
            write(f"{folder}/EVs/Sync.txt", "31500\n")
        np.savetxt(f"{folder}/Movement_Regressors.txt", noise(50, 12), "%12.5f")


def test_hcps_task_runs_are_decoded_at_their_blocks():
    hcp(["Atlas_MSMAll"])
    job, spec = init("hcp")
    samples = plan_store(spec).samples
    assert (job.split.group, targets(job), len(samples)) == ("Family_ID", [("trial_type", None)], 48)
    assert set(zip(samples.task, samples.trial_type, samples.start, samples.length, strict=True)) == {
        ("MOTOR", "lh", 5, 12),
        ("MOTOR", "rf", 25, 12),
        ("WM", "0bk_body", 5, 12),
        ("WM", "2bk_body", 25, 12),
    }
    check_recipe("brainmamba-hcp")
    assert_runs(job)


def test_hcps_cleaned_rest_runs_get_no_other_runs_events(capsys):
    hcp(["Atlas_MSMAll_hp2000_clean"])
    job, spec = init("hcp")
    samples = plan_store(spec).samples
    assert samples.path.str.contains("REST1.*clean").tolist() == [True] * 12 and spec.source.events is None
    assert targets(job)[0] == ("Gender", None) and "tfMRI" in "".join(capsys.readouterr())
    assert_runs(job)


def test_tuhs_seizures_are_two_classes_and_its_pairs_need_no_reference():
    for n, part in enumerate(["train"] * 4 + ["dev", "eval"]):
        person, (montage, reference, rate) = (
            f"aaaaa{'bcdfgh'[n]}x{'kmnpqr'[n]}",
            [("01_tcp_ar", "REF", 128), ("02_tcp_le", "LE", 100)][n % 2],
        )
        for take, row in enumerate(["0,12,bckg", "4,8,seiz"]):
            stem = f"tuh/{part}/{person}/s001_201{n}/{montage}/{person}_s001_t00{take}"
            save_edf(
                f"{stem}.edf",
                [(f"EEG {name}-{reference}", noise(12 * rate)) for name in ("FP1", "F7", "T3", "A1")],
                12,
            )
            head = "# version = csv_v1.0.0\nchannel,start_time,stop_time,label,confidence\n"
            write(f"{stem}.csv_bi", f"{head}TERM,{row},1\n")
            write(f"{stem}.csv", f"{head}FP1-F7,{row.replace('seiz', 'fnsz')},1\n")
    job, spec = init("tuh", "units.channels=[FP1-F7,F7-T3,A1-T3]")
    assert plan_store(spec).samples.label.tolist() == ["bckg", "bckg", "bckg", "bckg", "seiz", "bckg"] * 6
    assert (targets(job), job.split.test, spec.clean.reference) == ([("label", "seiz")], "eval", None)
    check_recipe("brainmamba-tuh-eeg")
    assert_runs(job)


def test_an_spm_study_gives_its_last_step_with_its_conditions_and_motion(capsys):
    save_image("spm/mask.nii", np.ones((2, 2, 2)))
    for n in PEOPLE:
        folder, name = f"spm/s0{n}/func", f"fM0022{n}"
        for step, time in itertools.product(("", "r", "swr"), range(4, 28)):
            save_image(f"{folder}/{step}{name}_{time:03d}.nii", noise(2, 2, 2))
        for other in (f"func/mean{name}_004", "struct/y_sM", *(f"model/beta_000{k}" for k in range(1, 6))):
            save_image(f"spm/s0{n}/{other}.nii", noise(2, 2, 2))
        np.savetxt(f"{folder}/rp_{name}_004.txt", noise(24, 6))
        conditions = {
            "names": cells("face", "house"),
            "onsets": cells([2.0, 14], 8.0),
            "durations": cells(4, 4),
        }
        savemat(f"spm/s0{n}/conditions.mat", conditions)
    with pytest.raises(UserError, match=r"source\.onsets_in"):
        init("spm")
    job, spec = init("spm", "source.onsets_in=scans")
    samples = plan_store(spec).samples
    assert samples.path.str.contains("func/swr").all() and spec.clean.confounds == ["*"]
    assert (
        list(zip(samples.start, samples.trial_type, strict=True))
        == [(2, "face"), (8, "house"), (14, "face")] * 6
    )
    assert "earlier steps" in "".join(capsys.readouterr())
    assert_runs(job)


def test_a_gift_folder_gives_each_persons_time_courses():
    hcp_tables("gift", range(1, 7))
    for whose in [*(f"sub00{n + 1}" for n in PEOPLE), "mean", "std", "tmap"]:
        save_image(f"gift/a_{whose}_timecourses_ica_s1_.nii", noise(40, 9))
        save_image(f"gift/a_{whose}_component_ica_s1_.nii", noise(2, 2, 2, 9))
    save_image("gift/aMask.nii", np.ones((2, 2, 2)))
    for n in PEOPLE:
        savemat(f"gift/a_ica_c{n + 1}-1.mat", {"tc": noise(40, 9), "ic": noise(9, 8)})
    job, spec = init("gift", "source.repetition_time=0.72")
    planned = plan_store(spec)
    assert planned.recordings.time_points.tolist() == [40] * 6 and len(planned.units.table) == 9
    assert planned.recordings.Gender.tolist() == list("FMFMFM")
    check_recipe("fst-mamba-hcp")
    assert_runs(job)


def test_bids_meg_takes_no_empty_room():
    for stem in [f"sub-0{n}/meg/sub-0{n}_task-images_run-{n % 5}" for n in PEOPLE]:
        save_ctf(f"meg/{stem}_meg.ds", noise(5, 1200))
        rows = "".join(
            f"{k + 0.5}\t0.5\t{'ab'[k % 2]}\t{'ab'[k % 2]}\t{('natural', 'other')[k % 2]}\n"
            for k in range(10)
        )
        write(f"meg/{stem}_events.tsv", f"onset\tduration\ttrial_type\tcategory\tscene\n{rows}")
    for stem in ("sub-emptyroom/meg/sub-emptyroom_task-noise", "sub-01/meg/sub-01_task-noise"):
        save_ctf(f"meg/{stem}_meg.ds", noise(5, 1200))
    job, spec = init("meg")
    samples = plan_store(spec).samples
    assert samples.trial_type.tolist() == list("ab") * 30 and samples.start[:2].tolist() == [50, 150]
    check_recipe("brainmamba-bvfc-meg")
    assert_runs(job)


def test_mnes_files_of_events_are_events_and_no_recordings():
    info = mne.create_info(["MEG 0111", "MEG 0121"], 100, "mag")
    for person in ("ann", "bo"):
        write(stem := f"meg/{person}/audio_raw", "")
        mne.io.RawArray(noise(2, 500), info, first_samp=50).save(f"{stem}.fif")
        mne.write_events(f"{stem}-eve.fif", np.array([[100, 0, 1], [300, 0, 2]]))
    samples = plan_store(init("meg")[1]).samples
    assert list(zip(samples.start, samples.trial_type, strict=True)) == [(50, 1), (250, 2)] * 2


def test_scored_epochs_are_the_samples_and_their_number_is_the_target():
    for n in range(3):
        save_edf(f"eeg/sub-{n}_eeg.edf", [("Fpz", noise(18_000))], 180)
        rows = "".join(f"{15 * k}\t15\t{30 + 4 * k + n}\n" for k in range(12))
        write(f"eeg/sub-{n}_events.tsv", f"onset\tduration\tdepth\n{rows}")
    job, spec = init("eeg")
    assert (spec.windows.at, spec.windows.length, spec.clean.reference) == ("events", "15.0s", None)
    assert (job.finetune["depth"].task, job.finetune["depth"].target) == ("regression", "depth")


def test_abcds_table_is_found_and_joined_by_visit():
    visits = {"baselineYear1Arm1": "baseline_year_1_arm_1", "2YearFollowUpYArm1": "2_year_follow_up_y_arm_1"}
    rows = ["src_subject_id,eventname,interview_age"]
    for n, (later, (label, name)) in itertools.product(PEOPLE, enumerate(visits.items())):
        person = f"INVA{n}X7K"
        save_cifti(f"abcd/sub-NDAR{person}_ses-{label}_bold.dtseries.nii", noise(9, 8), cortex(range(4)))
        rows.append(f"NDAR_{person},{name},{110 + n + 24 * later}")
    write("abcd/abcd_y_lt.csv", "\n".join(rows))
    assert plan_store(init("abcd")[1]).recordings.interview_age[:4].tolist() == [134, 110, 135, 111]


@pytest.mark.parametrize(
    "names", [("ROISignals_{}", "ROICorrelation_FisherZ_{}", "ROI_OrderKey_{}"), ("{}_ts", "{}_fc")]
)
def test_results_beside_each_persons_series_are_left_out(names):
    for n in PEOPLE:
        series = noise(30, 5)
        for name, values in zip(names, (series, np.corrcoef(series.T), noise(5, 3)), strict=False):
            np.savetxt(write(f"results/{name.format(f'Sub00{n}')}.txt", ""), values)
    assert plan_store(init("results")[1]).recordings.time_points.tolist() == [30] * 6
