"""Two routes to features F, groups × columns, such that F·Fᵀ is the groups' Fisher matrix summed over tokens."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from dsprune.cocurve.backward import walk_back
from dsprune.cocurve.calibration import Calibration
from dsprune.cocurve.costs import UNWATCHED_PASS, Pass
from dsprune.cocurve.published.groups import Groups
from dsprune.cocurve.streaming import StreamedModel

TOP_TOKENS = 256
_POSITIONS_AT_ONCE = 64


@torch.no_grad()
def by_ablation(
    model: StreamedModel, groups: Groups, calibration: Calibration, tasks: Pass = UNWATCHED_PASS, strength: float = 1.0
) -> Iterator[Tensor]:
    """Each group's removal is replayed from its own sublayer on. A `strength` below 1 only weakens the group."""
    tasks = tasks.part(1 / len(calibration.parts))
    runs = [1 + int((groups.layers <= layer).sum()) for layer in range(len(groups.layer_costs))]
    for part in calibration.parts:
        (dense,), (context,) = model.enter([part])
        ablated: list[Tensor] = []
        for sublayer in model.sublayers(tasks.forward, runs=runs):
            for number, hidden in enumerate(ablated):
                ablated[number] = sublayer(hidden, context)
            features = sublayer.features(dense, context)
            output = sublayer.output(features)
            for group in groups.within(sublayer):
                contribution = features[..., group.columns] @ sublayer.output.weight[:, group.columns].T
                ablated.append(dense + sublayer.finish(output - strength * contribution))
            dense = dense + sublayer.finish(output)
        for number, hidden in enumerate(ablated):
            ablated[number] = model.head(hidden, part).hidden
        head = model.head(dense, part)
        for first in tasks.head.over(range(0, len(head.hidden), _POSITIONS_AT_ONCE)):
            positions = slice(first, first + _POSITIONS_AT_ONCE)
            hidden = head.hidden[positions]
            likeliest = (hidden @ head.weight.T).topk(min(TOP_TOKENS, len(head.weight))).indices
            rows = head.weight[likeliest].float().mT  # positions × width × likeliest
            logits = hidden.float()[:, None] @ rows
            p = head.capped(logits).softmax(-1)
            delta = (hidden.float()[:, None] - torch.stack([each[positions] for each in ablated], dim=1)) @ rows
            delta = head.capped(logits) - head.capped(logits - delta) if head.cap else delta
            yield (p.sqrt() * (delta - (p * delta).sum(-1, keepdim=True))).transpose(0, 1).flatten(1) / strength


def by_backward(
    model: StreamedModel, groups: Groups, calibration: Calibration, spill: Path, tasks: Pass = UNWATCHED_PASS
) -> Iterator[Tensor]:
    """A column for each position, from one pass however many groups there are."""
    rows: list[Tensor] = []
    for sublayer, traces in walk_back(model, calibration, spill, tasks):
        grads = torch.cat([trace.mask_grads(width=1) for trace in traces])
        rows[:0] = (grads[:, group.columns].sum(1) for group in groups.within(sublayer))
    yield torch.stack(rows)
