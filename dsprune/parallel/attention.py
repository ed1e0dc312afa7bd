"""The fastest attention on each device."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv
from transformers.masking_utils import eager_mask, sdpa_mask

MATMUL_ATTENTION_MAX_LENGTH = 2048  # its memory grows with the square
_LEAST_PART, _MOST_PARTS = 128, 4  # of the queries, which are taken in turn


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
    groups, stop, outputs = key.shape[1], key.shape[2] - length, []
    key, value, count = key.contiguous(), value.contiguous(), min(max(length // _LEAST_PART, 1), _MOST_PARTS)
    for part, own_mask in zip((query * scaling).chunk(count, dim=2), mask.chunk(count, dim=2), strict=True):
        stop += part.shape[2]  # all later keys are masked
        # A group's query heads are stacked along the sequence, so that keys and values are not repeated.
        scores = (part.reshape(batch, groups, -1, width) @ key[:, :, :stop].mT).view(batch, heads, -1, stop)
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        weights = (scores + own_mask[..., :stop]).softmax(-1).view(batch, groups, -1, stop)
        outputs.append((weights @ value[:, :, :stop]).view(batch, heads, -1, width).transpose(1, 2))
    return torch.cat(outputs, dim=1), None
