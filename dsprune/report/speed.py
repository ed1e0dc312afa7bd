"""Prefill and decode speed, as stock transformers serves a model."""

import inspect
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dsprune.models.source import ModelSource
from dsprune.parallel.hardware import synchronize

PROMPT_TOKENS = 256
NEW_TOKENS = 32
ROUNDS = 5
PHASES = "prefill", "decode"
_WIDEST_SPREAD = 1.2  # of the rounds' ratios, highest over lowest. On a quiet machine they agree far better


def load_for_serving(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Any:
    model = source.load(dtype, device)
    model.generation_config.use_cache = True  # training often leaves it off
    if getattr(source.architecture.text, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # the default ignores the cap
    return model


@torch.inference_mode()
def serving_speeds(models: Sequence[Any], device: torch.device, count: int = ROUNDS) -> list[dict[str, Any]]:
    """Tokens per second for one sequence, in each phase: the median, the range, and every round's.

    The models take turns, so that drift hits them alike.
    """
    configs = [model.config.get_text_config() for model in models]
    half = min(config.max_position_embeddings for config in configs) // 2
    prompt = torch.arange(min(PROMPT_TOKENS, half), device=device)[None] % min(config.vocab_size for config in configs)
    rounds = [[_time_once(model, prompt, min(NEW_TOKENS, half)) for model in models] for _ in range(1 + count)][1:]
    return [_summary(speeds) for speeds in zip(*rounds, strict=True)]


def speed_ratio(dense: Mapping[str, Any], pruned: Mapping[str, Any], phase: str) -> str:
    """How many times as fast the pruned model is, with the spread over the rounds. Both are from `serving_speeds`."""
    if f"{phase}_rounds" not in dense:  # stored by release 0.1.0
        return f"{pruned[f'{phase}_tokens_per_second'] / dense[f'{phase}_tokens_per_second']:.2f}×, spread unknown"
    ratios = [ours / theirs for ours, theirs in zip(pruned[f"{phase}_rounds"], dense[f"{phase}_rounds"], strict=True)]
    lowest, highest = min(ratios), max(ratios)
    if highest > _WIDEST_SPREAD * lowest:
        return f"{lowest:.2f}× to {highest:.2f}×: the machine was too busy to tell"
    return f"{statistics.median(ratios):.2f}× ({lowest:.2f} to {highest:.2f})"


def _summary(rounds: Sequence[tuple[float, float]]) -> dict[str, Any]:
    summary: dict[str, Any] = {}
    for phase, speeds in zip(PHASES, zip(*rounds, strict=True), strict=True):
        summary[f"{phase}_tokens_per_second"] = statistics.median(speeds)
        summary[f"{phase}_range"] = [min(speeds), max(speeds)]
        summary[f"{phase}_rounds"] = list(speeds)
    return summary


def _time_once(model: Any, prompt: torch.Tensor, new_tokens: int) -> tuple[float, float]:
    """Greedy decoding with the cache. `generate` would also obey the model's beams, penalties and stopping rules."""

    def clock() -> float:
        synchronize(prompt.device)
        return time.perf_counter()

    cache = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # renamed in 5.27
    started = clock()
    output = model(input_ids=prompt, use_cache=True, logits_to_keep=1)
    prefilled = clock()
    for _ in range(new_tokens):
        output = model(input_ids=output.logits.argmax(-1), use_cache=True, **{cache: getattr(output, cache)})
    return prompt.shape[1] / (prefilled - started), new_tokens / (clock() - prefilled)
