"""What the convolution and the scan share on the host."""

from typing import Any

import torch
from torch import Tensor


def rows(tensor: Tensor) -> Tensor:
    """One dense row per step of each sequence. A slice of a projection's output is not copied."""
    flat = tensor.flatten(0, -2)
    return flat if flat.stride(1) == 1 else flat.contiguous()


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Uses only the grid's first axis, which holds 2**31 - 1 programs. The others stop at 65,535."""
    # Triton launches on the current device, whichever one holds the tensors.
    with torch.cuda.device_of(arguments[0]):
        kernel[(programs,)](*arguments, **constants, enable_fp_fusion=True)
