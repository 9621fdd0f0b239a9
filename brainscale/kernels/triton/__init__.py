"""The Triton back end. Nothing in it adds with atomics, so its results repeat bitwise."""

from torch import Tensor

from brainscale.kernels import reference
from brainscale.kernels.triton.conv import causal_conv
from brainscale.kernels.triton.scan import selective_scan
from brainscale.runtime.jit import prepare_triton_cache

prepare_triton_cache()


def block(x: Tensor, weights: reference.Weights) -> Tensor:
    return reference.block(x, weights, causal_conv, selective_scan)
