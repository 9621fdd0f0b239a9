"""Measuring a stage's step on fake tensors, which takes no memory and needs neither the data nor a GPU."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from brainscale.kernels.simulated import simulating
from brainscale.models.architecture import InputSpec
from brainscale.models.inputs import Batch, average_over
from brainscale.models.objective import MicroBatch, Objective
from brainscale.training.memory import Trial, peak_bytes

_CPU = torch.device("cpu")


def _batch(spec: InputSpec, size: int, graphs: bool) -> Batch:
    shape, units = spec.shape, len(spec.units)
    return Batch(
        torch.empty(size, shape.windows, units, shape.longest),
        torch.empty(size, shape.windows, units, graphs * shape.neighbours, dtype=torch.int32),
        torch.empty(size, units, dtype=torch.bool),
        torch.full([size], shape.longest),
        repetition_time=np.full(size, shape.repetition_time, float),
        units=spec.units,
        step_seed=0,
    )


def _step(model: nn.Module, trial: Trial, batch: Batch) -> None:
    if isinstance(model, Objective):
        model.step(trial, [MicroBatch(batch, torch.empty(len(batch.lengths)))])
    else:
        trial.backward(trial.run(model, batch.in_sequence()).sum())


class FakeStep:
    """A model as it would run on a `cpu` or a `cuda` device.

    It takes over a `model` on the meta device, whose weights become fake. `specs` are its kinds of input,
    whose samples come with or without `graphs`.
    """

    def __init__(
        self, model: nn.Module, specs: Sequence[InputSpec], device: str, bf16: bool, graphs: bool = True
    ) -> None:
        self._graphs = graphs
        self._model, self._specs, self._device, self._trial = model, specs, device, Trial(_CPU, bf16)
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        with self._fake, simulating(device):
            for module in model.modules():
                for name, weight in list(module.named_parameters(recurse=False)):
                    fake = torch.empty(weight.shape, dtype=weight.dtype)
                    setattr(module, name, nn.Parameter(fake, weight.requires_grad))
                for name, buffer in list(module.named_buffers(recurse=False)):
                    setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
            if isinstance(model, Objective):
                for spec in specs:
                    model.eval().prepare(spec, average_over([_batch(spec, 1, graphs)]))

    def peak(self, size: int) -> int:
        """Measures the bytes that a step on `size` samples of the largest kind adds to the device."""
        peaks = []
        with self._fake, simulating(self._device):
            for spec in self._specs:
                batch = _batch(spec, size, self._graphs)
                step = partial(_step, self._model, self._trial, batch)
                # On a CPU, the samples are counted with those that the worker reads ahead.
                given = batch.signal.nbytes + batch.neighbours.nbytes if self._device == "cuda" else 0
                peaks.append(given + peak_bytes(step, self._model, _CPU))
        return max(peaks)
