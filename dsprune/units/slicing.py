"""Physically removing units, a run of rows at a time."""

from dataclasses import replace

from torch import Tensor

from dsprune.models.source import ModelSource
from dsprune.models.weights import Tensors
from dsprune.units.layout import Units


def slice_model(model: ModelSource, mask: Tensor, gates: Tensor | None = None) -> ModelSource:
    """The model without the units that `mask` drops. The survivors' `gates` are folded into their weights."""
    units = Units(model.architecture)
    return replace(model, architecture=units.sliced(mask), weights=slice_tensors(model.weights, units, mask, gates))


def slice_tensors(tensors: Tensors, units: Units, mask: Tensor, gates: Tensor | None = None) -> Tensors:
    """Slice anything that is named and shaped like the parameters, such as optimizer state."""
    kept = units.spread(mask)
    scales = None if gates is None else units.spread(gates.float())

    def rows(name: str, start: int, stop: int) -> Tensor:
        if (place := units.architecture.family.locate(name)) is None:
            return tensors.rows(name, start, stop)
        layer, space, axis = place
        indices = kept[layer][space].nonzero().flatten()
        if axis == 1:
            columns = tensors.rows(name, start, stop).index_select(1, indices)
            return columns if scales is None else columns * scales[layer][space][indices]
        indices = indices[start:stop]
        first, last = (int(indices[0]), int(indices[-1])) if len(indices) else (0, -1)
        return tensors.rows(name, first, last + 1).index_select(0, indices - first)

    return Tensors({name: shape for name, shape in units.sliced(mask).shapes.items() if name in tensors.shapes}, rows)
