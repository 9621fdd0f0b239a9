"""The `brainscale` command. Heavy modules are imported by the command that needs them."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from brainscale.cli import apply, clusters, tools
from brainscale.cli.console import DryRun, JobFile, MaxSteps, Overrides
from brainscale.errors import BrainscaleError, UserError, errors_in
from brainscale.runtime import signals

app = typer.Typer(
    help="Shard brain recordings, pretrain BrainMamba under ZeRO, and fine-tune heads on it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _run(
    job: str, overrides: list[str] | None, only: str | None = None, max_steps: int | None = None
) -> None:
    from brainscale.cli.console import conclude
    from brainscale.config.job import load_job

    loaded = load_job(job, overrides or ())
    from brainscale.launch.pipeline import run_job

    with errors_in(job):
        conclude(loaded.output, run_job(loaded, only, max_steps), only is None)


@app.command()
def demo(
    folder: Annotated[str, typer.Argument(metavar="[DIR]")] = "demo", overrides: Overrides = None
) -> None:
    """Simulate a small cohort, and run the whole job on it."""
    from brainscale.cli.demo import prepare_demo

    _run(prepare_demo(folder), overrides)


@app.command()
def shard(
    spec: Annotated[str, typer.Argument(metavar="SPEC", help="A dataset spec.")],
    overrides: Overrides = None,
    dry_run: DryRun = False,
) -> None:
    """Build or update a store."""
    from brainscale.cli.console import print_lines
    from brainscale.config.spec import load_spec

    loaded = load_spec(spec, overrides or ())
    from brainscale.data.planning import plan_store
    from brainscale.data.writer import write_store
    from brainscale.runtime.ray_runtime import RayRuntime

    with errors_in(spec), RayRuntime() as runtime:
        plan = plan_store(loaded)
        if dry_run:
            from brainscale.cli.describe import describe_plan

            print_lines(describe_plan(plan))
        else:
            write_store(plan, runtime)


@app.command()
def run(job: JobFile, overrides: Overrides = None) -> None:
    """Shard, pretrain, fine-tune and report. The same command resumes."""
    _run(job, overrides)


@app.command()
def pretrain(job: JobFile, overrides: Overrides = None, max_steps: MaxSteps = None) -> None:
    """Shard if need be, and pretrain."""
    _run(job, overrides, "pretrain", max_steps)


@app.command()
def finetune(job: JobFile, overrides: Overrides = None, max_steps: MaxSteps = None) -> None:
    """Fine-tune and score each head."""
    _run(job, overrides, "finetune", max_steps)


@app.command()
def tune(
    job: JobFile,
    overrides: Overrides = None,
    cluster: Annotated[str | None, typer.Option(metavar="PROFILE", help="Submit it as a job.")] = None,
) -> None:
    """Choose among the settings in the job's tune.space, on validation groups. The same command resumes."""
    if cluster:
        return clusters.submit(job, cluster, overrides, "tune")
    from brainscale.cli.console import print_choice
    from brainscale.config.job import load_job

    loaded = load_job(job, overrides or ())
    from brainscale.launch.tuning import tune_job

    with errors_in(job):
        print_choice(loaded.output, tune_job(loaded))


@app.command()
def inspect(
    url: Annotated[str, typer.Argument(metavar="URL")],
    overrides: Overrides = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read everything, and check every checksum.")
    ] = False,
) -> None:
    """Describe a store, run, checkpoint or model, or estimate what a job will need.

    To size a job without its data, add cohort.people=N cohort.units=N cohort.time_points=N.
    """
    from brainscale.cli.console import print_lines

    if url.lower().endswith((".yaml", ".yml")):
        from brainscale.cli.estimate import describe_job
        from brainscale.config.job import load_job
        from brainscale.launch.sizing.described import split_cohort

        for_job, cohort = split_cohort(overrides or ())
        job = load_job(url, for_job)
        with errors_in(url):
            print_lines(describe_job(job, cohort))
    elif overrides:
        raise UserError(f"{url} is not a job file, so {overrides[0]} cannot apply. Remove it.")
    else:
        from brainscale.cli.describe import describe

        print_lines(describe(url, verify))


@app.command()
def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A job's output, finished or not, or a store.")],
    out: Annotated[str | None, typer.Option(metavar="FILE", help="In place of RUN/report.html.")] = None,
) -> None:
    """Write a run's report, or a store's quality page: one HTML page that opens offline."""
    from brainscale.report.page import write_report

    write_report(run, out)


app.add_typer(apply.app)
app.add_typer(clusters.app)
app.add_typer(tools.app)


@app.callback()
def _start() -> None:
    from brainscale.cli.console import log_to_console

    log_to_console()


def ask_for_huge_pages() -> None:
    """Before torch allocates anything. On a whole brain, page faults would take a third of a step."""
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):  # or torch would warn
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def main() -> None:
    ask_for_huge_pages()
    # As it exits, Python would spend most of a second searching torch's objects for garbage.
    atexit.register(gc.freeze)
    try:
        with signals.interrupt_at_once():
            app(prog_name="brainscale")
    except (BrainscaleError, signals.Interrupted) as error:
        from brainscale.runtime.storage import redact

        print(redact(f"brainscale: {error}"), file=sys.stderr)
        sys.exit(error.exit_code)
