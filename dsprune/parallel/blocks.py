"""Making a model's decoder blocks fast: the attention kernel, compilation and recomputation."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv
from transformers.masking_utils import eager_mask, sdpa_mask

from dsprune.models.architecture import Architecture, LayerShape
from dsprune.parallel.hardware import has_compiler

MATMUL_ATTENTION_MAX_LENGTH = 1024
# Compiling one shape takes some seconds and saves about a fifth of its time, so it repays about this much work.
_BREAK_EVEN_FLOPS = {"cpu": 1.5e13, "cuda": 2e16}
# On a GPU, a graph over symbolic sizes runs as fast, and a model needs a few. They take as long as this many shapes.
_SYMBOLIC_COST = {"cpu": math.inf, "cuda": 10}


def choose_attention(model: Any, device: torch.device, dtype: torch.dtype, seq_len: int) -> None:
    config = model.config.get_text_config()
    if uses_matmul_attention(config, device.type, dtype.itemsize, seq_len):
        AttentionInterface.register("dsprune_matmul", matmul_attention)
        AttentionMaskInterface.register("dsprune_matmul", eager_mask)
        config._attn_implementation = "dsprune_matmul"
    elif device.type == "cuda":
        AttentionInterface.register("dsprune_fused", fused_attention)
        AttentionMaskInterface.register("dsprune_fused", sdpa_mask)
        config._attn_implementation = "dsprune_fused"


def fused_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """The stock one reads the group size from the module, which would make a graph for each."""
    if not (plain := mask is None):  # no fast kernel takes both groups and a mask
        key, value = (repeat_kv(each, query.shape[1] // each.shape[1]) for each in (key, value))
    attend = nn.functional.scaled_dot_product_attention
    return attend(query, key, value, mask, is_causal=plain, scale=scaling, enable_gqa=plain).transpose(1, 2), None


def uses_matmul_attention(config: Any, device: str, value_bytes: int, seq_len: int) -> bool:
    """Torch's fused attention ignores soft-capping. On a CPU it gains nothing from bfloat16, while products do."""
    is_faster = device == "cpu" and value_bytes == 2 and seq_len <= MATMUL_ATTENTION_MAX_LENGTH
    return is_faster or bool(getattr(config, "attn_logit_softcapping", None))


def matmul_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scaling: float,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    batch, heads, length, width = query.shape
    groups = key.shape[1]
    # A group's query heads are stacked along the sequence, so that keys and values are not repeated.
    scores = ((query * scaling).reshape(batch, groups, -1, width) @ key.mT).view(batch, heads, length, -1)
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    weights = (scores + mask).softmax(-1).view(batch, groups, -1, key.shape[2])
    return (weights @ value).view(batch, heads, length, width).transpose(1, 2), None


def repays_compiling(flops: float, device: torch.device, policy: str) -> bool:
    if policy == "auto":
        return flops >= _BREAK_EVEN_FLOPS[device.type] and has_compiler()
    return policy == "always"


def compile_blocks(
    blocks: nn.ModuleList, architecture: Architecture, passes: float, device: torch.device, policy: str
) -> None:
    """Compile each shape of block that has enough work ahead: `passes` is tokens, times three with a backward pass.

    The whole model's shapes decide, so that all tensor-parallel ranks do the same.
    """
    alike: dict[LayerShape, list[nn.Module]] = defaultdict(list)
    for block, shape in zip(blocks, architecture.layers, strict=True):
        alike[shape].append(block)
    if len(alike) > (cost := _SYMBOLIC_COST[device.type]):
        if repays_compiling(2 * passes * architecture.block_parameters / cost, device, policy):
            for block in blocks:
                block.forward = _symbolic(_compiled(block.forward), block, architecture)  # type: ignore[method-assign]
        return
    for shape, group in alike.items():
        if repays_compiling(2 * passes * len(group) * architecture.matrix_parameters(shape), device, policy):
            for block in group:
                block.forward = _compiled(block.forward)  # type: ignore[method-assign]


def _symbolic(graph: Callable[..., Any], block: nn.Module, architecture: Architecture) -> Callable[..., Any]:
    """Marks the sizes that pruning changes, so that blocks share their graphs."""
    torch._dynamo.config.force_parameter_static_shapes = False
    torch._dynamo.config.force_nn_module_property_static_shapes = False
    family = architecture.family
    for name, parameter in block.named_parameters(f"{family.layers}.0"):
        if place := family.locate(name):
            torch._dynamo.maybe_mark_dynamic(parameter, place[2])
    outputs = list(map(block.get_submodule, family.outputs))

    def run(*args: Any, **kwargs: Any) -> Any:
        for output in outputs:
            if (gate := getattr(output, "gate", None)) is not None:
                torch._dynamo.maybe_mark_dynamic(gate, 0)
        return graph(*args, **kwargs)

    return run


def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    # Every shape gets its own graph unless its sizes are marked.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    torch._dynamo.config.skip_nnmodule_hook_guards = False  # or a graph from before the gates would skip them
    # Saving a transposed view of a weight for the backward pass would keep it gathered until then.
    torch._functorch.config.recompute_views = True
    graph = torch.compile(forward, dynamic=False)

    def run(*args: Any, **kwargs: Any) -> Any:
        # ZeRO-3 replaces `linear` for that same purpose, with a function that breaks the graph in torch 2.11.
        replacement, nn.functional.linear = nn.functional.linear, torch._C._nn.linear
        try:
            return graph(*args, **kwargs)
        finally:
            nn.functional.linear = replacement

    return run


def recompute_blocks(blocks: nn.ModuleList) -> None:
    """Checkpoint around the compiled block. Inside transformers' own checkpointing nothing is compiled."""
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)  # type: ignore[method-assign]
