"""The shapes that a run may end in."""

import itertools
import math
from dataclasses import dataclass, replace

from dsprune.models.architecture import Architecture, LayerShape
from dsprune.units.layout import Units, prunable


@dataclass(frozen=True)
class Goal:
    origin: Architecture
    sparsity: float
    align: int  # FFN widths are multiples of this, or unchanged
    layers: int
    hidden_size: int
    uniform: bool = False  # all layers alike, in a stock config
    exact: LayerShape | None = None
    vision: bool = False  # the tower's FFN channels share the budget

    @classmethod
    def per_layer(cls, origin: Architecture, sparsity: float, align: int) -> "Goal":
        """Heads and FFN channels alone."""
        return cls(origin, sparsity, align, len(origin.layers), origin.hidden_size)

    def units(self, architecture: Architecture) -> Units:
        return Units(architecture, self.origin, self.vision)

    def sparsity_of(self, architecture: Architecture) -> float:
        return 1 - prunable(architecture, self.vision) / prunable(self.origin, self.vision)

    @property
    def is_plain(self) -> bool:
        return self == Goal.per_layer(self.origin, self.sparsity, self.align)

    @property
    def parameters(self) -> float:
        """Of the whole model, nearly."""
        frame = self.frame
        return frame.parameters - (self.sparsity - self.sparsity_of(frame)) * prunable(self.origin, self.vision)

    @property
    def frame(self) -> Architecture:
        """The model at the goal's depth and width, with whole layers."""
        return self.origin.with_layers(self.origin.layers[: self.layers], self.hidden_size)

    def attention_shapes(self, architecture: Architecture, stock: bool = True) -> list[tuple[int, int]]:
        """The numbers of KV groups and of query heads that all of a model's layers can be cut to."""
        groups = min(layer.kv_heads for layer in architecture.layers)
        per_group = min(layer.heads // max(layer.kv_heads, 1) for layer in architecture.layers)
        shapes = [(kv, kv * each) for kv in range(1, groups + 1) for each in range(1, per_group + 1)]
        return [each for each in shapes if not stock or self.origin.is_stock(LayerShape(*each, 1), self.hidden_size)]

    def on_the_way(self, sparsity: float, model: Architecture) -> "Goal":
        """A stop between `model` and this goal. Depth, width and the rest each go about the same part of their way."""
        if sparsity >= self.sparsity:
            return self
        origin, part = self.origin, math.log1p(-sparsity) / math.log1p(-self.sparsity)
        depth, width, blocks = len(origin.layers), origin.hidden_size, origin.block_parameters

        def whole(layers: int, hidden_size: int) -> float:
            """The share that is kept with whole layers of average size."""
            return 1 - (1 - layers / depth * hidden_size / width) * blocks / total

        def reached(frame: tuple[int, int]) -> float:
            return min(max(sparsity, 1 - most * whole(*frame)), 1 - least * whole(*frame))

        def drawbacks(frame: tuple[int, int]) -> tuple[float, float]:
            gone = zip(frame, (self.layers, self.hidden_size), (depth, width), strict=True)
            off_course = sum(abs(math.log(now / first) - part * math.log(last / first)) for now, last, first in gone)
            return round(abs(reached(frame) - sparsity), 3), off_course

        total = prunable(origin, self.vision)
        most = (1 - self.sparsity_of(model)) / whole(len(model.layers), model.hidden_size)
        least = min((1 - self.sparsity) / whole(self.layers, self.hidden_size), most)
        widths = [
            *range(self.hidden_size, model.hidden_size, math.lcm(origin.width_step, self.align)),
            model.hidden_size,
        ]
        frame = min(itertools.product(range(self.layers, len(model.layers) + 1), widths), key=drawbacks)
        return replace(self, sparsity=reached(frame), layers=frame[0], hidden_size=frame[1], exact=None)
