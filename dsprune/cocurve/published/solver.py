"""The greedy budgeted solver. It knows nothing of models or ranks."""

import torch
from torch import Tensor


def solve(fisher: Tensor, interaction: float, costs: Tensor, budget: float, layers: Tensor, caps: Tensor) -> Tensor:
    """Which units to remove: the least added damage for its cost, until `budget` is met or no layer has room.

    Unit u costs `costs[u]` and lies in `layers[u]`, which may lose at most `caps[layers[u]]`.
    """
    removed, room = torch.zeros(len(costs), dtype=torch.bool), caps.clone()
    damage = fisher.diagonal() / 2
    while budget > 0 and (allowed := ~removed & (costs <= room[layers])).any():
        unit = (damage / costs).where(allowed, torch.inf).argmin()
        removed[unit] = True
        budget -= costs[unit].item()
        room[layers[unit]] -= costs[unit]
        damage = damage + interaction * fisher[unit]
    return removed
