"""Running llama.cpp's programs, which are found on PATH."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import gguf
import torch
from torch import Tensor

from dsprune.errors import UserError

TOKENIZE, RESULTS = "llama-tokenize", "llama-results"


def is_installed(program: str) -> bool:
    return shutil.which(program) is not None


def run(program: str, *arguments: object, given: str = "") -> subprocess.CompletedProcess[bytes]:
    settings = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    settings["OMP_THREAD_LIMIT"] = str(torch.get_num_threads())  # some programs have no option for it
    command = [program, *map(str, arguments)]
    done = subprocess.run(command, input=given.encode(), capture_output=True, env=settings, check=False)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        causes = [line for line in lines if "error" in line.lower() or "GGML_ASSERT" in line] or lines[-1:]
        raise UserError(f"{program} failed with status {done.returncode}: {' '.join(causes[:2])}")
    return done


def token_ids(path: Path, text: str) -> list[int]:
    printed = run(TOKENIZE, "--model", path, "--ids", "--no-escape", "--stdin", given=text).stdout
    return json.loads(printed.splitlines()[-1])


def fitted(text: str, encode: Callable[[str], list[int]], most: int) -> str:
    """The longest start of the text that `predictions` takes. llama-results aborts unless the tokens come in fours."""
    while text and ((count := len(encode(text))) > most or count % 4):
        text = text[:-1]
    return text


def predictions(path: Path, text: str, context: int) -> tuple[Tensor, Tensor]:
    """The text's token ids, and the logits after each. They are computed on the CPU, as exactly as llama.cpp can."""
    with tempfile.TemporaryDirectory() as folder:
        prompt, out = Path(folder, "prompt"), Path(folder, "results.gguf")
        prompt.write_bytes(text.encode())
        options = "--ctx-size", context, "--batch-size", context, "--threads", torch.get_num_threads()
        exactly = "--device", "none", "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"
        quickly = "--fit", "off"
        run(RESULTS, "--model", path, "--binary-file", prompt, "--output", out, *options, *exactly, *quickly)
        found = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(out).tensors}
    return found["tokens"].long(), found["logits"].view(len(found["tokens"]), -1)


def greedy_text(path: Path, prompt: str, tokens: int) -> bytes:
    """What follows the prompt, with llama.cpp's usual cache and kernels. llama-completion can lose what it prints."""
    printed = run("llama-simple", "-m", path, "-n", tokens, prompt).stdout
    return printed.partition(prompt.encode())[2].removesuffix(b"\n")
