"""Sampling a batch from a model, a token at a time."""

import inspect
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_BLOCK, _SPARE_POSITIONS = 64, 31


class ReservedLayer(DynamicLayer):
    """Keys and values written in place, with room for a few more. The stock layer copies them all at every step."""

    def __init__(self) -> None:
        super().__init__()
        self.reserved: list[torch.Tensor] = []

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        start = self.get_seq_length()
        stop = start + keys.shape[2]
        if not self.reserved:
            self.lazy_initialization(keys, values)
            self.reserved = [keys[:, :, :0], values[:, :, :0]]
        if (missing := stop - self.reserved[0].shape[2]) > 0:
            self.reserved = [pad(store, (0, 0, 0, missing + _SPARE_POSITIONS)) for store in self.reserved]
        for store, new in zip(self.reserved, (keys, values), strict=True):
            store[:, :, start:stop] = new
        self.keys, self.values = (store[:, :, :stop] for store in self.reserved)
        self.keys.reserved = self.reserved  # type: ignore[attr-defined]
        return self.keys, self.values


def grouped_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, **options: Any
) -> tuple[torch.Tensor, None]:
    """For one new token, a group's query heads go in as one sequence: its cache is read once, not once a head."""
    batch, heads, length, width = query.shape
    if length > 1 or mask is not None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    grouped = query.reshape(batch, key.shape[1], -1, width)
    # A product with part of a tensor would copy that part, so the spare positions are taken along.
    keys, values = getattr(key, "reserved", (key, value))
    scores = (keys @ grouped.mT).mT[..., : key.shape[2]] * options["scaling"]
    output = pad(scores.softmax(-1), (0, keys.shape[2] - key.shape[2])) @ values
    return output.reshape(batch, 1, heads, width), None


AttentionInterface.register("dsprune_grouped", grouped_attention)
AttentionMaskInterface.register("dsprune_grouped", sdpa_mask)


class Sampler:
    """`vocabulary` leaves out the rows that only pad the model's output layer."""

    def __init__(self, model: Any, vocabulary: int) -> None:
        self.model, self.vocabulary = model, vocabulary
        config = model.config.get_text_config()
        # Torch's fused attention, which this falls back on, ignores soft-capping.
        config._attn_implementation = "eager" if getattr(config, "attn_logit_softcapping", None) else "dsprune_grouped"
        cache = DynamicCache(config=model.config)
        cache.layers = [ReservedLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
        # transformers renamed this argument within the versions that we support.
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self.arguments = {name: cache, "use_cache": True, "logits_to_keep": 1}

    @torch.no_grad()
    def next_tokens(self, fresh: torch.Tensor, draws: torch.Tensor, temperatures: torch.Tensor) -> list[int]:
        """One token for each row, given the tokens that the model has not seen yet and a uniform number."""
        output = self.model(fresh.to(self.model.device), **self.arguments)
        logits = output.logits[:, -1, : self.vocabulary]
        return draw(logits.mul_(1 / temperatures[:, None].to(logits)).softmax(-1), draws.to(logits.device)).tolist()


def draw(probabilities: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
    """For each row, the token at which its distribution passes its uniform number: first the block, then within it."""
    rows, vocabulary = probabilities.shape
    if spare := -vocabulary % _BLOCK:
        probabilities = pad(probabilities, (0, spare))
    blocks = probabilities.unflatten(1, (-1, _BLOCK))
    totals = pad(blocks.sum(2).float().cumsum(1), (1, 0))
    wanted = uniforms[:, None] * totals[:, -1:]
    block = (torch.searchsorted(totals, wanted, right=True) - 1).clamp(0, blocks.shape[1] - 1)
    low, high = totals.gather(1, block), totals.gather(1, block + 1)
    within = blocks[torch.arange(rows, device=block.device), block[:, 0]].float().cumsum(1)
    place = torch.searchsorted(within, (wanted - low) / (high - low) * within[:, -1:], right=True)
    return (block * _BLOCK + place.clamp(max=_BLOCK - 1))[:, 0].clamp(max=vocabulary - 1)
