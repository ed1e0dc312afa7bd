"""Gemma scales its embeddings and adds 1 to its norms' weights. GPTModel does neither, so the weights carry both.

The tensors that this changes are stored in a wider type, from which the original bits can be recovered.
"""

import math
from functools import partial

import torch
from torch import Tensor

from dsprune.models.architecture import Architecture
from dsprune.models.weights import Tensors

_GRID = 2.0**48  # coarser than float64's rounding near 1, so that a weight of 0 comes back as 0


def folded(weights: Tensors, architecture: Architecture) -> Tensors:
    def fold(offset: float, scale: float, part: Tensor) -> Tensor:
        if offset:
            return (part.double() + offset) * scale
        return part.to(torch.float64 if part.itemsize > 2 else torch.float32) * scale

    return weights.changed({name: partial(fold, *how) for name, how in _folds(architecture).items()})


def unfolded(weights: Tensors, architecture: Architecture) -> Tensors:
    def unfold(dtype: torch.dtype, offset: float, scale: float, part: Tensor) -> Tensor:
        plain = part.double() / scale
        return (((plain - offset) * _GRID).round() / _GRID if offset else plain).to(dtype)

    folds = _folds(architecture)
    return weights.changed({name: partial(unfold, architecture.dtype_of(name), *folds[name]) for name in folds})


def _folds(architecture: Architecture) -> dict[str, tuple[float, float]]:
    """For each tensor that changes, what is added to it and what the sum is multiplied by."""
    family = architecture.family
    if not family.norm_offset and not family.scaled_embeddings:
        return {}
    table, head = family.vocabulary_tables
    scale = math.sqrt(architecture.hidden_size) if family.scaled_embeddings else 1
    norms = [name for name in architecture.shapes if family.parse(name)[1] in family.stream_norms]
    # The last norm makes up for the scale of a table that is also the output head.
    last = family.norm_offset, 1 if head in architecture.shapes else 1 / scale
    folds = dict.fromkeys(norms, (family.norm_offset, 1.0))
    return folds | {table: (0, scale), f"{family.final_norm}.weight": last}
