"""The commands that run a job on a cluster."""

import typer

app = typer.Typer()
