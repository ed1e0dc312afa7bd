"""The shapes that a run may end in."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property

from dsprune.models.architecture import Architecture, LayerShape
from dsprune.units.layout import Units, prunable

_Size = tuple[float, float]  # the weights of an average layer at the original width, and those of the tower


@dataclass(frozen=True)
class Serving:
    """What a runtime asks of every layer, besides having both its sublayers."""

    head_step: int  # query heads are a multiple of this, or unchanged
    ranks: int  # they share out the query heads, and either share out or copy the KV heads

    def splits(self, kv_heads: int, heads: int) -> bool:
        return heads > 0 and heads % self.ranks == 0 and not (kv_heads % self.ranks and self.ranks % kv_heads)


@dataclass(frozen=True)
class Goal:
    origin: Architecture
    sparsity: float
    align: int  # FFN widths are multiples of this, or unchanged
    layers: int
    hidden_size: int
    uniform: bool = False  # all layers alike, in a stock config
    exact: LayerShape | None = None
    heads: tuple[int, int] | None = None  # KV groups and query heads, once they are chosen
    vision: bool = False  # the tower's FFN channels share the budget
    least: Architecture | None = None  # a uniform model whose layers the result must contain
    serving: Serving | None = None

    @classmethod
    def per_layer(cls, origin: Architecture, sparsity: float, align: int) -> "Goal":
        """Heads and FFN channels alone."""
        return cls(origin, sparsity, align, len(origin.layers), origin.hidden_size)

    def units(self, architecture: Architecture) -> Units:
        return Units(architecture, self.origin, self.vision)

    def sparsity_of(self, architecture: Architecture) -> float:
        return 1 - prunable(architecture, self.vision) / self._total

    @property
    def is_plain(self) -> bool:
        return self == Goal.per_layer(self.origin, self.sparsity, self.align)

    @property
    def parameters(self) -> float:
        """Of the whole model, nearly."""
        frame = self.frame
        return frame.parameters - (self.sparsity - self.sparsity_of(frame)) * self._total

    @property
    def frame(self) -> Architecture:
        """The model at the goal's depth and width, with whole layers."""
        return self.origin.with_layers(self.origin.layers[: self.layers], self.hidden_size)

    def attention_shapes(self, architecture: Architecture) -> list[tuple[int, int]]:
        """The numbers of KV groups and of query heads that all of a model's layers can be cut to, in a stock config."""
        if self.exact or self.heads:
            return [(self.exact.kv_heads, self.exact.heads)] if self.exact else [self.heads]  # type: ignore[list-item]
        groups = min(layer.kv_heads for layer in architecture.layers)
        per_group = min(layer.heads // max(layer.kv_heads, 1) for layer in architecture.layers)
        least = self.least.layers[0] if self.least else LayerShape(1, 1, 1)
        shapes = itertools.product(
            range(least.kv_heads, groups + 1), range(least.heads // least.kv_heads, per_group + 1)
        )
        return [
            (kv, kv * each)
            for kv, each in shapes
            if self.origin.is_stock(LayerShape(kv, kv * each, 1), self.hidden_size) and self.serves(kv, kv * each)
        ]

    def serves(self, kv_heads: int, heads: int) -> bool:
        if not self.serving:
            return True
        unchanged = any((kv_heads, heads) == (layer.kv_heads, layer.heads) for layer in self.origin.layers)
        return self.serving.splits(kv_heads, heads) and (unchanged or heads % self.serving.head_step == 0)

    def on_the_way(self, sparsity: float, model: Architecture, final: Architecture | None = None) -> "Goal":
        """A stop between `model` and this goal. Depth, width and the rest each go about the same part of their way.

        A uniform goal needs the `final` shape, which the stop then contains.
        """
        origin, part = self.origin, math.log1p(-sparsity) / math.log1p(-self.sparsity)
        step, stops = math.lcm(origin.width_step, self.align), []
        for hidden_size in *range(self.hidden_size, model.hidden_size, step), model.hidden_size:
            narrowed = replace(self, hidden_size=hidden_size, exact=None, heads=None, least=final)
            spans, layer_counts = self._spans(narrowed, model), range(self.layers, len(model.layers) + 1)
            for layers, (least, most) in itertools.product(layer_counts, spans):
                frame = layers * hidden_size / origin.hidden_size
                low, high = (1 - (frame * layer + tower) / self._total for layer, tower in (most, least))
                reached = min(max(sparsity, low), high)
                sizes = (layers, self.layers, len(origin.layers)), (hidden_size, self.hidden_size, origin.hidden_size)
                off_course = sum(
                    abs(math.log(now / first) - part * math.log(last / first)) for now, last, first in sizes
                )
                stops.append((round(abs(reached - sparsity), 3), off_course, reached, layers, hidden_size))
        *_, reached, layers, hidden_size = min(stops)
        return replace(
            self, sparsity=reached, layers=layers, hidden_size=hidden_size, exact=None, heads=None, least=final
        )

    def _spans(self, stop: "Goal", model: Architecture) -> list[tuple[_Size, _Size]]:
        """The ranges of size in which the stop can lie, with this goal still ahead."""
        origin, now = self.origin, self._size(model)
        if final := stop.least:
            ends = (final.layers[0].ffn, final), (min(layer.ffn for layer in model.layers), model)
            return [
                tuple((origin.matrix_parameters(LayerShape(*heads, ffn)), self._size(end)[1]) for ffn, end in ends)  # type: ignore[misc]
                for heads in stop.attention_shapes(model)
            ]
        layer, tower = self._size(origin)
        share = (
            (1 - self.sparsity) * self._total / (self.layers * layer * self.hidden_size / origin.hidden_size + tower)
        )
        return [((min(share * layer, now[0]), min(share * tower, now[1])), now)]

    def _size(self, model: Architecture) -> _Size:
        layer = model.block_parameters / len(model.layers) * self.origin.hidden_size / model.hidden_size
        return layer, prunable(model, self.vision) - model.block_parameters

    @cached_property
    def _total(self) -> int:
        return prunable(self.origin, self.vision)
