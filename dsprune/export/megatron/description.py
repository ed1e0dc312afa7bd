"""`megatron.json`, from which `gpt_model.py` builds the model."""

import json
from pathlib import Path
from typing import Any

import torch

from dsprune.errors import UserError, blaming
from dsprune.export.megatron.features import features
from dsprune.export.megatron.shapes import declared, tensor_parallel_sizes
from dsprune.models.architecture import Architecture, LayerShape

FORMAT_VERSION = 1
DESCRIPTION = "megatron.json"
# A folder of its own, or the checkpoint would pass for a Hugging Face model that has lost its weights.
HUGGING_FACE = "huggingface"


def is_heterogeneous(padded: Architecture) -> bool:
    return set(padded.layers) != {declared(padded.layers)}


def describe(padded: Architecture, vocabulary: int, dtype: torch.dtype) -> dict[str, Any]:
    found, whole = features(padded), declared(padded.layers)
    config = found.config | {
        "num_attention_heads": whole.heads,
        "num_query_groups": whole.kv_heads,
        "ffn_hidden_size": whole.ffn,
        "params_dtype": str(dtype).removeprefix("torch."),
    }
    return {
        "format_version": FORMAT_VERSION,
        "tensor_parallel_sizes": tensor_parallel_sizes(padded.layers, padded.head_dim, vocabulary),
        "transformer_config": config,
        "transformer_config_attributes": found.attributes,
        "gpt_model": found.model | {"vocab_size": vocabulary},
        "unpadded_vocab_size": padded.vocabulary,
        "block_configs": list(map(_block, padded.layers)) if is_heterogeneous(padded) else None,
    }


def own_description(folder: Path) -> Path | None:
    """The folder with the Hugging Face config and tokenizer, if this is an export of ours."""
    if not (path := folder / DESCRIPTION).exists():
        return None
    with blaming(f"Cannot read the format_version of {path}"):
        version = json.loads(path.read_bytes())["format_version"]
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version!r}, and this dsprune reads version {FORMAT_VERSION}.")
    return folder / HUGGING_FACE if (folder / HUGGING_FACE).is_dir() else None


def _block(layer: LayerShape) -> dict[str, Any]:
    kept = {"replace_with_linear": False}
    return {
        "attention": kept | {"no_op": not layer.heads, "num_query_groups": layer.kv_heads or None},
        "ffn": kept | {"no_op": not layer.ffn, "ffn_hidden_size": layer.ffn or None},
    }
