"""The Mamba block's back ends, and the choice among them. `reference.py` defines what they compute."""

import logging
import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from brainscale.errors import UserError
from brainscale.kernels import check, flops, reference, simulated
from brainscale.kernels.reference import Weights

log = logging.getLogger(__name__)

# In a step of the recurrence: two for the decay, three to update the state, and two to read it.
_FLOPS_PER_STATE = 7


class Backend(NamedTuple):
    module: str
    device: str | None = None
    max_states: int | None = None


# In order of preference. Triton comes before mamba-ssm, whose gradients do not repeat bitwise.
BACKENDS = {
    "cpu": Backend("cpu", "cpu"),
    "triton": Backend("triton", "cuda", 64),
    "mamba-ssm": Backend("mamba_ssm", "cuda", 256),
    "reference": Backend("reference"),
}


def _load(name: str) -> Callable[[Tensor, Weights], Tensor]:
    return import_module(f"brainscale.kernels.{BACKENDS[name].module}").block


def candidates(device: torch.device) -> list[str]:
    return [name for name, backend in BACKENDS.items() if backend.device in (None, device.type)]


@cache
def fault(name: str, device: torch.device) -> str | None:
    """Why a back end cannot be used on a device, or None if it agrees with the reference there."""
    if name == "reference":
        return None
    try:
        return check.disagreement(_load(name), device)
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed"
    except Exception as error:  # compilers and drivers each raise their own
        return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def _problem(name: str, device: torch.device, states: int) -> str | None:
    limit = BACKENDS[name].max_states or states
    return f"it takes at most {limit} states, not {states}" if states > limit else fault(name, device)


@cache
def _choose(forced: str | None, device: torch.device, states: int) -> str:
    names = candidates(device)
    if forced and forced not in names:
        raise UserError(
            f"BRAINSCALE_SCAN={forced} is not available on {device.type}. "
            f"Unset it, or use {' or '.join(names)}."
        )
    if forced:
        if problem := _problem(forced, device, states):
            raise UserError(
                f"BRAINSCALE_SCAN={forced} cannot be used on {device}: {problem}. "
                "Unset it, or see `brainscale doctor`."
            )
        return forced
    problems: list[str] = []
    for name in names:
        if name == "reference" and device.type == "cuda":
            break
        if (problem := _problem(name, device, states)) is None:
            for each in problems:
                log.warning(f"{each} See `brainscale doctor`.")
            return name
        problems.append(f"The {name} scan is not used on {device}: {problem}.")
    raise UserError(
        f"{' '.join(problems)} See `brainscale doctor`. The reference scan would waste a GPU, so it runs "
        "there only with BRAINSCALE_SCAN=reference."
    )


def works(name: str, device: torch.device, states: int) -> bool:
    """Whether this process may take another's choice of back end."""
    return os.environ.get("BRAINSCALE_SCAN", name) == name and _problem(name, device, states) is None


def backend_name(device: torch.device, states: int = 16) -> str:
    """The back end that `BRAINSCALE_SCAN` forces, else the first that works on `device` with these states."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return _choose(os.environ.get("BRAINSCALE_SCAN"), device, states)


def block(x: Tensor, weights: Weights) -> Tensor:
    """`reference.block`, by the back end that suits the device and the shape."""
    # The fast back ends read memory unchecked.
    width = 2 * len(weights.D) if weights.in_proj is None else weights.in_proj.shape[1]
    if x.ndim != 3 or x.shape[1] == 0 or x.shape[2] != width:
        raise ValueError(f"Expected batch × length × {width} with a length above 0, not {tuple(x.shape)}.")
    if torch.compiler.is_exporting():
        return reference.block(x, weights, scan=reference.parallel_scan)
    if simulated.device.get():
        return simulated.block(x, weights)
    out = _load(backend_name(x.device, weights.A.shape[1]) if len(x) else "reference")(x, weights)
    return flops.noted(out, 2 * weights.conv_weight.numel() + _FLOPS_PER_STATE * weights.A.numel())
