"""The shapes that a run may end in."""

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

    def on_the_way(self, sparsity: float) -> "Goal":
        """Depth, width and the rest each go the same part of their way, as far as whole units allow."""
        if sparsity >= self.sparsity:
            return self
        depth, width = len(self.origin.layers), self.origin.hidden_size
        part, step = math.log1p(-sparsity) / math.log1p(-self.sparsity), math.lcm(self.origin.width_step, self.align)
        least = min((1 - self.sparsity) / (1 - self._frame_sparsity), 1)  # the share of a frame that the goal keeps
        goals = []
        for layers in _both_ways(depth * (self.layers / depth) ** part):
            for steps in _both_ways((width * (self.hidden_size / width) ** part - self.hidden_size) / step):
                goal = replace(self, layers=layers, hidden_size=min(self.hidden_size + step * steps, width), exact=None)
                whole = 1 - goal._frame_sparsity
                goals.append(replace(goal, sparsity=min(max(sparsity, 1 - whole), 1 - least * whole)))
        return min(goals, key=lambda goal: abs(goal.sparsity - sparsity))

    @property
    def _frame_sparsity(self) -> float:
        """With layers of average size."""
        origin = self.origin
        kept = self.layers / len(origin.layers) * self.hidden_size / origin.hidden_size
        return (1 - kept) * origin.block_parameters / prunable(origin, self.vision)


def _both_ways(value: float) -> list[int]:
    """Rounded, the nearer way first."""
    value = round(value, 9)
    return sorted({math.floor(value), math.ceil(value)}, key=lambda whole: abs(whole - value))
