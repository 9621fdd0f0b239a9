"""The command that writes a spec and a job for a data folder."""

import shlex
from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def init(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A folder or URL that holds recordings.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="Keys of the spec to set instead of guessing, such as units.mask=brain.nii.gz.",
            show_default=False,
        ),
    ] = None,
    out: Annotated[str, typer.Option(metavar="DIR", help="Where to write.")] = ".",
    name: Annotated[
        str | None, typer.Option(help="Of the files, the store and the run. Unset, PATH's.")
    ] = None,
) -> None:
    """Write a commented spec and job for a data folder, with cluster profiles and JSON Schemas."""
    from brainscale.cli.output import print_lines
    from brainscale.starter.files import write_starter

    spec, job = write_starter(path, out, name, overrides or ())
    print_lines(
        [f"Wrote {spec} and {job}. Check their guesses, and then:", f"  brainscale run {shlex.quote(job)}"]
    )
