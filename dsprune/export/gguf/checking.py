"""Comparing written files with the model that they were made from."""

from itertools import zip_longest
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from dsprune.errors import UserError
from dsprune.export import reference
from dsprune.export.gguf import llama_cpp
from dsprune.export.gguf.file import File
from dsprune.export.gguf.projector import Projector
from dsprune.export.gguf.vocabulary import Vocabulary
from dsprune.export.gguf.writing import LanguageModel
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
COLOUR = 200, 90, 30  # of a plain image, which resizing and tiling do not change


def check(model: ModelSource, path: Path, projector: Path | None = None) -> str:
    """Raises a `UserError` on a mismatch. Returns a line that says what was checked."""
    language = LanguageModel(model)
    language.file.compare(path)
    if projector:
        Projector(model).file.compare(projector)
    line = "Read back the GGUF's tensors and metadata."
    programs = llama_cpp.TOKENIZE, llama_cpp.RESULTS, *[llama_cpp.MULTIMODAL] * bool(projector)
    if missing := [program for program in programs if not llama_cpp.is_installed(program)]:
        return f"{line} llama.cpp ({', '.join(missing)}) is not on PATH, so tokens and predictions were not checked."
    line += f" llama.cpp gives the same {_check_tokens(language.vocabulary, path)} token ids on a multilingual sample,"
    if projector:
        line += f" an image's features within {_check_features(model, path, projector):.2%},"
    return f"{line} and logits within {_check_predictions(model, language, path):.2%}."


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Between rows whose mean does not matter, such as logits."""
    found, expected = found - found.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True)
    return float((found - expected).norm() / expected.norm())


def _check_tokens(vocabulary: Vocabulary, path: Path) -> int:
    text = SAMPLE + (vocabulary.tokenizer.eos_token or "")
    expected, found = vocabulary.encode(text), llama_cpp.token_ids(path, text)
    if found != expected:
        at = next(at for at, (ours, theirs) in enumerate(zip_longest(expected, found)) if ours != theirs)
        raise UserError(
            f"llama.cpp tokenizes otherwise than transformers with {path}: {found[at : at + 4]} for "
            f"{expected[at : at + 4]}, at {vocabulary.tokenizer.decode(expected[at : at + 4])!r}."
        )
    return len(expected)


def _check_predictions(model: ModelSource, language: LanguageModel, path: Path) -> float:
    text = llama_cpp.fitted(SAMPLE, language.vocabulary.encode, min(CONTEXT, model.architecture.positions))
    ids, found = (each[: language.served.context] for each in llama_cpp.predictions(path, text, CONTEXT))
    allowed = _tolerance(language.file, gelu="gelu" in language.served.target.activations)
    return _within(allowed, found, reference.logits(model, ids[None])[0], path, "logits")


@torch.no_grad()
def _check_features(model: ModelSource, path: Path, projector: Path) -> float:
    settings, cpu = Projector(model), torch.device("cpu")
    size, colour = settings.image_size, torch.tensor(COLOUR) / 255
    found = llama_cpp.image_features(path, projector, Image.new("RGB", (size, size), COLOUR))
    pixels = ((colour - torch.tensor(settings.mean)) / torch.tensor(settings.std)).view(1, 3, 1, 1)
    pixels = pixels.repeat(1, 1, size, size)
    tower = set(model.architecture.tower_names)
    skeleton = model.architecture.skeleton()
    loaded = model.assemble(lambda name: model.parameter(name, torch.float32, cpu, name in tower), cpu, skeleton)
    tiles = pixels if model.architecture.config.model_type == "gemma3" else pixels[None]
    expected = loaded.base_model.get_image_features(tiles, return_dict=True).pooler_output[0][0, : len(found)]
    return _within(_tolerance(settings.file, gelu=True), found, expected, projector, "image features")


def _tolerance(file: File, gelu: bool) -> float:
    """llama.cpp looks GELU up in a table of float16."""
    return max(gelu * TOLERANCES[torch.float16], *(TOLERANCES[tensor.dtype] for tensor in file.tensors))


def _within(allowed: float, found: Tensor, expected: Tensor, path: Path, what: str) -> float:
    if not (error := relative_error(found, expected)) <= allowed:
        raise UserError(
            f"llama.cpp predicts otherwise than transformers with {path}: its {what} are off by {error:.2%}, "
            f"and rounding explains {allowed:.2%}."
        )
    return error
