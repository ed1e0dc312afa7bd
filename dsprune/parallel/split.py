"""Which part of each tensor a rank has: tensor parallelism splits an axis, and ZeRO-3 cuts that share into pieces."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsprune.models.architecture import Architecture
from dsprune.models.families import Space
from dsprune.models.weights import Tensors


class Division(NamedTuple):
    """Tensor-parallel rank r has `bounds[r]` up to `bounds[r + 1]` of an axis."""

    axis: int
    bounds: Sequence[int]

    def span(self, rank: int) -> slice:
        return slice(self.bounds[rank], self.bounds[rank + 1])

    def share_of(self, shape: torch.Size, rank: int) -> torch.Size:
        size = self.bounds[rank + 1] - self.bounds[rank]
        return torch.Size([*shape[: self.axis], size, *shape[self.axis + 1 :]])


class Split:
    """Whole KV groups, FFN channels and vocabulary rows, as evenly as they go. A rank may get none of a sublayer.

    What is left over in a sublayer goes to the ranks that have least so far. `vocabulary` is the number of rows that
    are spread evenly, so that models which differ in padding rows are divided alike.
    """

    def __init__(self, architecture: Architecture, ranks: int, vocabulary: int | None = None) -> None:
        self.architecture, self.ranks = architecture, ranks
        family, rows, head_dim = architecture.family, architecture.vocabulary, architecture.head_dim
        self.vocabulary = Division(0, [rank * (vocabulary or rows) // ranks for rank in range(ranks)] + [rows])
        self._loads = [0] * ranks
        self.layers: list[dict[Space, list[int]]] = []
        for layer in architecture.layers:
            query = head_dim * layer.heads // max(layer.kv_heads, 1)
            groups = self._deal(
                layer.kv_heads, head_dim * family.matrices(Space.KV) + query * family.matrices(Space.QUERY)
            )
            self.layers.append(
                {
                    Space.KV: [bound * head_dim for bound in groups],
                    Space.QUERY: [bound * query for bound in groups],
                    Space.FFN: self._deal(layer.ffn, family.matrices(Space.FFN)),
                }
            )
        self.divisions = {name: found for name in architecture.shapes if (found := self._division(name))}

    def columns(self, layer: int, space: Space, rank: int) -> slice:
        return Division(1, self.layers[layer][space]).span(rank)

    def shapes(self, rank: int) -> dict[str, torch.Size]:
        return {
            name: self.divisions[name].share_of(shape, rank) if name in self.divisions else shape
            for name, shape in self.architecture.shapes.items()
        }

    def share(self, tensors: Tensors, rank: int) -> Tensors:
        """Of anything that is named and shaped like the parameters."""

        def rows(name: str, start: int, stop: int) -> Tensor:
            if not (division := self.divisions.get(name)):
                return tensors.rows(name, start, stop)
            span = division.span(rank)
            if division.axis == 1:
                return tensors.rows(name, start, stop)[:, span]
            return tensors.rows(name, span.start + start, span.start + stop)

        return Tensors({name: shape for name, shape in self.shapes(rank).items() if name in tensors.shapes}, rows)

    def _deal(self, count: int, cost: int) -> list[int]:
        each, left_over = divmod(count, self.ranks)
        lucky = sorted(range(self.ranks), key=self._loads.__getitem__)[:left_over]
        for rank in lucky:
            self._loads[rank] += cost
        return [0, *itertools.accumulate(each + (rank in lucky) for rank in range(self.ranks))]

    def _division(self, name: str) -> Division | None:
        if self.ranks == 1:
            return None
        if place := self.architecture.family.locate(name):
            layer, space, axis = place
            return Division(axis, self.layers[layer][space])
        return self.vocabulary if name in self.architecture.family.vocabulary_tables else None


def piece(elements: int, rank: int, ranks: int) -> tuple[int, int]:
    """Where a data-parallel rank's piece of a flattened share starts and stops, without ZeRO-3's padding."""
    size = -(-elements // ranks)
    return min(rank * size, elements), min((rank + 1) * size, elements)
