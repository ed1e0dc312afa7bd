"""Making a model's decoder blocks fast: compilation and recomputation."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dsprune.models.architecture import Architecture, LayerShape
from dsprune.models.families import Family, Space
from dsprune.parallel.hardware import has_compiler

# Compiling one shape takes some seconds and saves about a fifth of its time, so it repays about this much work.
_BREAK_EVEN_FLOPS = {"cpu": 1.5e13, "cuda": 2e16}
_MOST_SHAPES = 4  # that get graphs of their own
# Where whole blocks run fast over symbolic sizes. On a CPU only the FFNs do, but the shapes of attention are few.
_SYMBOLIC_BLOCKS = ("cuda",)
_SYMBOLIC_COST, _PARTS_COST = 10, 3  # times that work, for the graphs that all shapes share


def repays_compiling(flops: float, device: torch.device, policy: str) -> bool:
    if policy == "auto":
        return flops >= _BREAK_EVEN_FLOPS[device.type] and has_compiler()
    return policy == "always"


def compile_blocks(
    blocks: nn.ModuleList, architecture: Architecture, passes: float, device: torch.device, policy: str
) -> None:
    """Compile as much as the work ahead repays: `passes` is tokens, times three with a backward pass.

    The whole model's shapes decide, so that all tensor-parallel ranks do the same.
    """

    def repays(flops: float) -> bool:
        return repays_compiling(flops, device, policy)

    alike: dict[LayerShape, list[nn.Module]] = defaultdict(list)
    for block, shape in zip(blocks, architecture.layers, strict=True):
        alike[shape].append(block)
    work, family = 2 * passes * architecture.block_parameters, architecture.family
    if len(alike) <= _MOST_SHAPES:
        for shape, group in alike.items():
            for block in group if repays(2 * passes * len(group) * architecture.matrix_parameters(shape)) else ():
                _compile(block)
    elif device.type in _SYMBOLIC_BLOCKS:
        for block in blocks if repays(work / _SYMBOLIC_COST) else ():
            _compile(block, *_varying(block, "", family))
    elif repays(work / _PARTS_COST):
        sublayers = {space: path.partition(".")[0] for path, space in family.outputs.items()}
        heads = Counter(replace(shape, ffn=0) for shape in architecture.layers)
        for block, shape in zip(blocks, architecture.layers, strict=True):
            for norm in map(block.get_submodule, family.stream_norms):
                if hasattr(norm, "weight"):
                    _compile(norm)
            if shape.ffn:
                ffn = block.get_submodule(sublayers[Space.FFN])
                _compile(ffn, *_varying(ffn, sublayers[Space.FFN], family))
            own = replace(shape, ffn=0)
            if shape.heads and repays(2 * passes * heads[own] * architecture.matrix_parameters(own)):
                _compile(block.get_submodule(sublayers[Space.QUERY]))


def _varying(module: nn.Module, path: str, family: Family) -> tuple[Sequence[tuple[Tensor, int]], list[nn.Module]]:
    """The axes of a block's or a sublayer's parameters that pruning changes, and its projections that take gates."""
    prefix = f"{family.layers}.0.{path}".rstrip(".")
    axes = [(each, place[2]) for name, each in module.named_parameters(prefix) if (place := family.locate(name))]
    return axes, [each for name, each in module.named_modules(prefix=path) if name in family.outputs]


def _compile(module: Any, axes: Sequence[tuple[Tensor, int]] = (), gated: Sequence[nn.Module] = ()) -> None:
    """Modules that differ only along `axes` share a graph."""
    config = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = 1024
    config.skip_nnmodule_hook_guards = False  # or a graph from before the gates would skip them
    # Saving a transposed view of a weight for the backward pass would keep it gathered until then.
    torch._functorch.config.recompute_views = True
    if axes:
        config.force_parameter_static_shapes = config.force_nn_module_property_static_shapes = False
    for parameter, axis in axes:
        torch._dynamo.maybe_mark_dynamic(parameter, axis)
    graph = torch.compile(module.forward, dynamic=False)

    def run(*args: Any, **kwargs: Any) -> Any:
        for projection in gated:
            if (gate := getattr(projection, "gate", None)) is not None:
                torch._dynamo.maybe_mark_dynamic(gate, 0)
        # ZeRO-3 replaces `linear` for that same purpose, with a function that breaks the graph in torch 2.11.
        replacement, nn.functional.linear = nn.functional.linear, torch._C._nn.linear
        try:
            return graph(*args, **kwargs)
        finally:
            nn.functional.linear = replacement

    module.forward = run


def recompute_blocks(blocks: nn.ModuleList) -> None:
    """Checkpoint around the compiled block. Inside transformers' own checkpointing nothing is compiled."""
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)  # type: ignore[method-assign]
