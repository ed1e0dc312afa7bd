"""Making a model's decoder blocks fast: the attention kernel, compilation and recomputation."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from dsprune.models.architecture import Architecture, LayerShape
from dsprune.parallel.hardware import has_compiler

MATMUL_ATTENTION_MAX_LENGTH = 1024
# Compiling one shape takes some seconds and saves about a fifth of its time, so it repays about this much work.
_BREAK_EVEN_FLOPS = {"cpu": 1.5e13, "cuda": 2e16}


def choose_attention(model: Any, device: torch.device, dtype: torch.dtype, seq_len: int) -> None:
    config = model.config.get_text_config()
    if uses_matmul_attention(config, device.type, dtype.itemsize, seq_len):
        AttentionInterface.register("dsprune_matmul", matmul_attention)
        AttentionMaskInterface.register("dsprune_matmul", eager_mask)
        config._attn_implementation = "dsprune_matmul"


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
    for shape, group in alike.items():
        if repays_compiling(2 * passes * len(group) * architecture.matrix_parameters(shape), device, policy):
            for block in group:
                block.forward = _compiled(block.forward)  # type: ignore[method-assign]


def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    # Every shape gets its own graph, since graphs over symbolic head counts run slower than none.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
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
