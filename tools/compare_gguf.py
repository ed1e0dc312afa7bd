"""A GGUF file in llama.cpp beside its model in transformers: token ids, perplexity, greedy text and quantization.

    python tools/compare_gguf.py run/model model.gguf held-out.jsonl

The quantized copies are left beside the file. The exit status is 1 if the ids, the perplexity or the text differ.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsprune.errors import UserError
from dsprune.export.gguf import llama_cpp
from dsprune.export.gguf.checking import SAMPLE
from dsprune.export.gguf.vocabulary import Vocabulary
from dsprune.models.folder import open_model

QUANTIZATIONS = "Q8_0", "Q4_K_M"
PROMPTS = "The history of Paris begins", "Água é", "def fibonacci(n):"
NEW_TOKENS = 32
ALLOWED_GAP = 0.01


def read_text(path: Path, vocabulary: Vocabulary, tokens: int) -> str:
    """Whole documents, with at least this many tokens."""
    text = ""
    with path.open(encoding="utf-8") as lines:
        for line in lines:
            text += json.loads(line)["text"] + "\n\n"
            if len(vocabulary.encode(text.strip())) >= tokens:
                return text.strip()
    raise UserError(f"{path} has fewer than {tokens} tokens.")


@torch.no_grad()
def perplexity_in_transformers(model: Any, rows: Tensor) -> float:
    """As llama-perplexity counts: the second half of each row."""
    half = rows.shape[1] // 2
    losses = [
        torch.nn.functional.cross_entropy(model(input_ids=row[None]).logits[0, half:-1], row[half + 1 :])
        for row in rows
    ]
    return float(torch.stack(losses).mean().exp())


def perplexity_in_llama_cpp(path: Path, text: str, rows: Tensor) -> float:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(text.encode())
        options = "--chunks", len(rows), "--ctx-size", rows.shape[1], "--batch-size", rows.shape[1], "--no-escape"
        for _ in range(5):  # it can exit before it has printed its last line
            done = llama_cpp.run(
                "llama-perplexity", "--model", path, "--file", file.name, "--threads", torch.get_num_threads(), *options
            )
            if found := re.search(rb"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr):
                return float(found[1])
    raise UserError(f"llama-perplexity printed no result for {path}.")


def quantize(path: Path, kind: str) -> tuple[Path, str]:
    """The copy, and the types that its matrices were given."""
    copy = path.with_suffix(f".{kind}.gguf")
    log = llama_cpp.run("llama-quantize", path, copy, kind, torch.get_num_threads()).stderr.decode(errors="replace")
    types = Counter(re.findall(r"converting to (\w+)", log))
    return copy, ", ".join(f"{count} {name}" for name, count in types.most_common())


def same_greedy_text(model: Any, vocabulary: Vocabulary, path: Path, prompt: str) -> bool:
    ids, tokenizer = torch.tensor([vocabulary.encode(prompt)]), vocabulary.tokenizer
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "repetition_penalty": 1.0}
    generated = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0]
    expected = tokenizer.decode(generated, skip_special_tokens=True, clean_up_tokenization_spaces=False)[len(prompt) :]
    found = llama_cpp.greedy_text(path, prompt, NEW_TOKENS).decode(errors="replace")
    print(f"Greedy after {prompt!r}:", f"the same, {found!r}" if found == expected else f"{found!r} FOR {expected!r}")
    return found == expected


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a model folder or Hub name")
    parser.add_argument("gguf", type=Path)
    parser.add_argument("data", type=Path, help="JSON lines with a `text` field")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--context", type=int, default=512)
    given = parser.parse_args()
    source = open_model(given.model)
    vocabulary, model = Vocabulary(source), source.load(torch.float32, torch.device("cpu"))
    model.set_attn_implementation("eager")  # the default may ignore a cap
    text = read_text(given.data, vocabulary, given.tokens)
    passed = []
    for name, sample in ("the multilingual sample", SAMPLE), ("the data", text):
        ids = vocabulary.encode(sample)
        passed.append(llama_cpp.token_ids(given.gguf, sample) == ids)
        print(f"Token ids on {name} ({len(ids)}): {'the same' if passed[-1] else 'DIFFERENT'}")
    passed += [same_greedy_text(model, vocabulary, given.gguf, prompt) for prompt in PROMPTS]

    rows = torch.tensor(ids[: given.tokens // given.context * given.context]).view(-1, given.context)
    rows[:, : len(vocabulary.opening)] = torch.tensor(vocabulary.opening)
    expected = perplexity_in_transformers(model, rows)
    print(f"{'transformers':12} perplexity {expected:.3f} (float32, {len(rows)} rows of {given.context} tokens)")
    for kind in ("as written", *QUANTIZATIONS):
        path, types = quantize(given.gguf, kind) if kind in QUANTIZATIONS else (given.gguf, "")
        found, size = perplexity_in_llama_cpp(path, text, rows), path.stat().st_size / 1e6
        print(f"{kind:12} perplexity {found:.3f} ({found / expected - 1:+.2%}), {size:.1f} MB  {types}".rstrip())
        passed.append(kind in QUANTIZATIONS or abs(found / expected - 1) <= ALLOWED_GAP)
    return int(not all(passed))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(str(error))
