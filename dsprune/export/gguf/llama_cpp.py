"""Running llama.cpp's programs, which are found on PATH."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

import gguf
import torch
from PIL.Image import Image
from torch import Tensor

from dsprune.errors import UserError

TOKENIZE, RESULTS, MULTIMODAL = "llama-tokenize", "llama-results", "llama-mtmd-cli"
_FEATURES = "Token 0 (first 16 values)"


def is_installed(program: str) -> bool:
    return shutil.which(program) is not None


def run(program: str, *arguments: object, given: str = "") -> subprocess.CompletedProcess[bytes]:
    command = [program, *map(str, arguments)]
    done = subprocess.run(command, input=given.encode(), capture_output=True, env=_environment(), check=False)
    if done.returncode:
        raise _failure(program, done.returncode, done.stderr.decode(errors="replace").splitlines())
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


def image_features(path: Path, projector: Path, image: Image) -> Tensor:
    """The first channels of the image's first token, which is as much as llama.cpp shows."""
    with tempfile.TemporaryDirectory() as folder:
        image.save(picture := Path(folder, "image.png"))
        files = "--model", path, "--mmproj", projector, "--image", picture, "--prompt", "?", "--chat-template", "chatml"
        options = "--threads", torch.get_num_threads(), "--device", "none", "--no-mmproj-offload", "--no-warmup"
        lasting = "--ctx-size", 4096, "--predict", 4096, "--ignore-eos"  # on exit it drops what it has not yet logged
        command = [MULTIMODAL, *map(str, (*files, *options, *lasting, "--verbose"))]
        settings, lines = _environment() | {"MTMD_DEBUG_EMBEDDINGS": "1"}, []
        with subprocess.Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, env=settings) as process:
            for line in process.stdout or ():
                lines.append(line.decode(errors="replace"))
                if _FEATURES in lines[-1] or "image decoded" in lines[-1]:
                    process.kill()
                    break
    if not lines or _FEATURES not in lines[-1]:
        raise _failure(MULTIMODAL, process.returncode, lines)
    return torch.tensor([float(value) for value in re.findall(r"-?\d+\.\d{6}\b|nan|inf", lines[-1])])


def _environment() -> dict[str, str]:
    settings = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    return settings | {"OMP_THREAD_LIMIT": str(torch.get_num_threads())}  # some programs have no option for it


def _failure(program: str, status: int, log: list[str]) -> UserError:
    causes = [line.strip() for line in log if re.search("error|failed", line, re.IGNORECASE)] or log[-1:]
    return UserError(f"{program} failed with status {status}: {' '.join(causes[:2])}")
