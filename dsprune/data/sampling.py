"""Sampling a batch from a model at temperature 1, a token at a time."""

import inspect
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask


class ReservedLayer(DynamicLayer):
    """Keys and values written in place. The stock layer copies them all at every step."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.reserved: list[torch.Tensor] = []

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        start = self.get_seq_length()
        stop = start + keys.shape[2]
        if not self.reserved:
            self.lazy_initialization(keys, values)
            self.reserved = [new.new_empty(*new.shape[:2], self.length, new.shape[3]) for new in (keys, values)]
        for store, new in zip(self.reserved, (keys, values), strict=True):
            store[:, :, start:stop] = new
        self.keys, self.values = (store[:, :, :stop] for store in self.reserved)
        return self.keys, self.values


def grouped_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, **options: Any
) -> tuple[torch.Tensor, None]:
    """For one new token, a group's query heads go in as one sequence: its cache is read once, not once a head."""
    batch, heads, length, width = query.shape
    if length > 1 or mask is not None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    grouped = query.reshape(batch, key.shape[1], -1, width)
    output = torch.nn.functional.scaled_dot_product_attention(grouped, key, value, scale=options["scaling"])
    return output.reshape(batch, 1, heads, width), None


AttentionInterface.register("dsprune_grouped", grouped_attention)
AttentionMaskInterface.register("dsprune_grouped", sdpa_mask)


class Sampler:
    """`vocabulary` leaves out the rows that only pad the model's output layer."""

    def __init__(self, model: Any, vocabulary: int, length: int, seed: int) -> None:
        self.model, self.vocabulary = model, vocabulary
        self.generator = torch.Generator().manual_seed(seed)
        model.config._attn_implementation = "dsprune_grouped"
        cache = DynamicCache(config=model.config)
        cache.layers = [ReservedLayer(length) if type(layer) is DynamicLayer else layer for layer in cache.layers]
        # transformers renamed this argument within the versions that we support.
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self.arguments = {name: cache, "use_cache": True, "logits_to_keep": 1}

    @torch.no_grad()
    def next_tokens(self, fresh: torch.Tensor) -> list[int]:
        """One token for each row, given the tokens that the model has not seen yet."""
        output = self.model(fresh.to(self.model.device), **self.arguments)
        # One random number a row; torch.multinomial draws one for every token of the vocabulary.
        cumulative = output.logits[:, -1, : self.vocabulary].softmax(-1, dtype=torch.float32).cumsum_(-1)
        draws = torch.rand(len(fresh), 1, generator=self.generator).to(cumulative.device) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, draws, right=True).clamp_(max=cumulative.shape[1] - 1)[:, 0].tolist()
