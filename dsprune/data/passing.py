"""One pass over a file in which reading cannot start in the middle, with each record's place in the stored bytes."""

import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from posixpath import dirname
from typing import Any

from dsprune.console import Meter
from dsprune.data import arrow, readers, storage, tars
from dsprune.data.attachments import Beside
from dsprune.data.documents import Document
from dsprune.data.formats import decompressed, format_of
from dsprune.data.lines import decoded, lines_of
from dsprune.data.records import from_record
from dsprune.data.storage import File

HEAD_BYTES = 2**16
STEPS, LEAST_STEP_BYTES = 2**12, 2**8  # a file is read in steps so small that they tell places apart

Unread = Callable[[], Iterable[Document]]  # a record, which costs little unless this is called


class Followed(io.RawIOBase):
    """Knows how far a file has been read. Short reads keep a decompressor from running far ahead."""

    def __init__(self, content: io.BufferedReader, step: int, meter: Meter) -> None:
        self.content, self.step, self.meter, self.place = content, step, meter, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self.content.readinto(memoryview(buffer)[: self.step])
        self.place += count
        self.meter.advance(count)
        return count


def placed_records(file: File, field: str | None) -> Iterator[tuple[int, Unread]]:
    compression = format_of(file.name)[1]
    step = max(file.size // STEPS, LEAST_STEP_BYTES)
    with storage.opened(file) as content, Meter(f"sampling {file.name}", file.size, "bytes") as meter:
        followed = Followed(content, step, meter)
        with io.BufferedReader(decompressed(followed, compression).detach(), min(8 * step, HEAD_BYTES)) as stream:
            for record in records_in(stream, file.location, field):
                yield followed.place, record


def records_in(stream: "io.BufferedReader[Any]", name: str, field: str | None) -> Iterator[Unread]:
    (kind, compression), beside = format_of(name), Beside(dirname(name))

    def documents(records: Iterable[tuple[Any, str]]) -> Iterator[Document]:
        return (from_record(record, field, where, beside) for record, where in records)

    def in_line(line: str, number: int) -> Iterator[Document]:
        text = io.TextIOWrapper(io.BytesIO(line.encode()), "utf-8")
        return documents(readers.read_records(text, f"{name}, from line {number:,}", kind, field))

    if arrow.is_arrow(name):
        done = 0
        for batch in arrow.batches_in(stream):
            yield partial(arrow.rows_in, batch, field, name, done)
            done += len(batch)
    elif kind == "tar":
        samples = tars.samples(stream, name, "" if compression else storage.absolute(name))
        yield from (partial(readers.read_sample, sample, field, beside.folder) for sample in samples)
    elif kind == "text":
        yield from (partial(list, [passage]) for passage in readers.read_text(decoded(stream), name))
    elif has_a_record_a_line(kind, head_of(stream.peek(HEAD_BYTES))):
        yield from (partial(in_line, line, at) for at, line in enumerate(lines_of(decoded(stream), name), 1))
    else:
        yield from (partial(documents, [it]) for it in readers.read_records(decoded(stream), name, kind, field))


def head_of(content: bytes) -> io.TextIOWrapper:
    """The start of a file, which may end inside a character."""
    head = decoded(io.BufferedReader(io.BytesIO(content)))  # type: ignore[type-var]
    head.reconfigure(errors="ignore")
    return head


def has_a_record_a_line(kind: str | None, head: io.TextIOWrapper) -> bool:
    first, _, others = head.read().lstrip().partition("\n")
    return first.startswith("{") and (
        kind == "jsonl" or (kind == "json" and bool(others) and first.rstrip()[-1] == "}")
    )
