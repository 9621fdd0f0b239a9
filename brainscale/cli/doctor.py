"""The command that checks devices, kernels and storage."""

import typer

app = typer.Typer()
