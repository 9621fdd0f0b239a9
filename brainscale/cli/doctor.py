"""The command that checks devices, kernels and storage."""

import uuid
from collections.abc import Iterator
from importlib import metadata
from typing import Annotated

import typer

from brainscale.errors import BrainscaleError, DamagedError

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


def _try_storage(folder: str) -> str:
    """Does what stores and runs need, to a file of its own."""
    from brainscale import storage

    name = f".doctor-{uuid.uuid4().hex}"
    probe = storage.join(folder, name)
    storage.write(probe, b"brainscale", exclusive=True)
    try:
        if storage.read(probe, 5, 8) != b"sca" or name not in storage.names(folder):
            raise DamagedError(f"{folder} does not show a file that was just written. Use other storage.")
        try:
            storage.write(probe, b"", exclusive=True)
        except FileExistsError:
            return "can be written, read and listed"
        return (
            "can be written, read and listed, but ignores conditional writes: start a run only once at a time"
        )
    finally:
        storage.remove(probe)


@app.command()
def doctor(
    urls: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[URL]...", help="Folders to try, each with a small file that is deleted again."
        ),
    ] = None,
) -> None:
    """Check devices, scan back ends and storage."""
    from brainscale import storage
    from brainscale.cli.output import print_lines

    failures: list[BrainscaleError] = []
    print(
        ", ".join(map(_version, ["brainscale", "torch", "deepspeed", "ray", "numba", "triton", "mamba-ssm"]))
    )
    print_lines(_devices(failures))
    print(f"kernel cache: {_kernel_cache()}")
    for url in urls or ():
        try:
            state = _try_storage(storage.absolute(url))
        except BrainscaleError as error:
            state = "failed"
            failures.append(error)
        print_lines([f"{url}: {state}"])
    if failures:
        raise type(failures[0])("\n".join(dict.fromkeys(map(str, failures))))
