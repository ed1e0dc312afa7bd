"""From scores to a mask that has the size asked for, aligned widths, and heads that attention kernels can run.

Each sublayer offers a few shapes, and for each shape its best units. Choosing one shape a sublayer is a multiple-choice
knapsack: a price per weight solves its relaxation, and single changes then close the gap to the budget.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dsprune.errors import UserError
from dsprune.units.layout import LayerUnits, Units

TOLERANCE = 0.005  # how far the result may be from the sparsity asked for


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
    choices = _choose(
        pad_sequence([sublayer.costs for sublayer in sublayers], batch_first=True),
        pad_sequence([sublayer.values for sublayer in sublayers], batch_first=True, padding_value=-torch.inf),
        budget=(1 - sparsity) * units.total_cost,
    )
    mask = torch.zeros(units.count, dtype=torch.bool)
    for sublayer, choice in zip(sublayers, choices.tolist(), strict=True):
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


def _choose(costs: Tensor, values: Tensor, budget: float) -> Tensor:
    """One column a row, with a total cost next to the budget and the most value."""
    rows = torch.arange(len(costs))
    rates = (values / costs)[costs > 0]
    high = 2 * (rates.abs().max().item() * costs.max().item() + 1)
    low = -high
    while low < (price := (low + high) / 2) < high:
        if costs[rows, (values - price * costs).argmax(1)].sum() > budget:
            low = price
        else:
            high = price
    profit = values - high * costs
    choices = profit.argmax(1)
    while True:
        gap = budget - costs[rows, choices].sum()
        closer = gap.abs() - (gap - (costs - costs[rows, choices, None])).abs()
        regret = profit[rows, choices, None] - profit
        regret_per_weight = torch.where(closer > 0, regret / closer, torch.inf)
        if regret_per_weight.min() == torch.inf:
            return choices
        row, column = divmod(int(regret_per_weight.argmin()), costs.shape[1])
        choices[row] = column
