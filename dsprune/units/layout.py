"""The units of one architecture, numbered in one flat vector.

Gates, scores and masks are all such vectors. Each layer contributes its KV groups, then its query heads, then its FFN
channels. Slicing keeps that order, so `ids[mask]` carries original unit numbers over to a sliced model.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dsprune.models.architecture import Architecture, LayerShape
from dsprune.models.families import Space


class LayerUnits(NamedTuple):
    """One layer's part of a vector over units, as views."""

    groups: Tensor
    heads: Tensor  # KV groups × query heads in each
    channels: Tensor


class Units:
    def __init__(self, architecture: Architecture, origin: Architecture | None = None) -> None:
        """Sparsities are shares of `origin`, the model that this one was sliced from, or else of this one."""
        self.architecture = architecture
        self._sizes = [size for layer in architecture.layers for size in (layer.kv_heads, layer.heads, layer.ffn)]
        self.count = sum(self._sizes)
        # The matrix entries that belong to a unit and to none inside it.
        self.cost = torch.empty(self.count, dtype=torch.float64)
        # The unit whose removal takes this one along, or -1.
        self.parent = torch.full((self.count,), -1)
        matrices, hidden = architecture.family.matrices, architecture.hidden_size
        for cost, parent, number in zip(
            self.split(self.cost), self.split(self.parent), self.split(torch.arange(self.count)), strict=True
        ):
            cost.groups[:] = matrices(Space.KV) * architecture.head_dim * hidden
            cost.heads[:] = matrices(Space.QUERY) * architecture.head_dim * hidden
            cost.channels[:] = matrices(Space.FFN) * hidden
            parent.heads[:] = number.groups[:, None]
        self.total_cost: float = Units(origin).total_cost if origin else self.cost.sum().item()

    def split(self, vector: Tensor) -> list[LayerUnits]:
        parts = vector.split(self._sizes)
        return [
            LayerUnits(groups, heads.view(len(groups), len(heads) // max(len(groups), 1)), channels)
            for groups, heads, channels in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        ]

    def nested(self, gates: Tensor) -> Tensor:
        """Each unit's gate times the gates of the units that contain it."""
        padded = torch.cat([gates, gates.new_ones(1)])
        return gates * padded[self.parent.to(gates.device)]

    def kept_cost(self, keep: Tensor) -> Tensor:
        """The weights that a mask keeps, or that independent keep probabilities keep on average."""
        return self.nested(keep.double()) @ self.cost.to(keep.device)

    def sparsity(self, keep: Tensor) -> Tensor:
        return 1 - self.kept_cost(keep) / self.total_cost

    def spread(self, gates: Tensor) -> list[dict[Space, Tensor]]:
        """For each layer and space, the gate that covers each row or column."""
        head_dim = self.architecture.head_dim
        return [
            {
                Space.KV: layer.groups.repeat_interleave(head_dim),
                Space.QUERY: layer.heads.flatten().repeat_interleave(head_dim),
                Space.FFN: layer.channels,
            }
            for layer in self.split(self.nested(gates))
        ]

    def sliced(self, mask: Tensor) -> Architecture:
        shapes = []
        for index, layer in enumerate(self.split(mask)):
            per_group = layer.heads.sum(1)
            if (per_group != layer.groups * max(per_group.tolist(), default=0)).any() or (
                layer.groups.any() and not per_group.any()
            ):
                raise ValueError(f"In layer {index}, kept KV groups need equally many query heads, and others none.")
            shapes.append(LayerShape(*(int(part.sum()) for part in layer)))
        return self.architecture.with_layers(shapes)
