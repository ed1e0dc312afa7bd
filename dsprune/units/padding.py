"""Adding units that do nothing, for runtimes that cannot express a model's own shapes, and taking them out again."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dsprune.errors import UserError
from dsprune.models.architecture import Architecture, LayerShape
from dsprune.models.source import ModelSource
from dsprune.models.weights import Tensors
from dsprune.units.layout import Units
from dsprune.units.slicing import slice_tensors


def rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


def enclosing(layers: Sequence[LayerShape]) -> LayerShape:
    """The smallest shape with no empty sublayer that holds each of these."""
    groups = max(1, *(layer.kv_heads for layer in layers))
    per_group = max(1, *(_per_group(layer) for layer in layers))
    return LayerShape(groups, groups * per_group, max(1, *(layer.ffn for layer in layers)))


def stock_layer(architecture: Architecture) -> LayerShape | None:
    """The smallest shape that holds every layer and that a stock config can describe, if there is one."""
    least, hidden = enclosing(architecture.layers), architecture.hidden_size
    most = max(2 * least.heads, hidden // architecture.head_dim)
    counts = itertools.product(range(least.kv_heads, most + 1), range(_per_group(least), most + 1))
    shapes = (LayerShape(groups, groups * each, least.ffn) for groups, each in counts if groups * each <= most)
    stock = (shape for shape in shapes if architecture.is_stock(shape, hidden))
    return min(stock, key=architecture.matrix_parameters, default=None)


def pad_model(model: ModelSource, layers: Sequence[LayerShape], vision_ffn: Sequence[int] | None = None) -> ModelSource:
    """The same function in larger shapes. The model's own KV groups, heads in a group, and channels come first."""
    own = model.architecture
    if list(layers) == own.layers and list(vision_ffn or own.vision_ffn) == own.vision_ffn:
        return model
    padded = own.with_layers(layers, vision_ffn=vision_ffn)
    axes, family = _padded_axes(padded, own), own.family
    norms = *family.norms.values(), *family.head_norms

    def rows(name: str, start: int, stop: int) -> Tensor:
        shape = stop - start, *padded.shapes[name][1:]
        if name not in model.weights.shapes:  # of a sublayer that was empty
            _, module, kind = family.parse(name)
            return torch.full(
                shape, (1 - family.norm_offset) * (module in norms and kind == "weight"), dtype=model.dtype
            )
        if name not in axes:
            return model.weights.rows(name, start, stop)
        axis, real = axes[name]
        if axis == 0:
            start, stop, real = int(real[:start].sum()), int(real[:stop].sum()), real[start:stop]
        part = model.weights.rows(name, start, stop)
        whole, count = part.new_zeros(shape), part.shape[axis]
        if real[:count].all():  # several times faster
            whole.narrow(axis, 0, count).copy_(part)
            return whole
        return whole.index_copy_(axis, real.nonzero().flatten(), part)

    return replace(model, architecture=padded, weights=Tensors(padded.shapes, rows))


def unpad_model(padded: ModelSource, architecture: Architecture) -> ModelSource:
    """Undo `pad_model`, for the model that had this architecture."""
    for name, (axis, real) in _padded_axes(padded.architecture, architecture).items():
        if axis == 1 and any(part[:, ~real].any() for _, part in padded.weights.in_runs([name])):
            raise UserError(f"The padding of {name} is no longer zero, so it cannot be taken out.")
    units = Units(padded.architecture)
    weights = slice_tensors(padded.weights, units, _own_units(units, architecture))
    return replace(padded, architecture=architecture, weights=weights)


def _padded_axes(padded: Architecture, own: Architecture) -> dict[str, tuple[int, Tensor]]:
    """For each tensor that has padding, the axis, and what along it is the model's own."""
    units, family = Units(padded), padded.family
    mask = _own_units(units, own)
    spread, axes = units.spread(mask), {}
    for name in padded.shapes:
        if place := family.locate(name):
            axes[name] = place[2], spread[place[0]][place[1]]
        elif family.vision and (spot := family.vision.locate(name)):
            axes[name] = spot[1], units.vision(mask)[spot[0]]
    return {name: (axis, real) for name, (axis, real) in axes.items() if not real.all()}


def _own_units(units: Units, own: Architecture) -> Tensor:
    mask = torch.ones(units.count, dtype=torch.bool)
    for layer, shape in zip(units.split(mask), own.layers, strict=True):
        layer.groups[shape.kv_heads :] = layer.heads[shape.kv_heads :] = False
        layer.heads[:, _per_group(shape) :] = layer.channels[shape.ffn :] = False
    for channels, width in zip(units.vision(mask), own.vision_ffn, strict=True):
        channels[width:] = False
    if units.kept_cost(mask).round() != own.block_parameters:
        raise ValueError("A layer cannot be padded to fewer KV groups, heads in a group, or channels.")
    return mask


def _per_group(layer: LayerShape) -> int:
    return layer.heads // max(layer.kv_heads, 1)
