"""`inspect JOB` and `doctor JOB` on a cohort that is only described."""

import re

import pytest

from brainscale.config.job import Job
from brainscale.config.loading import validate
from brainscale.errors import UserError
from brainscale.launch.sizing import timing
from brainscale.launch.sizing.described import Cohort
from brainscale.launch.sizing.needs import SizedJob, store_needs
from brainscale.runtime import storage
from tests.support.cohorts import build, merged, save_yaml, series_cohort, small_job
from tests.support.commands import invoke

COHORT = ["cohort.people=500", "cohort.units=12", "cohort.time_points=40"]


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Nothing that it names exists."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = {"root": str(tmp_path / "absent"), "recordings": "sub-*/*.nii.gz"}
    head = {"target": "diagnosis", "where": {"site": "A"}, "positive": "ill", "controls": True}
    values = {
        "data": {"store": str(tmp_path / "store"), "source": source, "windows": {"length": 16}},
        "output": str(tmp_path / "run"),
        "split": {"group": "family", "folds": "site", "test": "B"},
        "model": {"preset": "tiny", "width": 10, "sources": 5, "state": 4},
        "compute": {"device": "cpu", "threads": 1, "workers": 4, "micro_batch_size": 2},
        "pretrain": {"batch_size": 8},
        "finetune": {"ill": head | {"batch_size": 8}},
    }
    return save_yaml(tmp_path / "job.yaml", values)


@pytest.fixture
def printed(capsys):
    def call(*arguments):
        invoke(*arguments)
        return capsys.readouterr().out

    return call


def test_a_description_gives_the_plan_and_the_size_of_the_real_cohort(tmp_path):
    spec = merged(series_cohort(tmp_path), windows={"length": 6, "stride": 4, "per_sample": 2})
    spec["windows"]["max_per_recording"] = 2
    job = validate(Job, small_job(spec, tmp_path / "run", split=None), "job")
    described, real = SizedJob(job, Cohort(people=24, units=13, time_points=22)), SizedJob(job, None)
    for ours, theirs in zip(described.stages(), real.stages(), strict=True):
        assert ours.plan.steps == theirs.plan.steps and ours.plan.config.lr == theirs.plan.config.lr
        assert ours.plan.architecture.shape == theirs.plan.architecture.shape
    needs, store = store_needs(described.sources[0]), build(spec)
    assert (needs.recordings, needs.samples) == (24, len(store))
    # A tar pads each member to a block of 512 bytes.
    assert needs.sample_bytes == pytest.approx(store.samples["size"].sum(), abs=512 * len(store))


def test_time_is_given_only_once_doctor_has_measured_that_step_on_this_device(job, printed, tmp_path):
    before = printed("inspect", job, *COHORT)
    assert "1000 samples of 12 units" in before and "in 1,000 files" in before and "core-hours" in before
    assert "training time: unknown" in before and "B/s" not in before
    assert "controls/no_scans: " in before
    measured = printed("doctor", job, *COHORT)
    assert len(re.findall(r"[\d.]+ s for 2 sample", measured)) == 4, measured
    after = printed("inspect", job, *COHORT, "cohort.people=5000")
    assert "training time: about" in after and after.count("B/s") == 4
    for change in ("cohort.units=13", "model.width=12", "compute.workers=2", "compute.threads=2"):
        assert "training time: unknown" in printed("inspect", job, *COHORT, change), change
    assert set(storage.names(str(tmp_path))) == {"cache", "job.yaml"}


def test_time_and_reads_follow_from_the_rate_of_a_gpu_that_another_machine_measured(
    job, printed, monkeypatch
):
    from brainscale.config.job import load_job

    arguments = ["compute.device=cuda", "split=null", "finetune=null", "pretrain.steps=7200", "seed=[0,1]"]
    sized = SizedJob(load_job(job, arguments), Cohort(people=500, units=12, time_points=40))
    monkeypatch.setattr(timing, "device_name", lambda _: "a card")
    timing.record_rates(next(sized.stages()), 2.0)
    monkeypatch.setattr(timing, "device_name", lambda _: None)
    text = printed("inspect", job, *COHORT, *arguments)
    assert "memory per GPU" in text and "about 4 hours, at 2 s a step on a card" in text
    assert "training time: about 8 hours, or 32 GPU-hours" in text
    read, rate = map(float, re.search(r"reads: ([\d.]+) kB a step, or ([\d.]+) kB/s", text).groups())
    assert rate == pytest.approx(read / 2, abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "add cohort.people=N"),
        (COHORT[:2], "cohort.time_points"),
        ([*COHORT, "cohort.voxels=3"], "unknown key cohort.voxels"),
        ([*COHORT, "cohort.time_points=9"], "no window fits in its 9 time points"),
        ([*COHORT, "data.windows.length=30s"], "Give cohort.repetition_time"),
        ([*COHORT, "data.windows.at=events", "cohort.rate=1"], "Give cohort.events"),
        ([*COHORT, "cohort.people=1000000000000"], "the limit is"),
        ([*COHORT, "cohort.units=1000000000"], "the limit is"),
    ],
)
def test_a_description_that_does_not_settle_the_samples_is_refused(job, arguments, message):
    with pytest.raises(UserError, match=message):
        invoke("inspect", job, *arguments)


def test_a_heads_memory_grows_with_the_samples_that_it_is_solved_on_up_to_their_limit(tmp_path):
    values = {"data": str(tmp_path / "store"), "output": str(tmp_path / "run"), "compute": {"cache_mb": 0}}
    job = validate(Job, values | {"finetune": {"ill": {"target": "ill", "batch_size": 8}}}, "job")

    def memory(people):
        (stage,) = SizedJob(job, Cohort(people=people, units=200, time_points=64)).stages()
        return stage.host_memory - stage.footprint.host

    # The linear path reads 8,256 connections, of at most 4,096 samples.
    assert memory(100) < 4 * 4096 * 8256 < memory(8000) == memory(9000) < 2**31


def test_a_head_with_context_needs_the_memory_of_the_windows_that_it_reads(job):
    from brainscale.config.job import load_job

    def step_bytes(context, samples):
        arguments = ["pretrain=null", "finetune.ill.controls=false", f"finetune.ill.context={context}"]
        (stage,) = SizedJob(load_job(job, arguments), Cohort(people=50, units=12, time_points=160)).stages()
        return stage._peak(samples)

    assert step_bytes(8, 1) >= step_bytes(1, 8) > step_bytes(1, 1)
