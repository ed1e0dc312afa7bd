"""Which shapes vLLM serves, and over how many GPUs. It reads a Hugging Face folder, so nothing is converted."""

import itertools
import math

from dsprune.models.architecture import Architecture, LayerShape


def takes_per_layer(architecture: Architecture) -> bool:
    """Whether vLLM serves this family with layers of different shapes."""
    return True


def least_shapes(architecture: Architecture, tensor_parallel: int = 1) -> list[LayerShape]:
    """The smallest shapes that hold each layer's own, and that vLLM serves on this many GPUs."""
    return [_least_shape(layer, tensor_parallel) for layer in architecture.layers]


def tensor_parallel_sizes(architecture: Architecture) -> list[int]:
    """The values of `--tensor-parallel-size` that serve the model, once it is padded to `least_shapes`."""
    layers = least_shapes(architecture)
    sizes = range(1, min(layer.heads for layer in layers) + 1)
    return [size for size in sizes if least_shapes(architecture, size) == layers]


def _least_shape(layer: LayerShape, ranks: int) -> LayerShape:
    """Every layer needs attention. Ranks either share out the KV heads, or several hold copies of one."""
    groups = max(layer.kv_heads, 1)
    per_group = max(layer.heads // groups, 1)
    counts = itertools.product(range(groups, groups + ranks), range(per_group, per_group + ranks))
    ffn = math.ceil(layer.ffn / ranks) * ranks
    shapes = [
        LayerShape(count, count * each, ffn)
        for count, each in counts
        if count * each % ranks == 0 and (count % ranks == 0 or ranks % count == 0)
    ]
    return min(shapes, key=lambda shape: shape.heads + shape.kv_heads)
