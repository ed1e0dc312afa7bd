"""Parquet files, of which only the columns that make a document are read."""

from collections.abc import Iterator
from posixpath import dirname
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dsprune.data.attachments import IMAGE_FIELDS, Beside
from dsprune.data.documents import SIDE_FIELDS, Document, from_record, main_fields

ROWS_AT_ONCE = 256
BUFFER_BYTES = 2**22


class Table:
    def __init__(self, stream: Any, name: str, field: str | None) -> None:
        self.name, self.field = name, field
        self.file = pq.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
        names = self.file.schema_arrow.names
        wanted = {*main_fields(names, field, name), *SIDE_FIELDS}
        if not field or pa.types.is_nested(self.file.schema_arrow.field(field).type):  # else it is text alone
            wanted.update(IMAGE_FIELDS)
        self.columns = [column for column in names if column in wanted]
        self.group_rows = [self.file.metadata.row_group(group).num_rows for group in range(self.file.num_row_groups)]

    def batches(self, group: int) -> Iterator[pa.RecordBatch]:
        return self.file.iter_batches(ROWS_AT_ONCE, row_groups=[group], columns=self.columns, use_threads=False)

    def documents(self) -> Iterator[Document]:
        done = 0
        for group in range(len(self.group_rows)):
            for batch in self.batches(group):
                yield from documents_in(batch, self.field, self.name, done)
                done += len(batch)


def documents_in(batch: pa.RecordBatch, field: str | None, name: str, rows_before: int) -> Iterator[Document]:
    names, beside = batch.schema.names, Beside(dirname(name))
    for number, values in enumerate(zip(*map(_values, batch.columns), strict=True), rows_before + 1):
        yield from_record(dict(zip(names, values, strict=True)), field, f"{name}, row {number}", beside)


def _values(column: pa.Array) -> Any:
    """Token ids stay in arrays: a Python object for each would take most of the time."""
    holds_ids = pa.types.is_nested(column.type) and pa.types.is_integer(getattr(column.type, "value_type", pa.null()))
    return column.to_numpy(zero_copy_only=False) if holds_ids else column.to_pylist()
