"""Arrow files, in which the datasets library saves a data set."""

import json
from collections.abc import Collection, Iterator
from posixpath import basename
from typing import Any

import pyarrow as pa

from dsprune.data import parquet, storage
from dsprune.data.documents import Document
from dsprune.data.formats import named_errors
from dsprune.data.storage import File
from dsprune.errors import blaming

ROWS_AT_ONCE = 256


def is_arrow(name: str) -> bool:
    return name.lower().endswith(".arrow")


def is_saved_data_set(names: Collection[str]) -> bool:
    return "state.json" in names and "dataset_info.json" in names


def is_left_by_map(name: str, beside: Collection[str]) -> bool:
    return "dataset_info.json" in beside and name.startswith("cache-") and is_arrow(name)


def saved_files(folder: File) -> list[File]:
    """Those that a `save_to_disk` folder lists as its own."""
    with blaming(f"cannot read the data set in {folder.location}"):
        listed = json.loads(storage.read_whole(f"{folder.location}/state.json"))["_data_files"]
        return [storage.existing(f"{folder.location}/{basename(file['filename'])}") for file in listed]


def batches(file: File) -> Iterator[pa.RecordBatch]:
    """On a disk, only the rows that are looked at are read."""
    with storage.opened(file) if storage.is_remote(file.location) else pa.memory_map(file.location) as stream:
        yield from batches_in(stream)


def batches_in(stream: Any) -> Iterator[pa.RecordBatch]:
    for batch in pa.ipc.open_stream(stream):
        for start in range(0, len(batch), ROWS_AT_ONCE):
            yield batch.slice(start, ROWS_AT_ONCE)


def rows_in(batch: pa.RecordBatch, field: str | None, name: str, rows_before: int) -> Iterator[Document]:
    batch.validate(full=True)  # Arrow trusts the offsets in a file, and a damaged one would crash it
    return parquet.documents_in(batch, field, name, rows_before)


def documents(file: File, field: str | None) -> Iterator[Document]:
    done = 0
    with named_errors(file.location):
        for batch in batches(file):
            yield from rows_in(batch, field, file.location, done)
            done += len(batch)
