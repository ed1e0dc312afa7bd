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
    def fold(part: Tensor, offset: float, scale: float) -> Tensor:
        wide = torch.float64 if offset or part.itemsize > 2 else torch.float32
        return (part.to(wide) + offset) * scale

    return weights.changed({name: partial(fold, **how) for name, how in _folds(architecture).items()})


def unfolded(weights: Tensors, architecture: Architecture, dtype: torch.dtype) -> Tensors:
    def unfold(part: Tensor, offset: float, scale: float) -> Tensor:
        plain = part.double() / scale
        return (((plain - offset) * _GRID).round() / _GRID if offset else plain).to(dtype)

    return weights.changed({name: partial(unfold, **how) for name, how in _folds(architecture).items()})


def _folds(architecture: Architecture) -> dict[str, dict[str, float]]:
    family = architecture.family
    if not family.norm_offset and not family.scaled_embeddings:
        return {}
    table, head = family.vocabulary_tables
    scale = math.sqrt(architecture.hidden_size) if family.scaled_embeddings else 1
    norms = [name for name in architecture.shapes if family.parse(name)[1] in family.stream_norms]
    # The last norm makes up for the scale of a table that is also the output head.
    last = {"offset": family.norm_offset, "scale": 1 if head in architecture.shapes else 1 / scale}
    folds = {name: {"offset": family.norm_offset, "scale": 1} for name in norms}
    return folds | {table: {"offset": 0, "scale": scale}, f"{family.final_norm}.weight": last}
