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
    values, now = values.double().cpu(), goal.on_the_way(sparsity or goal.sparsity, units.architecture)
    if not goal.uniform or now is goal:
        return _select(units, values, now)
    final = units.sliced(_select(units, values, goal))
    layer = final.layers[0]
    least = [(layer.kv_heads, layer.heads), (layer.ffn,), tuple(final.vision_ffn[:1])]
    if now.attention_shapes(units.architecture):
        mask = _select(units, values, now, least)
        if abs(units.sparsity(mask) - now.sparsity) <= TOLERANCE and _covers_attention(units, mask, least[0]):
            return mask
    return _select(units, values, now, least, stock=False)


def _select(units: Units, values: Tensor, goal: Goal, least: list[Size] | None = None, stock: bool = True) -> Tensor:
    numbers, mask = torch.arange(units.count), torch.zeros(units.count, dtype=torch.bool)
    for kind, count in (units.layers(numbers), goal.layers), (units.width(numbers), goal.hidden_size):
        mask[_ranked(kind, values)[:count]] = True
    cost = units.cost.clone()
    units.inner(cost).mul_(goal.hidden_size).div_(units.architecture.hidden_size)
    layers = [layer for layer, stays in zip(units.split(numbers), units.layers(mask), strict=True) if stays]
    exact = [goal.exact.ffn] if goal.exact else []
    kinds = [
        [_attention_shapes(layer, values, cost) for layer in layers],
        [_ffn_shapes(layer.channels, values, cost, goal.align, goal.uniform, exact) for layer in layers],
        [_ffn_shapes(channels, values, cost, goal.align, True) for channels in units.vision(numbers) if goal.vision],
    ]
    for channels in units.vision(mask):
        channels[:] = not goal.vision
    step = goal.align * cost[cost > 0].min().item()
    # Insisting on the exact budget could cost a good head, where half a step of FFN width would have spared it.
    window = min(step / 2, 0.4 * TOLERANCE * units.total_cost)
    sublayers = [shapes for kind in kinds for shapes in kind]
    if goal.uniform:
        window = min(step * len(layers) / 2, 0.9 * TOLERANCE * units.total_cost)
        sublayers = [_together(kind) for kind in kinds if kind]
        allowed = goal.attention_shapes(units.architecture, stock)
        sublayers[0] = _only(sublayers[0], [(goal.exact.kv_heads, goal.exact.heads)] if goal.exact else allowed)
        sublayers[1] = _only(sublayers[1], [(width,) for width in exact] or sublayers[1])
        for at, floor in enumerate((least or [])[: len(sublayers)]):
            sublayers[at] = (
                _only(sublayers[at], (size for size in sublayers[at] if _covers(size, floor))) or sublayers[at]
            )
    offers = [list(shapes.values()) for shapes in sublayers]
    choices = choose([[offer[:2] for offer in own] for own in offers], (1 - goal.sparsity) * units.total_cost, window)
    for own, choice in zip(offers, choices, strict=True):
        mask[torch.cat(own[choice].units)] = True
    return mask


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


def _covers(size: Size, floor: Size) -> bool:
    return size[0] >= floor[0] and size[-1] // size[0] >= floor[-1] // floor[0]


def _covers_attention(units: Units, mask: Tensor, floor: Size) -> bool:
    layer = units.sliced(mask).layers[0]
    return _covers((layer.kv_heads, layer.heads), floor)
