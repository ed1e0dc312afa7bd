"""Fused and transposed projections. Inside dsprune each is a plain matrix of outputs × inputs, under its own name."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dsprune.models.families import Family, Space
from dsprune.models.weights import Tensors


class Fused(nn.ModuleDict):
    def forward(self, hidden: Tensor) -> Tensor:
        return torch.cat([part(hidden) for part in self.values()], dim=-1)


def separate(block: Any, family: Family, hidden_size: int, widths: Mapping[Space, int]) -> None:
    """Change a block on the meta device."""
    sizes = {path: (hidden_size, widths[space]) for path, space in family.inputs.items()}
    sizes |= {path: (widths[space], hidden_size) for path, space in family.outputs.items()}
    stock = {path: block.get_submodule(_stock_path(path)) for path, size in sizes.items() if all(size)}
    for path, old in stock.items():
        if path != _stock_path(path) and block.get_submodule(_stock_path(path)) is old:
            block.set_submodule(_stock_path(path), Fused())
        if path != _stock_path(path) or family.transposed:
            block.set_submodule(path, nn.Linear(*sizes[path], bias=old.bias is not None))


def from_stock(stored: Tensors, family: Family, shapes: Mapping[str, torch.Size]) -> Tensors:
    """`shapes` are those inside dsprune."""
    places = {
        name: (whole, sum(shapes[earlier][0] for earlier in parts[:at]))
        for whole, parts in stock_parts(family, shapes).items()
        for at, name in enumerate(parts)
    }

    def rows(name: str, start: int, stop: int) -> Tensor:
        whole, first = places[name]
        if _is_transposed(family, name):
            return stored[whole][:, first + start : first + stop].T.contiguous()
        return stored.rows(whole, first + start, first + stop)

    return Tensors(shapes, rows, stored.made_from)


def as_stock(tensors: Tensors, family: Family, stock_shapes: Mapping[str, torch.Size]) -> Tensors:
    parts = stock_parts(family, tensors.shapes)

    def rows(name: str, start: int, stop: int) -> Tensor:
        transposed = _is_transposed(family, parts[name][0])
        if parts[name] == [name] and not transposed:
            return tensors.rows(name, start, stop)
        whole = torch.cat([tensors[part] for part in parts[name]])
        return (whole.T if transposed else whole)[start:stop].contiguous()

    return Tensors(stock_shapes, rows)


def stock_parts(family: Family, shapes: Mapping[str, torch.Size]) -> dict[str, list[str]]:
    """For each tensor of the stock model, ours that make it up, in order."""
    parts: dict[str, list[str]] = {}
    for name in shapes:
        layer, module, kind = family.parse(name)
        whole = f"{family.layers}.{layer}.{_stock_path(module)}.{kind}" if module in family.inputs else name
        parts.setdefault(whole, []).append(name)
    order = {module: number for number, module in enumerate(family.inputs)}  # a file lists them by the alphabet
    return {whole: sorted(own, key=lambda name: order.get(family.parse(name)[1], 0)) for whole, own in parts.items()}


def _stock_path(path: str) -> str:
    return ".".join(path.split(".")[:2])


def _is_transposed(family: Family, name: str) -> bool:
    return family.transposed and name.endswith(".weight") and family.locate(name) is not None
