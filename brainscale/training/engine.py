"""Training under DeepSpeed ZeRO."""

import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import deepspeed
import torch
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn

from brainscale.config.compute import Compute
from brainscale.config.job import Stage
from brainscale.training.loader import Layout
from brainscale.training.optimizer import parameter_groups
from brainscale.training.paging import Weights, moved, return_freed_memory
from brainscale.training.ranks import Ranks

# This rank's partition of each parameter and its AdamW state, as views into DeepSpeed's partitions.

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Partition:
    """Elements `offset` to `offset + count` of a flattened parameter. The count may be zero."""

    offset: int
    tensors: dict[str, Tensor]  # value, and each of MOMENTS

    @property
    def count(self) -> int:
        return len(self.tensors["value"])


def stepped_tensors(engine: Any) -> list[Tensor]:
    """What AdamW updates on this rank: the parameters themselves, or ZeRO's flat partitions of them."""
    stage = engine.zero_optimization_stage()
    if stage == 0:
        return list(engine.module.parameters())
    zero = engine.optimizer
    return zero.fp32_partitioned_groups_flat if stage == 3 else zero.single_partition_of_fp32_groups


def partition_of(parameter: Any, size: int, engine: Any, ranks: Ranks) -> Partition:
    stage, state = engine.zero_optimization_stage(), engine.basic_optimizer.state
    even = -(-size // ranks.size)
    offset = min(size, ranks.rank * even)
    count = min(even, size - offset)
    if stage == 0:
        # Every rank holds everything, and answers for an even part.
        tensors, start = [parameter, *(state[parameter][moment] for moment in MOMENTS)], offset
    elif stage == 3:
        # DeepSpeed's `safe_get_local_*` would give copies on the GPU of what is offloaded, not views.
        group, start, _ = engine.optimizer.grad_position[engine.optimizer.get_param_id(parameter)]
        flat = stepped_tensors(engine)[group]
        tensors = [flat, *(state[flat][moment] for moment in MOMENTS)]
    elif (mapping := parameter._hp_mapping) is None:
        tensors, start, offset, count = [torch.empty(0, device=ranks.device)] * 3, 0, 0, 0
    else:
        flat = stepped_tensors(engine)[mapping.param_group_index]
        tensors, start = (
            [flat, *(state[flat][moment] for moment in MOMENTS)],
            mapping.hp_fragment_address.start,
        )
        offset, count = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
    views = (tensor.detach().view(-1)[start : start + count] for tensor in tensors)
    return Partition(offset, dict(zip(("value", *MOMENTS), views, strict=True)))


def assemble(partition: Partition, kind: str, shape: torch.Size, ranks: Ranks) -> Tensor:
    """The whole tensor, from every rank's partition."""
    # Summed as integers, which keeps every bit, the sign of a zero included.
    whole = torch.zeros(shape.numel(), dtype=torch.int32, device=ranks.device)
    whole[partition.offset : partition.offset + partition.count] = partition.tensors[kind].view(torch.int32)
    return ranks.sum(whole).view(torch.float32).view(shape)


def adopt(
    parameters: dict[str, nn.Parameter], partitions: dict[str, Partition], engine: Any, ranks: Ranks
) -> None:
    """Brings every other copy of the state in line with partitions that were overwritten."""
    stage = engine.zero_optimization_stage()
    if stage == 3:
        engine.empty_partition_cache()
    for name, parameter in parameters.items():
        partition = partitions[name]
        if stage == 3:
            parameter.ds_tensor.data[: partition.count] = partition.tensors["value"]  # type: ignore[attr-defined]
            continue
        parameter.data.copy_(assemble(partition, "value", parameter.shape, ranks))
        for moment in MOMENTS if stage == 0 else ():
            engine.basic_optimizer.state[parameter][moment].copy_(
                assemble(partition, moment, parameter.shape, ranks)
            )


# A model under DeepSpeed ZeRO with AdamW. The only place, with `engine.py`, that knows DeepSpeed.

_BUCKET_VALUES = 2**22, 2**26
_LARGE_MODEL = 2**25


@cache
def _set_up_deepspeed() -> None:
    """For the whole process, so only once it trains."""
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # About calls that DeepSpeed makes at every step, which a user can do nothing about.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context", UserWarning)
    # We use none of DeepSpeed's compiled operators. It would run the compiler to find which it could build,
    # and then spend a minute building one that does gloo's job.
    deepspeed.ops.__compatible_ops__ = {}


class _Autocast(nn.Module):
    """Inside the engine, which would switch off an autocast around it. Parameters stay fp32."""

    def __init__(self, model: nn.Module, device: torch.device, enabled: bool) -> None:
        super().__init__()
        self.model, self.device_type, self.enabled = model, device.type, enabled

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        # With the cache, all uses of a weight share one cast, and their gradients are summed in bf16.
        with torch.autocast(self.device_type, torch.bfloat16, enabled=self.enabled, cache_enabled=False):
            return function(*arguments)


def _hide_frozen(model: nn.Module) -> None:
    """Turns frozen parameters into buffers of the same names, which ZeRO passes by."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                delattr(module, name)
                module.register_buffer(name, parameter.detach())


def _is_frugal(parameters: int, device: torch.device) -> bool:
    """Whether a CPU's memory matters more than the time that it takes to map it again."""
    return device.type == "cpu" and parameters >= _LARGE_MODEL


def _zero_options(compute: Compute, parameters: int, device: torch.device) -> dict[str, Any]:
    # DeepSpeed's defaults take gigabytes, whatever the model's size. A small model still fits one bucket.
    least, most = _BUCKET_VALUES
    bucket = min(2 * parameters, max(least, parameters // 32), most)
    bucket += bucket % 2  # stages 1 and 2 refuse an odd size
    # A threshold of 0 asks for the least memory, so nothing is kept for reuse either.
    reuse = 4 * bucket if compute.persistence_threshold else 0
    # gloo holds several copies of what is under way, and a CPU has no idle time in which to gather.
    is_frugal, pinned = _is_frugal(parameters, device), device.type == "cuda"
    return {
        "stage": compute.zero_stage,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        # ZeRO-3 copies the gradients of a sub-group to update it, and by default all are in one.
        "sub_group_size": bucket,
        "stage3_prefetch_bucket_size": 0 if is_frugal else bucket,
        "stage3_param_persistence_threshold": compute.persistence_threshold,
        "stage3_max_reuse_distance": 0 if is_frugal else reuse,
        **({"offload_optimizer": {"device": "cpu", "pin_memory": pinned}} if compute.offload else {}),
    }


def _repeat_bitwise() -> None:
    """On a GPU, the gradient of an indexed read is otherwise added up by atomics, in any order."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def _with_input_gradient(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if not torch.is_grad_enabled() or any(getattr(each, "requires_grad", False) for each in inputs):
        return inputs
    return inputs[0].detach().requires_grad_(), *inputs[1:]


def _prepare_for_zero3(module: nn.Module) -> None:
    """A module whose `zero3` is `leaf` or `fused` is gathered as one, which saves collectives.

    DeepSpeed fails on a leaf that is called twice in one forward pass. A fused module may be called often,
    and may read its children's weights without calling them.
    """
    kind = getattr(module, "zero3", None)
    if kind == "leaf":
        set_z3_leaf_module(module, True)
        # A leaf's gradients are collected once its inputs have theirs, which is too early if none needs one.
        module.register_forward_pre_hook(_with_input_gradient)
    elif kind == "fused":
        for child in module.children():
            for parameter in child.parameters():
                deepspeed.zero.register_external_parameter(module, parameter)
    else:
        for child in module.children():
            _prepare_for_zero3(child)


class Engine:
    """It takes the model over: from then on, weights are read through `weights`."""

    def __init__(
        self, model: nn.Module, stage: Stage, compute: Compute, layout: Layout, ranks: Ranks
    ) -> None:
        _set_up_deepspeed()
        self.model, self.ranks = moved(model, ranks.device), ranks
        self._linear = nn.functional.linear
        self.frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
        _hide_frozen(model)
        if ranks.device.type == "cuda":
            _repeat_bitwise()
        self._parameters = dict(model.named_parameters())
        self.shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        size = sum(shape.numel() for shape in self.shapes.values())
        config = {
            "train_micro_batch_size_per_gpu": layout.micro_batch_size,
            "gradient_accumulation_steps": layout.accumulation,
            "gradient_clipping": stage.clip,
            # torch's fused AdamW is vectorised on the CPU too, and DeepSpeed's would have to be compiled.
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": _zero_options(compute, size, ranks.device),
        }
        module = _Autocast(model, ranks.device, compute.precision == "bf16")
        if is_frugal := _is_frugal(size, ranks.device):
            return_freed_memory()
        self._optimizer = torch.optim.AdamW(parameter_groups(model, stage), fused=True)
        if compute.zero_stage == 3:
            _prepare_for_zero3(model)
            for parameter in model.parameters(recurse=False):  # `run` may call a method other than `forward`
                deepspeed.zero.register_external_parameter(module, parameter)
            # One weight at a time. `initialize` would first broadcast them all, and so page them all in.
            deepspeed.zero.Init(module=module, config_dict_or_path=config, dtype=torch.float32)
        self._engine = deepspeed.initialize(model=module, optimizer=self._optimizer, config=config)[0]
        if is_frugal:  # the partitions were copied into one tensor
            return_freed_memory()
        # AdamW would make its state at the first step, too late for a checkpoint to be read into it.
        for tensor in stepped_tensors(self._engine):
            moments = {moment: torch.zeros_like(tensor) for moment in MOMENTS}
            self._optimizer.state[tensor] = {"step": torch.zeros((), device=tensor.device), **moments}
        self._norm = torch.tensor(math.nan)
        self._norm_copied = torch.cuda.Event() if ranks.device.type == "cuda" else None

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the model, or one of its methods."""
        return self._engine(function, *arguments)

    def __call__(self, *arguments: Any) -> Any:
        return self.run(self.model, *arguments)

    def set_learning_rate(self, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["lr_factor"]

    def backward(self, loss: Tensor) -> None:
        """Takes one micro-batch's part of the global loss, and updates the weights after the last."""
        # DeepSpeed averages the ranks' gradients, where these parts are to be added.
        self._engine.backward(loss * self.ranks.size, scale_wrt_gas=False)
        updating = self._engine.is_gradient_accumulation_boundary()
        self._engine.step()
        if updating:
            norm = self._engine.get_global_grad_norm() if self._engine.was_step_applied() else math.nan
            # The copy is only queued, so it arrives during the wait for the step's losses.
            self._norm = torch.as_tensor(norm).detach().to("cpu", non_blocking=True)
            if self._norm_copied is not None:
                self._norm_copied.record()

    def gradient_norm(self) -> float:
        """Gives the gradient's norm in the last update, before clipping. ZeRO skips an update whose norm is
        not finite."""
        if self._norm_copied is not None and not self._norm_copied.query():
            self._norm_copied.synchronize()
        return float(self._norm)

    def partitions(self) -> dict[str, Partition]:
        return {
            name: partition_of(parameter, self.shapes[name].numel(), self._engine, self.ranks)
            for name, parameter in self._parameters.items()
        }

    def adopt_partitions(self, step: int) -> None:
        """Call after writing into `partitions()`."""
        adopt(self._parameters, self.partitions(), self._engine, self.ranks)
        for state in self._optimizer.state.values():
            state["step"].fill_(step)

    def weights(self) -> Weights:
        """The model's state dict. Each parameter is put together from the partitions when it is fetched."""
        saved = self.model.state_dict().keys()
        buffers = {name: buffer for name, buffer in self.model.named_buffers() if name in saved}
        like = {name: torch.empty(shape, device="meta") for name, shape in self.shapes.items()}
        parameters = (
            assemble(partition, "value", self.shapes[name], self.ranks)
            for name, partition in self.partitions().items()
        )
        return Weights(buffers | like, chain(buffers.values(), parameters))

    def close(self) -> None:
        self._engine.destroy()
        # ZeRO-3 leaves its own in place. That rounds otherwise, so a resume would change the next stage.
        nn.functional.linear = self._linear
