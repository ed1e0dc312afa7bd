"""Comparing a written file with the model that it was made from."""

import tempfile
from itertools import chain, zip_longest
from pathlib import Path

import torch
from torch import Tensor

from dsprune.errors import UserError, blaming
from dsprune.export import reference
from dsprune.export.gguf import llama_cpp
from dsprune.export.gguf.writing import Contents
from dsprune.models.source import ModelSource

# In NFC and with no combining marks, where llama.cpp is known to differ for some tokenizers.
SAMPLE = (
    "The ferry's 12,345 passengers didn't leave until 6:07 (they'd waited), so we walked along the harbour instead.\n\n"
    "Où est passée la crème brûlée ? Größere Bäume, mañana, żółć. Привет, как дела? Καλημέρα. 今天天气很好。"
    "ありがとう、안녕하세요 مرحبا שלום 🦙🙂 ½ €9.99\n"
    "def area(r):\n    return 3.14159 * r**2\t# done\r\n  42 items"
)
CONTEXT = 256  # the least that llama.cpp allots
# On the logits' relative error, by the coarsest type that llama.cpp rounds activations to.
TOLERANCES = {torch.float32: 0.0005, torch.float16: 0.01, torch.bfloat16: 0.05}


def check(model: ModelSource, path: Path) -> str:
    """Raises a `UserError` on a mismatch. Returns a line that says what was checked."""
    contents = Contents(model)
    _check_bytes(contents, path)
    line = f"Read back the GGUF's {len(contents.tensors)} tensors and its metadata"
    if missing := [name for name in (llama_cpp.TOKENIZE, llama_cpp.RESULTS) if not llama_cpp.is_installed(name)]:
        return f"{line}. llama.cpp ({', '.join(missing)}) is not on PATH, so tokens and predictions were not checked."
    tokens, error = _check_tokens(contents, path), _check_predictions(model, contents, path)
    return (
        f"{line}. llama.cpp gives the same {tokens} token ids on a multilingual sample, and logits within {error:.2%}."
    )


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Between logits, whose mean does not matter."""
    found, expected = found - found.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True)
    return float((found - expected).norm() / expected.norm())


def _check_bytes(contents: Contents, path: Path) -> None:
    with blaming(f"Cannot check {path}"), tempfile.TemporaryDirectory() as folder, path.open("rb") as file:
        contents.write_header(Path(folder, "header"))
        header = Path(folder, "header").read_bytes()
        for name, data in chain([("the header", header)], contents.body(len(header))):
            if file.read(len(data)) != bytes(data):
                raise UserError(f"{path} is cut off or differs from the model in {name}.")
        if file.read(1):
            raise UserError(f"{path} goes on after its last tensor.")


def _check_tokens(contents: Contents, path: Path) -> int:
    vocabulary = contents.vocabulary
    text = SAMPLE + (vocabulary.tokenizer.eos_token or "")
    expected, found = vocabulary.encode(text), llama_cpp.token_ids(path, text)
    if found != expected:
        at = next(at for at, (ours, theirs) in enumerate(zip_longest(expected, found)) if ours != theirs)
        raise UserError(
            f"llama.cpp tokenizes otherwise than transformers with {path}: {found[at : at + 4]} for "
            f"{expected[at : at + 4]}, at {vocabulary.tokenizer.decode(expected[at : at + 4])!r}."
        )
    return len(expected)


def _check_predictions(model: ModelSource, contents: Contents, path: Path) -> float:
    text = llama_cpp.fitted(SAMPLE, contents.vocabulary.encode, min(CONTEXT, model.architecture.positions))
    ids, found = (each[: contents.served.context] for each in llama_cpp.predictions(path, text, CONTEXT))
    error, allowed = relative_error(found, reference.logits(model, ids[None])[0]), TOLERANCES[contents.dtype]
    if "gelu" in contents.served.target.activations:  # which it looks up in a table of float16
        allowed = max(allowed, TOLERANCES[torch.float16])
    if not error <= allowed:
        raise UserError(
            f"llama.cpp predicts otherwise than transformers with {path}: its logits are off by {error:.2%}, "
            f"and rounding explains {allowed:.2%}."
        )
    return error
