"""The commands around a job: `init`, `fetch`, `prune`, `compare` and `doctor`."""

import os
import posixpath
import shlex
from collections.abc import Iterator
from importlib import metadata
from typing import Annotated

import typer

from brainscale.cli.clusters import split_overrides
from brainscale.cli.console import DryRun
from brainscale.errors import BrainscaleError, UserError, errors_in
from brainscale.recordings.fetch import NAMES

# The command that writes a spec and a job for a data folder.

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
    from brainscale.cli.console import print_lines
    from brainscale.cli.starter.files import write_starter

    spec, job = write_starter(path, out, name, overrides or ())
    print_lines(
        [f"Wrote {spec} and {job}. Check their guesses, and then:", f"  brainscale run {shlex.quote(job)}"]
    )


# The command that downloads a public data set.


@app.command()
def fetch(
    name: Annotated[str, typer.Argument(metavar="NAME", help=f"One of {', '.join(NAMES)}.")],
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="It goes to DIR/NAME. Unset, $BRAINSCALE_DATA.")
    ] = None,
    subjects: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="How many people. Unset, all, or 18 of eeg-motor.")
    ] = None,
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="A server with a copy of the published folder.")
    ] = None,
) -> None:
    """Download a public data set, and lay it out for its shipped spec and job."""
    usual = os.environ.get("BRAINSCALE_DATA")
    if not (folder := out or usual):
        raise UserError(
            "The shipped jobs read their data from the folder BRAINSCALE_DATA, which is not set. Run "
            "`export BRAINSCALE_DATA=~/brainscale-data` first, or name a folder with --out."
        )
    from brainscale.cli.console import print_lines
    from brainscale.recordings.fetch.datasets import DATASETS, fetch_dataset

    target = fetch_dataset(name, folder, subjects, mirror)
    setting = "" if folder == usual else f"BRAINSCALE_DATA={shlex.quote(str(target.parent))} "
    print_lines(
        [
            *DATASETS[name].terms(),
            f"The data set is in {target}. In brainscale's checkout, this trains on it:",
            f"  {setting}brainscale run jobs/{name}.yaml",
        ]
    )


# `brainscale prune`.


@app.command()
def prune(
    store: Annotated[str, typer.Argument(metavar="STORE")],
    keep: Annotated[
        list[str] | None, typer.Option(help="A version, or a run whose versions, to keep too.")
    ] = None,
    drop: Annotated[
        list[str] | None, typer.Option(metavar="VERSION", help="A version to delete though runs may use it.")
    ] = None,
    dry_run: DryRun = False,
) -> None:
    """Delete the old versions of a store that no run uses."""
    from rich.filesize import decimal

    from brainscale.data import versions

    result = versions.prune(store, keep or (), drop or (), dry_run)
    verb = "Would delete" if dry_run else "Deleted"
    print(
        f"{verb} {len(result.deleted)} old version(s), {decimal(result.freed)}", *result.deleted, sep="\n  "
    )
    if result.kept:
        print(f"Kept {len(result.kept)} old version(s). `--drop VERSION` deletes one all the same.")
        print(*(f"  {version}: {reason}" for version, reason in result.kept.items()), sep="\n")


# `brainscale compare`.


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN RUN...", help="Outputs of jobs with one split.")],
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Also write .csv, .md or .tex.")] = None,
    metric: Annotated[str | None, typer.Option(help="In place of each head's main one.")] = None,
    allow_code: Annotated[
        bool, typer.Option("--allow-code", help="Import the class of a task that is not built in.")
    ] = False,
) -> None:
    """Set runs side by side, with the settings in which they differ and paired differences."""
    from brainscale.cli.console import print_lines
    from brainscale.report import comparison
    from brainscale.runtime import storage
    from brainscale.runtime.storage import outputs
    from brainscale.training.record import read_staleness

    if len(runs) < 2:
        raise UserError("compare needs two runs or more. For one, use `brainscale report`.")
    ending = posixpath.splitext(out or "")[1].lower()
    if out is not None:
        if ending not in comparison.FORMATS:
            raise UserError(f"--out: {out} must end in {', '.join(comparison.FORMATS)}.")
        outputs.check_replaceable(storage.absolute(out), "compare")
    jobs = comparison.read_jobs(runs, allow_code)
    pairs = list(comparison.pairs(jobs))
    notes = [f"{job.label}: {fact}" for job in jobs for fact in read_staleness(job.url)]
    print_lines([comparison.console(jobs, pairs, metric, notes)])
    if out is not None:
        document = comparison.FORMATS[ending](jobs, pairs, metric, notes)
        outputs.write(storage.absolute(out), storage.redact(document).encode(), "compare")


# The command that checks devices, kernels and storage.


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
        from brainscale.runtime.jit import cache_root
    except ImportError:
        return "none, because Numba is missing"
    return str(
        cache_root() or "none, so each process compiles anew. Set NUMBA_CACHE_DIR to a writable folder"
    )


def _on_cluster(file: str, urls: list[str], overrides: list[str]) -> int:
    """Submits the checks as a job, shows its log, and returns its exit code."""
    from brainscale.config.profile import load_profile
    from brainscale.launch.job_request import prepare_checkup, refuse_secrets
    from brainscale.launch.submission import SCHEDULERS, see_through

    profile = load_profile(file, overrides)
    with errors_in(file):
        request, profile = prepare_checkup(urls, profile)
        refuse_secrets(SCHEDULERS[profile.scheduler].render(request, profile))
        return see_through(request, profile, lambda text: print(text, end="", flush=True))


def _time_job(file: str, overrides: list[str]) -> None:
    from brainscale.cli.console import print_lines
    from brainscale.cli.estimate import measure_job
    from brainscale.config.job import load_job
    from brainscale.launch.sizing.described import split_cohort

    for_job, cohort = split_cohort(overrides)
    job = load_job(file, for_job)
    with errors_in(file):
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
    from brainscale.cli.console import print_lines
    from brainscale.runtime import storage
    from brainscale.runtime.storage.outputs import try_folder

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
