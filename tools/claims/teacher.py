"""A teacher trained from nothing on real text, small enough to be pruned many times over long horizons."""

import gzip
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from tqdm import trange
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from dsprune import files

DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")  # Debian's dict-gcide
PARAGRAPHS_IN_A_DOCUMENT = 12
TEST_EVERY = 100
END = "<|endoftext|>"


@dataclass(frozen=True)
class Size:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocabulary: int
    seq_len: int
    rows: int  # in a step of the teacher's training
    steps: int
    lr: float
    batch_tokens: int  # in a step of pruning


def write_text(source: Path, train: Path, test: Path) -> None:
    """Documents of a few paragraphs each. No run is given those in `test`."""
    with (gzip.open if source.suffix in (".dz", ".gz") else open)(source, "rt", errors="ignore") as file:
        paragraphs = [" ".join(each.split()) for each in re.split(r"\n\s*\n", file.read())]
    paragraphs = [each.replace("[1913 Webster]", "").strip() for each in paragraphs]  # a label on most entries
    starts = range(0, len(paragraphs), PARAGRAPHS_IN_A_DOCUMENT)
    lines = [json.dumps({"text": "\n".join(paragraphs[at : at + PARAGRAPHS_IN_A_DOCUMENT])}) + "\n" for at in starts]
    for path, is_test in (test, True), (train, False):
        with files.atomic(path) as partial:
            partial.write_text("".join(line for at, line in enumerate(lines) if (at % TEST_EVERY == 1) == is_test))


def documents(path: Path) -> list[str]:
    return [json.loads(line)["text"] for line in path.read_text().splitlines()]


def token_stream(tokenizer: PreTrainedTokenizerFast, texts: list[str]) -> torch.Tensor:
    parts = (tokenizer(texts[at : at + 1000])["input_ids"] for at in range(0, len(texts), 1000))
    return torch.from_numpy(np.concatenate([[*ids, tokenizer.eos_token_id] for part in parts for ids in part]))


def train(size: Size, text: Path, folder: Path, device: torch.device) -> None:
    texts = documents(text)
    tokenizer = _tokenizer(texts[::10], size.vocabulary)
    stream = token_stream(tokenizer, texts).to(device)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.hidden,
        intermediate_size=size.ffn,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        max_position_embeddings=size.seq_len,
        bos_token_id=tokenizer.eos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), size.lr, (0.9, 0.95), weight_decay=0.05, fused=True)
    for step in (bar := trange(size.steps, desc="teacher", mininterval=30)):
        optimizer.param_groups[0]["lr"] = size.lr * min((step + 1) / 200, 1, 2.5 * (1 - step / size.steps))
        rows = stream[torch.randint(len(stream) - size.seq_len, [size.rows, 1]) + torch.arange(size.seq_len)]
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(rows, labels=rows, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        bar.set_postfix_str(f"perplexity {math.exp(loss.item()):.1f}", refresh=False)
    with files.atomic(folder) as partial:
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)


def _tokenizer(texts: list[str], vocabulary: int) -> PreTrainedTokenizerFast:
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        texts,
        trainers.BpeTrainer(
            vocab_size=vocabulary, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
        ),
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END)
