"""A model under DeepSpeed ZeRO with AdamW. The only place, with `shares.py`, that knows DeepSpeed."""

import logging
import math
import warnings
from typing import Any

import deepspeed
import torch
from deepspeed.utils import set_z3_leaf_modules
from torch import Tensor, nn

from brainscale.config.compute import Compute
from brainscale.config.job import Stage
from brainscale.models.btmamba import VariateEncoder
from brainscale.models.fst_mamba import Block
from brainscale.models.inputs import Batch
from brainscale.models.sequences import NormedMamba
from brainscale.training.batches import Layout
from brainscale.training.optimizer import parameter_groups
from brainscale.training.ranks import Ranks
from brainscale.training.shares import MOMENTS, Share, adopt, assemble, share_of, stepped_tensors

logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
# About calls that DeepSpeed makes at every step, which a user can do nothing about.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
# DeepSpeed would spend a minute compiling this for the CPU. gloo does the same job.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

_BUCKET_VALUES = 2**26
# Gathered as one under ZeRO-3, which saves a collective for each of their small layers.
_LEAVES = (NormedMamba, Block, VariateEncoder)


class _Autocast(nn.Module):
    """Inside the engine, which would switch off an autocast around it. Parameters stay fp32."""

    def __init__(self, model: nn.Module, enabled: bool) -> None:
        super().__init__()
        self.model, self.enabled = model, enabled

    def forward(self, batch: Batch) -> Any:
        with torch.autocast(batch.signal.device.type, torch.bfloat16, enabled=self.enabled):
            return self.model(batch)


class Engine:
    def __init__(
        self, model: nn.Module, stage: Stage, compute: Compute, layout: Layout, ranks: Ranks
    ) -> None:
        self.model, self.ranks = model.to(ranks.device), ranks
        self._parameters = dict(model.named_parameters())
        self.shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        # DeepSpeed's default buckets take gigabytes, whatever the model's size.
        bucket = min(_BUCKET_VALUES, 2 * sum(shape.numel() for shape in self.shapes.values()))
        config = {
            "train_micro_batch_size_per_gpu": layout.micro_batch_size,
            "gradient_accumulation_steps": layout.accumulation,
            "gradient_clipping": stage.clip,
            "zero_optimization": {
                "stage": compute.zero_stage,
                "reduce_bucket_size": bucket,
                "allgather_bucket_size": bucket,
                "stage3_param_persistence_threshold": compute.persistence_threshold,
                # A threshold of 0 asks for the least memory, so nothing is kept for reuse either.
                **({} if compute.persistence_threshold else {"stage3_max_reuse_distance": 0}),
            },
        }
        set_z3_leaf_modules(model, list(_LEAVES), raise_if_not_found=False)
        self._optimizer = torch.optim.AdamW(parameter_groups(model, stage), stage.lr, fused=True)
        module = _Autocast(model, compute.precision == "bf16")
        self._engine = deepspeed.initialize(model=module, optimizer=self._optimizer, config=config)[0]
        # AdamW would make its state at the first step, too late for a checkpoint to be read into it.
        for tensor in stepped_tensors(self._engine):
            moments = {moment: torch.zeros_like(tensor) for moment in MOMENTS}
            self._optimizer.state[tensor] = {"step": torch.zeros((), device=tensor.device), **moments}

    def __call__(self, batch: Batch) -> Any:
        return self._engine(batch)

    def set_learning_rate(self, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group["lr_factor"]

    def backward(self, loss: Tensor) -> None:
        """Takes one micro-batch's part of the global loss, and updates the weights after the last."""
        # DeepSpeed averages the ranks' gradients, where these parts are to be added.
        self._engine.backward(loss * self.ranks.size, scale_wrt_gas=False)
        self._engine.step()

    def gradient_norm(self) -> float:
        """Of the last update, before clipping. ZeRO skips an update whose norm is not finite."""
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.nan

    def shares(self) -> dict[str, Share]:
        return {
            name: share_of(parameter, self.shapes[name].numel(), self._engine, self.ranks)
            for name, parameter in self._parameters.items()
        }

    def adopt_shares(self, step: int) -> None:
        """Call after writing into `shares()`."""
        adopt(self._parameters, self.shares(), self._engine, self.ranks)
        for state in self._optimizer.state.values():
            state["step"].fill_(step)

    def reset(self, model: nn.Module) -> None:
        """Starts again from another model's weights."""
        for name, share in self.shares().items():
            share.tensors["value"].copy_(
                model.get_parameter(name).detach().view(-1).narrow(0, share.offset, share.count)
            )
            for moment in MOMENTS:
                share.tensors[moment].zero_()
        self.adopt_shares(0)

    def weights(self) -> dict[str, Tensor]:
        """The model's whole state dict on rank 0, and nothing on the others."""
        saved = self.model.state_dict().keys()
        weights = {
            name: buffer.to("cpu", copy=True) for name, buffer in self.model.named_buffers() if name in saved
        }
        for name, share in self.shares().items():
            whole = assemble(share, "value", self.shapes[name], self.ranks)
            if self.ranks.rank == 0:
                weights[name] = whole.cpu()
        return weights if self.ranks.rank == 0 else {}

    def close(self) -> None:
        self._engine.destroy()
