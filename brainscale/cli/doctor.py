"""The command that checks devices, kernels and storage."""

from collections.abc import Iterator
from importlib import metadata
from typing import Annotated

import typer

from brainscale.cli.clusters import split_overrides
from brainscale.errors import BrainscaleError, UserError

app = typer.Typer()


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _devices(failures: list[BrainscaleError]) -> Iterator[str]:
    import psutil
    import torch
    from rich.filesize import decimal

    from brainscale import kernels

    devices = {
        torch.device("cpu"): f"{torch.get_num_threads()} threads, {decimal(psutil.virtual_memory().total)}"
    }
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        devices[torch.device("cuda", index)] = (
            f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {decimal(gpu.total_memory)}"
        )
    for device, description in devices.items():
        yield f"{device}: {description}"
        try:
            chosen = kernels.backend_name(device)
        except BrainscaleError as error:
            chosen = None
            # BRAINSCALE_SCAN can suit only one kind of device, and training takes GPUs if there are any.
            if device.type == "cuda" or len(devices) == 1:
                failures.append(error)
        for name in kernels.candidates(device):
            state = kernels.fault(name, device) or ("works, and is used" if name == chosen else "works")
            yield f"  {name:<11}{state}"
    if len(devices) == 1:
        yield f"cuda: {'torch sees no GPU' if torch.version.cuda else 'this torch is built without CUDA'}"
        yield from (
            f"  {name:<11}needs a GPU" for name, each in kernels.BACKENDS.items() if each.device == "cuda"
        )


def _kernel_cache() -> str:
    try:
        from brainscale.jit import cache_root
    except ImportError:
        return "none, because Numba is missing"
    return str(
        cache_root() or "none, so each process compiles anew. Set NUMBA_CACHE_DIR to a writable folder"
    )


def _on_cluster(file: str, urls: list[str], overrides: list[str]) -> int:
    """Submits the checks as a job, shows its log, and returns its exit code."""
    from brainscale.cli.output import explained
    from brainscale.clusters.request import prepare_checkup, refuse_secrets
    from brainscale.clusters.submission import SCHEDULERS, see_through
    from brainscale.config.profile import load_profile

    profile = load_profile(file, overrides)
    with explained(file):
        request, profile = prepare_checkup(urls, profile)
        refuse_secrets(SCHEDULERS[profile.scheduler].render(request, profile))
        return see_through(request, profile, lambda text: print(text, end="", flush=True))


def _time_job(file: str, overrides: list[str]) -> None:
    from brainscale.cli.estimate import measure_job
    from brainscale.cli.output import explained, print_lines
    from brainscale.config.cohort import split_cohort
    from brainscale.config.job import load_job

    for_job, cohort = split_cohort(overrides)
    job = load_job(file, for_job)
    with explained(file):
        print_lines(measure_job(job, cohort))


@app.command()
def doctor(
    urls: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[URL]... | JOB [KEY=VALUE]...",
            help="Folders to try, each with a small file that is deleted again. On a cluster, stores too. "
            "Or a job, whose steps are timed on this machine for `inspect`.",
        ),
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="PROFILE", help="Check every node of a cluster, in a short job.")
    ] = None,
) -> None:
    """Check devices, scan back ends and storage, or time a job's steps."""
    if urls and urls[0].lower().endswith((".yaml", ".yml")):
        if cluster:
            raise UserError("A job is timed on the machine at hand. Drop --cluster, and run this on a node.")
        return _time_job(urls[0], urls[1:])
    if cluster:
        raise typer.Exit(_on_cluster(cluster, *split_overrides(urls)))
    from brainscale import storage
    from brainscale.cli.output import print_lines
    from brainscale.storage.probe import try_folder

    failures: list[BrainscaleError] = []
    print(
        ", ".join(map(_version, ["brainscale", "torch", "deepspeed", "ray", "numba", "triton", "mamba-ssm"]))
    )
    print_lines(_devices(failures))
    print(f"kernel cache: {_kernel_cache()}")
    for url in urls or ():
        try:
            state = try_folder(storage.absolute(url))
        except BrainscaleError as error:
            state = "failed"
            failures.append(error)
        print_lines([f"{url}: {state}"])
    if failures:
        raise type(failures[0])("\n".join(dict.fromkeys(map(str, failures))))
