"""What each head and channel is worth.

The diagonal of the masks' Fisher matrix is exact. The edges within a sublayer come from the Gram matrices of its
features and of its output's gradient.
"""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from dsprune.cocurve.backward import Trace, walk_back
from dsprune.cocurve.calibration import Calibration
from dsprune.cocurve.costs import UNWATCHED_PASS, Pass
from dsprune.cocurve.least_squares import damping_for, factored, removal_costs
from dsprune.cocurve.streaming import StreamedModel
from dsprune.cocurve.vision import TowerSums
from dsprune.cocurve.width import StreamSums
from dsprune.models.families import Space
from dsprune.units.layout import Units


@torch.no_grad()
def measure(
    model: StreamedModel,
    calibration: Calibration,
    spill: Path,
    width: bool = False,
    vision: bool = False,
    tasks: Pass = UNWATCHED_PASS,
) -> tuple[Tensor, Tensor]:
    """For each unit, the KL that its removal adds: alone and as it is, and after cheaper ones with a refit.

    The stream's channels and the tower's are measured if asked for. Whole layers never are.
    """
    world, units = calibration.world, Units(model.source.architecture)
    results = torch.zeros(2, units.count, device=world.device)
    all_numbers = torch.arange(units.count, device=world.device)
    numbers = units.split(all_numbers)
    stream = StreamSums(calibration, units.architecture.hidden_size) if width else None
    tower = TowerSums(model.tower, calibration) if vision and model.tower else None
    waiting: list[tuple[Tensor, Callable[[], Tensor]]] = []

    def work_off() -> None:
        while waiting:
            own, costs = waiting.pop()
            results[:, own] = costs()

    for sublayer, traces in walk_back(model, calibration, spill, tasks, stream, tower):
        layer, weight, owner = numbers[sublayer.layer], sublayer.output.weight, sublayer.layer % world.size
        own = layer.channels if sublayer.space is Space.FFN else layer.heads.flatten()
        sums = _sums(traces, weight, len(own))
        for total in sums:
            world.everyone.add_up(total)
        if not sums[0].isfinite().all():
            raise model.not_finite()
        if owner == world.rank:
            waiting.append((own, partial(_costs, weight.float(), calibration.tokens, *sums)))
        if owner == 0 and sublayer.space is Space.QUERY:  # each rank now has one layer to work on
            work_off()
    if stream:
        totals = [world.everyone.add_up(total) for total in stream.sums()]
        if world.is_main:
            identity = torch.eye(len(totals[0]), device=world.device)
            waiting.append((units.width(all_numbers), partial(_costs, identity, calibration.tokens, *totals)))
    for index, (weight, patches, saliency, gram) in enumerate(tower.sums(calibration) if tower else ()):
        if index % world.size == world.rank:
            identity = torch.eye(len(weight), device=world.device)
            waiting.append(
                (units.vision(all_numbers)[index], partial(_costs, weight, patches, saliency, gram, identity))
            )
    work_off()
    world.everyone.add_up(results)
    alone, refitted = results.cpu() / (2 * calibration.scored_tokens)
    return alone, refitted


def _sums(traces: Iterable[Trace], weight: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The saliencies, and the Gram matrices of the features and of the output's gradient."""
    saliency = weight.new_zeros(count, dtype=torch.float32)
    output_gram, feature_gram = (saliency.new_zeros(size, size) for size in weight.shape)
    for trace in traces:
        saliency += trace.mask_grads(weight.shape[1] // count).square().sum(0)
        # Only directions count here. Otherwise the few tokens that all others attend to would drown the rest.
        features, directions = trace.features * trace.scales, torch.nn.functional.normalize(trace.output_grads)
        feature_gram += features.T @ features
        output_gram += directions.T @ directions
    return saliency, feature_gram, output_gram


def _costs(weight: Tensor, tokens: int, saliency: Tensor, feature_gram: Tensor, output_gram: Tensor) -> Tensor:
    output_gram.diagonal().add_(0.05 * output_gram.diagonal().mean() + 1e-30)
    as_the_loss_sees_it = factored(output_gram).T @ weight
    damping = damping_for(len(feature_gram), tokens, strength=2)
    return torch.stack([saliency, removal_costs(feature_gram, as_the_loss_sees_it, saliency, damping)])
