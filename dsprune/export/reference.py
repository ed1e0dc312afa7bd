"""What a model predicts, for checking an export against."""

import torch
from torch import Tensor

from dsprune.models.source import ModelSource


@torch.no_grad()
def logits(model: ModelSource, ids: Tensor) -> Tensor:
    """In float32, for a batch of token ids. One block is in memory at a time."""
    loaded = model.load_within(0, torch.float32, torch.device("cpu"))
    loaded.config.get_text_config()._attn_implementation = "eager"  # the default may ignore a cap
    return loaded(input_ids=ids, use_cache=False).logits
