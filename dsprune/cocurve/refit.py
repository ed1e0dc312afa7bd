"""Refitting a sliced model, front to back, so that its residual stream follows the dense model's.

Each sublayer is a least-squares problem of its own, in which it also makes up for the errors before it. Its inner
projections enter nonlinearly and get one pass of Adam. The output projection is then solved for.

Its steps have too few rows for many ranks, so this is where CoCurve splits the sublayers under tensor parallelism.
"""

import math
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from dsprune.cocurve.calibration import Calibration, token_scales
from dsprune.cocurve.least_squares import damping_for, ridge
from dsprune.cocurve.streaming import Context, StreamedModel, Sublayer
from dsprune.models.families import Space
from dsprune.parallel.sharded_adam import ShardedAdam
from dsprune.parallel.tensor import ModelShare
from dsprune.parallel.world import World

_ATTENTION_LR = 0.6  # of the FFN's
# Far more than one regression needs: each sublayer fits the noise of all those before it, and passes it on.
_DAMPING = 32
_BETAS = 0.5, 0.95
_WARMUP_STEPS, _FEWEST_STEPS = 3, 12


class _Lesson(NamedTuple):
    """One part of the calibration rows, as a sublayer meets it."""

    hidden: Tensor
    context: Context
    target: Tensor  # the dense model's stream after the sublayer
    scales: Tensor

    def error(self, output: Tensor) -> Tensor:
        return (self.target - (self.hidden + output)).flatten(0, 1).mul_(self.scales)


@torch.no_grad()
def refit(
    sliced: StreamedModel, dense: StreamedModel, calibration: Calibration, lr: float
) -> Iterator[tuple[str, Tensor]]:
    """The new tensors of the blocks, the same on every rank."""
    hidden, contexts = sliced.enter(calibration.parts)
    targets = list(hidden)
    for sublayer, original in zip(sliced.sublayers(), dense.sublayers(), strict=True):
        lessons = []
        for index, (context, real) in enumerate(zip(contexts, calibration.real, strict=True)):
            targets[index] = original(targets[index], context)
            lessons.append(_Lesson(hidden[index], context, targets[index], token_scales(targets[index], real)))
        if lr and not sublayer.is_empty:
            _descend(sublayer, lessons, lr * (_ATTENTION_LR if sublayer.space is Space.QUERY else 1), calibration.world)
        features = list(map(sublayer.features, hidden, contexts))
        if not sublayer.is_empty:
            _solve_output(sublayer, sliced.source, lessons, features, calibration)
        del lessons
        for index, feature in enumerate(features):
            hidden[index] = sublayer.output(feature).add_(hidden[index])
        yield from (
            (name, sliced.source.joined(name, parameter.data)) for name, parameter in sublayer.parameters.items()
        )


def _descend(sublayer: Sublayer, lessons: Sequence[_Lesson], lr: float, world: World) -> None:
    """One step a batch, on all the matrices. It is undone unless it helps on the batch that is kept back."""
    kept_back, *steps = Random(sublayer.name).sample(lessons, len(lessons))
    if len(steps) < _FEWEST_STEPS:
        return
    before, energy = _squared_error(sublayer, kept_back, world)
    if not before:
        return
    lr *= math.sqrt(min(before / max(energy, 1e-30), 2))  # a small error calls for small changes
    weights = [parameter for parameter in sublayer.parameters.values() if parameter.ndim == 2]
    sums = [[weight.float().square().sum().item(), weight.numel()] for weight in weights]
    squares, counts = world.tensor.add_up(torch.tensor(sums, dtype=torch.float64, device=world.device)).T
    adam = ShardedAdam(weights, (lr * (squares / counts).sqrt()).tolist(), world.data, betas=_BETAS, eps=1e-20)
    for weight in weights:
        weight.requires_grad_()
    for step, lesson in enumerate(steps):
        with torch.enable_grad():
            output = sublayer.output(sublayer.features(lesson.hidden, lesson.context))
        grads = torch.autograd.grad(output, weights, lesson.error(output).mul_(-lesson.scales).view_as(output))
        adam.step(grads, rate_scale=min((step + 1) / _WARMUP_STEPS, 1, 2 * (1 - step / len(steps))))
    for weight in weights:
        weight.requires_grad_(False)
    adam.close(keep=_squared_error(sublayer, kept_back, world)[0] < before)


def _squared_error(sublayer: Sublayer, lesson: _Lesson, world: World) -> list[float]:
    """And the squared size of the sublayer's output."""
    output = sublayer.output(sublayer.features(lesson.hidden, lesson.context))
    sums = torch.stack([lesson.error(output), output.flatten(0, 1) * lesson.scales]).float().square().sum((1, 2))
    return world.data.add_up(sums).tolist()


def _solve_output(
    sublayer: Sublayer,
    share: ModelShare,
    lessons: Sequence[_Lesson],
    features: Sequence[Tensor],
    calibration: Calibration,
) -> None:
    """A rank sums the rows of the normal equations that belong to its own features."""
    weight, bounds = sublayer.output.weight, share.split.layers[sublayer.layer][sublayer.space]
    outputs, inputs, own = len(weight), bounds[-1], share.columns(sublayer.layer, sublayer.space)
    sums = weight.new_zeros(inputs, inputs + outputs, dtype=torch.float32)
    for lesson, feature in zip(lessons, features, strict=True):
        scaled = feature.flatten(0, 1) * lesson.scales
        sums[own, :inputs] += scaled.T @ share.team.joined(scaled, 1, bounds)
        sums[own, inputs:] += scaled.T @ lesson.error(sublayer.output(feature))
    calibration.world.everyone.add_up(sums)
    weight += ridge(sums[:, :inputs], sums[:, inputs:], damping_for(inputs, calibration.tokens, _DAMPING))[:, own]
