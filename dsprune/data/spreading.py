"""An even sample of files, without reading what lies between its places wherever a file allows that.

Files, their row groups and their stretches are all pieces that are due some of the tokens. A piece that is opened
gives at least enough to be worth it, and what it gave too much is made up by passing over the next ones.
"""

import itertools
import math
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from dsprune.data import arrow, megatron, parquet, passing, readers, storage
from dsprune.data.documents import CHARACTERS_PER_TOKEN, Document, Text, Tokens, estimated_tokens
from dsprune.data.formats import format_of, named_errors
from dsprune.data.storage import File
from dsprune.errors import UserError

USUAL_IMAGE_TOKENS = 128
PLACES, REMOTE_PLACES, FEWEST_PLACES = 512, 64, 32
CHEAP_BYTES, CHEAP_REMOTE_BYTES = 2**30, 2**26  # that may be read only to choose among them
SMALL_BYTES = 2**20
WINDOW_BYTES, MAX_BLOCK_BYTES, MAX_LINE_BYTES = 2**13, 2**22, 2**27
LINE_END, CHARACTER_START = re.compile(rb"\r\n|\r|\n"), re.compile(rb"(?=[^\x80-\xbf])")

Take = Callable[[float], Iterable[Document]]  # about so many tokens of a piece


def read_file(file: File, field: str | None) -> Generator[Document]:
    yield from arrow.documents(file, field) if arrow.is_arrow(file.name) else readers.read(file, file.location, field)


def cheap_bytes(files: Iterable[File]) -> int:
    return CHEAP_REMOTE_BYTES if any(storage.is_remote(file.location) for file in files) else CHEAP_BYTES


def cost(document: Document) -> float:
    return estimated_tokens(document, USUAL_IMAGE_TOKENS)


class Spreader:
    def __init__(self, files: Sequence[File], field: str | None, limit: float, end_of_text: int | None) -> None:
        self.field, self.limit, self.end_of_text = field, limit, end_of_text
        self.total_bytes, self.cheap_bytes = sum(file.size for file in files), cheap_bytes(files)
        self.places = PLACES if self.cheap_bytes == CHEAP_BYTES else REMOTE_PLACES
        self.least = limit / self.places
        self.gaps = 0  # how often something was passed over

    def spread(self, pieces: Iterable[tuple[float, Take]], least: float) -> Iterator[Document]:
        allowance = 0.0
        for due, take in pieces:
            allowance += due
            if allowance <= 0:
                self.gaps += 1
                continue
            for document in take(max(allowance, least)):
                allowance -= cost(document)
                yield document

    def start_of(self, documents: Iterable[Document], tokens: float) -> Iterator[Document]:
        """The first documents. Passages of a longer text are made to open and close."""
        for number, (document, following) in enumerate(itertools.pairwise(itertools.chain(documents, [None]))):
            assert document
            tokens -= cost(document)
            if isinstance(document, Text) and not number:
                document = replace(document, opens=True)
            if isinstance(document, Text | Tokens) and (tokens <= 0 or not following):
                document = replace(document, closes=True)
            yield document
            if tokens <= 0 and following:
                self.gaps += 1
                return

    def of_file(self, file: File, tokens: float) -> Generator[Document]:
        kind, compression = format_of(file.name)
        is_plain = not compression and kind != "parquet"
        with named_errors(file.location):
            if tokens == math.inf or (is_plain and file.size <= CHARACTERS_PER_TOKEN * tokens):
                yield from read_file(file, self.field)
            elif file.size <= max(SMALL_BYTES, CHARACTERS_PER_TOKEN * tokens * (1 + is_plain)):  # it may all fit
                yield from self.by_reading(file, tokens)
            elif kind == "parquet":
                yield from self.by_row_groups(file, tokens)
            elif arrow.is_arrow(file.name) and not storage.is_remote(file.location):
                rows = sum(map(len, arrow.batches(file)))
                yield from self.by_rows(file, arrow.batches(file), 0, rows, tokens)
            elif kind == "megatron":
                yield from self.by_bytes(file, tokens, partial(self.ids_in, megatron.Dataset(file)))
            elif is_plain and has_lines(file):
                yield from self.by_bytes(file, tokens, partial(self.lines_in, file))
            elif self.total_bytes >= FEWEST_PLACES * file.size and self.is_costly(file):
                yield from self.start_of(read_file(file, self.field), tokens)  # the files are places enough
            elif kind == "npy":
                yield from self.by_reading(file, tokens)
            else:
                yield from self.in_one_pass(file, tokens)

    def is_costly(self, file: File) -> bool:
        return min(self.total_bytes, self.places * file.size) > self.cheap_bytes

    def by_reading(self, file: File, tokens: float) -> Iterator[Document]:
        """Once to count, and once to choose."""
        total = sum(map(cost, read_file(file, self.field)))
        if total <= tokens:
            yield from read_file(file, self.field)
            return
        passed = 0.0

        def placed(document: Document) -> tuple[float, passing.Unread]:
            nonlocal passed
            before, passed = passed, passed + cost(document)
            return before, lambda: [document]

        yield from self.by_places(map(placed, read_file(file, self.field)), total, tokens)

    def in_one_pass(self, file: File, tokens: float) -> Iterator[Document]:
        return self.by_places(passing.placed_records(file, self.field), file.size + 1, tokens)

    def by_places(
        self, records: Iterable[tuple[float, passing.Unread]], end: float, tokens: float
    ) -> Iterator[Document]:
        """The first records of each stretch. Their places rise from 0 to below `end`."""
        count = math.ceil(tokens / self.least)

        def stretches() -> Iterator[tuple[float, Take]]:
            last = -1
            for number, some in itertools.groupby(records, lambda record: int(record[0] * count / end)):
                documents = (document for _, read in some for document in read())
                yield (number - last) * tokens / count, partial(self.start_of, documents)
                last = number

        return self.spread(stretches(), 0)

    def by_row_groups(self, file: File, tokens: float) -> Iterator[Document]:
        """Large groups are costly to open, so fewer of them give more each."""
        table = parquet.Table(storage.Ranges(file.location, file.size), file.location, self.field)
        starts = [0, *itertools.accumulate(table.group_rows)]
        places = max(FEWEST_PLACES, min(self.places, self.cheap_bytes * len(table.group_rows) / file.size))

        def take(group: int, tokens: float) -> Iterator[Document]:
            return self.by_rows(file, table.batches(group), starts[group], table.group_rows[group], tokens)

        groups = ((tokens * rows / starts[-1], partial(take, at)) for at, rows in enumerate(table.group_rows) if rows)
        for number, document in enumerate(self.spread(groups, self.limit / places)):
            # The file's first document says which columns are left unread.
            if not (number or isinstance(document, Tokens) or isinstance(first := next(table.documents()), Tokens)):
                document = replace(document, unused=first.unused)
            yield document

    def by_rows(
        self, file: File, batches: Iterable[pa.RecordBatch], before: int, rows: int, tokens: float
    ) -> Iterator[Document]:
        step = max(1, math.ceil(rows * self.least / tokens))

        def take(batch: pa.RecordBatch, before: int, tokens: float) -> Iterator[Document]:
            return self.start_of(arrow.rows_in(batch, self.field, file.location, before), tokens)

        def slices(done: int) -> Iterator[tuple[float, Take]]:
            for batch in batches:
                for some in (batch.slice(start, step) for start in range(0, len(batch), step)):
                    yield tokens * len(some) / rows, partial(take, some, done)
                    done += len(some)

        return self.spread(slices(before), min(self.least, tokens))

    def by_bytes(
        self, file: File, tokens: float, read: Callable[[int, int, int], Iterator[Document]]
    ) -> Iterator[Document]:
        """`read` gives the documents that start between two bytes, in blocks of a given size."""
        count = math.ceil(tokens / self.least)
        block = int(min(max(1.5 * CHARACTERS_PER_TOKEN * tokens / count, WINDOW_BYTES), MAX_BLOCK_BYTES))
        stretches = itertools.pairwise(file.size * number // count for number in range(count + 1))
        return self.spread(((tokens / count, partial(self.start_of, read(*it, block))) for it in stretches), 0)

    def lines_in(self, file: File, start: int, stop: int, block: int) -> Iterator[Document]:
        start = line_start(file, start, stop)
        while start < stop:
            end = line_start(file, min(start + block, stop), start + MAX_LINE_BYTES)
            content, place = (
                storage.read_range(file.location, start, end - start),
                f"{file.location}, from byte {start:,}",
            )
            try:
                for document in readers.read(content, file.location, self.field):
                    where = getattr(document, "where", "").replace(file.location, place, 1)
                    yield replace(document, where=where) if where else document  # type: ignore[call-arg]
            except UserError as error:  # its lines are counted from the block's start
                raise UserError(str(error).replace(file.location, place, 1)) from error
            start = end

    def ids_in(self, dataset: megatron.Dataset, start: int, stop: int, block: int) -> Iterator[Document]:
        width, location = dataset.dtype.itemsize, dataset.file.location
        for first in range(start // width, stop // width, count := block // width):
            content = storage.read_range(location, first * width, min(count, stop // width - first) * width)
            ids = np.frombuffer(content, dataset.dtype)
            for some in filter(len, np.split(ids, np.flatnonzero(ids == self.end_of_text) + 1)):
                yield Tokens(some, where=f"{location}, from byte {first * width:,}", closes=False)


def has_lines(file: File) -> bool:
    """Whether reading can start at any line: in UTF-8 text, or JSON with a record a line."""
    kind = format_of(file.name)[0]
    if kind not in ("text", "jsonl", "json"):
        return False
    head = passing.head_of(storage.read_range(file.location, 0, min(file.size, SMALL_BYTES // 16)))
    return head.encoding.startswith("utf-8") and (kind == "text" or passing.has_a_record_a_line(kind, head))


def line_start(file: File, place: int, latest: int) -> int:
    """The first from `place` on, or `latest`. In text with very long lines, any character's start will do."""
    size, is_text = WINDOW_BYTES, format_of(file.name)[0] == "text"
    while 0 < place < min(latest, file.size):
        window = storage.read_range(file.location, place - 1, min(size, file.size - place + 1))
        if found := LINE_END.search(window) or (is_text and CHARACTER_START.search(window, 1)):
            return place - 1 + found.end()
        place, size = place + len(window), min(2 * size, MAX_BLOCK_BYTES)
    return min(place, latest, file.size)
