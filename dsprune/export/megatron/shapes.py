"""The layer shapes that GPTModel takes, and the tensor-parallel sizes that divide them.

Its layers may differ in KV groups and FFN width, or lack a sublayer, but all have the same number of query heads.
"""

import math
from collections.abc import Sequence

from dsprune.errors import UserError
from dsprune.export.megatron.features import features
from dsprune.models.architecture import Architecture, LayerShape
from dsprune.units.padding import enclosing, rounded_up

DEFAULT_TP = 2
_FFN_STEP = 8  # costs next to nothing, and leaves it to the heads to limit the tensor-parallel size
_VOCABULARY_STEP = 128  # for each rank, as Megatron-LM pads it


def served(architecture: Architecture, tp: int = DEFAULT_TP) -> list[LayerShape]:
    """The smallest shapes that hold the model and that `tp` ranks, or any divisor of that, can share."""
    if tp < 1:
        raise UserError(f"The tensor-parallel size must be at least 1, not {tp}.")
    found = features(architecture)
    # Where a bias outlasts its sublayer, a stub carries it.
    stub = LayerShape(int(found.attention_bias), int(found.attention_bias), int(found.ffn_bias))
    own = [
        LayerShape(layer.kv_heads or stub.kv_heads, layer.heads or stub.heads, layer.ffn or stub.ffn)
        for layer in architecture.layers
    ]
    if found.attributes:  # a heterogeneous config does not pass them on to its layers, which silently lose YaRN's scale
        own = [enclosing(own)] * len(own)
    widest = enclosing(own)
    enough = rounded_up(widest.kv_heads, tp) * (widest.heads // widest.kv_heads)
    options = (_with_heads(own, heads, architecture.head_dim, tp) for heads in range(tp, enough + 1, tp))
    return min(filter(None, options), key=lambda layers: sum(map(architecture.matrix_parameters, layers)))


def served_vocabulary(architecture: Architecture, tp: int) -> int:
    """Padded only where the ranks cannot share it as it is."""
    rows = architecture.vocabulary
    return rounded_up(rows, _VOCABULARY_STEP * tp) if rows % tp else rows


def declared(layers: Sequence[LayerShape]) -> LayerShape:
    """What the config states for the whole model, and its layers may override."""
    ffn = max(layer.ffn for layer in layers) or _FFN_STEP
    heads = max(layer.heads for layer in layers) or ffn  # with no attention at all, any that the ranks divide
    return LayerShape(max(layer.kv_heads for layer in layers) or heads, heads, ffn)


def tensor_parallel_sizes(layers: Sequence[LayerShape], head_dim: int, vocabulary: int) -> list[int]:
    common = math.gcd(vocabulary, declared(layers).heads, *(layer.ffn for layer in layers))
    return [
        size
        for size in _divisors(common)
        if all(_splits(layer.kv_heads, layer.heads, head_dim, size) for layer in layers)
    ]


def _with_heads(own: Sequence[LayerShape], heads: int, head_dim: int, tp: int) -> list[LayerShape] | None:
    counts = [
        groups for groups in _divisors(heads) if all(_splits(groups, heads, head_dim, size) for size in _divisors(tp))
    ]
    layers = []
    for layer in own:
        ffn = rounded_up(layer.ffn, math.lcm(_FFN_STEP, tp))
        groups = next((count for count in counts if count >= layer.kv_heads), None)
        if not layer.heads:
            layers.append(LayerShape(0, 0, ffn))
        elif groups and heads // groups >= layer.heads // layer.kv_heads:
            layers.append(LayerShape(groups, heads, ffn))
        else:
            return None
    return layers


def _splits(groups: int, heads: int, head_dim: int, ranks: int) -> bool:
    """Ranks have whole groups, or equally many ranks share each."""
    return (groups % ranks == 0 or ranks % groups == 0) and (heads + 2 * groups) * head_dim % ranks == 0


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
