"""Prefill and decode speed, as stock transformers serves a model."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch

from dsprune.models.source import ModelSource
from dsprune.parallel.hardware import synchronize

PROMPT_TOKENS = 256
NEW_TOKENS = 32
ROUNDS = 5


def load_for_serving(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Any:
    model = source.load(dtype, device)
    if getattr(source.architecture.text, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default ignores the cap
    return model


@torch.inference_mode()
def serving_speeds(models: Sequence[Any], device: torch.device, count: int = ROUNDS) -> list[dict[str, float]]:
    """Median tokens per second for one sequence. The models take turns, so that drift hits them alike."""
    configs = [model.config.get_text_config() for model in models]
    length = min(PROMPT_TOKENS, *(config.max_position_embeddings // 2 for config in configs))
    prompt = torch.arange(length, device=device)[None] % min(config.vocab_size for config in configs)
    rounds = [[_time_once(model, prompt) for model in models] for _ in range(1 + count)][1:]
    return [
        {
            "prefill_tokens_per_second": length / statistics.median(prefill for prefill, _ in timings),
            "decode_tokens_per_second": NEW_TOKENS / statistics.median(decode for _, decode in timings),
        }
        for timings in zip(*rounds, strict=True)
    ]


def _time_once(model: Any, prompt: torch.Tensor) -> tuple[float, float]:
    def seconds(new_tokens: int) -> float:
        synchronize(prompt.device)
        started = time.perf_counter()
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=new_tokens,
            min_new_tokens=new_tokens,
            do_sample=False,
        )
        synchronize(prompt.device)
        return time.perf_counter() - started

    prefill = seconds(1)
    return prefill, seconds(1 + NEW_TOKENS) - prefill
