"""Adam for a few matrices that every rank holds, with each rank doing a share of the arithmetic. It needs no engine."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsprune.parallel.team import Team


class ShardedAdam:
    """While it is open, the weights are views of one buffer. Masters and moments are float32."""

    def __init__(self, weights: Sequence[Tensor], rates: Sequence[float], team: Team, **options: Any) -> None:
        self._weights, self._team, self._rates = weights, team, rates
        self._originals = [weight.data for weight in weights]
        bounds = [0, *itertools.accumulate(weight.numel() for weight in weights)]
        share = -(-bounds[-1] // team.size)
        self._flat, self._grads, self._received = weights[0].new_zeros(3, team.size * share)
        self._grad_views = []
        for weight, (start, stop) in zip(weights, itertools.pairwise(bounds), strict=True):
            weight.data = self._flat[start:stop].view_as(weight).copy_(weight)
            self._grad_views.append(self._grads[start:stop].view_as(weight))
        self._own = self._flat.view(team.size, share)[team.rank]
        self._master = self._own.to(torch.float32, copy=True)
        self._master_grad = torch.zeros_like(self._master)
        cuts = [min(max(bound - team.rank * share, 0), share) for bound in bounds]
        pieces = [self._master[start:stop] for start, stop in itertools.pairwise(cuts)]
        for piece, (start, stop) in zip(pieces, itertools.pairwise(cuts), strict=True):
            piece.grad = self._master_grad[start:stop]
        self._adam = torch.optim.Adam([{"params": [piece]} for piece in pieces], fused=True, **options)

    def step(self, grads: Sequence[Tensor], rate_scale: float) -> None:
        """With the sum of all ranks' `grads`."""
        torch._foreach_copy_(self._grad_views, list(grads))
        shared = self._team.size > 1
        if shared:
            dist.all_to_all_single(self._received, self._grads, group=self._team.group)
        first, *others = (self._received if shared else self._grads).view(self._team.size, -1)
        self._master_grad.copy_(first)
        for other in others:
            self._master_grad += other
        for group, rate in zip(self._adam.param_groups, self._rates, strict=True):
            group["lr"] = rate * rate_scale
        self._adam.step()
        self._own.copy_(self._master)
        if shared:
            dist.all_to_all_single(self._flat, self._own.repeat(self._team.size), group=self._team.group)

    def close(self, keep: bool) -> None:
        """Give the weights their own memory back, with the new values or the old."""
        for weight, original in zip(self._weights, self._originals, strict=True):
            weight.data = original.copy_(weight) if keep else original
