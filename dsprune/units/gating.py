"""Gates on a stock model.

A head's or an FFN channel's gate multiplies its activations as they enter the output projection. A layer's multiplies
what the layer adds to the stream. A stream channel's acts in the norms, through which alone the stream is read.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsprune.models.families import Space
from dsprune.models.norms import masked_norm
from dsprune.models.tower import Tower
from dsprune.units.layout import Units


class GatedModel:
    def __init__(
        self,
        model: Any,
        units: Units,
        columns: Callable[[int, Space], slice] | None = None,
        *,
        layers: bool = True,
        width: bool = True,
        tower: Tower | None = None,
        copies: tuple[int, int] = (1, 1),
    ) -> None:
        """`columns` says which inputs of a layer's projection the model has, if not all.

        Gates of `layers` and of the `width` cost time, and can be left out. `copies` says how many ranks compute the
        same gradient for those and for the tower's; each then gives its share of it.
        """
        self._units, self._copies = units, copies
        family = units.architecture.family
        blocks = model.get_submodule(family.layers)
        self._projections = [
            (index, space, columns(index, space) if columns else slice(None), gate_inputs(block.get_submodule(name)))
            for index, block in enumerate(blocks)
            for name, space in family.outputs.items()
            if hasattr(block.get_submodule(name), "weight")
        ]
        self._blocks = list(blocks) if layers else []
        for block in self._blocks:
            block.register_forward_hook(_gate_layer)
        norms = [model.get_submodule(family.final_norm)]
        norms += [block.get_submodule(name) for block in blocks for name in family.stream_norms]
        self._norms = [norm for norm in norms if width and hasattr(norm, "weight")]
        for norm in self._norms:
            norm.forward = partial(_gate_norm, norm, offset=family.norm_offset)
        self._vision = [gate_inputs(projection) for projection in tower.outputs] if tower else []
        if tower:
            tower.is_gated = True

    def set(self, gates: Tensor) -> None:
        """Use these gates, one a unit, from the next forward pass on."""
        for modules, name, gate in self._placed(gates):
            for module in modules:
                setattr(module, name, gate)

    def set_for_passes(self, gates: Tensor) -> Callable[[Tensor], None]:
        """Like `set`, but backward passes stop at the modules, where their gradients add up.

        The function that is returned carries the sums on to `gates` in one more pass, together with a loss of its own.
        """
        pairs = []
        for modules, name, gate in self._placed(gates):
            pairs.append((gate, leaf := gate.detach().requires_grad_()))
            for module in modules:
                setattr(module, name, leaf)

        def carry_back(loss: Tensor) -> None:
            reached = [(gate, leaf.grad) for gate, leaf in pairs if leaf.grad is not None]
            outputs, grads = zip((loss, torch.ones_like(loss)), *reached, strict=True)
            torch.autograd.backward(outputs, grads)

        return carry_back

    def _placed(self, gates: Tensor) -> Iterator[tuple[list[Any], str, Tensor]]:
        units = self._units
        columns = units.spread(gates)
        for index, space, own, projection in self._projections:
            yield [projection], "gate", columns[index][space][own].clone()  # views would each be compiled anew
        if self._blocks:
            for block, gate in zip(self._blocks, _shared(units.layers(gates), self._copies[0]), strict=True):
                yield [block], "layer_gate", gate
        if self._norms:
            yield self._norms, "gate", _shared(units.width(gates), self._copies[0])
        for projection, gate in zip(self._vision, units.vision(gates), strict=False):
            yield [projection], "gate", _shared(gate, self._copies[1])


def gate_inputs(projection: Any) -> Any:
    projection.register_forward_pre_hook(_apply_gate)
    return projection


def _shared(gates: Tensor, copies: int) -> Tensor:
    return gates.detach() + (gates - gates.detach()) / copies


def _apply_gate(projection: Any, inputs: tuple[Tensor]) -> Tensor:
    (activations,) = inputs
    # The product is taken in the gate's precision, so that its gradient is summed in that precision too.
    return (activations * projection.gate).to(activations.dtype)


def _gate_layer(block: Any, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
    return inputs[0].float().lerp(output.float(), block.layer_gate).to(output.dtype)


def _gate_norm(norm: Any, hidden: Tensor, offset: float) -> Tensor:
    return masked_norm(norm, hidden, norm.gate, offset)
