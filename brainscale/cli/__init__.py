"""The `brainscale` command. Heavy modules are imported by the command that needs them."""

import sys
from typing import Annotated

import typer

from brainscale import signals
from brainscale.errors import BrainscaleError

app = typer.Typer(
    help="Shard brain recordings, pretrain BrainMamba under ZeRO, and fine-tune heads on it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="A job file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as compute.workers=2.", show_default=False),
]
MaxSteps = Annotated[
    int | None, typer.Option(min=1, help="Checkpoint and stop after this step of the schedule.")
]


def _run(
    job: str, overrides: list[str] | None, only: str | None = None, max_steps: int | None = None
) -> None:
    from brainscale.cli.output import explained, print_scores
    from brainscale.config.job import load_job

    loaded = load_job(job, overrides or ())
    from brainscale.pipeline import run_job

    with explained(job):
        print_scores(run_job(loaded, only, max_steps))


@app.command()
def demo(
    folder: Annotated[str, typer.Argument(metavar="[DIR]")] = "demo", overrides: Overrides = None
) -> None:
    """Simulate a small cohort, and run the whole job on it."""
    from brainscale.cli.demo import prepare_demo

    _run(prepare_demo(folder), overrides)


@app.command()
def shard(
    spec: Annotated[str, typer.Argument(metavar="SPEC", help="A dataset spec.")], overrides: Overrides = None
) -> None:
    """Build or update a store."""
    from brainscale.cli.output import explained
    from brainscale.config.spec import load_spec

    loaded = load_spec(spec, overrides or ())
    from brainscale import pipeline

    with explained(spec):
        pipeline.shard(loaded)


@app.command()
def run(job: JobFile, overrides: Overrides = None) -> None:
    """Shard, pretrain and fine-tune. The same command resumes."""
    _run(job, overrides)


@app.command()
def pretrain(job: JobFile, overrides: Overrides = None, max_steps: MaxSteps = None) -> None:
    """Shard if need be, and pretrain."""
    _run(job, overrides, "pretrain", max_steps)


@app.command()
def finetune(job: JobFile, overrides: Overrides = None, max_steps: MaxSteps = None) -> None:
    """Fine-tune and score each head."""
    _run(job, overrides, "finetune", max_steps)


@app.callback()
def _start() -> None:
    from brainscale.cli.output import log_to_console

    log_to_console()


def main() -> None:
    try:
        with signals.interrupt_at_once():
            app(prog_name="brainscale")
    except (BrainscaleError, signals.Interrupted) as error:
        from brainscale.storage import redact

        print(redact(f"brainscale: {error}"), file=sys.stderr)
        sys.exit(error.exit_code)
