"""What was removed from a model and what that cost, as figures and in words."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from dsprune.console import short
from dsprune.models.architecture import Architecture
from dsprune.units.layout import prunable

METHODS = {
    "cocurve": "CoCurve",
    "digs": "DIGS",
    "cocurve+digs": "CoCurve, then DIGS",
    "l0-dual": "L0-Dual",
    "mask": "a mask file",
}


def sizes(dense: Architecture, pruned: Architecture, vision: bool) -> dict[str, Any]:
    """With `vision`, sparsity is a share of the tower's FFNs too."""
    return {
        "sparsity": 1 - prunable(pruned, vision) / prunable(dense, vision),
        "parameters": pruned.parameters,
        "dense_parameters": dense.parameters,
        "layers": [asdict(layer) for layer in pruned.layers],
        "dense_layers": [asdict(layer) for layer in dense.layers],
        "hidden_size": pruned.hidden_size,
        "dense_hidden_size": dense.hidden_size,
        "vision_ffn": pruned.vision_ffn,
        "dense_vision_ffn": dense.vision_ffn,
        "auto_class": pruned.auto_class,
        "needs_remote_code": pruned.is_per_layer,
    }


def size_rows(summary: Mapping[str, Any]) -> dict[str, str]:
    def removed(part: str) -> str:
        kept, dense = (sum(layer[part] for layer in summary[model]) for model in ("layers", "dense_layers"))
        return f"{dense - kept:,} of {dense:,}"

    rows = {
        "size": f"{short(summary['dense_parameters'])} → {short(summary['parameters'])} parameters, "
        f"sparsity {summary['sparsity']:.2%}",
        "removed": f"{removed('ffn')} FFN channels, {removed('heads')} query heads, {removed('kv_heads')} KV groups",
    }
    for name, dense, kept in (
        ("layers", len(summary["dense_layers"]), len(summary["layers"])),
        ("hidden channels", summary["dense_hidden_size"], summary["hidden_size"]),
        ("FFN channels of the image encoder", sum(summary["dense_vision_ffn"]), sum(summary["vision_ffn"])),
    ):
        rows["removed"] += f", {dense - kept:,} of {dense:,} {name}" * (kept < dense)
    return rows


def quality_rows(summary: Mapping[str, Any]) -> dict[str, str]:
    rows = {
        "quality": f"KL {summary['kl']:.3f}, perplexity {summary['perplexity']:.1f} "
        f"(teacher {summary['teacher_perplexity']:.1f}), top-1 agreement {summary['top1_agreement']:.1%}, "
        f"on {summary['scored_tokens']:,} held-out tokens",
    }
    if "kl_before_sft" in summary:
        rows["before fine-tuning"] = "KL {kl_before_sft:.3f}, perplexity {perplexity_before_sft:.1f}".format(**summary)
    if kinds := summary["kl_on_own_text"]:
        rows["own text"] = "KL " + ", ".join(f"{kl:.3f} on {kind}" for kind, kl in kinds.items())
    if long := summary["beyond_seq_len"]:
        rows["longer text"] = "KL {kl:.3f} at positions {first_position:,} to {last_position:,}".format(**long)
    return rows
