"""Taking closed units out of the student before the cut, so that the remaining steps need not pay for them."""

import math

import torch
from torch import Tensor

from dsprune.digs.cutting import mask_from
from dsprune.units.goal import Goal
from dsprune.units.layout import Units
from dsprune.units.padding import rounded_up

LEAST_SHARE = 0.05  # of the student's weights. It bounds the number of rebuilds, and of the shapes that they compile
REBUILD_STEPS = 6  # a checkpoint, a new engine and its graphs take about as long as this many steps
BLOCKS_SHARE = 0.6  # of a step's time is the student's blocks


def repays(share: float, steps_left: float) -> bool:
    """It counts steps and not seconds, so that every layout and every resume shrinks alike."""
    return share >= LEAST_SHARE and BLOCKS_SHARE * share * steps_left >= REBUILD_STEPS


def survivors(units: Units, logits: Tensor, is_open: Tensor, goal: Goal) -> Tensor:
    """The open units and all that the cut would keep now, filled up with the best others to shapes that run well."""
    keep = units.nested(is_open.float()).bool() | mask_from(units, logits, goal)
    stay = units.layers(keep).tolist()
    layers, scores = ([each for each, stays in zip(units.split(v), stay, strict=True) if stays] for v in (keep, logits))
    for layer in layers:
        layer.groups.logical_and_(layer.heads.any(1))
    shapes = [(int(layer.groups.sum()), max(layer.heads.sum(1).tolist(), default=0)) for layer in layers]
    if goal.uniform:  # the cut may yet choose any shape that all layers have
        shapes = [tuple(map(max, zip(*shapes, strict=True)))] * len(layers)  # type: ignore[list-item]
    for layer, own, (groups, per_group) in zip(layers, scores, shapes, strict=True):
        _fill(layer.groups, own.groups, groups)
        for heads, their_scores in zip(layer.heads.unbind(), own.heads, strict=True):
            _fill(heads, their_scores, per_group)
        layer.heads.logical_and_(layer.groups[:, None])
    ffns = [layer.channels for layer in layers], [own.channels for own in scores]
    for vectors, their_scores in ffns, (units.vision(keep), units.vision(logits)):
        counts = [int(each.sum()) for each in vectors]
        for vector, own_scores, count in zip(vectors, their_scores, counts, strict=True):
            _fill(vector, own_scores, rounded_up(max(counts) if goal.uniform else count, goal.align))
    step = math.lcm(goal.align, units.architecture.width_step)
    _fill(units.width(keep), units.width(logits), rounded_up(int(units.width(keep).sum()), step))
    return keep


def _fill(keep: Tensor, scores: Tensor, count: int) -> None:
    keep[scores.masked_fill(keep, torch.inf).argsort(descending=True, stable=True)[:count]] = True
