"""The optional last step: refitting the columns that an output projection keeps, so that its output changes least."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dsprune.cocurve.calibration import Calibration
from dsprune.cocurve.least_squares import elimination_order, ridge
from dsprune.cocurve.streaming import StreamedModel
from dsprune.console import Task
from dsprune.models.families import Space
from dsprune.models.weights import Tensors
from dsprune.units.layout import Units
from dsprune.units.slicing import slice_tensors

DAMPING = 0.01


@torch.no_grad()
def repair(
    dense: StreamedModel, mask: Tensor, calibration: Calibration, refine: bool, task: Task
) -> Iterator[tuple[str, Tensor]]:
    """The sliced tensors of the blocks. With `refine`, each FFN's channels are chosen afresh, and `mask` follows."""
    units = Units(dense.source.architecture)
    hidden, contexts = dense.enter(calibration.parts)
    for sublayer in dense.sublayers(task):
        kept = units.spread(mask)[sublayer.layer][sublayer.space]
        gram = torch.zeros(len(kept), len(kept), device=hidden[0].device)
        for index, (context, real) in enumerate(zip(contexts, calibration.real, strict=True)):
            features = sublayer.features(hidden[index], context)
            hidden[index] = hidden[index] + sublayer.update(features)
            if kept.any() and not kept.all():
                rows = features.flatten(0, 1) * real[:, None]
                gram.addmm_(rows.T, rows)
        if kept.any() and not kept.all():
            calibration.world.everyone.add_up(gram)
            weight = sublayer.output.weight.float()
            if refine and sublayer.space is Space.FFN:
                order = elimination_order(gram, weight, DAMPING).cpu()
                kept = torch.zeros_like(kept).index_fill(0, order[-int(kept.sum()) :], True)
                units.split(mask)[sublayer.layer].channels[:] = kept
            kept = kept.to(gram.device)
            weight[:, kept] += ridge(gram[kept][:, kept], gram[kept][:, ~kept] @ weight[:, ~kept].T, DAMPING)
            sublayer.output.weight.copy_(weight)
        tensors = Tensors.held({name: tensor.cpu() for name, tensor in sublayer.parameters.items()})
        yield from slice_tensors(tensors, units, mask).items()
