"""Building and saving a model that is too large for one worker's memory."""

import ctypes
import json
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from brainscale.errors import StorageError
from brainscale.runtime import storage

# What a worker of a large model asks of glibc and Linux, to keep its resident memory to its share.

_LIBC = ctypes.CDLL(None)
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, with the bytes that each is set to.
_MALLOC_OPTIONS = {-1: 2**26, -3: 2**22}


def return_freed_memory() -> None:
    """For the whole process. glibc would keep freed blocks of up to 32 MB in its heap, where the weights and
    gradients that ZeRO-3 gathers and frees at each layer leave holes that add up to several models."""
    for option, value in _MALLOC_OPTIONS.items():
        _LIBC.mallopt(option, value)
    _LIBC.malloc_trim(0)


def drop_pages(storage: torch.UntypedStorage) -> None:
    """Frees the pages of a shared mapping of a file, which keeps what was written. Any other memory would be
    zeroed."""
    _LIBC.madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), mmap.MADV_DONTNEED)


# Large weights that lie in temporary files, so that no ZeRO-3 worker ever holds a whole model.
#
# A weight that trains is paged until ZeRO has taken this rank's partition of it, and a frozen one for good.

LEAST_PAGED_BYTES = 2**20
_Model = TypeVar("_Model", bound=nn.Module)


def is_paged(value: object) -> bool:
    if not (isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided):
        return False
    return value.untyped_storage().filename is not None  # which only a shared mapping has


def release(value: object) -> None:
    """Takes a paged tensor out of memory, until it is next used."""
    if isinstance(value, Tensor) and is_paged(value):
        drop_pages(value.untyped_storage())


def _page(_module: nn.Module, _name: str, weight: nn.Parameter | None) -> None:
    if weight is None or not weight.is_cpu or weight.nbytes < LEAST_PAGED_BYTES or is_paged(weight):
        return
    return_freed_memory()
    try:
        with tempfile.NamedTemporaryFile() as file:
            # On a full disk, a write to a page that has no room yet would kill the process.
            os.posix_fallocate(file.fileno(), 0, weight.nbytes)
            paged = torch.from_file(file.name, shared=True, size=weight.numel(), dtype=weight.dtype)
    except OSError as error:
        raise StorageError(
            f"Cannot keep the initial weights in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a "
            "folder with room for 8 bytes a parameter for each worker of the machine."
        ) from error
    weight.data = paged.view(weight.shape).copy_(weight.data)


class _Releasing(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        for argument in tree_leaves((args, kwargs)):
            release(argument)
        return result


@contextmanager
def paged_weights() -> Iterator[None]:
    """Pages the large weights of the modules that are built inside. Each is resident only for an operation.

    They are ordinary tensors. So any code initialises, loads and copies them as it always does, to the same
    values for any number of workers.
    """
    with nn.modules.module.register_module_parameter_registration_hook(_page), _Releasing():
        yield


def _slots(modules: Iterable[nn.Module]) -> list[tuple[dict[str, Any], str, Tensor]]:
    """Where these modules keep paged weights. The engine turns frozen ones into buffers."""
    tables: list[Any] = [table for module in modules for table in (module._parameters, module._buffers)]
    return [(table, name, weight) for table in tables for name, weight in table.items() if is_paged(weight)]


@contextmanager
def _replaced(modules: Iterable[nn.Module], replacement: Callable[[Tensor], Tensor]) -> Iterator[None]:
    slots = _slots(modules)
    try:
        for table, name, weight in slots:
            table[name] = replacement(weight)
        yield
    finally:
        for table, name, weight in slots:
            table[name] = weight
            release(weight)


def _fetch_for_forward(module: nn.Module, device: torch.device) -> None:
    """The same weights that ZeRO-3 would gather for the module."""
    owners = list(module.modules()) if hasattr(module, "zero3") else [module]
    calls: list[ExitStack] = []

    def fetch(*_: object) -> None:
        calls.append(ExitStack())
        calls[-1].enter_context(_replaced(owners, lambda weight: weight.to(device, non_blocking=True)))

    if _slots(owners):
        module.register_forward_pre_hook(fetch, prepend=True)
        module.register_forward_hook(lambda *_: calls.pop().close(), always_call=True)


def moved(model: _Model, device: torch.device) -> _Model:
    """`model.to(device)`, which passes paged weights by."""
    return model._apply(lambda tensor: tensor if is_paged(tensor) else tensor.to(device, non_blocking=True))


def placed(model: _Model, device: torch.device) -> _Model:
    """The model, ready to run on the device. A paged weight is there only during its module's `forward`."""
    for module in model.modules():
        _fetch_for_forward(module, device)
    return moved(model, device)


@contextmanager
def standing_in(model: nn.Module, device: torch.device) -> Iterator[None]:
    """For a step of which only the memory matters. All paged weights share one tensor of zeros, where a
    backward pass would keep each of them on the device, with its gradient."""
    largest = max((weight.numel() for *_, weight in _slots(model.modules())), default=0)
    zeros = torch.zeros(largest, device=device, requires_grad=True)

    def stand_in(weight: Tensor) -> Tensor:
        values = zeros if weight.requires_grad else zeros.detach()
        return values[: weight.numel()].view(weight.shape).to(weight.dtype)

    with _replaced(model.modules(), stand_in):
        yield


# A model's safetensors file, written a tensor at a time. The library's writer needs them all at once.


@dataclass(frozen=True)
class Weights:
    """A state dict whose values are fetched one by one. Under ZeRO, every rank has to fetch them all."""

    like: dict[str, Tensor]  # of the same shapes and types, on any device
    values: Iterator[Tensor]  # in that order

    @classmethod
    def of(cls, state: dict[str, Tensor]) -> Self:
        return cls(state, iter(state.values()))


def header_bytes(entries: dict[str, dict[str, object]]) -> bytes:
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@cache
def _type_name(dtype: torch.dtype) -> str:
    return json.loads(safetensors.torch.save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"]


def write_weights(url: str, weights: Weights) -> str:
    """Returns the file's checksum."""
    entries: dict[str, dict[str, object]] = {}
    starts, size = {}, 0
    # The widest types come first, so that every tensor is aligned.
    for name, like in sorted(weights.like.items(), key=lambda item: -item[1].itemsize):
        starts[name] = size
        size += like.nbytes
        offsets = [starts[name], size]
        entries[name] = {"dtype": _type_name(like.dtype), "shape": like.shape, "data_offsets": offsets}
    header = header_bytes(entries)
    with storage.writing(url) as file:
        file.write(header)
        for name, value in zip(weights.like, weights.values, strict=True):
            file.seek(len(header) + starts[name])
            file.write(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            release(value)
        file.flush()
        return storage.file_checksum(file.name)
