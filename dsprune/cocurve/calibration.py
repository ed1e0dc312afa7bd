"""One rank's share of the calibration rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dsprune.data import Batch
from dsprune.distill.pair import MicroBatch, micro_batches
from dsprune.parallel.world import World

_PART_TOKENS = {"cpu": 2048, "cuda": 16384}


@dataclass(frozen=True)
class Calibration:
    parts: list[MicroBatch]
    real: list[Tensor]  # for each part and position, 1 for a token and 0 for padding
    draws: list[Tensor]  # a uniform number for each, the same whatever the layout
    tokens: int  # of all ranks

    @classmethod
    def share(cls, batch: Batch, world: World, seed: int = 0) -> "Calibration":
        rows, length = batch.input_ids.shape
        own, most = slice(world.rank, None, world.size), -(-rows // world.size)
        count = -(-most * length // max(_PART_TOKENS[world.device.type], length))
        size = -(-most // count)

        def split(values: Tensor) -> list[Tensor]:
            padded = torch.nn.functional.pad(values[own], (0, 0, 0, size * count - len(values[own])))
            return list(padded.to(world.device).view(count, -1))

        return cls(
            list(micro_batches(batch, own, size, count, world.device)),
            split((torch.arange(length) < batch.lengths[:, None]).float()),
            split(torch.rand(rows, length, generator=torch.Generator().manual_seed(seed))),
            int(batch.lengths.sum()),
        )


def token_scales(hidden: Tensor, real: Tensor) -> Tensor:
    """Every reader of the residual stream normalizes it, so an error counts relative to its token's size."""
    return (real / hidden.flatten(0, 1).float().norm(dim=1).clamp(min=1e-6))[:, None]
