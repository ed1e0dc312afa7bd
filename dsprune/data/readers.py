"""Reading the documents in raw files, a few at a time."""

import io
import itertools
import tarfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from dsprune.data.documents import (
    SIDE_FIELDS,
    Document,
    Text,
    Tokens,
    estimated_tokens,
    from_record,
    main_fields,
)
from dsprune.data.sources import format_of
from dsprune.errors import UserError

PASSAGE_CHARACTERS = 4096
PASSAGE_TOKENS = 1024
MAX_LINE_CHARACTERS = 2**24
MAX_WHOLE_BYTES = 2**30  # of what is read in one piece: a JSON array, or a member of a tar
USUAL_COMPRESSION = 3

Source = Path | bytes


def read_files(files: Sequence[Path], field: str | None, notes: list[str], limit: int | None) -> Iterator[Document]:
    """Every document, or about `limit` tokens of them, from the start of each file in proportion to its size."""
    sizes = [path.stat().st_size * (USUAL_COMPRESSION if format_of(path.name)[1] else 1) for path in files]
    per_byte = float("inf") if limit is None else limit / sum(sizes)
    allowance, whole, empty = 0.0, True, 0
    for path, size in zip(files, sizes, strict=True):
        allowance += per_byte * size
        if allowance <= 0:
            whole = False
            continue
        found = False
        with closing(read(path, str(path), field)) as documents:
            for document in documents:
                if is_empty(document):
                    empty += 1
                    continue
                found = True
                if allowance <= 0:
                    whole = False
                    break
                allowance -= estimated_tokens(document)
                yield document
        if not found:
            raise UserError(f"{path}: the file holds no text")
    if empty:
        notes.append(f"empty documents were left out: {empty:,}")
    if not whole:
        notes.append(f"only about {limit:,} tokens of the data were read, from the start of each file")


def is_empty(document: Document) -> bool:
    if isinstance(document, Text):
        return document.opens and document.closes and not document.text.strip()
    return isinstance(document, Tokens) and len(document.ids) == 0


def read(source: Source, name: str, field: str | None) -> Generator[Document]:
    """The documents in a file, or in a tar member's bytes."""
    kind, compression = format_of(name)
    with named_errors(name):
        if kind == "parquet":
            yield from read_parquet(source, name, field)
        elif kind == "npy":
            yield from read_arrays({"tokens": load_array(source, name)}, None, name)
        else:
            # Arrow's decompressors report a cut-off stream, where zstandard's reader ends quietly.
            raw = pa.input_stream(source if isinstance(source, Path) else pa.py_buffer(source), compression)
            with io.BufferedReader(raw, 2**16) as stream:
                if kind == "tar":
                    yield from read_tar(stream, name, field)
                elif kind == "text":
                    yield from read_text(decoded(stream), name)
                else:
                    yield from read_json(decoded(stream), name, field, may_span_lines=kind == "json")


@contextmanager
def named_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise UserError(f"{name}: not UTF-8 text, or cut off inside a character. Save it as UTF-8") from error
    except (OSError, EOFError, tarfile.TarError, pa.ArrowException) as error:
        raise UserError(f"{name}: the file is cut off, damaged or not what its name says ({error})") from error


def decoded(stream: io.BufferedReader) -> io.TextIOWrapper:
    return io.TextIOWrapper(stream, "utf-16" if stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def read_text(stream: io.TextIOWrapper, name: str) -> Iterator[Text]:
    """One document, in passages that end where a paragraph, a line or a word does."""
    pending, opens = "", True
    while True:
        pending += stream.read(2 * PASSAGE_CHARACTERS - len(pending))
        if "\0" in pending:
            raise UserError(f"{name}: not UTF-8 text (it has zero bytes). Save it as UTF-8")
        if len(pending) < 2 * PASSAGE_CHARACTERS:
            yield Text(pending, opens)
            return
        # Tokenizers attach a space to the word after it, and a line end to what is before it.
        places = (
            pending.rfind(mark, PASSAGE_CHARACTERS // 2, PASSAGE_CHARACTERS) + kept
            for mark, kept in (("\n\n", 2), ("\n", 1), (" ", 0))
        )
        cut = next((place for place in places if place >= PASSAGE_CHARACTERS // 2), PASSAGE_CHARACTERS)
        yield Text(pending[:cut], opens, closes=False)
        pending, opens = pending[cut:], False


def read_json(stream: io.TextIOWrapper, name: str, field: str | None, may_span_lines: bool) -> Iterator[Document]:
    """One object a line. A .json file may also be one array or one object."""
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS), ""), 1):
        content = line.lstrip("\ufeff").strip()
        if not content:
            continue
        if may_span_lines and (content.startswith("[") or not content.endswith("}")):
            rest = stream.read(MAX_WHOLE_BYTES)
            if stream.read(1):
                raise UserError(f"{name}: a JSON array is limited to {MAX_WHOLE_BYTES:,} characters. Use JSONL")
            whole = parse(line + rest, name, number)
            for place, record in enumerate(whole if isinstance(whole, list) else [whole], 1):
                yield from_record(record, field, f"{name}, record {place}")
            return
        may_span_lines = False
        if content.startswith("["):
            raise UserError(f"{name}, line {number}: expected an object. A file of one JSON array must be named .json")
        if len(line) == MAX_LINE_CHARACTERS:
            raise UserError(f"{name}, line {number}: a line is limited to {MAX_LINE_CHARACTERS:,} characters")
        yield from_record(parse(content, name, number), field, f"{name}, line {number}")


def parse(content: str, name: str, first_line: int) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError as error:
        where = f"{name}, line {first_line + error.lineno - 1}"
        raise UserError(f"{where}: the JSON is cut off or not valid ({error.msg}, column {error.colno})") from error


def read_parquet(source: Source, name: str, field: str | None) -> Iterator[Document]:
    opened = source if isinstance(source, Path) else pa.BufferReader(source)
    with pq.ParquetFile(opened, buffer_size=2**20, pre_buffer=False) as table:
        names = table.schema_arrow.names
        wanted = {*main_fields(names, field, name), *SIDE_FIELDS}
        batches = table.iter_batches(256, columns=[column for column in names if column in wanted], use_threads=False)
        for number, record in enumerate((record for batch in batches for record in batch.to_pylist()), 1):
            yield from_record(record, field, f"{name}, row {number}")


def load_array(source: Source, name: str) -> np.ndarray:
    try:
        if isinstance(source, Path):
            return np.asarray(np.lib.format.open_memmap(source, "r"))
        return np.lib.format.read_array(io.BytesIO(source), allow_pickle=False)
    except ValueError as error:
        raise UserError(f"{name}: cut off, or not a .npy array of numbers. Pickles are never loaded") from error


def read_arrays(arrays: dict[str, np.ndarray], field: str | None, name: str) -> Iterator[Document]:
    """Token ids and their masks: one document, or one a row. Long text comes in passages."""
    main = main_fields(arrays, field, name)[0]
    if arrays[main].ndim not in (1, 2):
        raise UserError(f"{name}: token ids must have one or two dimensions, not {arrays[main].ndim}")
    tables = {key: np.atleast_2d(array) for key, array in arrays.items() if key == main or key in SIDE_FIELDS}
    if any(len(table) != len(tables[main]) for table in tables.values()):
        raise UserError(f"{name}: the arrays {list(tables)} have different numbers of rows")
    for row in range(len(tables[main])):
        document = from_record({key: table[row] for key, table in tables.items()}, main, name)
        if isinstance(document, Tokens) and document.mask is None and len(document.ids) > 64 * PASSAGE_TOKENS:
            for start in range(0, len(document.ids), PASSAGE_TOKENS):
                stop = start + PASSAGE_TOKENS
                yield replace(document, ids=document.ids[start:stop], closes=stop >= len(document.ids))
        else:
            yield document


class StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error


def read_tar(stream: io.BufferedReader, name: str, field: str | None) -> Iterator[Document]:
    """WebDataset: neighbouring members whose names agree up to the first dot are one sample."""

    def members(archive: tarfile.TarFile) -> Iterator[tuple[str, str, bytes]]:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            path = PurePosixPath(member.name)
            if not member.isfile() or path.name.startswith(".") or format_of(path.name)[0] in (None, "tar"):
                continue
            if member.size > MAX_WHOLE_BYTES:
                raise UserError(f"{name}/{path}: a member is limited to {MAX_WHOLE_BYTES:,} bytes. Unpack the tar")
            key, _, extension = path.name.partition(".")
            yield str(path.parent / key), extension, archive.extractfile(member).read()  # type: ignore[union-attr]

    with tarfile.open(fileobj=stream, mode="r|", tarinfo=StrictHeader) as archive:
        for key, sample in itertools.groupby(members(archive), lambda member: member[0]):
            yield from read_sample({extension: data for _, extension, data in sample}, f"{name}/{key}", field)
    while stream.read(2**16):  # a compressed stream is checked at its end
        pass


def read_sample(sample: dict[str, bytes], name: str, field: str | None) -> Iterator[Document]:
    """What `field` names, else a sample's text, else its tokens, else its records: JSON beside them is metadata."""
    arrays = {
        extension[:-4] or "tokens": load_array(data, f"{name}.{extension}")
        for extension, data in sample.items()
        if format_of(f"{name}.{extension}")[0] == "npy"
    }
    texts = [extension for extension in sample if format_of(f"{name}.{extension}")[0] == "text"]
    records = [extension for extension in sample if format_of(f"{name}.{extension}")[0] not in ("npy", "text")]
    if field in arrays or (arrays and not texts and not (field and records)):
        yield from read_arrays(arrays, field, name)
        return
    named = [extension for extension in texts if field in (extension, extension.partition(".")[0])]
    for extension in named or (records if field and records else texts or records):
        yield from read(sample[extension], f"{name}.{extension}", field)
