"""From scores to a mask that has the size asked for, aligned widths, and heads that attention kernels can run.

Each sublayer offers a few shapes, and for each shape its best units. Choosing one shape a sublayer is a multiple-choice
knapsack, solved by dynamic programming.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dsprune.errors import UserError
from dsprune.units.layout import LayerUnits, Units

TOLERANCE = 0.005  # how far the result may be from the sparsity asked for
_MAX_CELLS = 2**15  # sizes are counted in cells, which for large models are slightly rounded


@dataclass(frozen=True)
class _Shapes:
    """The shapes that one sublayer may take."""

    costs: Tensor
    values: Tensor
    units: list[Tensor]


def select(units: Units, values: Tensor, sparsity: float, align: int) -> Tensor:
    """The mask that keeps the most value. FFN widths are multiples of `align`, or unchanged."""
    values = values.double().cpu()
    sublayers = []
    for layer in units.split(torch.arange(units.count)):
        sublayers += [_attention_shapes(layer, values, units.cost), _ffn_shapes(layer, values, units.cost, align)]
    # Insisting on the exact budget could cost a good head, where half a step of FFN width would have spared it.
    window = min(align * units.cost.min().item() / 2, 0.4 * TOLERANCE * units.total_cost)
    choices = _choose(sublayers, (1 - sparsity) * units.total_cost, window)
    mask = torch.zeros(units.count, dtype=torch.bool)
    for sublayer, choice in zip(sublayers, choices, strict=True):
        mask[sublayer.units[choice]] = True
    return mask


def check_reachable(units: Units, sparsity: float, align: int) -> None:
    mask = select(units, units.cost, sparsity, align)
    reached = units.sparsity(mask).item()
    if mask.all() or not mask.any() or abs(reached - sparsity) > TOLERANCE:
        raise UserError(
            f"A sparsity of {sparsity:g} cannot be reached with whole heads and FFN widths in multiples of {align}: "
            f"the nearest is {reached:.4g}. Ask for another, or lower the multiple with --set align=N."
        )


def _attention_shapes(layer: LayerUnits, values: Tensor, cost: Tensor) -> _Shapes:
    ranked_heads = layer.heads.gather(1, values[layer.heads].argsort(dim=1, descending=True, stable=True))
    kept = [layer.groups[:0]]
    for per_group in range(1, layer.heads.shape[1] + 1):
        members = torch.cat([layer.groups[:, None], ranked_heads[:, :per_group]], dim=1)
        members = members[values[members].sum(1).argsort(descending=True, stable=True)]
        kept += [members[:groups].flatten() for groups in range(1, len(members) + 1)]
    return _Shapes(torch.stack([cost[k].sum() for k in kept]), torch.stack([values[k].sum() for k in kept]), kept)


def _ffn_shapes(layer: LayerUnits, values: Tensor, cost: Tensor, align: int) -> _Shapes:
    ranked = layer.channels[values[layer.channels].argsort(descending=True, stable=True)]
    widths = [*range(0, len(ranked), align), len(ranked)]
    costs, sums = (torch.cat([vector.new_zeros(1), vector[ranked].cumsum(0)])[widths] for vector in (cost, values))
    return _Shapes(costs, sums, [ranked[:width] for width in widths])


def _choose(sublayers: list[_Shapes], budget: float, window: float) -> list[int]:
    """The most valuable choice of shapes within `window` of the budget, or else the one nearest to it."""
    exact = math.gcd(*(int(cost) for sublayer in sublayers for cost in sublayer.costs))
    cell = max(exact, sum(sublayer.costs[-1].item() for sublayer in sublayers) / _MAX_CELLS)
    sizes = [(sublayer.costs / cell).round().long().tolist() for sublayer in sublayers]
    best = np.zeros(1)  # the most value that the sublayers so far can hold, by their total size
    picks = []
    for sublayer, own_sizes in zip(sublayers, sizes, strict=True):
        grown = np.full(len(best) + max(own_sizes), -np.inf)
        pick = np.zeros(len(grown), np.int32)
        for shape, (size, value) in enumerate(zip(own_sizes, sublayer.values.tolist(), strict=True)):
            reached, candidate = slice(size, size + len(best)), best + value
            pick[reached][candidate > grown[reached]] = shape
            np.maximum(grown[reached], candidate, out=grown[reached])
        best = grown
        picks.append(pick)
    distance = np.where(np.isfinite(best), np.abs(cell * np.arange(len(best)) - budget), np.inf)
    total = np.where(distance <= max(window, distance.min()), best, -np.inf).argmax()
    choices = []
    for pick, own_sizes in zip(reversed(picks), reversed(sizes), strict=True):
        choices.append(int(pick[total]))
        total -= own_sizes[choices[-1]]
    return choices[::-1]
