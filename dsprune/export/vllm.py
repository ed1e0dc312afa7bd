"""Which shapes vLLM serves, and over how many GPUs. It reads a Hugging Face folder, so nothing is converted."""

import itertools
import math

from dsprune.export.image_processor import image_settings
from dsprune.models.architecture import Architecture, LayerShape
from dsprune.models.source import ModelSource
from dsprune.units.padding import rounded_up

_VOCABULARY_STEP = 64  # vLLM pads the tables to a multiple of this, and then splits them


def least_shapes(architecture: Architecture, tensor_parallel: int = 1) -> list[LayerShape]:
    """The smallest shapes that hold each layer's own, and that vLLM can split over this many GPUs."""
    grouped = hasattr(architecture.text, "num_key_value_heads")
    return [_least_shape(layer, tensor_parallel, grouped) for layer in architecture.layers]


def tensor_parallel_sizes(architecture: Architecture) -> list[int]:
    """The values of `--tensor-parallel-size` that serve the model, once it is padded to `least_shapes`."""
    layers = least_shapes(architecture)
    if architecture.family.transposed and architecture.with_layers(layers).is_per_layer:
        return [1]  # the transformers backend splits no Conv1D
    counts = [rounded_up(architecture.vocabulary, _VOCABULARY_STEP), *(layer.heads for layer in layers)]
    if architecture.family.vision:
        tower = architecture.config.vision_config
        counts += [getattr(tower, "num_heads", None) or tower.num_attention_heads]
        counts += architecture.vision_ffn or [tower.intermediate_size]
    most = math.gcd(*counts)
    return [size for size in range(1, most + 1) if most % size == 0 and least_shapes(architecture, size) == layers]


def differences(model: ModelSource, per_layer: bool) -> list[str]:
    """Where vLLM's own classes, which serve a uniform model, depart from transformers'. Sentences for the user."""
    architecture, found = model.architecture, []
    if per_layer:
        return []
    if architecture.config.model_type == "qwen3" and architecture.text.attention_bias:
        found.append("vLLM's Qwen3 drops the bias of o_proj, which attention_bias gives this model.")
    stated = {"image_mean", "image_std"} <= image_settings(model.folder).keys()
    if architecture.config.model_type in ("qwen2_5_vl", "idefics3", "smolvlm") and not stated:
        found.append("vLLM does not normalize images, since preprocessor_config.json lacks image_mean or image_std.")
    return found


def _least_shape(layer: LayerShape, ranks: int, grouped: bool) -> LayerShape:
    """Every layer needs attention. Ranks either share out the KV heads, or several hold copies of one."""
    groups = max(layer.kv_heads, 1)
    per_group = max(layer.heads // groups, 1)
    counts = itertools.product(range(groups, groups + ranks), range(per_group, per_group + ranks) if grouped else [1])
    shapes = (
        LayerShape(count, count * each, rounded_up(layer.ffn, ranks))
        for count, each in counts
        if count * each % ranks == 0 and (count % ranks == 0 or ranks % count == 0)
    )
    return min(shapes, key=lambda shape: shape.heads + shape.kv_heads)
