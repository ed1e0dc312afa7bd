"""The residual stream's channels: what each is worth, and making up for those that go."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsprune.cocurve.calibration import Calibration, token_scales
from dsprune.cocurve.least_squares import damping_for, ridge
from dsprune.cocurve.streaming import StreamedModel
from dsprune.console import Task
from dsprune.models.norms import masked_norm, rescaled
from dsprune.models.source import ModelSource

_DAMPING = 2


class StreamSums:
    """Watches a backward pass. A channel's mask acts wherever a norm reads the stream."""

    def __init__(self, calibration: Calibration, hidden_size: int) -> None:
        self._real = calibration.real
        self._mask_grads = [real.new_zeros(len(real), hidden_size) for real in calibration.real]
        self._grams = calibration.real[0].new_zeros(2, hidden_size, hidden_size)

    def __call__(self, part: int, hidden: Tensor, grad: Tensor) -> None:
        """`grad` is what one reader sends back."""
        self._mask_grads[part] += (hidden * grad).flatten(0, 1)
        stream = hidden.flatten(0, 1) * token_scales(hidden, self._real[part])
        for gram, rows in zip(self._grams, (stream, torch.nn.functional.normalize(grad.flatten(0, 1))), strict=True):
            gram += rows.T @ rows

    def sums(self) -> list[Tensor]:
        """The saliencies, and the Gram matrices of the stream and of its gradient."""
        return [torch.stack([grads.square().sum(0) for grads in self._mask_grads]).sum(0), *self._grams]


@torch.no_grad()
def ready_to_narrow(
    source: ModelSource, model: StreamedModel, kept: Tensor, calibration: Calibration, task: Task
) -> ModelSource:
    """`source`, in which every reader of the stream predicts the channels that go from those that are `kept`."""
    family, shapes = source.architecture.family, source.architecture.shapes
    hidden, contexts = model.enter(calibration.parts)
    changes: dict[str, Callable[[Tensor], Tensor]] = {}

    def prepare(norm: Any, path: str, readers: list[str]) -> None:
        scale, mix = _fit(norm, hidden, kept.to(hidden[0].device), family.norm_offset, calibration)
        for name in {f"{path}.weight", f"{path}.bias"} & shapes.keys():
            changes[name] = partial(rescaled, name, scale=scale, offset=family.norm_offset)
        changes.update(dict.fromkeys(readers, partial(with_columns_moved, kept=kept, mix=mix)))

    for sublayer in model.sublayers(task):
        block = f"{family.layers}.{sublayer.layer}"
        if not sublayer.is_empty:
            readers = [f"{block}.{path}.weight" for path in family.readers(sublayer.space)]
            prepare(sublayer.norm, f"{block}.{family.norms[sublayer.space]}", readers)
        hidden = list(map(sublayer, hidden, contexts))
    # A tied head changes the embeddings with it. The refit of the first layers absorbs that.
    prepare(model.final_norm, family.final_norm, [name for name in family.vocabulary_tables if name in shapes][-1:])
    return replace(source, weights=source.weights.changed(changes))


def _fit(
    norm: Any, hidden: list[Tensor], kept: Tensor, offset: float, calibration: Calibration
) -> tuple[Tensor, Tensor]:
    """The scale that restores each channel of the narrower norm, and the matrix that predicts the others from them."""
    sums = kept.new_zeros(int(kept.sum()), int(kept.sum()) + len(kept), dtype=torch.float32)
    for part, real in zip(hidden, calibration.real, strict=True):
        narrow = masked_norm(norm, part, kept.float(), offset).flatten(0, 1)[:, kept] * real[:, None]
        sums += narrow.T @ torch.cat([narrow, norm(part).flatten(0, 1)], dim=1)
    gram, cross = calibration.world.everyone.add_up(sums).split([len(sums), len(kept)], dim=1)
    own = (cross[:, kept].diagonal() / gram.diagonal()).nan_to_num(1, 1, 1).clamp(0.1, 10)
    mix = ridge(gram, cross[:, ~kept], damping_for(len(gram), calibration.tokens, _DAMPING)) / own
    return torch.ones_like(kept, dtype=own.dtype).masked_scatter(kept, own).cpu(), mix.cpu()


def with_columns_moved(weight: Tensor, kept: Tensor, mix: Tensor) -> Tensor:
    """`mix` predicts the inputs that go from those that are `kept`."""
    weight = weight.to(torch.float32, copy=True)
    weight[:, kept] += weight[:, ~kept] @ mix
    return weight
