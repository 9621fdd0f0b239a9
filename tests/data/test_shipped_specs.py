"""The specs in data_shards/, on the public data or on small files laid out as each template expects."""

import numpy as np
import pytest

from brainscale.config.job import Finetune
from brainscale.config.spec import load_spec
from brainscale.data.cohorts import Cohorts
from brainscale.data.planning import plan_store
from brainscale.data.writer import write_store
from brainscale.evaluation.scores import score
from brainscale.evaluation.targets import read_target
from brainscale.report.results import baselines_of
from tests.support.cohorts import bold, save_image, small_job, write
from tests.support.commands import ROOT, run
from tests.support.formats import confounds, cortex, digital, save_cifti, save_confounds, save_edf


def shard(name, tmp_path, *overrides):
    spec = load_spec(f"{ROOT}/data_shards/{name}.yaml", [f"store={tmp_path}/store", *overrides])
    return write_store(plan_store(spec), None)


@pytest.mark.parametrize(
    ("name", "shape", "column", "metric", "known"),
    [
        ("haxby", (96, 530), "trial_type", "accuracy", 0.698),
        ("abide", (740, 200), "diagnosis", "auroc", 0.775),
        ("eeg-arithmetic", (720, 19), "task", "auroc", 0.683),
        ("ssvep", (639, 8), "trial_type", "accuracy", 0.635),
    ],
)
def test_baselines_reach_the_public_data_sets_known_scores(
    tmp_path, shared_data, name, shape, column, metric, known
):
    store = shard(name, tmp_path)
    assert (len(store), len(store.units)) == shape
    target, scores = read_target("head", Finetune(target=column), store.samples, []), []
    # The features are made once for all folds. Their reference point, a mean covariance, needs no labels.
    baselines = baselines_of(Cohorts([store]), np.flatnonzero(store.samples.fold == store.samples.fold[0]))
    for fold in store.samples.fold.unique():
        test = (store.samples.fold == fold).to_numpy()
        fit = np.flatnonzero(~test)
        groups = store.samples["run" if name == "haxby" else "subject"].to_numpy()
        best = baselines.predict(target, fit, np.flatnonzero(test), groups)[0]
        scores.append(score(target, target.values[test], best.outputs)[metric])
    assert np.mean(scores) >= known - 0.01


def test_fmriprep(tmp_path):
    stem = tmp_path / "derivatives/fmriprep/sub-1/ses-1/func/sub-1_ses-1_task-rest"
    affine = np.c_[np.eye(4, 3) * 20, [-90, -126, -72, 1]]
    save_image(
        f"{stem}_space-MNI152NLin2009cAsym_desc-preproc_bold.nii.gz", bold(0, 90, (10, 12, 10)), affine
    )
    save_confounds(f"{stem}_desc-confounds_timeseries.tsv", confounds())
    write(tmp_path / "participants.tsv", "participant_id\tage\nsub-1\t30\n")
    store = shard(
        "templates/fmriprep", tmp_path, f"source.root={tmp_path}/derivatives/fmriprep", "units.voxel_size=20"
    )
    assert store.samples[["session", "age", "length"]].to_numpy().tolist() == [["1", 30, 64]]


def test_hcp(tmp_path):
    for direction in ("LR", "RL"):
        run_name = f"rfMRI_REST1_{direction}"
        path = (
            tmp_path
            / f"100307/MNINonLinear/Results/{run_name}/{run_name}_Atlas_MSMAll_hp2000_clean.dtseries.nii"
        )
        save_cifti(path, np.random.default_rng(0).standard_normal((200, 16)), cortex(range(8)))
    write(tmp_path / "unrestricted.csv", "Subject,Gender\n100307,F\n")
    store = shard("templates/hcp-cifti", tmp_path, f"source.root={tmp_path}")
    assert store.samples[["direction", "Gender"]].to_numpy().tolist() == [["LR", "F"], ["RL", "F"]]


def test_neuromark_trains_without_positions(tmp_path):
    for number in range(1, 5):
        save_image(tmp_path / f"study_sub00{number}_timecourses_ica_s1_.nii", bold(number, 5, (60,)))
    write(
        tmp_path / "components.tsv",
        "name\tsystem\n" + "".join(f"IC{n}\t{'SC' if n < 2 else 'VI'}\n" for n in range(5)),
    )
    write(tmp_path / "participants.tsv", "gift_index\tgroup\n1\ta\n2\tb\n3\ta\n4\tb\n")
    store = shard("templates/neuromark-ica", tmp_path, f"source.root={tmp_path}")
    assert store[0].signal.shape == (1, 5, 60) and store.units.x.isna().all()
    run(small_job(store.url, tmp_path / "run", split=None, pretrain={"steps": 2}))
    assert (tmp_path / "run/finetune/fst/model/config.json").exists()


def test_tuh(tmp_path):
    names = "FP1 FP2 F3 F4 C3 C4 P3 P4 O1 O2 F7 F8 T3 T4 T5 T6 A1 A2 FZ CZ PZ".split()  # noqa: SIM905
    for part, subject, reference, rate in (
        ("train", "aaaaaaac", "REF", 250),
        ("eval", "aaaaaaag", "LE", 256),
    ):
        stem = tmp_path / f"{part}/{subject}/s001_2002/01_tcp_ar/{subject}_s001_t000"
        save_edf(
            f"{stem}.edf",
            [(f"EEG {name}-{reference}", digital(i, 24 * rate)) for i, name in enumerate(names)],
            24,
        )
        write(
            f"{stem}.csv_bi", "# montage\nchannel,start_time,stop_time,label,confidence\nTERM,13,24,seiz,1\n"
        )
    store = shard("templates/tuh-edf", tmp_path, f"source.root={tmp_path}")
    assert store.samples.label.tolist() == ["bckg", "seiz"] * 2 and store[0].signal.shape == (1, 19, 2400)
    assert store[3].present.all() and store.samples.part[0] == "eval"
