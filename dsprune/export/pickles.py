"""Reading other people's pickles without running them.

Nothing that a pickle names is imported or called. Plain containers are rebuilt, a tensor becomes a note of where its
bytes lie, and every other object becomes an `Inert` record.
"""

import io
import math
import mmap
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsprune.errors import UserError, blaming

_STORAGE_TYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
}
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip entry, which ends with the lengths of its name and extra field


class Inert:
    """What a pickle would have made with the class or function named `origin`."""

    origin = ""
    state: Any = None

    def __init__(self, *_arguments: Any, **_keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *_arguments: Any) -> "Inert":
        return Inert()

    # Subclasses of dict, list and set are filled through these.
    __setitem__ = append = extend = add = __init__


class StoredTensor(NamedTuple):
    """A floating-point tensor in a file. It is a tuple so that a pickle cannot change it."""

    path: Path
    position: int  # of its first element, in bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The bytes from its first element to its last."""
        steps = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (steps + 1) * self.dtype.itemsize if self.numel else 0

    def narrow(self, axis: int, start: int, stop: int) -> "StoredTensor":
        shape = *self.shape[:axis], stop - start, *self.shape[axis + 1 :]
        return self._replace(position=self.position + start * self.strides[axis] * self.dtype.itemsize, shape=shape)

    def read(self) -> Tensor:
        data = torch.empty(self.extent, dtype=torch.uint8)
        with blaming(f"Cannot read {self.path}"), self.path.open("rb") as file:
            file.seek(self.position)
            if file.readinto(data.numpy().data) < self.extent:
                raise UserError(f"{self.path} is cut off.")
        return data.view(self.dtype).as_strided(self.shape, self.strides)


def load_plain(path: Path) -> Any:
    """What `pickle.dump` wrote."""
    with blaming(f"{path} is missing, cut off or not a pickle"), path.open("rb") as file:
        return _Unpickler(file, path, {}).load()


def load_saved(path: Path, start: int = 0, length: int | None = None) -> Any:
    """What `torch.save` wrote, to a whole file or to a part of one. No tensor's data is read."""
    with (
        blaming(f"{path} is missing, cut off or not what torch.save writes"),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        records = _records(data, start, len(data) - start if length is None else length)
        if "byteorder" in records and data[records["byteorder"]] != b"little":
            raise UserError(f"{path} was written on a big-endian machine.")
        return _Unpickler(io.BytesIO(data[records["data.pkl"]]), path, records).load()


class _Window(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, data: mmap.mmap, start: int, length: int) -> None:
        self.data, self.start, self.length, self.at = data, start, length, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.at = max(0, offset + (0, self.at, self.length)[whence])
        return self.at

    def read(self, size: int = -1) -> bytes:
        first, self.at = self.at, self.length if size < 0 else min(self.at + size, self.length)
        return self.data[self.start + first : self.start + self.at]


def _records(data: mmap.mmap, start: int, length: int) -> dict[str, slice]:
    """Where each entry of the archive lies."""
    records = {}
    with zipfile.ZipFile(_Window(data, start, length)) as archive:  # type: ignore[call-overload]
        for entry in archive.infolist():
            if entry.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it has been compressed")
            header = start + entry.header_offset
            first = header + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(data, header))
            records[entry.filename.partition("/")[2]] = slice(first, first + entry.file_size)
    return records


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, path: Path, records: Mapping[str, slice]) -> None:
        super().__init__(file)
        self.path, self.records = path, records

    def find_class(self, module: str, name: str) -> Any:
        # Each is immutable or made afresh, since a pickle can set attributes on whatever it is given.
        allowed: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": OrderedDict,
            "torch.Size": torch.Size,
            "torch._utils._rebuild_tensor_v2": lambda *arguments: self._tensor(*arguments[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _type, arguments, _state: rebuild(*arguments),
        }
        origin = f"{module}.{name}"
        return allowed.get(origin) or type("Inert", (Inert,), {"origin": origin})

    def persistent_load(self, identity: Any) -> tuple[str, str]:
        _, storage_type, key, *_ = identity
        return storage_type.origin, key

    def _tensor(self, storage: tuple[str, str], offset: int, shape: Any, strides: Any) -> StoredTensor | Inert:
        storage_type, key = storage
        if storage_type not in _STORAGE_TYPES:
            return Inert()
        dtype, record = _STORAGE_TYPES[storage_type], self.records[f"data/{key}"]
        tensor = StoredTensor(self.path, record.start + offset * dtype.itemsize, dtype, tuple(shape), tuple(strides))
        if tensor.numel and (min(offset, 0, *shape, *strides) < 0 or tensor.position + tensor.extent > record.stop):
            raise ValueError("a tensor reaches beyond its data")
        return tensor
