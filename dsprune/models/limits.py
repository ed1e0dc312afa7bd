"""The largest models that are read. A config is held to these before anything is built from it."""

from typing import Any

from dsprune.errors import UserError

MOST_CONFIG_BYTES = 2**24
MOST_CHANNELS = 2**24  # of all FFNs together, each of which gets a score. Llama 3.1 405B has 6.7 million
_MOST = {
    **dict.fromkeys(["num_hidden_layers", "n_layer", "depth"], 512),
    **dict.fromkeys(["hidden_size", "n_embd", "out_hidden_size"], 2**16),
    **dict.fromkeys(["intermediate_size", "n_inner", "ffn", "vision_ffn_widths"], 2**20),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "n_head", "num_heads", "heads", "kv_heads"], 1024),
    **dict.fromkeys(["head_dim", "image_size"], 4096),
    **dict.fromkeys(["max_position_embeddings", "n_positions"], 2**30),
    "vocab_size": 2**22,
    "num_labels": 2**16,
}


def check_sizes(fields: dict[str, Any], name: str) -> None:
    """Of a config.json, and of the configs inside it."""
    for key, value in fields.items():
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict) and key in ("text_config", "vision_config", "layer_shapes"):
                check_sizes(each, name)
            elif key in _MOST and isinstance(each, int | float):
                least = 0 if key in ("ffn", "heads", "kv_heads", "vision_ffn_widths", "num_labels") else 1
                if not least <= each <= _MOST[key]:
                    raise UserError(
                        f"The config of {name} has {key} {each:,}, and dsprune takes from {least} to {_MOST[key]:,}."
                    )


def check_channels(count: int, name: str) -> None:
    if count > MOST_CHANNELS:
        raise UserError(f"The layers of {name} have {count:,} FFN channels, and the limit is {MOST_CHANNELS:,}.")
