"""Runs our CUDA path on fake tensors, counts its calls, and refuses what would fail or wait on a GPU."""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from brainscale import kernels
from brainscale.kernels.triton import conv, scan

CUDA = torch.device("cuda", 0)
# Each of these reads a value back from the device. Fake tensors refuse the others that do by themselves.
_WAITING = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig"}
# These launch nothing, and neither does a view.
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}


class FakeGpu(TorchDispatchMode):
    """Tensors on the CPU stay real, so the host's part of a step runs as it always does.

    `launches` counts operators that do work on the device, and Triton's kernels. A few operators, such as a
    sort, are several kernels each. `peak` is the most bytes that its tensors have held at once.
    """

    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._storages = weakref.WeakSet()
        self.held = 0
        self.reset()

    def reset(self):
        self.calls, self.launches, self.sent, self.peak = 0, Counter(), 0, self.held

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if operator is torch.ops.prim.device.default:
            return arguments[0].fake_device
        self.calls += 1
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
        target = options.get("device")
        if options.get("pin_memory"):
            options = options | {"pin_memory": False}
        if not any(isinstance(each, FakeTensor) for each in tensors) and (
            not target or target.type != "cuda"
        ):
            return operator(*arguments, **options)
        name = operator.overloadpacket.__name__
        on_host = [each for each in tensors if not isinstance(each, FakeTensor)]
        if name in _WAITING or (target and target.type == "cpu"):
            raise RuntimeError(f"{name} makes the host wait for the device")
        if name == "_to_copy" and on_host:
            if not options.get("non_blocking"):
                raise RuntimeError("A copy to the device makes the host wait. Use `sent`.")
            self.sent += on_host[0].nbytes
        elif any(each.ndim for each in on_host):
            raise RuntimeError(f"{name} was given a tensor on the CPU")
        if name.startswith("index") and any(map(_is_mask, tree_leaves(arguments[1:2]))):
            raise RuntimeError(f"{name} with a mask makes the host wait for the device")
        with self._fake:
            result = operator(*arguments, **options)
        if not (operator.is_view or name in _FREE):
            self.launches[name] += 1
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor):
                self._hold(tensor.untyped_storage())
        return result

    def _hold(self, storage):
        if storage not in self._storages:
            self._storages.add(storage)
            self._change_held(storage.nbytes())
            weakref.finalize(storage, self._change_held, -storage.nbytes())

    def _change_held(self, change):
        self.held += change
        self.peak = max(self.peak, self.held)

    def launch_triton(self, kernel, programs, *arguments, **constants):
        if any(isinstance(each, torch.Tensor) and each.device != CUDA for each in arguments):
            raise RuntimeError("A Triton kernel was given a tensor on the CPU")
        self.calls += 1
        self.launches["triton"] += 1

    def moved(self, model):
        """`model.to(CUDA)`."""
        return model._apply(lambda tensor: tensor.to(CUDA, non_blocking=True))


def _is_mask(index):
    return isinstance(index, torch.Tensor) and index.dtype == torch.bool


@contextmanager
def fake_gpu():
    gpu = FakeGpu()
    stand_ins = [
        (torch.cuda, "_lazy_init", lambda: None),
        (torch.cuda, "is_bf16_supported", lambda *_, **__: True),
        (torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        (torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30)),
        (torch.Tensor, "pin_memory", lambda tensor: tensor),
        (kernels, "backend_name", lambda *_: "triton"),
        (conv, "launch", gpu.launch_triton),
        (scan, "launch", gpu.launch_triton),
    ]
    with ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(patch.object(*stand_in))
        # Or `torch.tensor(..., device=CUDA)` would go past the dispatcher.
        torch._C._set_only_lift_cpu_tensors(True)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield stack.enter_context(gpu)


class OneRank:
    """A `Learner` with no optimizer, which runs the model as the engine does."""

    ranks = SimpleNamespace(rank=0, device=CUDA, sum=torch.clone, concatenate=torch.clone)

    def __init__(self, precision):
        self.bf16 = precision == "bf16"

    def run(self, function, *arguments):
        with torch.autocast("cuda", torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            return function(*arguments)

    def backward(self, loss):
        loss.backward()
