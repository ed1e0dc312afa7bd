"""The file: a header from the gguf package, and then the tensors, streamed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from dsprune.errors import blaming
from dsprune.export.gguf.metadata import network_metadata
from dsprune.export.gguf.serving import served
from dsprune.export.gguf.tensors import matrix_dtype, stored_tensors
from dsprune.export.gguf.vocabulary import Vocabulary
from dsprune.models.source import ModelSource

QUANTIZATION_BLOCK = 32
_TYPES = {
    torch.float32: (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    torch.float16: (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    torch.bfloat16: (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}


class Contents:
    """All that the file will hold. Making this refuses what cannot be written, and reads no weights."""

    def __init__(self, model: ModelSource) -> None:
        self.served = served(model.architecture)
        self.vocabulary = Vocabulary(model)
        self.tensors = stored_tensors(model, self.served)
        self.dtype = matrix_dtype(model)

    @property
    def notes(self) -> list[str]:
        notes = [self.served.padding, *self.served.caveats, *self.vocabulary.notes]
        matrices = [tensor for tensor in self.tensors if len(tensor.shape) == 2]
        if uneven := sum(bool(matrix.shape[1] % QUANTIZATION_BLOCK) for matrix in matrices):
            notes.append(
                f"{uneven} of {len(matrices)} matrices have a width that is no multiple of {QUANTIZATION_BLOCK}, "
                "so llama-quantize cannot quantize them."
            )
        return [note for note in notes if note]

    def write_header(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, self.served.name)
        writer.add_type("model")
        writer.add_file_type(_TYPES[self.dtype][1])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in (network_metadata(self.served) | self.vocabulary.metadata).items():
            writer.add_key_value(key, value, *_value_types(value))
        for tensor in self.tensors:
            # numpy has no bfloat16. Given a raw type, the writer only asks whether the shape counts bytes.
            writer.add_tensor_info(
                tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, _TYPES[tensor.dtype][0]
            )
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()

    def body(self, header_size: int) -> Iterator[tuple[str, bytes | memoryview]]:
        """What follows the header, in parts, each with the name of its tensor."""
        yield "the header", _alignment(header_size)
        for tensor in self.tensors:
            for data in tensor.data():
                yield tensor.name, data
            yield tensor.name, _alignment(tensor.nbytes)


def write(model: ModelSource, path: Path) -> list[str]:
    """Returns notes for the user."""
    contents = Contents(model)
    with blaming(f"Cannot write {path}"):
        contents.write_header(path)
        with path.open("ab") as file:
            file.writelines(data for _, data in contents.body(file.tell()))
    return contents.notes


def _value_types(value: Any) -> tuple[gguf.GGUFValueType, gguf.GGUFValueType | None]:
    """The value's type and that of its items. llama.cpp wants integers unsigned, except in lists."""
    if isinstance(value, list):
        return gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.get_type(value[0])
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value), None


def _alignment(size: int) -> bytes:
    return bytes(-size % gguf.GGUF_DEFAULT_ALIGNMENT)
