"""A stretch of a user's file, read as if it were a packed shard of text.

An entry of the index says which records hold a sample's tokens. They are read and encoded again each time, and the
checksum is of the tokens that result, so it covers the file, the index and the tokenizer alike.
"""

import struct
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from tokenizers import Tokenizer

from dsprune.data import storage
from dsprune.data.cache import Cache
from dsprune.data.documents import Conversation, Document, Tokens, is_conversation, is_empty
from dsprune.data.encoding import TextEncoder
from dsprune.data.formats import named_errors
from dsprune.data.layouts import layout_of
from dsprune.data.shards import SAMPLE_TOKENS, Shard
from dsprune.errors import UserError, blaming

TOKENIZER = "tokenizer/tokenizer.json"
ENTRIES = "samples.idx"
ENTRY = struct.Struct("<QQIII")  # the records' start and stop, their tokens before and in all, and the checksum
LARGE_TOKENS = 8 * SAMPLE_TOKENS  # records that are worth keeping for the next row
CACHE_BYTES = 2**30
MAX_RUNS_AT_ONCE = 32


def runs_at_once(block_bytes: int, memory: int = CACHE_BYTES) -> int:
    """How many places in the data can be read from in turn, without reading their blocks again."""
    return max(1, min(MAX_RUNS_AT_ONCE, memory // max(1, 3 * block_bytes)))


def stored_backend(folder: str) -> Any:
    with blaming(f"cannot read {folder}/{TOKENIZER}"):
        return Tokenizer.from_buffer(storage.read_whole(f"{folder}/{TOKENIZER}"))


def text_ids(documents: Iterable[Document], encoder: TextEncoder) -> np.ndarray:
    pieces = [np.zeros(0, encoder.dtype)]
    for document in documents:
        if isinstance(document, Conversation) or is_conversation(document):
            where = getattr(document, "where", "")
            raise UserError(f"{where}: this is a conversation, and only text is used in place. Use `dsprune data pack`")
        if not is_empty(document):
            pieces.append(encoder.plain(document).ids)
    return np.concatenate(pieces)


@dataclass
class Reading:
    """How the files were read when they were indexed."""

    folder: str
    field: str | None
    bos: list[int]
    end_of_text: int
    entry_bytes: int

    @cached_property
    def encoder(self) -> TextEncoder:
        return TextEncoder(stored_backend(self.folder), self.bos, self.end_of_text)


@dataclass(slots=True)
class InPlaceShard:
    reading: Reading
    location: str
    bytes: int
    dtype: str | None
    entries_at: int
    tokens: int
    digest: str
    block_tokens: int  # that must usually be read together, or 0 if that costs little
    block_bytes: int  # in memory, at most
    split: str = "train"
    first: int = 0  # tokens of its samples that come before it
    kind: ClassVar[str] = "text"
    images: ClassVar[int] = 0

    @property
    def samples(self) -> int:
        return -(-(self.first + self.tokens) // SAMPLE_TOKENS)

    def file_sizes(self) -> dict[str, int]:
        return {self.location: self.bytes, f"{self.reading.folder}/{ENTRIES}": self.reading.entry_bytes}

    def sample(self, number: int, cache: Cache) -> Tokens:
        entry = storage.read_range(
            f"{self.reading.folder}/{ENTRIES}", self.entries_at + number * ENTRY.size, ENTRY.size
        )
        start, stop, before, total, crc = ENTRY.unpack(entry)
        encoder, layout = self.reading.encoder, layout_of(self.location)
        assert layout
        file = layout(storage.File(self.location, self.bytes, False, ""), self.reading.field, self.dtype)

        def load() -> np.ndarray:
            with named_errors(self.location):
                documents = file.fetch(start, stop, cache)  # 0.1.0 indexed a question beside a null text as empty
                return text_ids((each for each in documents if not isinstance(each, Conversation)), encoder)

        try:
            with blaming("it cannot be decoded"):
                ids = cache.get((self.location, start, stop), load) if total > LARGE_TOKENS else load()
        except storage.Unreadable:
            raise
        except UserError as error:
            raise self.changed(str(error)) from error
        ids = ids[before : before + SAMPLE_TOKENS]
        if not len(ids) or zlib.crc32(ids.data) != crc:
            raise self.changed("a sample fails its checksum")
        return Tokens(ids)

    def changed(self, cause: str) -> UserError:
        return UserError(
            f"{self.location} has changed since it was indexed, or it or the index {self.reading.folder} is damaged: "
            f"{cause}. Restore the file, or index it again"
        )


AnyShard = Shard | InPlaceShard
