"""Small models and tokenizers of the kinds that GGUF has to hold."""

import itertools
import json
import os

import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from dsprune.export.gguf import llama_cpp
from dsprune.export.gguf.checking import SAMPLE
from dsprune.models.folder import open_model
from dsprune.units.layout import Units
from dsprune.units.slicing import slice_model
from tests import tiny, tiny_vision
from tests.every_family import SEEING
from tests.units.masks import random_mask

needs_llama_cpp = pytest.mark.skipif(
    not llama_cpp.is_installed(llama_cpp.RESULTS) and not os.environ.get("REQUIRE_LLAMA_CPP"),
    reason="llama.cpp is not on PATH: tools/install_llama_cpp.sh installs it",
)

# What the shared small models have and llama.cpp cannot express.
_EXPRESSIBLE = {family: {"attention_bias": False} for family in ("qwen3", "gemma", "gemma2", "gemma3_text", "gemma3")}
_EXPRESSIBLE |= {"mistral": {"sliding_window": None}, "phi3": {"sliding_window": None}}
_EXPRESSIBLE |= {"qwen2": {"use_sliding_window": False}, "ministral": {"sliding_window": 4096}}

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+END|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*END|"
    r"DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = {
    "qwen2": _WORDS.replace("DIGITS", r"\p{N}"),
    "llama-bpe": _WORDS.replace("DIGITS", r"\p{N}{1,3}"),
    "dbrx": _WORDS.replace("DIGITS", r"\p{N}{1,3}"),
    "tekken": _CASED.replace("DIGITS", r"\p{N}").replace("END", ""),
    "gpt-4o": _CASED.replace("DIGITS", r"\p{N}{1,3}").replace("END", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"),
}
TEXT = SAMPLE + " I'M  sure camelCase isn't 1234567;\n\n 89/\n/  7 naïve Привет   мир!\n\n\n今天很好 x"


def saved(folder, family="llama", tokenizer=None, dtype=torch.float32, **changes):
    if family in SEEING:
        return tiny_vision.save(family, folder, **changes)
    return tiny.save(tiny.model(family, **_EXPRESSIBLE.get(family, {}) | changes).to(dtype), folder, tokenizer)


def opened(folder, family="llama", **changes):
    return open_model(str(saved(folder, family, **changes)))


def cut(model, seed=1, **how):
    return slice_model(model, random_mask(Units(model.architecture), seed, **how))


def byte_level(pre, **special):
    """Its merges cross every boundary, so that a split in the wrong place changes the ids."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=alphabet, special_tokens=["<s>", "</s>"], show_progress=False
    )
    core.train_from_iterator([TEXT[at : at + 3] for at in range(len(TEXT))], trainer)
    state = json.loads(core.to_str())
    state["model"]["vocab"]["Ġharbour"] = len(state["model"]["vocab"])  # which no merge makes
    state["model"]["ignore_merges"] = pre in ("llama-bpe", "tekken")
    core = Tokenizer.from_str(json.dumps(state))
    first = [pre_tokenizers.Digits(individual_digits=True)] * (pre == "smollm")
    if pre in PATTERNS:
        first = [pre_tokenizers.Split(Regex(PATTERNS[pre]), "isolated")]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre not in PATTERNS)
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([*first, last]), decoders.ByteLevel()
    if pre == "llama-bpe":
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", **special)


def pieces():
    """A SentencePiece vocabulary and its merges. Most of the scripts in `TEXT` fall back on bytes."""
    words = [f"▁{word}" for word in TEXT[:190].split()]
    spans = [word[at : at + size] for size in range(1, 5) for word in words for at in range(len(word) - size + 1)]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *dict.fromkeys(spans)]
    tokens += ["▁▁", "▁▁▁", "▁▁▁▁"]
    ids = dict(zip(tokens, itertools.count()))
    halves = [(token[:at], token[at:]) for token in reversed(tokens[259:]) for at in range(1, len(token))]
    return ids, [pair for pair in halves if pair[0] in ids and pair[1] in ids]


def prepending():
    """As the tokenizer.json of Llama 2 and of Phi-3 has it."""
    core = Tokenizer(models.BPE(*pieces(), unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
