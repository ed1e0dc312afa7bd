"""A model's weights under llama.cpp's names and in its layouts, a run of rows at a time."""

from functools import reduce

import torch
from torch import Tensor

from dsprune.export.gguf.file import Stored, matrix_dtype
from dsprune.export.gguf.rotary import Rotary
from dsprune.export.gguf.serving import Served
from dsprune.models.families import Family, Space
from dsprune.models.source import ModelSource
from dsprune.models.weights import Tensors

_FUSED = {
    "attention": dict.fromkeys(["attn_q", "attn_k", "attn_v"], "attn_qkv"),
    "ffn": {"ffn_gate": "ffn_up"},
}
_POSITIONS = "position_embd.weight"


def stored_tensors(model: ModelSource, served: Served) -> list[Stored]:
    padded, target = served.padded(model), served.target
    names = _file_names(padded)
    weights = _adapted(padded, served, names)
    fused = {part: whole for kind in target.fused for part, whole in _FUSED[kind].items()}
    parts: dict[str, list[str]] = {}
    for own, (prefix, role, kind) in names.items():
        parts.setdefault(f"{prefix}{fused.get(role, role)}.{kind}", []).append(own)
    tables = Tensors.held(Rotary(served.source, target).tables() if target.rotary else {})
    stored = [Stored(name, torch.float32, tables, [name]) for name in tables]
    for name, joined in parts.items():
        # llama.cpp adds and multiplies by vectors in float32 only, and never quantizes the positions.
        is_matrix = len(weights.shapes[joined[0]]) == 2 and name != _POSITIONS
        dtype = reduce(torch.promote_types, (matrix_dtype(padded, part) for part in joined))
        stored.append(Stored(name, dtype if is_matrix else torch.float32, weights, joined))
    return stored


def _block_roles(family: Family) -> dict[str, str]:
    """Each module of a block with its name in the file, in the order in which they are fused."""
    ffn = family.readers(Space.FFN)
    roles = {family.norms[Space.QUERY]: "attn_norm", family.norms[Space.FFN]: "ffn_norm"}
    roles |= dict(zip(family.readers(Space.QUERY), ("attn_q", "attn_k", "attn_v"), strict=True))
    roles |= dict(zip(ffn, ("ffn_gate", "ffn_up")[-len(ffn) :], strict=True))
    roles |= dict(zip(family.outputs, ("attn_output", "ffn_down"), strict=True))
    roles |= dict(zip(family.head_norms, ("attn_q_norm", "attn_k_norm"), strict=False))
    return roles | dict(zip(family.post_norms.values(), ("post_attention_norm", "post_ffw_norm"), strict=False))


def _file_names(model: ModelSource) -> dict[str, tuple[str, str, str]]:
    """For each parameter of the language model: its block's prefix, its role, and "weight" or "bias"."""
    architecture, family = model.architecture, model.architecture.family
    tables = zip(family.embeddings, ("token_embd", "position_embd"), strict=False)
    modules = {f"{family.decoder}.{table}": ("", role) for table, role in tables}
    for layer in range(len(architecture.layers)):
        modules |= {f"{family.layers}.{layer}.{own}": (f"blk.{layer}.", to) for own, to in _block_roles(family).items()}
    modules |= {family.final_norm: ("", "output_norm"), "lm_head": ("", "output")}
    names = {
        f"{module}.{kind}": (*place, kind)
        for module, place in modules.items()
        for kind in ("weight", "bias")
        if f"{module}.{kind}" in architecture.shapes
    }
    if lost := architecture.shapes.keys() - names.keys() - set(architecture.tower_names):
        raise ValueError(f"{min(lost)} has no name in a GGUF file.")
    return names


def _adapted(model: ModelSource, served: Served, names: dict[str, tuple[str, str, str]]) -> Tensors:
    """With the offset added to norms, and with queries and keys as llama.cpp has to have them."""
    family, head_dim = model.architecture.family, model.architecture.head_dim
    rotary = Rotary(served.source, served.target) if served.target.rotary else None
    order = rotary.channel_order() if rotary else None
    channel_scales = rotary.query_scales() if rotary else torch.ones(head_dim)
    last_on_queries = "attn_q_norm" if family.head_norms else "attn_q"

    def rows(name: str, start: int, stop: int) -> Tensor:
        role = names[name][1]
        if order is not None and role in ("attn_q", "attn_k"):
            part = _reordered(model.weights, name, start, stop, order)
        else:
            part = model.weights.rows(name, start, stop)
        if role.endswith("norm") and family.norm_offset:
            part = part.float() + family.norm_offset
        if role == last_on_queries:
            scales = channel_scales * _query_scale(served, layer=family.parse(name)[0])
            if (scales != 1).any():
                part = (part.float().t() * scales[torch.arange(start, stop) % head_dim]).t()
        return part

    return Tensors(model.weights.shapes, rows)


def _reordered(weights: Tensors, name: str, start: int, stop: int, order: Tensor) -> Tensor:
    """Rows of a projection whose heads each have their channels in this order."""
    size, rows = len(order), torch.arange(start, stop)
    first = start // size * size
    whole_heads = weights.rows(name, first, -(-stop // size) * size)
    return whole_heads.index_select(0, rows // size * size - first + order[rows % size])


def _query_scale(served: Served, layer: int) -> float:
    """The model's scale on attention scores, over the one that llama.cpp will apply."""
    source, text = served.source, served.source.text
    wanted = applied = source.head_dim**-0.5
    if served.target.largest_depth:
        wanted = text.query_pre_attn_scalar**-0.5
        if len(served.layers) == served.target.largest_depth:
            applied = (source.hidden_size // served.layers[0].heads) ** -0.5
    elif served.name == "gpt2":
        wanted = (wanted if text.scale_attn_weights else 1) / (layer + 1 if text.scale_attn_by_inverse_layer_idx else 1)
    return wanted / applied
