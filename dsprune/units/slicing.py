"""Physically removing units, a run of rows at a time."""

import math
from dataclasses import replace

from torch import Tensor

from dsprune.models.architecture import Architecture
from dsprune.models.norms import rescaled
from dsprune.models.source import ModelSource
from dsprune.models.weights import Tensors
from dsprune.units.layout import Units


def slice_model(model: ModelSource, mask: Tensor, gates: Tensor | None = None) -> ModelSource:
    """The model without the units that `mask` drops.

    The `gates` of surviving heads and FFN channels are folded into their weights. Those of layers and of the stream
    cannot be, and are taken to be 1.
    """
    units = Units(model.architecture)
    sliced, weights = units.sliced(mask), slice_tensors(model.weights, units, mask, gates)
    if sliced.family.scaled_embeddings and sliced.hidden_size < model.architecture.hidden_size:
        weights = _with_embeddings_scaled(
            weights, sliced, math.sqrt(model.architecture.hidden_size / sliced.hidden_size)
        )
    return replace(model, architecture=sliced, weights=weights)


def slice_tensors(tensors: Tensors, units: Units, mask: Tensor, gates: Tensor | None = None) -> Tensors:
    """Slice anything that is named and shaped like the parameters, such as optimizer state."""
    family, layers = units.architecture.family, units.layers(mask).nonzero().flatten().tolist()
    values = mask if gates is None else gates.float()
    kept, scales = units.spread(mask), units.spread(values)

    def original(name: str) -> str:
        layer, module, kind = family.parse(name)
        return f"{family.layers}.{layers[layer]}.{module}.{kind}" if module else name

    def cuts(name: str) -> dict[int, tuple[Tensor, Tensor | None]]:
        """For each axis, what stays and any gates."""
        found: dict[int, tuple[Tensor, Tensor | None]] = {}
        if place := family.locate(name):
            layer, space, axis = place
            found[axis] = kept[layer][space], scales[layer][space]
        if family.vision and (spot := family.vision.locate(name)):
            found[spot[1]] = units.vision(mask)[spot[0]], units.vision(values)[spot[0]]
        if (hidden := family.hidden_axis(name)) is not None and not units.width(mask).all():
            found[hidden] = units.width(mask), None
        return found

    def rows(name: str, start: int, stop: int) -> Tensor:
        found = cuts(name := original(name))
        if 0 in found:
            indices = found[0][0].nonzero().flatten()[start:stop]
            first, last = (int(indices[0]), int(indices[-1])) if len(indices) else (0, -1)
            part = tensors.rows(name, first, last + 1).index_select(0, indices - first)
        else:
            part = tensors.rows(name, start, stop)
        if 1 not in found:
            return part
        columns, scale = found[1]
        part = part.index_select(1, columns.nonzero().flatten())
        return part if gates is None or scale is None or (scale[columns] == 1).all() else part * scale[columns]

    shapes = units.sliced(mask).shapes
    return Tensors({name: shape for name, shape in shapes.items() if original(name) in tensors.shapes}, rows)


def _with_embeddings_scaled(weights: Tensors, sliced: Architecture, scale: float) -> Tensors:
    """A narrower model scales its embeddings less. The table makes up for that, and the last norm for a tied table."""
    family = sliced.family
    table, head = family.vocabulary_tables
    changes = {table: lambda part: part.float() * scale}
    if head not in weights.shapes:
        norm = f"{family.final_norm}.weight"
        changes[norm] = lambda part: rescaled(norm, part, 1 / scale, family.norm_offset)
    return weights.changed(changes)
