"""What each whole layer is worth. Removing one is too large a step for a derivative, so it is tried."""

import torch
from torch import Tensor

from dsprune.cocurve.calibration import Calibration
from dsprune.cocurve.costs import Pass
from dsprune.cocurve.streaming import StreamedModel
from dsprune.distill.loss import compare
from dsprune.models.families import Space

TOKEN_SHARE = 1 / 8  # of the curvature's, since each layer's removal is replayed to the end


@torch.no_grad()
def removal_kl(model: StreamedModel, calibration: Calibration, tasks: Pass) -> Tensor:
    """For each layer, the mean KL that removing it alone adds."""
    hidden, contexts = model.enter(calibration.parts)
    without: list[list[Tensor]] = []
    for sublayer in model.sublayers(tasks.forward, runs=range(1, 1 + len(model.source.architecture.layers))):
        if sublayer.space is Space.QUERY:
            without.append(hidden)
        for layer in range(sublayer.layer):
            without[layer] = list(map(sublayer, without[layer], contexts))
        hidden = list(map(sublayer, hidden, contexts))
    sums = torch.zeros(len(without), dtype=torch.float64, device=calibration.world.device)
    for index, part in enumerate(tasks.head.over(calibration.parts)):
        expected = model.head(hidden[index], part)
        sums += torch.stack([compare(model.head(each[index], part), expected, part.labels)[0] for each in without])
    return calibration.world.everyone.add_up(sums).clamp(min=0).cpu() / calibration.scored_tokens
