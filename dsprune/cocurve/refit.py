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
from dsprune.console import Task
from dsprune.models.families import Space
from dsprune.models.tower import see
from dsprune.parallel.sharded_adam import ShardedAdam
from dsprune.parallel.tensor import ModelShare
from dsprune.parallel.world import World
from dsprune.units.layout import Units

_ATTENTION_LR = 0.6  # of the FFN's
# Far more than one regression needs: each sublayer fits the noise of all those before it, and passes it on.
_DAMPING = 32
_GAIN_DAMPING = 0.01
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


class Refit:
    def __init__(
        self, sliced: StreamedModel, dense: StreamedModel, ids: Tensor, calibration: Calibration, lr: float, task: Task
    ) -> None:
        """`ids` are the numbers that the units of `sliced` have in `dense`."""
        self._sliced, self._dense, self._ids, self._calibration, self._lr = sliced, dense, ids, calibration, lr
        self._task = task
        self.hidden: list[Tensor] = []  # the stream of each part, as far as the refit has come

    @torch.no_grad()
    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """The new tensors of the blocks, the same on every rank."""
        sliced, dense, calibration, lr = self._sliced, self._dense, self._calibration, self._lr
        for part in calibration.parts:
            see(part.images, sliced.tower, dense.tower)
        hidden, contexts = sliced.enter(calibration.parts)
        self.hidden = hidden
        for sublayer, targets in zip(
            sliced.sublayers(self._task), _targets(dense, self._ids, calibration), strict=True
        ):
            lessons = list(map(_Lesson, hidden, contexts, targets, map(token_scales, targets, calibration.real)))
            if lr and not sublayer.is_empty:
                _descend(
                    sublayer, lessons, lr * (_ATTENTION_LR if sublayer.space is Space.QUERY else 1), calibration.world
                )
            features = list(map(sublayer.features, hidden, contexts))
            if not sublayer.is_empty:
                _solve_output(sublayer, sliced.source, lessons, features, calibration)
            del lessons, targets
            for index, feature in enumerate(features):
                hidden[index] = sublayer.update(feature).add_(hidden[index])
            yield from (
                (name, sliced.source.joined(name, parameter.data)) for name, parameter in sublayer.parameters.items()
            )


def _targets(dense: StreamedModel, ids: Tensor, calibration: Calibration) -> Iterator[list[Tensor]]:
    """The dense stream for each sublayer that stays. An FFN also stands in for any removed layers right after it."""
    units = Units(dense.source.architecture)
    kept = torch.zeros(units.count, dtype=torch.bool).index_fill(0, ids, True)
    stays, channels = [*units.layers(kept).tolist(), True], units.width(kept).to(calibration.world.device)
    hidden, contexts = dense.enter(calibration.parts)
    for sublayer in dense.sublayers():
        for index, context in enumerate(contexts):
            hidden[index] = sublayer(hidden[index], context)
        layer = sublayer.layer
        if stays[layer] if sublayer.space is Space.QUERY else stays[layer + 1] and any(stays[: layer + 1]):
            yield list(hidden) if channels.all() else [part[..., channels] for part in hidden]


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
            output = sublayer.update(sublayer.features(lesson.hidden, lesson.context))
        grads = torch.autograd.grad(output, weights, lesson.error(output).mul_(-lesson.scales).view_as(output))
        adam.step(grads, rate_scale=min((step + 1) / _WARMUP_STEPS, 1, 2 * (1 - step / len(steps))))
    for weight in weights:
        weight.requires_grad_(False)
    adam.close(keep=_squared_error(sublayer, kept_back, world)[0] < before)


def _squared_error(sublayer: Sublayer, lesson: _Lesson, world: World) -> list[float]:
    """And the squared size of the sublayer's output."""
    output = sublayer.update(sublayer.features(lesson.hidden, lesson.context))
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
        scaled, output = feature.flatten(0, 1) * lesson.scales, sublayer.output(feature)
        if sublayer.post_norm:  # is linear for as long as the output's size stays
            scaled = scaled * _inverse_sizes(sublayer, output)
        sums[own, :inputs] += scaled.T @ share.team.joined(scaled, 1, bounds)
        sums[own, inputs:] += scaled.T @ lesson.error(sublayer.finish(output))
    calibration.world.everyone.add_up(sums)
    change = ridge(sums[:, :inputs], sums[:, inputs:], damping_for(inputs, calibration.tokens, _DAMPING))[:, own]
    if not sublayer.post_norm:
        weight += change
        return
    gains, before = sublayer.post_norm.weight.float() + share.architecture.family.norm_offset, weight.clone()
    unchanged = _fit_gains(sublayer, lessons, features, calibration.world)
    weight += change * (gains / (gains.square() + _GAIN_DAMPING * gains.square().mean() + 1e-30))[:, None]
    error, gain_change = _fit_gains(sublayer, lessons, features, calibration.world)
    if error >= unchanged[0]:
        weight.copy_(before)
    sublayer.post_norm.weight += gain_change if error < unchanged[0] else unchanged[1]


def _fit_gains(
    sublayer: Sublayer, lessons: Sequence[_Lesson], features: Sequence[Tensor], world: World
) -> tuple[float, Tensor]:
    """The squared error that is left after the best change in the weight of the norm on the output, and that change."""
    sums = torch.zeros(3, len(sublayer.output.weight), device=world.device)
    for lesson, feature in zip(lessons, features, strict=True):
        output = sublayer.output(feature)
        normed = (output.flatten(0, 1) * _inverse_sizes(sublayer, output) * lesson.scales).float()
        error = lesson.error(sublayer.finish(output)).float()
        sums += torch.stack([error * error, error * normed, normed * normed]).sum(1)
    squared, cross, energy = world.data.add_up(sums)
    change = cross / (energy + _GAIN_DAMPING * energy.mean() + 1e-30)
    return (squared - 2 * change * cross + change.square() * energy).sum().item(), change


def _inverse_sizes(sublayer: Sublayer, output: Tensor) -> Tensor:
    return (
        (output.flatten(0, 1).float().square().mean(1, keepdim=True) + sublayer.post_norm.eps).rsqrt().to(output.dtype)
    )
