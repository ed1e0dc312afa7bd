"""One shard: a WebDataset tar of token arrays, beside an index of fixed-size entries that says where each lies."""

import hashlib
import io
import struct
import tarfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np

from dsprune.data.cache import Cache
from dsprune.data.documents import Placed, Tokens
from dsprune.data.gallery import Gallery, from_json, to_json
from dsprune.data.storage import read_range
from dsprune.errors import UserError

SAMPLE_TOKENS = 4096  # in every sample of a text shard but its last
ENTRY = np.dtype([("offset", "<u8"), ("mask_offset", "<u8"), ("tokens", "<u4"), ("prompt", "<u4"), ("crc", "<u4")])
ONE_ENTRY = struct.Struct("<QQIII")  # the same, and quicker for one
# A shard with images has a second index: a LISTING for each sample, and then a SPAN for each image.
LISTING = struct.Struct("<QII")  # the offset, size and checksum of the sample's list of images
SPAN = np.dtype([("sample", "<u4"), ("start", "<u4"), ("stop", "<u4"), ("digest", "<u8")])


@dataclass(slots=True)
class Shard:
    folder: str
    name: str
    split: str  # "train" or "held-out"
    kind: str  # "text" or "chat"
    dtype: str
    samples: int
    tokens: int
    bytes: int
    digest: str
    images: int = 0
    gallery: Gallery | None = field(default=None, init=False)
    # A run may use only some of it: text from this token on, or all but these conversations.
    first: int = field(default=0, init=False)
    left_out: list[int] = field(default_factory=list, init=False)
    # Each sample can be read alone. Compare InPlaceShard.
    block_tokens: ClassVar[int] = 0
    block_bytes: ClassVar[int] = 0

    @property
    def location(self) -> str:
        return f"{self.folder}/{self.name}"

    @property
    def index(self) -> str:
        return f"{self.folder}/{self.name[:-3]}idx"

    @property
    def image_index(self) -> str:
        return f"{self.folder}/{self.name[:-3]}spans"

    def file_sizes(self) -> dict[str, int]:
        second = {self.image_index: self.samples * LISTING.size + self.images * SPAN.itemsize} if self.images else {}
        return {self.location: self.bytes, self.index: self.samples * ENTRY.itemsize} | second

    def spans(self) -> np.ndarray:
        start, size = self.samples * LISTING.size, self.images * SPAN.itemsize
        spans = np.frombuffer(read_range(self.image_index, start, size) if size else b"", SPAN)
        if (spans["sample"] >= self.samples).any():
            raise UserError(f"{self.image_index} is damaged. Pack the data again")
        return spans

    def entries(self) -> np.ndarray:
        return np.frombuffer(read_range(self.index, 0, self.samples * ENTRY.itemsize), ENTRY)

    def sample(self, number: int, cache: Cache | None = None) -> Tokens:
        path, entry = self.location, read_range(self.index, number * ENTRY.itemsize, ENTRY.itemsize)
        offset, mask_offset, length, _, crc = ONE_ENTRY.unpack(entry)
        if max(length, offset, mask_offset) < self.bytes:
            ids = read_range(path, offset, length * np.dtype(self.dtype).itemsize)
            mask = read_range(path, mask_offset, length) if self.kind == "chat" else b""
            if length and zlib.crc32(mask, zlib.crc32(ids)) == crc:
                responses = np.frombuffer(mask, bool) if mask else None
                return Tokens(np.frombuffer(ids, self.dtype), responses, images=self.images_of(number))
        raise self.damaged(number)

    def images_of(self, number: int) -> tuple[Placed, ...]:
        if not self.images:
            return ()
        offset, size, crc = LISTING.unpack(read_range(self.image_index, number * LISTING.size, LISTING.size))
        if offset + size > self.bytes or zlib.crc32(content := read_range(self.location, offset, size)) != crc:
            raise self.damaged(number)
        return from_json(content) if content else ()

    def damaged(self, number: int) -> UserError:
        return UserError(
            f"{self.location} or its index is damaged: sample {number} fails its checksum. Pack the data again"
        )


class ShardWriter:
    def __init__(self, folder: Path, split: str, kind: str, number: int, dtype: np.dtype) -> None:
        self.path = folder / f"{split}-{kind}-{number:05d}.tar"
        self.split, self.kind, self.dtype = split, kind, dtype
        self.file = self.path.open("wb")
        self.entries: list[tuple[int, int, int, int, int]] = []
        self.listings, self.spans = bytearray(), bytearray()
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
        listing = to_json(sample.images) if sample.images else b""
        place = self.append(f"{key}.images.json", listing) - len(listing) if listing else 0
        self.listings += LISTING.pack(place, len(listing), zlib.crc32(listing))
        spans = [(len(self.entries), image.start, image.stop, image.digest) for image in sample.images]
        self.spans += np.array(spans, SPAN).tobytes()
        self.entries.append((offset, mask_offset, len(sample.ids), prompt, crc))
        self.tokens += len(sample.ids)

    def member(self, name: str, array: np.ndarray) -> int:
        """Append a .npy member, and return the offset of its values."""
        content = io.BytesIO()
        np.save(content, array, allow_pickle=False)
        return self.append(name, content.getvalue()) - array.nbytes

    def append(self, name: str, content: bytes) -> int:
        """Returns the offset of the content's end."""
        header = tarfile.TarInfo(name)
        header.size = len(content)
        self.write(header.tobuf(tarfile.USTAR_FORMAT) + content)
        end = self.file.tell()
        self.write(bytes(-header.size % tarfile.BLOCKSIZE))
        return end

    def write(self, data: bytes) -> None:
        self.file.write(data)
        self.digest.update(data)

    def finish(self) -> Shard:
        self.write(bytes(2 * tarfile.BLOCKSIZE))
        size = self.file.tell()
        self.file.close()
        self.path.with_suffix(".idx").write_bytes(np.array(self.entries, ENTRY).tobytes())
        if self.spans:
            self.path.with_suffix(".spans").write_bytes(self.listings + self.spans)
        return Shard(
            folder=str(self.path.parent),
            name=self.path.name,
            split=self.split,
            kind=self.kind,
            dtype=self.dtype.str,
            samples=len(self.entries),
            tokens=self.tokens,
            bytes=size,
            digest=self.digest.hexdigest(),
            images=len(self.spans) // SPAN.itemsize,
        )
