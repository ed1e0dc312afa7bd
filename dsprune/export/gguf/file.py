"""A GGUF file's bytes: a header from the gguf package, and then the tensors, streamed."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from dsprune.errors import UserError, blaming
from dsprune.models.source import ModelSource
from dsprune.models.weights import Tensors

_TYPES = {
    torch.float32: (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    torch.float16: (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    torch.bfloat16: (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}


@dataclass(frozen=True)
class Stored:
    """A tensor of the file. Its rows are those of its parts, one after another."""

    name: str
    dtype: torch.dtype
    weights: Tensors
    parts: list[str]

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = [self.weights.shapes[part] for part in self.parts]
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def data(self) -> Iterator[memoryview]:
        for _, run in self.weights.in_runs(self.parts):
            yield run.detach().to("cpu", self.dtype).contiguous().view(-1).view(torch.uint8).numpy().data


@dataclass(frozen=True)
class File:
    architecture: str
    dtype: torch.dtype  # of most matrices
    metadata: dict[str, Any]
    tensors: list[Stored]

    def write(self, path: Path) -> None:
        with blaming(f"Cannot write {path}"):
            self._write_header(path)
            with path.open("ab") as file:
                file.writelines(data for _, data in self._body(file.tell()))

    def compare(self, path: Path) -> None:
        """Raises a `UserError` unless `path` has exactly these contents."""
        with blaming(f"Cannot check {path}"), tempfile.TemporaryDirectory() as folder, path.open("rb") as file:
            self._write_header(Path(folder, "header"))
            header = Path(folder, "header").read_bytes()
            for name, data in chain([("the header", header)], self._body(len(header))):
                if file.read(len(data)) != bytes(data):
                    raise UserError(f"{path} is cut off or differs from the model in {name}.")
            if file.read(1):
                raise UserError(f"{path} goes on after its last tensor.")

    def _write_header(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, self.architecture)
        writer.add_file_type(_TYPES[self.dtype][1])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self.metadata.items():
            writer.add_key_value(key, value, *_value_types(value))
        unused = np.dtype(np.float32)  # numpy has no bfloat16, so the raw type says it
        for tensor in self.tensors:
            writer.add_tensor_info(tensor.name, tensor.shape, unused, tensor.nbytes, _TYPES[tensor.dtype][0])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()

    def _body(self, header_size: int) -> Iterator[tuple[str, bytes | memoryview]]:
        """What follows the header, in parts, each with the name of its tensor."""
        yield "the header", _alignment(header_size)
        for tensor in self.tensors:
            for data in tensor.data():
                yield tensor.name, data
            yield tensor.name, _alignment(tensor.nbytes)


def matrix_dtype(model: ModelSource, name: str = "") -> torch.dtype:
    """Of the matrix with this name, or else of most."""
    dtype = model.architecture.dtype_of(name)
    return dtype if dtype in _TYPES else torch.float32


def _value_types(value: Any) -> tuple[gguf.GGUFValueType, gguf.GGUFValueType | None]:
    """The value's type and that of its items. llama.cpp wants integers unsigned, except in lists."""
    if isinstance(value, list):
        return gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.get_type(value[0])
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value), None


def _alignment(size: int) -> bytes:
    return bytes(-size % gguf.GGUF_DEFAULT_ALIGNMENT)
