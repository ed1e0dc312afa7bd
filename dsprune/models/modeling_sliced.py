"""Decoders whose layers each have their own head counts and FFN width, as listed in `config.layer_shapes`.

This file is copied into every per-layer model folder, so it depends on torch and transformers alone.
"""

import copy
from typing import Any

import torch
import transformers
from torch import nn
from transformers import LlamaForCausalLM, LlamaModel, MistralForCausalLM, MistralModel, Qwen2ForCausalLM, Qwen2Model

if int(transformers.__version__.partition(".")[0]) < 5:
    raise ImportError("This model needs transformers 5.17 or later. Version 4 would misread its rotary settings.")


class OutputBias(nn.Module):
    """What is left of an output projection that has no inputs."""

    def __init__(self, projection: nn.Linear) -> None:
        super().__init__()
        self.bias = projection.bias

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        zeros = torch.zeros_like(hidden_states)
        return zeros if self.bias is None else zeros + self.bias


class EmptyMLP(nn.Module):
    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.down_proj = OutputBias(mlp.down_proj)

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.down_proj(hidden_states)


class EmptyAttention(nn.Module):
    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.layer_idx = attention.layer_idx
        self.o_proj = OutputBias(attention.o_proj)

    def forward(self, hidden_states: torch.Tensor, **kwargs: Any) -> tuple[torch.Tensor, None]:
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if cache is not None:
            # Positions and masks are derived from the cache's length at some layer, which may be this one.
            placeholder = hidden_states.new_zeros(hidden_states.shape[0], 1, hidden_states.shape[1], 1)
            cache.update(placeholder, placeholder, self.layer_idx)
        return self.o_proj(hidden_states), None


def reshape_layers(decoder: Any) -> None:
    config = decoder.config
    for index, (layer, shape) in enumerate(zip(decoder.layers, config.layer_shapes, strict=True)):
        own = copy.copy(config)
        own.head_dim = layer.self_attn.head_dim
        own.num_attention_heads, own.num_key_value_heads = shape["heads"], shape["kv_heads"]
        own.intermediate_size = shape["ffn"]
        if shape["heads"]:
            layer.self_attn = type(layer.self_attn)(own, index)
            layer.self_attn.config = config  # a later change of attention implementation must reach it
        else:
            layer.self_attn, layer.input_layernorm = EmptyAttention(layer.self_attn), nn.Identity()
        if shape["ffn"]:
            layer.mlp = type(layer.mlp)(own)
        else:
            layer.mlp, layer.post_attention_layernorm = EmptyMLP(layer.mlp), nn.Identity()


class PerLayerShapes:
    """Mixed into a stock model, with or without its output head."""

    def post_init(self: Any) -> None:
        reshape_layers(self.base_model)
        super().post_init()  # type: ignore[misc]


class SlicedLlamaModel(PerLayerShapes, LlamaModel): ...


class SlicedLlamaForCausalLM(PerLayerShapes, LlamaForCausalLM): ...


class SlicedMistralModel(PerLayerShapes, MistralModel): ...


class SlicedMistralForCausalLM(PerLayerShapes, MistralForCausalLM): ...


class SlicedQwen2Model(PerLayerShapes, Qwen2Model): ...


class SlicedQwen2ForCausalLM(PerLayerShapes, Qwen2ForCausalLM): ...
