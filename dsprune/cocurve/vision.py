"""The tower's FFN channels: what each is worth, and making up for those that go."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsprune.cocurve.calibration import Calibration
from dsprune.cocurve.least_squares import damping_for, ridge
from dsprune.cocurve.width import with_columns_moved
from dsprune.errors import UserError
from dsprune.models.source import ModelSource
from dsprune.models.tower import Tower
from dsprune.units.gating import gate_inputs

_DAMPING = 2


class TowerSums:
    """Watches a backward pass, and carries it on through the tower, an image at a time."""

    def __init__(self, tower: Tower, calibration: Calibration) -> None:
        self._tower, self._parts = tower, calibration.parts
        self._projections = [gate_inputs(projection) for projection in tower.outputs]
        self._grams = _Grams(tower)
        self._saliencies = [gram.new_zeros(len(gram)) for gram in self._grams.sums]
        for projection, saliency in zip(self._projections, self._saliencies, strict=True):
            projection.gate = torch.ones_like(saliency, requires_grad=True)

    def __call__(self, part: int, grad: Tensor) -> None:
        """`grad` is that of the first block's input."""
        if not (images := self._parts[part].images):
            return
        grads = grad.flatten(0, 1)[images.places].split([picture.tokens for picture in images.pictures])
        for picture, own in zip(images.pictures, grads, strict=True):
            with torch.enable_grad(), self._grams.recording():
                features = self._tower.project(self._tower.trunk([picture]))
            # An image's patches act together, so their terms are summed before they are squared.
            mask_grads = torch.autograd.grad(features, [projection.gate for projection in self._projections], own)
            for saliency, mask_grad in zip(self._saliencies, mask_grads, strict=True):
                saliency += mask_grad.square()

    def sums(self, calibration: Calibration) -> Iterator[tuple[Tensor, int, Tensor, Tensor]]:
        """For each layer, over all ranks: the output weight, the patches, the saliencies and the Gram matrix."""
        patches = self._grams.add_up(calibration)
        for projection, saliency, gram in zip(self._projections, self._saliencies, self._grams.sums, strict=True):
            yield projection.weight.float(), patches, calibration.world.everyone.add_up(saliency), gram


@torch.no_grad()
def ready_to_thin(source: ModelSource, tower: Tower, kept: Sequence[Tensor], calibration: Calibration) -> ModelSource:
    """`source`, in which each FFN of the tower predicts the channels that go from those that are `kept`."""
    vision, grams = source.architecture.family.vision, _Grams(tower)
    assert vision
    with grams.recording():
        for picture in (picture for part in calibration.parts if part.images for picture in part.images.pictures):
            tower.trunk([picture])
    patches, changes = grams.add_up(calibration), {}
    for layer, (gram, stays) in enumerate(zip(grams.sums, kept, strict=True)):
        if not stays.all():
            own = stays.to(gram.device)
            mix = ridge(gram[own][:, own], gram[own][:, ~own], damping_for(len(gram), patches, _DAMPING)).cpu()
            changes[f"{vision.layers}.{layer}.{vision.output}.weight"] = partial(
                with_columns_moved, kept=stays, mix=mix
            )
    return replace(source, weights=source.weights.changed(changes))


class _Grams:
    """Of what enters each FFN's output projection."""

    def __init__(self, tower: Tower) -> None:
        self._outputs, self._patches = tower.outputs, 0
        self.sums = [each.weight.new_zeros([each.in_features] * 2, dtype=torch.float32) for each in self._outputs]

    @contextmanager
    def recording(self) -> Iterator[None]:
        hooks = [each.register_forward_pre_hook(partial(self._add, at)) for at, each in enumerate(self._outputs)]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def add_up(self, calibration: Calibration) -> int:
        """Returns the number of patches."""
        for gram in self.sums:
            calibration.world.everyone.add_up(gram)
        if not (patches := round(calibration.world.total(self._patches)[0])):
            raise UserError(
                "images.prune_tower is set, but the calibration rows hold no image. Give images a larger share with "
                "--data-weights, or raise cocurve.curvature_tokens."
            )
        return patches

    def _add(self, layer: int, _projection: Any, inputs: tuple[Tensor]) -> None:
        rows = inputs[0].detach().flatten(0, -2)
        self.sums[layer] += rows.T @ rows
        self._patches += len(rows) * (layer == 0)
