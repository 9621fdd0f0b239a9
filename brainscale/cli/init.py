"""The command that writes a spec and a job for a data folder."""

import typer

app = typer.Typer()
