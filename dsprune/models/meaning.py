"""What a config says about the function that a model computes, however it is spelled."""

from dataclasses import astuple
from typing import Any

from dsprune.models.architecture import Architecture

# Listed, and not taken from the config classes, so that a field which transformers adds does not make another model.
_WHOLE_MODEL = (
    "model_type",
    "tie_word_embeddings",
    "image_token_id",
    "scale_factor",
    "mm_tokens_per_image",
)
_LANGUAGE_MODEL = (
    "vocab_size",
    "hidden_size",
    "max_position_embeddings",
    "hidden_act",
    "hidden_activation",
    "activation_function",
    "rms_norm_eps",
    "layer_norm_epsilon",
    "sliding_window",
    "layer_types",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "scale_attn_weights",
    "scale_attn_by_inverse_layer_idx",
)
_IMAGE_ENCODER = (
    "hidden_size",
    "hidden_act",
    "layer_norm_eps",
    "num_attention_heads",
    "num_heads",
    "image_size",
    "patch_size",
    "spatial_merge_size",
    "window_size",
    "fullatt_block_indexes",
)


def meaning(architecture: Architecture) -> dict[str, Any]:
    """Plain values, named as in a config where they can be."""
    config, text = architecture.config, architecture.text
    found = {name: getattr(config, name, None) for name in _WHOLE_MODEL}
    found |= {name: getattr(text, name, None) for name in _LANGUAGE_MODEL}
    found |= _rotary(getattr(text, "rope_parameters", None) or {})
    found |= {"head_dim": architecture.head_dim, "num_hidden_layers": len(architecture.layers)}
    columns = zip(*map(astuple, architecture.layers), strict=True)
    for name, sizes in zip(("num_key_value_heads", "num_attention_heads", "intermediate_size"), columns, strict=True):
        found[name] = sizes[0] if len(set(sizes)) == 1 else sizes
    if architecture.family.vision:
        found |= {f"vision_config.{name}": vars(config.vision_config).get(name) for name in _IMAGE_ENCODER}
    return {name: _plain(value) for name, value in found.items() if value is not None}


def differences(before: dict[str, Any], after: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """Of two meanings."""
    pairs = ((name, before.get(name, "unset"), after.get(name, "unset")) for name in before | after)
    return [(name, old, new) for name, old, new in pairs if old != new]


def _rotary(parameters: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in parameters.items():
        if isinstance(value, dict):  # for one type of layer
            found |= {f"{inner} of {name}": each for inner, each in _rotary(value).items()}
        elif name != "type" and (name, value) != ("partial_rotary_factor", 1):  # an old name, and a default
            found[name] = value
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
