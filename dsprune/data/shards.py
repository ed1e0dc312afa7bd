"""One shard: a WebDataset tar of token arrays, beside an index of fixed-size entries that says where each lies."""

import hashlib
import io
import os
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dsprune.data.documents import Tokens
from dsprune.errors import UserError

SAMPLE_TOKENS = 4096  # in every sample of a text shard but its last
ENTRY = np.dtype([("offset", "<u8"), ("mask_offset", "<u8"), ("tokens", "<u4"), ("prompt", "<u4"), ("crc", "<u4")])


@dataclass(frozen=True, slots=True)
class Shard:
    folder: Path
    name: str
    split: str  # "train" or "held-out"
    kind: str  # "text" or "chat"
    dtype: str
    samples: int
    tokens: int
    bytes: int
    digest: str

    def paths(self) -> tuple[str, str]:
        tar = f"{self.folder}/{self.name}"
        return tar, tar.removesuffix("tar") + "idx"

    def check_files(self) -> None:
        for path, size in zip(self.paths(), (self.bytes, self.samples * ENTRY.itemsize), strict=True):
            try:
                found = Path(path).stat().st_size
            except OSError as error:
                raise UserError(f"cannot read the shard {path}: {error.strerror}") from error
            if found != size:
                raise UserError(f"{path} is cut off or has changed: it has {found:,} bytes, not {size:,}")

    def entries(self, first: int, count: int) -> np.ndarray:
        return np.frombuffer(read_range(self.paths()[1], first * ENTRY.itemsize, count * ENTRY.itemsize), ENTRY)

    def sample(self, number: int) -> Tokens:
        path = self.paths()[0]
        offset, mask_offset, length, _, crc = self.entries(number, 1)[0].item()
        if length <= self.tokens and max(offset, mask_offset) < self.bytes:
            ids = read_range(path, offset, length * np.dtype(self.dtype).itemsize)
            mask = read_range(path, mask_offset, length) if self.kind == "chat" else b""
            if length and zlib.crc32(mask, zlib.crc32(ids)) == crc:
                return Tokens(np.frombuffer(ids, self.dtype), np.frombuffer(mask, bool) if mask else None)
        raise UserError(f"{path} or its index is damaged: sample {number} fails its checksum. Pack the data again")


def read_range(path: str, offset: int, size: int) -> bytes:
    """No file stays open, so any number of shards costs the same."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise UserError(f"cannot read the shard {path}: {error.strerror}") from error
    if len(data) != size:
        raise UserError(f"{path} is cut off. Pack the data again")
    return data


class ShardWriter:
    def __init__(self, folder: Path, split: str, kind: str, number: int, dtype: np.dtype) -> None:
        self.path = folder / f"{split}-{kind}-{number:05d}.tar"
        self.split, self.kind, self.dtype = split, kind, dtype
        self.file = self.path.open("wb")
        self.entries: list[tuple[int, int, int, int, int]] = []
        self.digest = hashlib.sha256()
        self.tokens = 0

    def add(self, sample: Tokens) -> None:
        key = f"{self.path.stem}-{len(self.entries):07d}"
        offset, mask_offset, prompt = self.member(f"{key}.tokens.npy", sample.ids), 0, 0
        crc = zlib.crc32(sample.ids.tobytes())
        if sample.mask is not None:
            mask_offset = self.member(f"{key}.loss_mask.npy", sample.mask)
            prompt = 1 + int(sample.mask[1:].argmax())  # nothing predicts the first token
            crc = zlib.crc32(sample.mask.tobytes(), crc)
        self.entries.append((offset, mask_offset, len(sample.ids), prompt, crc))
        self.tokens += len(sample.ids)

    def member(self, name: str, array: np.ndarray) -> int:
        """Append a .npy member, and return the offset of its values."""
        content = io.BytesIO()
        np.save(content, array, allow_pickle=False)
        header = tarfile.TarInfo(name)
        header.size = content.tell()
        self.write(header.tobuf(tarfile.USTAR_FORMAT) + content.getvalue())
        offset = self.file.tell() - array.nbytes
        self.write(bytes(-header.size % tarfile.BLOCKSIZE))
        return offset

    def write(self, data: bytes) -> None:
        self.file.write(data)
        self.digest.update(data)

    def finish(self) -> Shard:
        self.write(bytes(2 * tarfile.BLOCKSIZE))
        size = self.file.tell()
        self.file.close()
        self.path.with_suffix(".idx").write_bytes(np.array(self.entries, ENTRY).tobytes())
        return Shard(
            folder=self.path.parent,
            name=self.path.name,
            split=self.split,
            kind=self.kind,
            dtype=self.dtype.str,
            samples=len(self.entries),
            tokens=self.tokens,
            bytes=size,
            digest=self.digest.hexdigest(),
        )
