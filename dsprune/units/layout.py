"""The units of one architecture, numbered in one flat vector.

Gates, scores and masks are all such vectors. Each layer contributes its KV groups, then its query heads, then its FFN
channels. After them come any tower's FFN channels, the layers themselves, and the channels of the residual stream.
Slicing keeps that order, so `ids[mask]` carries original unit numbers over to a sliced model.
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


def prunable(architecture: Architecture, vision: bool) -> int:
    """The weights of which sparsity is a share."""
    tower = sum(architecture.vision_ffn) * architecture.vision_channel_parameters
    return architecture.block_parameters + vision * tower


class Units:
    def __init__(self, architecture: Architecture, origin: Architecture | None = None, vision: bool = False) -> None:
        """Sparsities are shares of `origin`, the model that this one was sliced from, or else of this one.

        The tower's channels cost nothing, and stay, unless `vision` is set.
        """
        self.architecture = architecture
        self._sizes = [size for layer in architecture.layers for size in (layer.kv_heads, layer.heads, layer.ffn)]
        self._kinds = [
            sum(self._sizes),
            sum(architecture.vision_ffn),
            len(architecture.layers),
            architecture.hidden_size,
        ]
        self.count = sum(self._kinds)
        # The matrix entries that belong to a unit and to none inside it, at the present hidden size.
        self.cost = torch.zeros(self.count, dtype=torch.float64)
        matrices, hidden = architecture.family.matrices, architecture.hidden_size
        for cost in self.split(self.cost):
            cost.groups[:] = matrices(Space.KV) * architecture.head_dim * hidden
            cost.heads[:] = matrices(Space.QUERY) * architecture.head_dim * hidden
            cost.channels[:] = matrices(Space.FFN) * hidden
        for channels in self.vision(self.cost):
            channels[:] = vision * architecture.vision_channel_parameters
        self.total_cost = float(prunable(origin or architecture, vision))
        self._costs: dict[torch.device, Tensor] = {}

    def split(self, vector: Tensor) -> list[LayerUnits]:
        parts = self.inner(vector).split(self._sizes)
        return [
            LayerUnits(groups, heads.view(len(groups), len(heads) // max(len(groups), 1)), channels)
            for groups, heads, channels in zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        ]

    def inner(self, vector: Tensor) -> Tensor:
        """The groups, heads and FFN channels of all layers."""
        return self._kind(vector, 0)

    def vision(self, vector: Tensor) -> list[Tensor]:
        """The FFN channels of each layer of the tower."""
        widths = self.architecture.vision_ffn
        return list(self._kind(vector, 1).split(widths)) if widths else []

    def layers(self, vector: Tensor) -> Tensor:
        return self._kind(vector, 2)

    def width(self, vector: Tensor) -> Tensor:
        return self._kind(vector, 3)

    def nested(self, gates: Tensor) -> Tensor:
        """Each unit's gate times the gates of the units that contain it."""
        # Broadcast, not indexed: CUDA adds up the gradients of a repeated index one after another.
        parts = []
        for layer, gate in zip(self.split(gates), self.layers(gates), strict=True):
            groups = layer.groups * gate
            parts += [groups, (groups[:, None] * layer.heads).flatten(), layer.channels * gate]
        return torch.cat([*parts, gates[self._kinds[0] :]])

    def kept_cost(self, keep: Tensor) -> Tensor:
        """The weights that a mask keeps, or that independent keep probabilities keep on average."""
        if keep.device not in self._costs:
            self._costs[keep.device] = self.cost.to(keep.device)
        kept = self.nested(keep.double()) * self._costs[keep.device]
        return self.inner(kept).sum() * self.width(keep).double().mean() + self._kind(kept, 1).sum()

    def sparsity(self, keep: Tensor) -> Tensor:
        return 1 - self.kept_cost(keep) / self.total_cost

    def spread(self, gates: Tensor) -> list[dict[Space, Tensor]]:
        """For each layer and space, the gate inside the layer that covers each row or column."""
        head_dim = self.architecture.head_dim
        return [
            {
                Space.KV: layer.groups.repeat_interleave(head_dim),
                Space.QUERY: (layer.groups[:, None] * layer.heads).flatten().repeat_interleave(head_dim),
                Space.FFN: layer.channels,
            }
            for layer in self.split(gates)
        ]

    def sliced(self, mask: Tensor) -> Architecture:
        shapes = {}
        for index, (layer, stays) in enumerate(zip(self.split(mask), self.layers(mask), strict=True)):
            per_group = layer.heads.sum(1)
            if (per_group != layer.groups * max(per_group.tolist(), default=0)).any() or (
                layer.groups.any() and not per_group.any()
            ):
                raise ValueError(f"In layer {index}, kept KV groups need equally many query heads, and others none.")
            if stays:
                shapes[index] = LayerShape(*(int(part.sum()) for part in layer))
            elif any(part.any() for part in layer):
                raise ValueError(f"Layer {index} is removed, so its heads and channels cannot stay.")
        vision = [int(channels.sum()) for channels in self.vision(mask)]
        return self.architecture.with_layers(list(shapes.values()), int(self.width(mask).sum()), list(shapes), vision)

    def _kind(self, vector: Tensor, number: int) -> Tensor:
        return vector.narrow(0, sum(self._kinds[:number]), self._kinds[number])
