"""Refitting a sliced model, front to back, so that its residual stream follows the dense model's."""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from dsprune.cocurve.calibration import Calibration, token_scales
from dsprune.cocurve.least_squares import damping_for, ridge
from dsprune.cocurve.streaming import StreamedModel


@torch.no_grad()
def refit(sliced: StreamedModel, dense: StreamedModel, calibration: Calibration) -> Iterator[tuple[str, Tensor]]:
    """The new tensors of the blocks, the same on every rank. Each sublayer also makes up for the errors before it."""
    hidden, contexts = sliced.enter(calibration.parts)
    targets = list(hidden)
    for sublayer, original in zip(sliced.sublayers(), dense.sublayers(), strict=True):
        targets = list(map(original, targets, contexts))
        features = list(map(sublayer.features, hidden, contexts))
        if not sublayer.is_empty:
            errors = (
                (feature, target.float() - own - sublayer.output(feature), token_scales(target, real))
                for feature, own, target, real in zip(features, hidden, targets, calibration.real, strict=True)
            )
            sublayer.output.weight += _regress(errors, calibration.tokens)
        hidden = [own + sublayer.output(feature) for own, feature in zip(hidden, features, strict=True)]
        yield from ((name, parameter.data) for name, parameter in sublayer.parameters.items())


def _regress(parts: Iterable[tuple[Tensor, Tensor, Tensor]], tokens: int) -> Tensor:
    """Least squares over the (features, targets, token scales) of all ranks."""
    sums = None
    for features, targets, scales in parts:
        both = torch.cat([features.flatten(0, 1) * scales, targets.flatten(0, 1) * scales], dim=1)
        product = both[:, : features.shape[-1]].T @ both
        sums = product if sums is None else sums.add_(product)
    assert sums is not None
    dist.all_reduce(sums)
    return ridge(sums[:, : len(sums)], sums[:, len(sums) :], damping_for(len(sums), tokens))
