"""Where the gates start."""

import torch
from torch import Tensor

from dsprune.units.goal import Goal
from dsprune.units.layout import Units

LOWEST_LOGIT = 1.5  # still open, since a closed gate never gets the gradient that could open it
CANDIDATES = 2  # times the weights that are still to go


def initial_logits(units: Units, values: Tensor | None, goal: Goal, open_logit: float) -> Tensor:
    """All open or, given what each unit is worth, nearer to closing the less it is worth for its cost."""
    if values is None:
        return torch.full([units.count], open_logit)
    numbers, openness, model = torch.arange(units.count), torch.ones(units.count), units.architecture

    def rank(own: Tensor, costs: Tensor, to_go: float) -> None:
        order = (values[own] / costs).argsort()
        openness[own[order]] = (costs[order].cumsum(0) / (CANDIDATES * max(to_go, 1e-9))).clamp(0, 1).float()

    frame = goal.layers / len(model.layers) * goal.hidden_size / model.hidden_size
    groups = torch.cat([layer.groups for layer in units.split(numbers)])
    leaves = numbers[(units.cost > 0) & ~torch.isin(numbers, groups)]
    rank(leaves, units.cost[leaves], units.cost.sum().item() - (1 - goal.sparsity) * units.total_cost / frame)
    for own, kept in (units.layers(numbers), goal.layers), (units.width(numbers), goal.hidden_size):
        rank(own, torch.ones(len(own)), len(own) - kept)
    for layer in units.split(openness):
        layer.groups[:] = layer.heads.amax(1) if layer.heads.numel() else 0
    lowest = min(LOWEST_LOGIT, open_logit)
    return lowest + (open_logit - lowest) * openness
