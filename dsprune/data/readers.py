"""Reading the documents in raw files, a few at a time."""

import io
from collections.abc import Generator, Iterator
from dataclasses import replace
from posixpath import dirname
from typing import Any

import numpy as np

from dsprune.data import formats, json_records, megatron, parquet, spreadsheets, storage, tars
from dsprune.data.attachments import Beside
from dsprune.data.documents import Document, Text, Tokens, is_empty
from dsprune.data.formats import decompressed, format_of, named_errors
from dsprune.data.lines import Blanks, decoded
from dsprune.data.records import (
    CONVERSATION_FIELDS,
    TOKEN_SIDE_FIELDS,
    captioned,
    from_record,
    is_message_list,
    main_fields,
)
from dsprune.data.storage import File
from dsprune.errors import UserError

PASSAGE_CHARACTERS = 4096
PASSAGE_TOKENS = 1024
USUAL_CHARACTERS = 256  # that a conversation or a list of ids is taken to have

Source = File | bytes


def read(source: Source, name: str, field: str | None, beside: Beside | None = None) -> Generator[Document]:
    """The documents in a file, or in a tar member's bytes."""
    blanks = Blanks(name)
    with named_errors(name):
        for document in read_any(source, name, field, beside or Beside(dirname(name))):
            if is_empty(document):
                blanks.blank()
            else:
                blanks.filled(len(document.text) if isinstance(document, Text) else USUAL_CHARACTERS)
            yield document


def read_any(source: Source, name: str, field: str | None, beside: Beside) -> Iterator[Document]:
    kind, compression = format_of(name)
    if kind == "megatron" and isinstance(source, File):
        yield from megatron.Dataset(source).documents()
    elif kind == "parquet":
        ranges = storage.Ranges(source.location, source.size) if isinstance(source, File) else io.BytesIO(source)
        yield from parquet.Table(ranges, name, field).documents()
    elif kind == "npy":
        yield from read_arrays({"tokens": load_array(source, name)}, None, name)
    else:
        content = storage.opened(source) if isinstance(source, File) else io.BytesIO(source)
        with content, decompressed(content, compression) as stream:
            if kind == "tar":
                for sample in tars.samples(stream, name, "" if compression else storage.absolute(name)):
                    yield from read_sample(sample, field, beside.folder)
            elif kind == "text":
                yield from read_text(decoded(stream), name)
            else:
                for record, where in read_records(decoded(stream), name, kind, field):
                    yield from_record(record, field, where, beside)


def read_records(stream: io.TextIOWrapper, name: str, kind: str | None, field: str | None) -> Iterator[tuple[Any, str]]:
    if kind in ("csv", "tsv"):
        return spreadsheets.read_rows(stream, name, field, "," if kind == "csv" else "\t")
    return json_records.read_values(stream, name, field) if kind == "json" else json_records.read_lines(stream, name)


def read_text(stream: io.TextIOWrapper, name: str) -> Iterator[Text]:
    """One document, in passages that end where a paragraph, a line or a word does."""
    pending, opens, blanks = "", True, Blanks(name)
    while True:
        pending += (more := stream.read(2 * PASSAGE_CHARACTERS - len(pending)))
        blanks.count(more)
        if "\0" in pending:
            raise UserError(f"{name}: not UTF-8 text (it has zero bytes). Save it as UTF-8")
        if len(pending) < 2 * PASSAGE_CHARACTERS:
            yield Text(pending, opens, where=name)
            return
        # Tokenizers attach a space to the word after it, and a line end to what is before it.
        places = (
            pending.rfind(mark, PASSAGE_CHARACTERS // 2, PASSAGE_CHARACTERS) + kept
            for mark, kept in (("\n\n", 2), ("\n", 1), (" ", 0))
        )
        cut = next((place for place in places if place >= PASSAGE_CHARACTERS // 2), PASSAGE_CHARACTERS)
        yield Text(pending[:cut], opens, closes=False, where=name)
        pending, opens = pending[cut:], False


def load_array(source: Source, name: str) -> np.ndarray:
    if isinstance(source, File) and storage.is_remote(name):
        if source.size > formats.MAX_WHOLE_BYTES:
            raise UserError(
                f"{name}: a .npy file in a store is limited to {formats.MAX_WHOLE_BYTES:,} bytes. Download it"
            )
        source = storage.read_whole(name)
    try:
        if isinstance(source, File):
            return np.asarray(np.lib.format.open_memmap(name, "r"))
        return np.lib.format.read_array(io.BytesIO(source), allow_pickle=False)
    except ValueError as error:
        raise UserError(f"{name}: cut off, or not a .npy array of numbers. Pickles are never loaded") from error


def read_arrays(arrays: dict[str, np.ndarray], field: str | None, name: str) -> Iterator[Document]:
    """Token ids and their masks: one document, or one a row. Long text comes in passages."""
    main = main_fields(arrays, field, name)[0]
    if arrays[main].ndim not in (1, 2):
        raise UserError(f"{name}: token ids must have one or two dimensions, not {arrays[main].ndim}")
    tables = {key: np.atleast_2d(array) for key, array in arrays.items() if key == main or key in TOKEN_SIDE_FIELDS}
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


def read_sample(found: tars.Sample, field: str | None, folder: str = "") -> Iterator[Document]:
    """What `field` names, else a sample's text, else its tokens, else its records: JSON beside them is metadata."""
    sample, name, beside = found.members, found.name, Beside(folder, found.images)
    arrays = {
        extension[:-4] or "tokens": load_array(data, f"{name}.{extension}")
        for extension, data in sample.items()
        if format_of(f"{name}.{extension}")[0] == "npy"
    }
    texts = [extension for extension in sample if format_of(f"{name}.{extension}")[0] == "text"]
    records = [extension for extension in sample if format_of(f"{name}.{extension}")[0] not in ("npy", "text")]
    if found.pickles and not (arrays or texts or (field and records)):
        raise UserError(f"{name}.{found.pickles[0]}: pickles are never loaded. Store token ids as .npy")
    if found.images and not field and (texts or not records):
        yield from read_pictured(found, texts, records, beside)
        return
    if field in arrays or (arrays and not texts and not (records and (field or found.images))):
        yield from read_arrays(arrays, field, name)
        return
    named = [extension for extension in texts if field in (extension, extension.partition(".")[0])]
    for extension in named or (records if field and records else texts or records):
        yield from read(sample[extension], f"{name}.{extension}", field, beside)


def read_pictured(found: tars.Sample, texts: list[str], records: list[str], beside: Beside) -> Iterator[Document]:
    """The conversations in a sample's JSON, else its texts as captions."""
    documents = []
    for extension in (each for each in records if format_of(f"{found.name}.{each}") == ("json", None)):
        name = f"{found.name}.{extension}"
        with named_errors(name):
            entries = json_records.read_values(decoded(decompressed(io.BytesIO(found.members[extension]), None)), name)
            documents += [
                from_record(record, None, where, beside)
                for record, where in entries
                if is_message_list(record) or (isinstance(record, dict) and any(map(record.get, CONVERSATION_FIELDS)))
            ]
    for extension in () if documents else texts:
        name = f"{found.name}.{extension}"
        caption = "".join(part.text for part in read(found.members[extension], name, None) if isinstance(part, Text))
        documents.append(captioned(caption, {}, name, beside))
    yield from documents or [Text("")]
