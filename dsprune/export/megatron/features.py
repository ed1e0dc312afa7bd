"""All that GPTModel must be told about a model but its layers' sizes. What it cannot compute exactly is refused."""

import math
from dataclasses import dataclass, field
from typing import Any

from dsprune.errors import UserError
from dsprune.models.architecture import Architecture

# By transformers' names. `gpt_model.py` turns ours into functions.
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh")
# megatron-core has these built in.
_LLAMA3_ROPE = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


@dataclass
class Features:
    """Keyword arguments of TransformerConfig and of GPTModel."""

    config: dict[str, Any]
    model: dict[str, Any]
    attributes: dict[str, Any] = field(default_factory=dict)  # of the config, which has no fields for YaRN
    # Whether the model's own output projections have biases, which outlast their sublayers.
    attention_bias: bool = False
    ffn_bias: bool = False


def features(architecture: Architecture) -> Features:
    text, kind = architecture.text, architecture.config.model_type
    if architecture.family.vision:
        raise _refusal(f"the image encoder of a {kind} model")
    if architecture.family.post_norms:
        raise _refusal(f"the norms that a {kind} model has on each sublayer's output")
    if kind not in ("llama", "mistral", "ministral", "qwen2", "qwen3", "phi3", "gemma", "gpt2"):
        raise UserError(f"{kind} models cannot be exported to megatron-core.")
    is_gpt2 = kind == "gpt2"
    activation = text.activation_function if is_gpt2 else text.hidden_act
    if activation not in _ACTIVATIONS:
        raise _refusal(f"the activation {activation}")
    attention_bias = is_gpt2 or (kind in ("llama", "qwen3", "gemma") and text.attention_bias)
    ffn_bias = is_gpt2 or (kind == "llama" and text.mlp_bias)
    config = {
        "num_layers": len(architecture.layers),
        "hidden_size": architecture.hidden_size,
        "kv_channels": architecture.head_dim,
        "normalization": "LayerNorm" if is_gpt2 else "RMSNorm",
        "layernorm_epsilon": text.layer_norm_epsilon if is_gpt2 else text.rms_norm_eps,
        "gated_linear_unit": not is_gpt2,
        "activation_func": _ACTIVATIONS[activation],
        "add_bias_linear": attention_bias or ffn_bias,
        "add_qkv_bias": attention_bias or ffn_bias or kind == "qwen2",
        "qk_layernorm": bool(architecture.family.head_norms),
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }
    model = {
        "max_sequence_length": architecture.positions,
        "share_embeddings_and_output_weights": bool(text.tie_word_embeddings),
    }
    found = Features(config | _windows(architecture), model, {}, attention_bias, ffn_bias)
    if not is_gpt2:
        _add_rotation(found, architecture)
    elif text.scale_attn_by_inverse_layer_idx or not text.scale_attn_weights:
        raise _refusal("this model's scale_attn_by_inverse_layer_idx or scale_attn_weights")
    else:
        found.model["position_embedding_type"] = "learned_absolute"
    return found


def _windows(architecture: Architecture) -> dict[str, Any]:
    text = architecture.text
    if text.model_type not in ("mistral", "ministral", "phi3", "qwen2", "qwen3") or not text.sliding_window:
        return {}
    window: dict[str, Any] = {"window_size": [text.sliding_window - 1, 0]}  # without the token itself
    if text.model_type in ("mistral", "phi3"):
        return window
    sliding = [int(kind == "sliding_attention") for kind in text.layer_types]
    return window | {"window_attn_skip_freq": sliding} if any(sliding) else {}


def _add_rotation(found: Features, architecture: Architecture) -> None:
    rope = architecture.text.rope_parameters
    kind = rope.get("rope_type", "default")
    # The other families ignore this setting.
    share = rope.get("partial_rotary_factor", 1.0) if architecture.text.model_type == "phi3" else 1.0
    found.model |= {"position_embedding_type": "rope", "rotary_base": rope["rope_theta"], "rotary_percent": share}
    if kind == "linear":
        found.model["seq_len_interpolation_factor"] = rope["factor"]
    elif kind == "llama3":
        for name, fixed in _LLAMA3_ROPE.items():
            if rope[name] != fixed:
                raise _refusal(f"llama3 rope scaling with {name} {rope[name]}, since it fixes that at {fixed}")
        found.model |= {"rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    elif kind == "yarn" and share == 1:
        found.model["position_embedding_type"] = "yarn"
        found.attributes = _yarn(rope, architecture.positions)
    elif kind != "default":
        raise _refusal(f"{kind} rope scaling")


def _yarn(rope: dict[str, Any], positions: int) -> dict[str, Any]:
    factor = rope.get("factor") or positions / rope["original_max_position_embeddings"]
    # Queries and keys are scaled by (1 + mscale × growth) / (1 + mscale_all_dim × growth).
    growth, mscale, mscale_all_dim = 0.1 * math.log(max(factor, 1)), 1.0, 0.0
    if (stated := rope.get("attention_factor")) is not None:
        if not growth and stated != 1:
            raise _refusal("a YaRN attention_factor where positions are not scaled")
        mscale = (stated - 1) / (growth or 1)
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        mscale, mscale_all_dim = rope["mscale"], rope["mscale_all_dim"]
    return {
        "yarn_rotary_scaling_factor": factor,
        "yarn_original_max_position_embeddings": rope["original_max_position_embeddings"],
        "yarn_beta_fast": rope.get("beta_fast") or 32,
        "yarn_beta_slow": rope.get("beta_slow") or 1,
        "yarn_mscale": mscale,
        "yarn_mscale_all_dim": mscale_all_dim,
        "yarn_correction_range_round_to_int": rope.get("truncate", True),
    }


def _refusal(what: str) -> UserError:
    return UserError(f"megatron-core's GPTModel cannot express {what}.")
