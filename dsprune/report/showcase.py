"""A pruned model beside its dense one as people will use them: how fast they are, and what they write."""

from collections.abc import Sequence
from typing import Any

import torch

from dsprune.models.source import ModelSource
from dsprune.models.tokenizer import is_instruct, open_tokenizer
from dsprune.parallel.hardware import fast_dtype, memory_bytes, spare_bytes
from dsprune.report.speed import load_for_serving, serving_speeds

NEW_TOKENS = 40
_OPENINGS = "The Industrial Revolution began", "To make bread, first", "def is_prime(n):", "12 + 7 = 19\n23 + 5 ="
_REQUESTS = (
    "What is the capital of France?",
    "Explain in one sentence why the sky is blue.",
    "Write a Python function that reverses a string.",
    "What is 23 + 5?",
)


def showcase(dense: ModelSource, pruned: ModelSource, device: torch.device) -> dict[str, Any]:
    dtype = fast_dtype(device)
    size = (dense.architecture.parameters + pruned.architecture.parameters) * getattr(torch, dtype).itemsize
    if size > (spare_bytes(device) if device.type == "cuda" else 0.6 * memory_bytes(device, 1)):
        return {"missing": "The two models do not fit on one device together."}
    tokenizer = open_tokenizer(str(pruned.folder))
    chats = is_instruct(pruned, tokenizer)
    prompts = _REQUESTS if chats else _OPENINGS
    rows = [_as_request(tokenizer, prompt) if chats else tokenizer.encode(prompt) for prompt in prompts]
    models = [load_for_serving(source, getattr(torch, dtype), device) for source in (dense, pruned)]
    speeds = serving_speeds(models, device)  # first: Qwen2.5-VL keeps offsets from a batch, which break a smaller one
    written = [_continued(model, tokenizer, rows, dense.architecture.positions, device) for model in models]
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "dtype": dtype,
        **dict(zip(("dense", "pruned"), speeds, strict=True)),
        "samples": [
            dict(zip(("prompt", "dense", "pruned"), each, strict=True)) for each in zip(prompts, *written, strict=True)
        ],
    }


def _as_request(tokenizer: Any, prompt: str) -> list[int]:
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
    )
    return tokenizer.encode(text, add_special_tokens=False)


@torch.inference_mode()
def _continued(
    model: Any, tokenizer: Any, rows: Sequence[list[int]], positions: int, device: torch.device
) -> list[str]:
    """Greedily, in one batch."""
    new_tokens = min(NEW_TOKENS, positions // 2)
    tails = [torch.tensor(row[new_tokens - positions :], dtype=torch.long, device=device) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(tails, batch_first=True, padding_value=-1, padding_side="left")
    output = model.generate(
        ids.clamp(min=0),
        attention_mask=(ids >= 0).long(),
        max_new_tokens=new_tokens,
        do_sample=False,
        num_beams=1,
        pad_token_id=tokenizer.eos_token_id or 0,
    )
    return tokenizer.batch_decode(output[:, ids.shape[1] :], skip_special_tokens=True)
