"""The commands that run a job on a cluster."""

import logging
import os
import shlex
from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from brainscale.cli.console import JobFile, Overrides
from brainscale.errors import UserError, errors_in

if TYPE_CHECKING:
    from brainscale.config.profile import Profile
    from brainscale.launch.job_request import Request
    from brainscale.launch.submission import Submission

app = typer.Typer()
log = logging.getLogger(__name__)

RunOrJob = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or the job file that names it.")]
Route = Annotated[
    str | None,
    typer.Option(
        "--cluster", metavar="PROFILE", help="How to reach the cluster, unless you submitted from here."
    ),
]


def split_overrides(overrides: list[str] | None) -> tuple[list[str], list[str]]:
    """Those for the job, and those for the profile."""
    every = overrides or []
    for_profile = [each.removeprefix("cluster.") for each in every if each.startswith("cluster.")]
    return [each for each in every if not each.startswith("cluster.")], for_profile


@app.command()
def submit(
    job: JobFile,
    cluster: Annotated[str, typer.Option(metavar="PROFILE", help="Such as cluster/slurm.yaml.")],
    overrides: Overrides = None,
    stage: Annotated[
        Literal["shard", "pretrain", "finetune", "tune"] | None,
        typer.Option(help="Run one stage, or tune. Sharding alone holds no GPUs."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what would be sent, and contact nothing.")
    ] = False,
) -> None:
    """Run a job on a Ray, Slurm or Kubernetes cluster. The same command resumes."""
    from brainscale.config.job import load_job
    from brainscale.config.profile import load_profile
    from brainscale.launch import submission
    from brainscale.launch.job_request import prepare, refuse_secrets

    for_job, for_profile = split_overrides(overrides)
    loaded, profile = load_job(job, for_job), load_profile(cluster, for_profile)
    with errors_in(f"{job} on {cluster}"):
        request, profile = prepare(loaded, profile, stage, for_job)
        refuse_secrets(text := submission.SCHEDULERS[profile.scheduler].render(request, profile))
        if dry_run:
            print(text, end="")
            return
        _check(request, profile)
        print(f"Submitted {submission.submit(request, profile).title}")
    log.info(f"Follow it with: brainscale logs --follow {shlex.quote(request.output)}")


def _check(request: "Request", profile: "Profile") -> None:
    from brainscale.config.job import Job
    from brainscale.launch.job_request import unmounted
    from brainscale.launch.pipeline import check_job
    from brainscale.runtime import storage

    if "output" in (absent := unmounted(request.job, profile)):
        raise UserError(
            f"output: this machine does not mount {request.output}, so it could not follow the job. "
            "Use an s3:// URL, or submit from a machine that mounts it."
        )
    if absent:
        log.warning(f"This machine does not mount {absent[0]}, so the data is checked when the job starts")
    elif request.stage == "tune":
        from brainscale.launch.tuning import check_tuning

        check_tuning(Job.model_validate(request.job))
    else:
        check_job(Job.model_validate(request.job), None if request.stage == "shard" else request.stage)
    storage.check_writable(request.output)


def _locate(run: str, overrides: list[str] | None, cluster: str | None) -> tuple[str, "Submission | None"]:
    """The run's folder, and its latest submission."""
    from brainscale.config.loading import read_yaml, resolve
    from brainscale.config.profile import load_profile
    from brainscale.launch.submission import find
    from brainscale.runtime import storage

    for_job, for_profile = split_overrides(overrides)
    if run.lower().endswith((".yaml", ".yml")):
        # Not `load_job`: the spec and its variables need not be on this machine.
        written = {key: value for key, value in read_yaml(run).items() if key != "data"}
        run = str(
            resolve(written, [each for each in for_job if not each.startswith("data")], run).get("output")
        )
    output = storage.absolute(run.removeprefix("file://"))
    return output, find(output, load_profile(cluster, for_profile) if cluster else None)


def _find(run: str, overrides: list[str] | None, cluster: str | None) -> "Submission":
    output, found = _locate(run, overrides, cluster)
    if found is None:
        raise UserError(
            f"No job has been submitted for {output}. Name the output that `brainscale submit` had."
        )
    return found


@app.command()
def status(run: RunOrJob, overrides: Overrides = None, cluster: Route = None) -> None:
    """Show a local or submitted job's state, and each stage's step, loss, throughput and last checkpoint."""
    from brainscale.cli.console import print_lines
    from brainscale.launch.status import describe_run

    print_lines(describe_run(*_locate(run, overrides, cluster)))


@app.command()
def logs(
    run: RunOrJob,
    overrides: Overrides = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job ends, and exit with its code.")
    ] = False,
    cluster: Route = None,
) -> None:
    """Print a submitted job's log."""
    found = _find(run, overrides, cluster)
    if follow:
        raise typer.Exit(found.follow(lambda text: print(text, end="", flush=True)).exit_code)
    print(found.log()[1], end="")


@app.command()
def stop(run: RunOrJob, overrides: Overrides = None, cluster: Route = None) -> None:
    """Checkpoint a submitted job, and end it. Submitting it again resumes."""
    from brainscale.cli.console import print_lines
    from brainscale.launch.status import describe_job, describe_progress

    found = _find(run, overrides, cluster)
    print_lines(describe_job(found, sighting := found.stop()))
    print_lines(describe_progress(found.journal.output))
    if not sighting.state and found.journal.stop_requested():
        log.info("If the job is in a queue, it stays there, and ends as soon as it starts.")


@app.command(hidden=True)
def on_cluster(
    role: Literal["head", "worker"] | None = None, gpus: int = 0, interface: str | None = None
) -> None:
    """What `submit` has a cluster run. With a role, it first starts Ray on a node of a Slurm allocation."""
    from brainscale.launch import driver

    if role == "worker":
        return driver.serve_as_worker(gpus, interface)
    from brainscale.launch.driver import driving
    from brainscale.launch.job_request import VARIABLE, Request

    request = Request.model_validate_json(os.environ[VARIABLE])
    with driving(request, driver.head_node(request.nodes or 1, gpus, interface) if role else nullcontext()):
        if request.stage == "doctor":
            _check_up(request)
        elif request.stage == "apply":
            from brainscale.cli.orders import carry_out_submitted

            carry_out_submitted(request)
        else:
            _do(request)


def _check_up(request: "Request") -> None:
    from brainscale.config.compute import Compute
    from brainscale.launch.checkup import check_cluster

    check_cluster(Compute.model_validate(request.job["compute"]), request.job["data"], request.nodes)


def _do(request: "Request") -> None:
    from brainscale.cli.console import conclude, print_choice
    from brainscale.config.job import Job
    from brainscale.config.loading import validate
    from brainscale.config.spec import Spec
    from brainscale.data.planning import plan_store
    from brainscale.data.writer import write_store
    from brainscale.launch.job_request import sources
    from brainscale.launch.pipeline import run_job
    from brainscale.runtime.ray_runtime import RayRuntime

    if request.stage == "tune":
        from brainscale.launch.tuning import tune_job

        return print_choice(request.output, tune_job(validate(Job, request.job, "The job")))
    if request.stage != "shard":
        scores = run_job(validate(Job, request.job, "The job"), request.stage)
        return conclude(request.output, scores, request.stage is None)
    for spec in (source for source in sources(request.job) if isinstance(source, dict)):
        write_store(plan_store(validate(Spec, spec, "The spec")), RayRuntime())
