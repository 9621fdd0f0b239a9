"""In place of mamba-ssm, which builds only against CUDA: its signature, and the checks of its C++ code."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F


def selective_scan_fn(
    u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, return_last_state=False
):
    (batch, channels, length), states = u.shape, A.shape[1]
    assert delta.shape == z.shape == u.shape and B.shape == C.shape == (batch, states, length)
    assert len(A) == len(D) == channels and A.dtype == D.dtype == torch.float32
    assert {each.dtype for each in (delta, B, C, z)} == {u.dtype}
    assert delta_bias is None and not return_last_state
    delta, h, y = F.softplus(delta.float()) if delta_softplus else delta.float(), 0, []
    for t in range(length):
        step = delta[:, :, t, None]
        h = (step * A).exp() * h + step * u[:, :, t, None] * B[:, None, :, t]
        y.append((h * C[:, None, :, t]).sum(2))
    return ((torch.stack(y, 2) + D[:, None] * u) * F.silu(z)).to(u.dtype)


MODULES = {"mamba_ssm.ops.selective_scan_interface": SimpleNamespace(selective_scan_fn=selective_scan_fn)}
