"""GPTModel's parameters as views of ours, and ours as views of them.

The names are those in megatron-core's checkpoints, which its local and Transformer Engine layers share.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dsprune.errors import UserError
from dsprune.export.megatron.features import Features, features
from dsprune.export.stitching import Run, stitched
from dsprune.models.architecture import Architecture, LayerShape
from dsprune.models.families import Space
from dsprune.models.weights import Tensors

LAYERS = "decoder.layers"
EMBEDDINGS, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
FINAL_NORM = "decoder.final_layernorm"
QKV, PROJECTION = "self_attention.linear_qkv", "self_attention.linear_proj"
FC1, FC2 = "mlp.linear_fc1", "mlp.linear_fc2"
HEAD_NORMS = "self_attention.q_layernorm", "self_attention.k_layernorm"


class Part(NamedTuple):
    """Rows of one of our tensors. They are zeros if the model lacks it."""

    name: str
    first: int
    length: int


def to_megatron(weights: Tensors, padded: Architecture, vocabulary: int, dtype: torch.dtype) -> Tensors:
    """`dtype` is that of the zeros that are added."""
    layout = _layout(padded, vocabulary)
    shapes = _shapes(layout, padded)

    def rows(key: str, start: int, stop: int) -> Tensor:
        def zeros(start: int, stop: int) -> Tensor:
            return torch.zeros(stop - start, *shapes[key][1:], dtype=dtype)

        parts = layout[key]
        runs = (Run(partial(weights.rows, name) if name in weights.shapes else zeros, *span) for name, *span in parts)
        return stitched(runs, start, stop)

    return Tensors(shapes, rows)


def from_megatron(stored: Tensors, padded: Architecture, name: str) -> Tensors:
    """Rows beyond the vocabulary are left out."""
    rows = stored.shapes[EMBEDDINGS][0] if EMBEDDINGS in stored.shapes else 0
    layout = _layout(padded, max(rows, padded.vocabulary))
    _check_shapes(stored.shapes, _shapes(layout, padded), name)
    runs: dict[str, list[Run]] = {own: [] for own in padded.shapes}
    for key, parts in layout.items():
        start = 0
        for part in parts:
            if part.name in runs:
                runs[part.name].append(Run(partial(stored.rows, key), start, part.length))
            elif key.endswith(".bias") and stored.rows(key, start, start + part.length).any():
                raise UserError(
                    f"{name}: training has changed {key}, which this {padded.config.model_type} model does not have."
                )
            start += part.length
    return Tensors(padded.shapes, lambda own, start, stop: stitched(runs[own], start, stop))


def stored_layers(shapes: Mapping[str, torch.Size], own: Architecture, name: str) -> list[LayerShape]:
    """The shapes that a checkpoint's tensors imply, given the model's depth and size of head."""

    def size(layer: int, module: str, axis: int) -> int:
        shape = shapes.get(f"{LAYERS}.{layer}.{module}.weight")
        return shape[axis] if shape else 0

    layers = []
    for index, least in enumerate(own.layers):
        heads = size(index, PROJECTION, -1) // own.head_dim
        groups = (size(index, QKV, 0) // own.head_dim - heads) // 2
        layers.append(layer := LayerShape(groups, heads, size(index, FC2, -1)))
        each, least_each = heads // max(groups, 1), least.heads // max(least.kv_heads, 1)
        if groups < least.kv_heads or each < least_each or each * groups != heads or layer.ffn < least.ffn:
            raise UserError(
                f"Layer {index} of {name} has {_in_words(layer)}, which cannot hold the {_in_words(least)} of the "
                "config. --like must name the model that the checkpoint was made from."
            )
    return layers


def _layout(padded: Architecture, vocabulary: int) -> dict[str, list[Part]]:
    """What each of GPTModel's parameters is made of."""
    family, shapes, found = padded.family, padded.shapes, features(padded)
    keys = EMBEDDINGS, "embedding.position_embeddings.weight"
    names = {key: f"{family.decoder}.{table}.weight" for key, table in zip(keys, family.embeddings, strict=False)}
    names |= {f"{FINAL_NORM}.{kind}": f"{family.final_norm}.{kind}" for kind in ("weight", "bias")}
    names[OUTPUT] = "lm_head.weight"
    layout = {key: [Part(name, 0, shapes[name][0])] for key, name in names.items() if name in shapes}
    for key in layout.keys() & {EMBEDDINGS, OUTPUT}:
        layout[key].append(Part("", 0, vocabulary - padded.vocabulary))
    for index, layer in enumerate(padded.layers):
        for key, parts in _block(padded, layer, found):
            kind = "bias" if key.endswith("bias") else "weight"
            layout[f"{LAYERS}.{index}.{key}"] = [
                part._replace(name=f"{family.layers}.{index}.{part.name}.{kind}") for part in parts
            ]
    if lost := shapes.keys() - {part.name for parts in layout.values() for part in parts}:
        raise UserError(f"megatron-core's GPTModel has no place for {min(lost)}.")
    return layout


def _block(padded: Architecture, layer: LayerShape, found: Features) -> Iterator[tuple[str, list[Part]]]:
    """The parts name modules."""
    family, config, hidden = padded.family, found.config, padded.hidden_size
    outputs = {space: path for path, space in family.outputs.items()}

    def module(prefix: str, parts: list[Part], has_bias: bool) -> Iterator[tuple[str, list[Part]]]:
        yield from ((prefix + kind, parts) for kind in ("weight", "bias")[: 1 + has_bias])

    norm_bias = config["normalization"] == "LayerNorm"
    if layer.heads:
        # Each group's queries, key and value lie together, so that a rank's rows are whole groups.
        sizes = {path: padded.widths(layer)[family.inputs[path]] // layer.kv_heads for path in family.readers(Space.KV)}
        qkv = [Part(path, group * size, size) for group in range(layer.kv_heads) for path, size in sizes.items()]
        yield from module(f"{QKV}.layer_norm_", [Part(family.norms[Space.QUERY], 0, hidden)], norm_bias)
        yield from module(f"{QKV}.", qkv, config["add_qkv_bias"])
        for key, path in zip(HEAD_NORMS, family.head_norms, strict=False):
            yield from module(f"{key}.", [Part(path, 0, padded.head_dim)], norm_bias)
        yield from module(f"{PROJECTION}.", [Part(outputs[Space.QUERY], 0, hidden)], config["add_bias_linear"])
    if layer.ffn:
        gate_over_up = [Part(path, 0, layer.ffn) for path in family.readers(Space.FFN)]
        yield from module(f"{FC1}.layer_norm_", [Part(family.norms[Space.FFN], 0, hidden)], norm_bias)
        yield from module(f"{FC1}.", gate_over_up, config["add_bias_linear"])
        yield from module(f"{FC2}.", [Part(outputs[Space.FFN], 0, hidden)], config["add_bias_linear"])


def _shapes(layout: Mapping[str, list[Part]], padded: Architecture) -> dict[str, torch.Size]:
    return {
        key: torch.Size([sum(part.length for part in parts), *padded.shapes.get(parts[0].name, ())[1:]])
        for key, parts in layout.items()
    }


def _check_shapes(stored: Mapping[str, torch.Size], expected: Mapping[str, torch.Size], name: str) -> None:
    for key, shape in expected.items():
        if key not in stored:
            raise UserError(f"{name} lacks the tensor {key}, which the config calls for.")
        if stored[key] != shape:
            raise UserError(f"{name}: {key} has the shape {list(stored[key])}, but the config implies {list(shape)}.")
    if extra := stored.keys() - expected.keys():
        raise UserError(f"{name} holds {min(extra)}, which a model with this config does not.")


def _in_words(layer: LayerShape) -> str:
    return f"{layer.heads} heads in {layer.kv_heads} KV groups and {layer.ffn} FFN channels"
