"""The keys that describe the network."""

from typing import Any

from dsprune.export.gguf.rotary import Rotary
from dsprune.export.gguf.serving import Served


def network_metadata(served: Served) -> dict[str, Any]:
    source, target, text = served.source, served.target, served.source.text

    def sizes(field: str) -> int | list[int]:
        each = [getattr(layer, field) for layer in served.layers]
        return each if target.per_layer else each[0]

    keys: dict[str, Any] = {
        "vocab_size": source.vocabulary,
        "context_length": served.context,
        "embedding_length": source.hidden_size,
        "block_count": len(served.layers),
        "feed_forward_length": sizes("ffn"),
        "attention.head_count": sizes("heads"),
        "attention.head_count_kv": sizes("kv_heads"),
        "attention.key_length": source.head_dim,
        "attention.value_length": source.head_dim,
    }
    if target.rotary:
        keys["attention.layer_norm_rms_epsilon"] = float(text.rms_norm_eps)
        keys |= Rotary(source, target).metadata()
    else:
        keys["attention.layer_norm_epsilon"] = float(text.layer_norm_epsilon)
    if served.window_period:
        keys["attention.sliding_window"] = text.sliding_window
        keys["attention.sliding_window_pattern"] = served.window_period
    if target.name in ("gemma2", "gemma3") and text.final_logit_softcapping:
        keys["final_logit_softcapping"] = float(text.final_logit_softcapping)
    if target.name == "gemma2":
        keys["attn_logit_softcapping"] = float(text.attn_logit_softcapping)
        keys.setdefault("attention.sliding_window", served.context)  # it always has one
    return {f"{target.name}.{key}": value for key, value in keys.items()}
