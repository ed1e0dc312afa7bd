"""Made-up models and text."""

import json
import random
import string
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from dsprune.parallel.world import join_world

QWEN_3B = {
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}


def model(folder: Path, config: str | None = None, **sizes: Any) -> Path:
    """Random weights, by default in Qwen2.5-3B's shape, and a token for each byte."""
    if (folder / "tokenizer.json").exists():
        return folder
    shape = AutoConfig.from_pretrained(config) if config else AutoConfig.for_model("qwen2", **QWEN_3B | sizes)
    torch.manual_seed(0)
    with join_world().device:
        AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder)
    symbols = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token=symbols[0]).save_pretrained(folder)
    return folder


def text(path: Path, characters: int) -> Path:
    rng = random.Random(0)
    texts = ("".join(rng.choices(string.printable, k=1024)) for _ in range(characters // 1024))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
    return path
