"""Arrow files, in which the datasets library saves a data set."""

from collections.abc import Collection, Iterator
from types import ModuleType

import pyarrow as pa

from dsprune.data import parquet, storage
from dsprune.data.documents import Document
from dsprune.data.formats import named_errors
from dsprune.data.storage import File
from dsprune.errors import UserError, blaming

ROWS_AT_ONCE = 256


def library(purpose: str) -> ModuleType:
    try:
        import datasets
    except ImportError as error:
        raise UserError(
            f"{purpose} needs the datasets library. Install it with `tools/setup.sh datasets` or `pip install datasets`"
        ) from error
    return datasets


def is_arrow(name: str) -> bool:
    return name.lower().endswith(".arrow")


def is_saved_data_set(names: Collection[str]) -> bool:
    return "state.json" in names and "dataset_info.json" in names


def saved_files(folder: File, entries: list[File]) -> list[File]:
    """Those of a `save_to_disk` folder, without the ones that `map` has left there since."""
    if storage.is_remote(folder.location):  # the library would download all of it
        return [entry for entry in entries if is_arrow(entry.name) and not entry.name.startswith("cache-")]
    datasets = library(f"Reading {folder.location}")
    with blaming(f"cannot read the data set in {folder.location}"):
        saved = datasets.Dataset.load_from_disk(folder.location, keep_in_memory=False)
    names = dict.fromkeys(file["filename"].rpartition("/")[2] for file in saved.cache_files)
    return [storage.existing(f"{folder.location}/{name}") for name in names]


def batches(file: File) -> Iterator[pa.RecordBatch]:
    """On a disk, only the rows that are looked at are read."""
    with storage.opened(file) if storage.is_remote(file.location) else pa.memory_map(file.location) as stream:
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
