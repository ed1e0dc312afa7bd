"""Where the gates start."""

import torch
from torch import Tensor

from dsprune.units.layout import Units

LOWEST_LOGIT = 1.5  # still open, since a closed gate never gets the gradient that could open it
CANDIDATES = 2  # times the weights that are still to go


def initial_logits(units: Units, values: Tensor | None, sparsity: float, open_logit: float) -> Tensor:
    """All open or, given what each unit is worth, nearer to closing the less it is worth for its cost."""
    if values is None:
        return torch.full([units.count], open_logit)
    to_go = units.cost.sum() - (1 - sparsity) * units.total_cost
    order = (values / units.cost).where(~torch.isin(torch.arange(units.count), units.parent), torch.inf).argsort()
    openness = torch.empty(units.count)
    openness[order] = (units.cost[order].cumsum(0) / (CANDIDATES * to_go)).clamp(0, 1).float()
    for layer in units.split(openness):
        layer.groups[:] = layer.heads.amax(1) if layer.heads.numel() else 0
    lowest = min(LOWEST_LOGIT, open_logit)
    return lowest + (open_logit - lowest) * openness
