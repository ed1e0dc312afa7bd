"""From a model to its files."""

from pathlib import Path

from dsprune.export.gguf.file import File, matrix_dtype
from dsprune.export.gguf.metadata import network_metadata
from dsprune.export.gguf.projector import Projector
from dsprune.export.gguf.serving import QUANTIZATION_BLOCK, TEXT_ONLY, served
from dsprune.export.gguf.targets import has_projector
from dsprune.export.gguf.tensors import stored_tensors
from dsprune.export.gguf.vocabulary import Vocabulary
from dsprune.models.source import ModelSource


class LanguageModel:
    """Making this refuses what cannot be written, and reads no weights."""

    def __init__(self, model: ModelSource) -> None:
        self.served = served(model.architecture)
        self.vocabulary = Vocabulary(model)
        metadata = {"general.type": "model"} | network_metadata(self.served) | self.vocabulary.metadata
        self.file = File(self.served.name, matrix_dtype(model), metadata, stored_tensors(model, self.served))

    @property
    def notes(self) -> list[str]:
        notes = [self.served.padding, *self.served.differences, *self.vocabulary.differences]
        if self.served.window_period not in (None, self.served.target.window_period):
            notes.append(
                "Its sliding layers need a llama.cpp that reads attention.sliding_window_pattern, as 9222 does."
            )
        matrices = [tensor for tensor in self.file.tensors if len(tensor.shape) == 2]
        if uneven := sum(bool(matrix.shape[1] % QUANTIZATION_BLOCK) for matrix in matrices):
            notes.append(
                f"{uneven} of {len(matrices)} matrices have a width that is no multiple of {QUANTIZATION_BLOCK}. "
                "llama-quantize will fail for Q8_0, and leave them in float16 for K-quants."
            )
        return [note for note in notes if note]


def differences(model: ModelSource) -> list[str]:
    """Each way in which llama.cpp's answers could differ from transformers', as a sentence for the user."""
    return served(model.architecture).differences + Vocabulary(model).differences


def write(model: ModelSource, path: Path, projector: Path | None = None) -> list[str]:
    """Returns notes for the user. A model's image encoder goes to `projector`, if that is given."""
    language = LanguageModel(model)
    if projector:
        Projector(model).file.write(projector)
    language.file.write(path)
    return language.notes + [TEXT_ONLY] * (has_projector(model.architecture) and not projector)
