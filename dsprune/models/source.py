"""A model whose weights stay on disk until they are needed."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dsprune.errors import UserError
from dsprune.models.architecture import Architecture
from dsprune.models.companions import copy_companions
from dsprune.models.projections import as_stock
from dsprune.models.weights import Tensors


@dataclass(frozen=True)
class ModelSource:
    architecture: Architecture
    weights: Tensors
    folder: Path  # holds the tokenizer

    @property
    def dtype(self) -> torch.dtype:
        """The type that the model is served in."""
        return self.architecture.dtype

    def stored_as(self, dtype: torch.dtype) -> "ModelSource":
        """To be written in this type alone. The weights are not rounded yet."""
        return replace(self, architecture=self.architecture.stored_as(dtype))

    def rounded(self) -> "ModelSource":
        """With each tensor in the type that it is stored in. Training and merging leave them more precise."""
        types = {name: partial(_rounded, dtype=self.architecture.dtype_of(name)) for name in self.weights}
        return replace(self, weights=self.weights.changed(types))

    @property
    def stock_weights(self) -> Tensors:
        """As a model folder has them."""
        return as_stock(self.weights, self.architecture.family, self.architecture.stock_shapes)

    def load(self, dtype: torch.dtype, device: torch.device) -> Any:
        """An ordinary, frozen transformers model."""
        weights, skeleton = self.stock_weights, self.architecture.stock_skeleton()
        return self.assemble(lambda name: nn.Parameter(weights[name].to(device, dtype), False), device, skeleton)

    def load_within(self, budget: int, dtype: torch.dtype, device: torch.device) -> Any:
        """For inference, with at most `budget` bytes of blocks on the device. The rest are read at each use."""
        layers, model = self.architecture.family.layers, self.without_blocks(dtype, device)

        def fill(block: nn.Module, *_: Any, index: int) -> None:
            self.fill(block, f"{layers}.{index}", dtype, device)

        def empty(block: nn.Module, *_: Any) -> None:
            block.to("meta")

        for index, block in enumerate(model.get_submodule(layers)):
            budget -= sum(parameter.numel() for parameter in block.parameters()) * dtype.itemsize
            if budget >= 0:
                fill(block, index=index)
            else:
                block.register_forward_pre_hook(partial(fill, index=index))
                block.register_forward_hook(empty)
        return model

    def fill(self, module: nn.Module, path: str, dtype: torch.dtype, device: torch.device) -> dict[str, nn.Parameter]:
        """Replace the placeholders of the module at `path`, and return its parameters by their names in the model."""
        state = {key: self.parameter(f"{path}.{key}", dtype, device) for key, _ in module.named_parameters()}
        module.load_state_dict(state, assign=True)
        return {f"{path}.{key}": parameter for key, parameter in state.items()}

    def without_blocks(self, dtype: torch.dtype, device: torch.device) -> Any:
        """The model with placeholders for its blocks' parameters."""
        layers = self.architecture.family.layers
        return self.assemble(lambda name: self.parameter(name, dtype, device, not name.startswith(layers)), device)

    def parameter(self, name: str, dtype: torch.dtype, device: torch.device, load: bool = True) -> nn.Parameter:
        """A frozen copy, or else a placeholder."""
        if load:
            return nn.Parameter(self.weights[name].to(device, dtype, copy=True), False)
        return nn.Parameter(torch.empty(self.weights.shapes[name], device="meta"), False)

    def skeleton(self) -> Any:
        """Without any tower, which is run apart."""
        model, vision = self.architecture.skeleton(), self.architecture.family.vision
        for path in vision.modules if vision else ():
            model.set_submodule(path, nn.Identity())
        return model

    def assemble(self, make_parameter: Callable[[str], nn.Parameter], device: torch.device, model: Any = None) -> Any:
        """The skeleton, or else `model`, with its parameters made one after another."""
        model = model or self.skeleton()
        _make_buffers(model, model, device)  # first, or the parameters would be initialized too
        made: dict[nn.Parameter, nn.Parameter] = {}
        for name, placeholder in list(model.named_parameters(remove_duplicate=False)):
            if placeholder not in made:
                made[placeholder] = make_parameter(name)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, made[placeholder])
        return model

    def write_description(self, folder: Path) -> None:
        """Write everything but the weights."""
        (folder / "config.json").write_text(json.dumps(self.architecture.fields(), indent=2, sort_keys=True) + "\n")
        self.architecture.types.write(folder)
        copy_companions(self.folder, folder)


def _rounded(part: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    result = part.to(dtype)
    if dtype == torch.float16 != part.dtype and result.isinf().any():
        raise UserError("The model has weights beyond the range of float16. Export it with --dtype bfloat16.")
    return result


def _make_buffers(module: Any, owner: Any, device: torch.device) -> None:
    """Only the nearest model around a module knows how to fill them."""
    owner = module if hasattr(module, "_init_weights") else owner
    if buffers := list(module.named_buffers(recurse=False)):
        for name, buffer in buffers:
            setattr(module, name, torch.empty_like(buffer, device=device))
        owner._init_weights(module)
    for child in module.children():
        _make_buffers(child, owner, device)
