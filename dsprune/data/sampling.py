"""Sampling a batch from a model at temperature 1, a token at a time."""

import inspect
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer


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


class Sampler:
    """`vocabulary` leaves out the rows that only pad the model's output layer."""

    def __init__(self, model: Any, vocabulary: int, length: int, seed: int) -> None:
        self.model, self.vocabulary = model, vocabulary
        self.generator = torch.Generator().manual_seed(seed)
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
