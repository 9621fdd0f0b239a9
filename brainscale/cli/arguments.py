"""The arguments that several commands take."""

from typing import Annotated

import typer

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="A job file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as compute.workers=2.", show_default=False),
]
MaxSteps = Annotated[
    int | None, typer.Option(min=1, help="Checkpoint and stop after this step of the schedule.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and write nothing.")]
