"""Some of a job's ranks, and the collectives on their devices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Team:
    rank: int
    size: int
    group: Any

    def add_up(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def stacked(self, tensor: Tensor) -> Tensor:
        whole = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(whole), tensor.contiguous(), group=self.group)
        return whole

    def joined(self, part: Tensor, axis: int, bounds: Sequence[int]) -> Tensor:
        """The ranks' parts side by side. They may differ in size."""
        if self.size == 1:
            return part
        whole = part.new_zeros(*part.shape[:axis], bounds[-1], *part.shape[axis + 1 :])
        whole.narrow(axis, bounds[self.rank], part.shape[axis]).copy_(part)
        return self.add_up(whole)


ALONE = Team(0, 1, None)
