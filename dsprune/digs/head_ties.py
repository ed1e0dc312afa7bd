"""Making the KV groups of a layer agree on how many query heads they keep.

No attention kernel runs groups of different sizes, so gates that ignored this would be overruled at the cut. Heads are
ranked within their group, and those of equal rank in a layer are drawn to one shared logit.
"""

from collections import defaultdict

import torch
from torch import Tensor

from dsprune.digs import gates
from dsprune.units.layout import LayerUnits, Units


class HeadTies:
    def __init__(self, units: Units, device: torch.device) -> None:
        alike: dict[torch.Size, list[LayerUnits]] = defaultdict(list)
        for layer in units.split(torch.arange(units.count, device=device)):
            if len(layer.groups) > 1 and layer.heads.shape[1] > 1:
                alike[layer.heads.shape].append(layer)
        self._stacks = [
            (torch.stack([layer.groups for layer in layers]), torch.stack([layer.heads for layer in layers]))
            for layers in alike.values()
        ]

    def __call__(self, logits: Tensor, strength: float) -> Tensor:
        """The logits with each head's moved `strength` of the way to the one that it shares."""
        for groups, heads in self._stacks:
            ranked = heads.gather(-1, logits[heads].argsort(dim=-1, stable=True))
            own = logits[ranked]
            say = gates.keep_probability(logits[groups].detach())[..., None] + 1e-6  # a closed group has none
            shared = (own * say).sum(1, keepdim=True) / say.sum(1, keepdim=True)
            logits = logits.index_put((ranked,), own + strength * (shared - own))
        return logits
