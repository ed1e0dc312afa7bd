"""Physically removing units, a tensor at a time."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from dsprune.models.source import ModelSource
from dsprune.models.weights import ComputedTensors
from dsprune.units.layout import Units


def slice_model(model: ModelSource, mask: Tensor, gates: Tensor | None = None) -> ModelSource:
    """The model without the units that `mask` drops. The survivors' `gates` are folded into their weights."""
    units = Units(model.architecture)
    return replace(model, architecture=units.sliced(mask), weights=slice_tensors(model.weights, units, mask, gates))


def slice_tensors(
    tensors: Mapping[str, Tensor], units: Units, mask: Tensor, gates: Tensor | None = None
) -> Mapping[str, Tensor]:
    """Slice anything that is named and shaped like the parameters, such as optimizer state."""
    kept = units.spread(mask)
    scales = None if gates is None else units.spread(gates.float())

    def sliced(name: str) -> Tensor:
        tensor = tensors[name]
        if (place := units.architecture.family.locate(name)) is None:
            return tensor
        layer, space, axis = place
        if scales is not None and axis == 1:
            tensor = tensor * scales[layer][space]
        return tensor.index_select(axis, kept[layer][space].nonzero().flatten())

    remaining = units.sliced(mask).shapes
    return ComputedTensors((name for name in tensors if name in remaining), sliced)
