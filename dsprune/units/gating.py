"""Gates on a stock model: each multiplies its unit's activations as they enter the output projection."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from dsprune.models.families import Space
from dsprune.units.layout import Units


class GatedModel:
    def __init__(self, model: Any, units: Units, columns: Callable[[int, Space], slice] | None = None) -> None:
        """`columns` says which inputs of a layer's projection the model has, if not all."""
        self._units = units
        family = units.architecture.family
        self._projections = [
            (index, space, columns(index, space) if columns else slice(None), layer.get_submodule(name))
            for index, layer in enumerate(model.get_submodule(family.layers))
            for name, space in family.outputs.items()
            if hasattr(layer.get_submodule(name), "weight")
        ]
        for *_, projection in self._projections:
            projection.gate = None
            projection.register_forward_pre_hook(_apply_gate)

    def set(self, gates: Tensor | None) -> None:
        """Use these gates, one a unit, from the next forward pass on. None leaves the model as it is."""
        columns = None if gates is None else self._units.spread(gates)
        for index, space, own, projection in self._projections:
            # Views of one vector would each be compiled anew.
            projection.gate = None if columns is None else columns[index][space][own].clone()


def _apply_gate(projection: Any, inputs: tuple[Tensor]) -> Tensor:
    (activations,) = inputs
    # The product is taken in the gate's precision, so that its gradient is summed in that precision too.
    return activations if projection.gate is None else (activations * projection.gate).to(activations.dtype)
