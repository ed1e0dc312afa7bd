"""Megatron's indexed datasets: token ids end to end in a .bin, and where each sequence starts in an .idx."""

import struct
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from dsprune.data import storage
from dsprune.data.documents import Tokens
from dsprune.data.storage import File
from dsprune.errors import UserError

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, type of token, sequences, document bounds
DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
DOCUMENTS_AT_ONCE = 4096
MAX_PIECE_BYTES = 2**20


def index_of(location: str) -> str:
    return location[: -len("bin")] + "idx"


class Dataset:
    """After its header, the .idx has each sequence's length, each one's offset, and each document's first sequence."""

    def __init__(self, file: File) -> None:
        self.file, self.index = file, index_of(file.location)
        size = storage.existing(self.index).size
        header = storage.read_range(self.index, 0, min(size, HEADER.size))
        if len(header) < HEADER.size or not header.startswith(MAGIC):
            raise UserError(f"{self.index} is not the index of a Megatron dataset")
        _, version, code, self.sequences, self.bounds = HEADER.unpack(header)
        if version != 1:
            raise UserError(f"{self.index} has Megatron's format version {version}, and dsprune reads version 1")
        if code not in DTYPES:
            raise UserError(f"{self.index}: the tokens are not whole numbers (type code {code})")
        self.dtype = np.dtype(DTYPES[code])
        self.offsets_at = HEADER.size + 4 * self.sequences
        self.bounds_at = self.offsets_at + 8 * self.sequences
        if size != self.bounds_at + 8 * self.bounds or not self.sequences:
            raise UserError(f"{self.index} is cut off, empty, damaged or multimodal")
        last_length = int(self.numbers(self.offsets_at - 4, 1, "<i4")[0])
        expected = int(self.numbers(self.bounds_at - 8, 1, "<i8")[0]) + last_length * self.dtype.itemsize
        if file.size != expected:
            raise UserError(
                f"{file.location} is cut off, or not the file that its .idx describes: "
                f"it has {file.size:,} bytes, not {expected:,}"
            )

    def numbers(self, offset: int, count: int, dtype: str) -> np.ndarray:
        return np.frombuffer(storage.read_range(self.index, offset, count * np.dtype(dtype).itemsize), dtype)

    def document_ends(self) -> Iterator[int]:
        """In bytes. Sequences that were never closed as a document end with the file."""
        for first in range(0, self.bounds, DOCUMENTS_AT_ONCE):
            bounds = self.numbers(self.bounds_at + 8 * first, min(DOCUMENTS_AT_ONCE, self.bounds - first), "<i8")
            if len(bounds := bounds[(bounds > 0) & (bounds < self.sequences)]):
                low, high = int(bounds.min()), int(bounds.max())
                yield from self.numbers(self.offsets_at + 8 * low, high - low + 1, "<i8")[bounds - low].tolist()
        yield self.file.size

    def documents(self) -> Iterator[Tokens]:
        with storage.opened(self.file) as stream:
            for number, end in enumerate(self.document_ends(), 1):
                start = stream.tell()
                if not start <= end <= self.file.size or end % self.dtype.itemsize:
                    raise UserError(f"{self.index} is damaged: document {number} ends at byte {end:,}")
                for first, stop in pairwise([*range(start, end, MAX_PIECE_BYTES), end]):
                    ids = np.frombuffer(stream.read(stop - first), self.dtype)
                    yield Tokens(ids, where=f"{self.file.location}, document {number}", closes=stop == end)
