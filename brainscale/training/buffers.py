"""The buffers that training changes, such as BatchNorm's statistics or a moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from brainscale.runtime import storage
from brainscale.training.paging import is_paged, release
from brainscale.training.ranks import Ranks


def _checksum(buffer: Tensor) -> str:
    checksum = storage.checksum(buffer.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    release(buffer)
    return checksum


class Buffers:
    """Finds the changed buffers of a model by their content, since a tensor's version can miss a write.

    The others are frozen weights and fitted statistics, which a resume makes again.
    """

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._initial = {name: _checksum(buffer) for name, buffer in model.named_buffers()}

    def _changed(self) -> Iterator[tuple[str, Tensor]]:
        for name, buffer in self._model.named_buffers():
            if name not in self._initial or self._initial[name] != _checksum(buffer):
                self._initial.pop(name, None)  # it stays changed, and need not be read again
                yield name, buffer

    def changed(self) -> dict[str, Tensor]:
        """Copies this rank's changed buffers to the CPU."""
        return {name: buffer.detach().to("cpu", copy=True).contiguous() for name, buffer in self._changed()}

    def load(self, values: dict[str, Tensor]) -> None:
        """Sets the buffers that `values` names."""
        for name, value in values.items():
            path, _, attribute = name.rpartition(".")
            module = self._model.get_submodule(path)
            buffer = getattr(module, attribute, None)
            if buffer is not None and buffer.shape == value.shape:
                buffer.detach().copy_(value)  # in place, since modules may share it
            else:
                setattr(module, attribute, value.to(self._ranks.device, copy=True))

    def synchronise(self) -> None:
        """Gives every rank the values of rank 0, so that all of them score the model that is exported."""
        if self._ranks.size == 1:
            return
        saved = self._model.state_dict().keys()
        changed = self._ranks.exchange([name for name, _ in self._changed() if name in saved])
        for name in sorted(set().union(*changed)):
            value = self._model.get_buffer(name).to(self._ranks.device).contiguous()
            dist.broadcast(value, 0)
            self.load({name: value})


@contextmanager
def restoring_buffers(model: nn.Module) -> Iterator[None]:
    """Undoes what a trial step does to the buffers and the frozen weights, if it writes or replaces them."""
    tables: list[Any] = [table for each in model.modules() for table in (each._parameters, each._buffers)]
    held = [
        (table, name, tensor, None if tensor is None else tensor.to("cpu", copy=True))
        for table in tables
        for name, tensor in table.items()
        if tensor is None or not (tensor.requires_grad or is_paged(tensor))
    ]
    try:
        yield
    finally:
        for table, name, tensor, values in held:
            table[name] = tensor if tensor is None else tensor.copy_(values)
