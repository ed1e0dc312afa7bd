"""From scores to a mask that has the size asked for, aligned widths, and heads that attention kernels can run.

The most valuable layers and stream channels stay. Each sublayer then offers a few shapes, and for each shape its best
units. Choosing one shape a sublayer is a multiple-choice knapsack. For a uniform goal, the sublayers of a kind choose
together.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from dsprune.units.goal import Goal
from dsprune.units.knapsack import choose
from dsprune.units.layout import LayerUnits, Units

TOLERANCE = 0.005  # how far the result may be from the sparsity asked for

Size = tuple[int, ...]  # KV groups and query heads, or an FFN's width


class _Offer(NamedTuple):
    cost: float
    value: float
    units: list[Tensor]


_Shapes = dict[Size, _Offer]


def select(units: Units, values: Tensor, goal: Goal, sparsity: float | None = None) -> Tensor:
    """The mask that keeps the most value. At a lower `sparsity`, one from which the goal can still be reached."""
    values = values.double().cpu()
    if sparsity and sparsity < goal.sparsity:
        final = units.sliced(_select(units, values, goal)) if goal.uniform else None
        goal = goal.on_the_way(sparsity, units.architecture, final)
    return _select(units, values, goal)


def _select(units: Units, values: Tensor, goal: Goal) -> Tensor:
    numbers, mask = torch.arange(units.count), torch.zeros(units.count, dtype=torch.bool)
    mask[_ranked(units.width(numbers), values)[: goal.hidden_size]] = True
    units.layers(mask)[_kept_layers(units, values, goal)] = True
    cost = units.cost.clone()
    units.inner(cost).mul_(goal.hidden_size).div_(units.architecture.hidden_size)
    layers = [layer for layer, stays in zip(units.split(numbers), units.layers(mask), strict=True) if stays]
    exact, never_empty = [goal.exact.ffn] if goal.exact else [], goal.uniform or bool(goal.serving)
    kinds = [
        [_attention_shapes(layer, values, cost) for layer in layers],
        [_ffn_shapes(layer.channels, values, cost, goal.align, never_empty, exact) for layer in layers],
        [_ffn_shapes(channels, values, cost, goal.align, True) for channels in units.vision(numbers) if goal.vision],
    ]
    for channels in units.vision(mask):
        channels[:] = not goal.vision
    step = goal.align * cost[cost > 0].min().item()
    # Insisting on the exact budget could cost a good head, where half a step of FFN width would have spared it.
    window = min(step / 2 * (len(layers) if goal.uniform else 1), 0.9 * TOLERANCE * units.total_cost)
    if not goal.uniform:
        kinds[0] = [_only(own, [size for size in own if goal.serves(*size)] or own) for own in kinds[0]]
    sublayers = [shapes for kind in kinds for shapes in kind]
    if goal.uniform:
        sublayers = [_together(kind) for kind in kinds if kind]
        sublayers[0] = _only(sublayers[0], goal.attention_shapes(units.architecture))
        floors = [goal.least.layers[0].ffn, *goal.least.vision_ffn[:1]] if goal.least else []
        for at, floor in enumerate(floors[: len(sublayers) - 1], 1):
            sublayers[at] = _only(sublayers[at], (size for size in sublayers[at] if size[0] >= floor))
        sublayers[1] = _only(sublayers[1], [(width,) for width in exact] or sublayers[1])
    offers = [list(shapes.values()) for shapes in sublayers]
    choices = choose([[offer[:2] for offer in own] for own in offers], (1 - goal.sparsity) * units.total_cost, window)
    for own, choice in zip(offers, choices, strict=True):
        mask[torch.cat(own[choice].units)] = True
    return mask


def _kept_layers(units: Units, values: Tensor, goal: Goal) -> list[int]:
    """The most valuable. Where those are too small to fill the budget, the smallest give way to the largest."""
    model = units.architecture
    order = units.layers(values).argsort(descending=True, stable=True).tolist()
    kept, others = order[: goal.layers], order[goal.layers :]
    sizes = [model.matrix_parameters(layer) * goal.hidden_size / model.hidden_size for layer in model.layers]
    needed = (1 - goal.sparsity - TOLERANCE / 2) * units.total_cost - (units.cost.sum() - units.inner(units.cost).sum())
    for largest in sorted(others, key=sizes.__getitem__, reverse=True):
        smallest = min(kept, key=sizes.__getitem__)
        if sum(sizes[index] for index in kept) < needed and sizes[largest] > sizes[smallest]:
            kept[kept.index(smallest)] = largest
    return kept


def _attention_shapes(layer: LayerUnits, values: Tensor, cost: Tensor) -> _Shapes:
    ranked_heads = layer.heads.gather(1, values[layer.heads].argsort(dim=1, descending=True, stable=True))
    kept: dict[Size, Tensor] = {(0, 0): layer.groups[:0]}
    for per_group in range(1, layer.heads.shape[1] + 1):
        members = torch.cat([layer.groups[:, None], ranked_heads[:, :per_group]], dim=1)
        members = members[values[members].sum(1).argsort(descending=True, stable=True)]
        kept |= {(groups, groups * per_group): members[:groups].flatten() for groups in range(1, len(members) + 1)}
    return {size: _Offer(cost[own].sum().item(), values[own].sum().item(), [own]) for size, own in kept.items()}


def _ffn_shapes(
    channels: Tensor, values: Tensor, cost: Tensor, align: int, never_empty: bool, also: Iterable[int] = ()
) -> _Shapes:
    ranked = _ranked(channels, values)
    widths = [*range(align * never_empty, len(ranked), align), *also, len(ranked)]
    costs, sums = (torch.cat([each.new_zeros(1), each[ranked].cumsum(0)])[widths].tolist() for each in (cost, values))
    return {(width,): _Offer(*offer, [ranked[:width]]) for width, *offer in zip(widths, costs, sums, strict=True)}  # type: ignore[call-arg,arg-type]


def _ranked(numbers: Tensor, values: Tensor) -> Tensor:
    return numbers[values[numbers].argsort(descending=True, stable=True)]


def _together(sublayers: list[_Shapes]) -> _Shapes:
    """The shapes that all can take."""
    together = {}
    for size in sublayers[0]:
        if all(size in shapes for shapes in sublayers):
            costs, values, units = zip(*(shapes[size] for shapes in sublayers), strict=True)
            together[size] = _Offer(sum(costs), sum(values), [part for own in units for part in own])
    return together


def _only(shapes: _Shapes, sizes: Iterable[Size]) -> _Shapes:
    return {size: shapes[size] for size in sizes}
