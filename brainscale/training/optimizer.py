"""Which weights AdamW decays, and how fast it steps each."""

import math
from collections import defaultdict
from typing import Any

from torch import nn

from brainscale.config.job import Finetune, Pretrain, Stage
from brainscale.models.heads import LinearReadout

# At this rate, one step moves a linear readout this share of the way to each sample's target, for
# batches up to this size. Beyond, a batch's samples would together overshoot.
_READOUT_RATE, _READOUT_STEP, _READOUT_BATCH = 0.001, 0.4, 32
_FINAL_RATE = 0.01


def learning_rate(stage: Stage, step: int, steps: int) -> float:
    """A linear warm-up, then a cosine down to a hundredth, or a constant rate and a linear decay."""
    assert stage.lr is not None
    if isinstance(stage, Pretrain) and stage.decay:
        decayed = max(step - stage.stable_steps, 0) / max(steps - stage.stable_steps, 1)
        return stage.lr * min(step / max(stage.warmup_steps, 1), 1 - (1 - _FINAL_RATE) * decayed)
    warmup = math.ceil(stage.warmup * steps)
    if step <= warmup:
        return stage.lr * step / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return stage.lr * (_FINAL_RATE + (1 - _FINAL_RATE) * cosine)


def parameter_groups(model: nn.Module, stage: Stage) -> list[dict[str, Any]]:
    """Each has `lr_factor`, its share of the stage's rate. Biases, norms, `D` and `A_log` do not decay."""
    readouts = {
        f"{name}.weight" for name, module in model.named_modules() if isinstance(module, LinearReadout)
    }
    encoder_lr = (stage.encoder_lr if isinstance(stage, Finetune) else None) or 1.0
    # A module may slow its matrices, so that one rate suits every width.
    factors = {
        id(parameter): vars(module)["lr_factor"]
        for module in model.modules()
        if hasattr(module, "lr_factor")
        for parameter in module.parameters()
        if parameter.ndim > 1
    }
    by_momentum = {
        id(parameter)
        for module in model.modules()
        if getattr(module, "by_momentum", False)
        for parameter in module.parameters()
    }
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        decays = parameter.ndim > 1 and not name.endswith("A_log")
        factor = (encoder_lr if name.startswith("encoder.") else 1.0) * factors.get(id(parameter), 1.0)
        if name in readouts:
            factor = _READOUT_STEP / 2 * min(stage.samples_per_step, _READOUT_BATCH) / _READOUT_RATE
        # An epsilon that no clipped gradient reaches makes Adam plain momentum.
        is_plain = name in readouts or id(parameter) in by_momentum
        settings = (factor, 0.0, 1.0) if is_plain else (factor, stage.weight_decay * decays, 1e-8)
        groups[settings].append(parameter)
    return [
        {"params": parameters, "lr_factor": factor, "weight_decay": decay, "eps": eps}
        for (factor, decay, eps), parameters in groups.items()
    ]
