"""Norms over some of the residual stream's channels."""

from typing import Any

import torch
from torch import Tensor, nn


def masked_norm(norm: Any, hidden: Tensor, gates: Tensor, offset: float) -> Tensor:
    """Statistics count each channel by its gate, so that gates of 0 and 1 give what the sliced norm gives."""
    values, shares = hidden.float(), gates / gates.sum()
    if isinstance(norm, nn.LayerNorm):
        values = values - (values * shares).sum(-1, keepdim=True)
    eps = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    normed = values * torch.rsqrt((values.square() * shares).sum(-1, keepdim=True) + eps)
    scaled = normed * (norm.weight.float() + offset)
    return ((scaled + norm.bias if isinstance(norm, nn.LayerNorm) else scaled) * gates).to(hidden.dtype)


def rescaled(name: str, parameter: Tensor, scale: Tensor | float, offset: float) -> Tensor:
    """The weight or bias with which a norm's output is `scale` times what it was."""
    offset *= name.endswith("weight")
    return (parameter.float() + offset) * scale - offset
