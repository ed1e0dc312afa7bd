"""One rank's share of some calibration rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dsprune.data import Batch
from dsprune.data.shuffle import keyed
from dsprune.distill.pair import MicroBatch, micro_batches
from dsprune.parallel.team import Team
from dsprune.parallel.world import World


@dataclass(frozen=True)
class Calibration:
    """The rows come in batches, and each rank has one part of every batch."""

    parts: list[MicroBatch]
    real: list[Tensor]  # for each part and position, 1 for a token and 0 for padding
    draws: list[Tensor]  # a uniform number for each, the same whatever the layout
    tokens: int  # of all ranks
    scored_tokens: int
    world: World

    @classmethod
    def share(
        cls, rows: Batch, world: World, batch_rows: int, seeds: Sequence[int] = (), team: Team | None = None
    ) -> "Calibration":
        """The rows are spread over `team`, or else over all ranks."""
        team = team or world.everyone
        length = rows.input_ids.shape[1]
        real, draws = (torch.arange(length) < rows.lengths[:, None]).float(), torch.zeros(len(rows), length)
        for row, seed in zip(draws, seeds, strict=False):
            row.uniform_(generator=torch.Generator().manual_seed(keyed("labels", seed)))
        calibration = cls([], [], [], int(rows.lengths.sum()), int(rows.loss_mask.sum()), world)
        for first in range(0, len(rows), batch_rows):
            stop = min(first + batch_rows, len(rows))
            own, size = slice(first + team.rank, stop, team.size), -(-(stop - first) // team.size)
            calibration.parts.extend(micro_batches(rows, own, size, 1, world.device))
            for values, parts in (real[own], calibration.real), (draws[own], calibration.draws):
                parts.append(torch.nn.functional.pad(values, (0, 0, 0, size - len(values))).flatten().to(world.device))
        return calibration


def token_scales(hidden: Tensor, real: Tensor) -> Tensor:
    """Every reader of the residual stream normalizes it, so an error counts relative to its token's size."""
    norms = torch.linalg.vector_norm(hidden.flatten(0, 1), dim=1).clamp(min=1e-4)
    return (real / norms).to(hidden.dtype)[:, None]
