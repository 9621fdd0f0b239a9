"""Credentials go only where the user has said, whatever the run folder names."""

import json

import pytest

from brainscale.config.profile import load_profile
from brainscale.errors import DamagedError
from brainscale.launch import submission
from brainscale.launch.job_request import Request
from brainscale.launch.scheduler import Journal, Report, State
from tests.support.commands import ROOT

ROUTES = {
    "ray": ("address", "http://named.invalid:8265", "http://planted.invalid:8265"),
    "kuberay": ("context", "named", "planted"),
}


@pytest.fixture(params=ROUTES)
def submitted(request, tmp_path, monkeypatch):
    """A submitted run. The scheduler only notes the route by which it is asked."""
    key, named, planted = ROUTES[request.param]
    kind, asked = submission.SCHEDULERS[request.param], []

    def answering(answer):
        return lambda job: asked.append(getattr(job, key)) or answer

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "user"))
    monkeypatch.setattr(kind, "submit", lambda sent, _: kind(name=sent.name, namespace="n", **{key: named}))
    for method, answer in {"state": State("Done", True), "log": "", "cancel": None}.items():
        monkeypatch.setattr(kind, method, answering(answer))
    profile = load_profile(str(ROOT / f"cluster/{request.param}.yaml"), [f"{key}={named}"])
    output = tmp_path / "run"
    sent = Request(name="brainscale-a", job={"output": str(output)}, stage=None, nodes=1, wait=1, seconds=1)
    submission.submit(sent, profile)
    Journal(str(output), sent.name).write(Report("finished", 0))

    def routes(folder=output, profile=None):
        """Those that `status`, `logs` and `stop` take."""
        asked.clear()
        found = submission.find(str(folder), profile)
        found.follow(str)
        found.log()
        assert found.stop().report.state == "finished"
        return set(asked)

    def plant(**fields):
        record = json.loads((output / "cluster/submission.json").read_text())
        record["job"] |= fields or {key: planted}
        (output / "cluster/submission.json").write_text(json.dumps(record))

    return routes, plant, profile, named


def test_a_changed_route_is_not_taken_and_the_profiles_is(submitted):
    routes, plant, profile, named = submitted
    assert routes() == {named}
    plant()
    assert routes() == set()
    assert routes(profile=profile) == {named}
    assert routes(profile=load_profile(str(ROOT / "cluster/slurm.yaml"))) == set()


@pytest.mark.parametrize("submitted", ["kuberay"], indirect=True)
def test_a_profile_without_a_context_means_kubectls_own(submitted):
    routes, plant, *_ = submitted
    plant()
    assert routes(profile=load_profile(str(ROOT / "cluster/kuberay.yaml"))) == {None}


def test_another_users_run_is_read_from_its_folder_alone(submitted, tmp_path, monkeypatch):
    routes, *_ = submitted
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "colleague"))
    assert routes() == set()
    assert "--cluster PROFILE" in submission.find(str(tmp_path / "run")).look().silence


def test_a_record_holds_only_for_its_own_run_and_for_our_own_names(submitted, tmp_path):
    routes, plant, *_ = submitted
    assert routes((tmp_path / "run").rename(tmp_path / "moved")) == set()
    (tmp_path / "moved").rename(tmp_path / "run")
    plant(name="../../elsewhere")
    with pytest.raises(DamagedError, match="not as `submit` wrote it"):
        routes()
