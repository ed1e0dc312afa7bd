"""Builds megatron-core's GPTModel from a `megatron.json`, and loads a distributed checkpoint into it.

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    model = load(build(folder), folder)

This file is copied into every Megatron export, so it depends on torch and megatron-core alone.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.gpt.heterogeneous.heterogeneous_layer_specs import get_gpt_heterogeneous_layer_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.heterogeneous.heterogeneous_config import HeterogeneousTransformerConfig
from torch.nn import functional

FORMAT_VERSION = 1
ACTIVATIONS = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def build(folder: str | Path, transformer_engine: bool = False, parallel_output: bool = True, **changes: Any) -> Any:
    """This rank's share of the model, for the present `parallel_state`. `changes` are TransformerConfig's fields."""
    described = json.loads(Path(folder, "megatron.json").read_bytes())
    if (version := described["format_version"]) != FORMAT_VERSION:
        raise ValueError(f"{folder} has format version {version}. Use the gpt_model.py that came with it.")
    config = _config(described, changes)
    if described["block_configs"]:
        spec = get_gpt_heterogeneous_layer_spec(config, use_te=transformer_engine)
    elif transformer_engine:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=config.qk_layernorm)
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(
            qk_layernorm=config.qk_layernorm, normalization=config.normalization
        )
    model = GPTModel(
        config,
        spec,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=parallel_output,
        **described["gpt_model"],
    )
    if model.post_process and (tokens := described.get("unpadded_vocab_size", model.vocab_size)) < model.vocab_size:
        model.output_layer.register_forward_hook(partial(_mask_padding, tokens))
    return model.to(config.params_dtype)  # torch's norms ignore the config's


def load(model: Any, folder: str | Path) -> Any:
    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(folder)))
    return model


def _mask_padding(tokens: int, layer: Any, _inputs: Any, output: Any) -> Any:
    """The vocabulary's padding gets no probability, and so no gradient. The logits may be this rank's share."""
    logits, bias = output
    width = logits.shape[-1]
    first = 0 if width == layer.output_size else width * parallel_state.get_tensor_model_parallel_rank()
    if first + width <= tokens:
        return output
    is_padding = torch.arange(first, first + width, device=logits.device) >= tokens
    return logits.masked_fill(is_padding, torch.finfo(logits.dtype).min), bias


def _config(described: dict[str, Any], changes: dict[str, Any]) -> Any:
    ranks, sizes = parallel_state.get_tensor_model_parallel_world_size(), described["tensor_parallel_sizes"]
    if ranks not in sizes:
        raise ValueError(f"This model divides among {sizes} tensor-parallel ranks. Export it again for {ranks}.")
    fields = dict(described["transformer_config"])
    dtype = changes.get("params_dtype", getattr(torch, fields["params_dtype"]))
    fields |= {
        "activation_func": ACTIVATIONS[fields["activation_func"]],
        "window_size": tuple(fields["window_size"]) if "window_size" in fields else None,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "tensor_model_parallel_size": ranks,
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
    }
    if blocks := described["block_configs"]:
        fields["heterogeneous_layers_config_encoded_json"] = json.dumps({"block_configs": blocks})
    config = (HeterogeneousTransformerConfig if blocks else TransformerConfig)(**fields | changes)
    vars(config).update(described["transformer_config_attributes"])
    return config
