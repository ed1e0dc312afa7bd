"""The kinds of file that can be used in place. Each is scanned once, and then read again by position."""

import io
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dsprune.data import megatron, parquet, storage, tars
from dsprune.data.cache import Cache
from dsprune.data.documents import Document, Tokens
from dsprune.data.formats import format_of
from dsprune.data.readers import read_sample
from dsprune.data.shards import SAMPLE_TOKENS
from dsprune.data.storage import File
from dsprune.errors import UserError

SPAN_BYTES = 2**28  # of a file, scanned by one worker at a time
MAX_GROUP_BYTES = 2**29
GROUP = 2**32  # a position in a Parquet file is its row group times this, plus its row there


class Record(NamedTuple):
    """`fetch` of any record's start and a later one's stop gives the documents of both and all between."""

    start: int
    stop: int
    documents: list[Document]
    block: int  # records that can only be read together have the same
    bytes: int  # that it takes in memory


class Layout:
    """`dtype` is what `scan` found, for a file that does not say by itself how its tokens are stored."""

    def __init__(self, file: File, field: str | None, dtype: str | None = None) -> None:
        self.file, self.field, self.dtype = file, field, dtype

    def spans(self) -> int:
        return math.ceil(self.file.size / SPAN_BYTES)

    def share(self, span: int, count: int) -> range:
        return range(span * count // self.spans(), (span + 1) * count // self.spans())

    def scan(self, span: int) -> Iterator[Record]:
        raise NotImplementedError

    def fetch(self, start: int, stop: int, cache: Cache) -> Iterator[Document]:
        raise NotImplementedError


class Megatron(Layout):
    """The tokens as they lie, with no regard to documents. Positions are bytes."""

    def scan(self, span: int) -> Iterator[Record]:
        dtype = megatron.Dataset(self.file).dtype
        self.dtype, size = dtype.str, SAMPLE_TOKENS * dtype.itemsize
        numbers = self.share(span, math.ceil(self.file.size / size))
        with storage.opened(self.file) as stream:
            stream.seek(numbers.start * size)
            for start in (number * size for number in numbers):
                content = stream.read(size)
                yield Record(start, start + len(content), [self.tokens(content, start)], start, len(content))

    def fetch(self, start: int, stop: int, cache: Cache) -> Iterator[Document]:
        yield self.tokens(storage.read_range(self.file.location, start, stop - start), start)

    def tokens(self, content: bytes, start: int) -> Tokens:
        ids = np.frombuffer(content, self.dtype)
        return Tokens(ids, where=f"{self.file.location}, from byte {start:,}", closes=False)


class Tar(Layout):
    """Positions are bytes."""

    def spans(self) -> int:
        return 1  # only a header says where the next one is

    def scan(self, span: int) -> Iterator[Record]:
        with storage.opened(self.file) as stream:
            for sample in tars.samples(stream, self.file.location):
                documents = list(read_sample(sample, self.field))
                yield Record(sample.start, sample.stop, documents, sample.start, sample.stop - sample.start)

    def fetch(self, start: int, stop: int, cache: Cache) -> Iterator[Document]:
        content = storage.read_range(self.file.location, start, stop - start)
        for sample in tars.samples(io.BytesIO(content + tars.END), self.file.location):
            yield from read_sample(sample, self.field)


class Parquet(Layout):
    """A row group is read whole and kept. Only the rows that are asked for become documents."""

    def table(self) -> parquet.Table:
        return parquet.Table(storage.Ranges(self.file.location, self.file.size), self.file.location, self.field)

    def scan(self, span: int) -> Iterator[Record]:
        table = self.table()
        for group in self.share(span, len(table.group_rows)):
            before, row, size = sum(table.group_rows[:group]), 0, 0
            for batch in table.batches(group):
                if (size := size + batch.nbytes) > MAX_GROUP_BYTES:
                    raise UserError(
                        f"{table.name}: a row group that is read in place is limited to {MAX_GROUP_BYTES:,} bytes in "
                        "memory. Use `dsprune data pack`, or write the file with a smaller row_group_size"
                    )
                row_bytes = math.ceil(batch.nbytes / max(1, len(batch)))
                for document in parquet.documents_in(batch, self.field, table.name, before + row):
                    yield Record(group * GROUP + row, group * GROUP + row + 1, [document], group, row_bytes)
                    row += 1

    def fetch(self, start: int, stop: int, cache: Cache) -> Iterator[Document]:
        for group in range(start // GROUP, stop // GROUP + 1):
            rows = cache.get((self.file.location, group), lambda group=group: self.group(group))  # type: ignore[misc]
            first = max(0, start - group * GROUP)
            for batch in rows[first : min(len(rows), stop - group * GROUP)].to_batches():
                yield from parquet.documents_in(batch, self.field, f"{self.file.location}, row group {group}", first)
                first += len(batch)

    def group(self, number: int) -> pa.Table:
        table = self.table()
        return table.file.read_row_group(number, table.columns, use_threads=False)


def layout_of(name: str) -> type[Layout] | None:
    kind, compression = format_of(name)
    return None if compression or not kind else {"megatron": Megatron, "tar": Tar, "parquet": Parquet}.get(kind)
