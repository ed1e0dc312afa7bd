"""From gates to a mask. It needs no engine, so that a checkpoint can be cut anywhere."""

import torch
from torch import Tensor

from dsprune.digs.shaping import OPEN
from dsprune.distill.checkpoint import Checkpoint
from dsprune.units.goal import Goal
from dsprune.units.layout import Units
from dsprune.units.selector import select


def cut(checkpoint: Checkpoint, goal: Goal, sparsity: float | None = None) -> tuple[Tensor, Tensor]:
    """The mask that a checkpoint's gates choose, and the gate values to fold into the survivors."""
    units, tensors = goal.units(checkpoint.student.model.architecture), checkpoint.unit_tensors
    return mask_from(units, tensors["logits"], goal, sparsity), tensors["gates"]


def mask_from(units: Units, logits: Tensor, goal: Goal, sparsity: float | None = None) -> Tensor:
    # Open gates all have a probability near 1. On that scale the selector would give up a head for a better fit.
    values = -units.cost * torch.log1p(-units.nested(torch.sigmoid(logits.double().clamp(max=OPEN))))
    for kind in units.layers, units.width:
        kind(values)[:] = kind(logits)
    return select(units, values, goal, sparsity)
