"""Reading a span of a file once, to learn where its tokens are."""

import itertools
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dsprune.data import megatron
from dsprune.data.documents import is_empty
from dsprune.data.encoding import TextEncoder
from dsprune.data.formats import named_errors
from dsprune.data.in_place import ENTRY, LARGE_TOKENS, text_ids
from dsprune.data.layouts import Layout, Megatron, Parquet, Record
from dsprune.data.likeness import Likeness, TextTable
from dsprune.data.shards import SAMPLE_TOKENS
from dsprune.data.tokenizer_check import check_ids


class Span(NamedTuple):
    layout: Layout
    number: int


class Scanned(NamedTuple):
    entries: bytes
    documents: bytes  # rows of the table of likeness, placed from the start of the span
    facts: dict[str, Any]  # what the index says about the span


class Entries:
    """Cuts the records' tokens into samples."""

    def __init__(self) -> None:
        self.content = bytearray()
        self.waiting: deque[tuple[Record, np.ndarray]] = deque()
        self.before = 0  # tokens of the first waiting record that are in earlier samples
        self.total = 0  # of the waiting records

    def add(self, record: Record, ids: np.ndarray) -> None:
        self.waiting.append((record, ids))
        self.total += len(ids)
        while self.total - self.before >= SAMPLE_TOKENS:
            self.cut()

    def cut(self) -> None:
        crc, skip, wanted = 0, self.before, SAMPLE_TOKENS
        for _, ids in self.waiting:
            piece = ids[skip : skip + wanted]
            crc, skip, wanted = zlib.crc32(piece.data, crc), 0, wanted - len(piece)
        self.content += ENTRY.pack(self.waiting[0][0].start, self.waiting[-1][0].stop, self.before, self.total, crc)
        self.before += SAMPLE_TOKENS - wanted
        while self.waiting and self.before >= (used := len(self.waiting[0][1])):
            self.before, self.total = self.before - used, self.total - used
            self.waiting.popleft()

    def finish(self) -> bytes:
        if self.waiting:
            self.cut()
        return bytes(self.content)


def scan(span: Span, encoder: TextEncoder, likeness: Likeness, trust_ids: bool) -> Scanned:
    layout, entries, table = span.layout, Entries(), TextTable(likeness, encoder.end_of_text)
    tokens = squares = largest = empty = ends = 0
    with named_errors(layout.file.location):
        records = layout.scan(span.number) if trust_ids else judged(span, encoder)
        for _, block in itertools.groupby(records, lambda record: record.block):
            block_tokens = block_bytes = 0
            for record in block:
                if len(ids := text_ids(record.documents, encoder)):
                    entries.add(record, ids)
                    table.add(ids)
                block_tokens, block_bytes = block_tokens + len(ids), block_bytes + record.bytes
                empty += sum(map(is_empty, record.documents))
                ends = ends or encoder.end_of_text in ids
            tokens, squares = tokens + block_tokens, squares + block_tokens**2
            largest = max(largest, block_bytes, block_tokens * encoder.dtype.itemsize)
    usual = squares // max(1, tokens)  # the size of the block in which a random token lies
    costly = isinstance(layout, Parquet) or usual > LARGE_TOKENS
    blocks = {"block_tokens": max(usual, LARGE_TOKENS) * costly, "block_bytes": largest * costly}
    facts = {"dtype": layout.dtype, "tokens": tokens, "empty": empty, "has_ends": ends, **blocks}
    return Scanned(entries.finish(), table.finish(), facts)


def judged(span: Span, encoder: TextEncoder) -> Iterator[Record]:
    """The span's records, unless its first ones are another tokenizer's."""
    file = span.layout.file
    if isinstance(span.layout, Megatron) and span.number == 0:  # only its .idx knows where documents end
        check_ids(megatron.Dataset(file).documents(), file.location, encoder)
    records, first = itertools.tee(span.layout.scan(span.number))
    check_ids((document for record in first for document in record.documents), file.location, encoder)
    return records
