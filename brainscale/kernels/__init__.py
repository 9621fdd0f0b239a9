"""The two operations inside a Mamba block, with a reference beside each fast version."""

import os
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

from brainscale.errors import UserError


class Backend(Protocol):
    """`reference.py` defines what these compute."""

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor: ...

    def selective_scan(
        self, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor
    ) -> Tensor: ...


def backend_name(device: torch.device) -> str:
    """The back end that `BRAINSCALE_SCAN` forces, else the fastest that runs on `device`."""
    usable = ["cpu", "reference"] if device.type == "cpu" else ["reference"]
    name = os.environ.get("BRAINSCALE_SCAN") or usable[0]
    if name not in usable:
        raise UserError(
            f"BRAINSCALE_SCAN={name} is not available on {device.type}. "
            f"Unset it, or use {' or '.join(usable)}."
        )
    return name


def backend(device: torch.device) -> Backend:
    return cast(Backend, import_module(f"brainscale.kernels.{backend_name(device)}"))
