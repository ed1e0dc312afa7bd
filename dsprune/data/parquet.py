"""Parquet files, of which only the columns that make a document are read, and the records in Arrow's batches."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from posixpath import dirname
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from dsprune.data.attachments import IMAGE_FIELDS, Beside
from dsprune.data.documents import Document, Tokens
from dsprune.data.records import (
    ANSWER_FIELDS,
    CHAT_SIDE_FIELDS,
    PLAIN_FIELDS,
    TOKEN_SIDE_FIELDS,
    from_record,
    main_fields,
    spelling,
)
from dsprune.errors import UserError

ROWS_AT_ONCE = 256
BUFFER_BYTES = 2**22
BATCH_BYTES = 2**28
MAX_ROW_BYTES = 2**26  # of text, in UTF-8
MAX_ROW_VALUES = 2**25


class Table:
    def __init__(self, stream: Any, name: str, field: str | None) -> None:
        self.name, self.field = name, field
        self.file = pq.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
        schema = self.file.schema_arrow
        main = main_fields(schema.names, field, name)
        is_flat = not pa.types.is_nested(schema.field(main[0]).type)
        has_images = any(column in IMAGE_FIELDS for column in schema.names)
        beside: tuple[str, ...] = TOKEN_SIDE_FIELDS
        if not (field and len(main) == 1 and is_flat):
            beside += CHAT_SIDE_FIELDS + IMAGE_FIELDS
        self.all_columns = [column for column in schema.names if column in main or spelling(column) in beside]
        self.columns = self.all_columns  # those that reading in place needs, which takes no conversations
        if not field and main[0] in ("text", "input_ids") and not has_images:
            plain = PLAIN_FIELDS + TOKEN_SIDE_FIELDS
            self.columns = [column for column in schema.names if column in plain]
            if not any(spelling(column) in ANSWER_FIELDS for column in main):
                self.all_columns = self.columns
        self.group_rows = [self.file.metadata.row_group(group).num_rows for group in range(self.file.num_row_groups)]

    def batches(self, group: int) -> Iterator[pa.RecordBatch]:
        done, rows = 0, self.rows_at_once(group, self.all_columns)
        for batch in self.file.iter_batches(rows, row_groups=[group], columns=self.all_columns, use_threads=False):
            texts = [
                column for column in batch.schema if column.name not in IMAGE_FIELDS and not holds_ids(column.type)
            ]
            if batch.nbytes > MAX_ROW_BYTES:
                for row in range(len(batch)):
                    if sum(size_of(batch[column.name].slice(row, 1)) for column in texts) > MAX_ROW_BYTES:
                        raise self.too_large(f"row {sum(self.group_rows[:group]) + done + row + 1}")
            done += len(batch)
            yield batch

    def too_large(self, place: str) -> UserError:
        return UserError(
            f"{self.name}, {place}: a row is limited to {MAX_ROW_BYTES:,} bytes of text and {MAX_ROW_VALUES:,} "
            "numbers. Split it, or give it as a .txt file"
        )

    def rows_at_once(self, group: int, columns: list[str]) -> int:
        """Few if they may be large, which the footer tells before anything is decompressed."""
        described, row_bytes = self.file.metadata.row_group(group), 1.0
        rows = max(1, described.num_rows)
        for chunk in map(described.column, range(described.num_columns)):
            if chunk.path_in_schema not in columns and chunk.path_in_schema.partition(".")[0] not in columns:
                continue
            if chunk.num_values > rows * MAX_ROW_VALUES or chunk.total_uncompressed_size > 2 * rows * BATCH_BYTES:
                raise self.too_large(f"row group {group}")
            largest = 8.0
            if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:  # each row may repeat all of it
                share = (chunk.data_page_offset - chunk.dictionary_page_offset) / max(1, chunk.total_compressed_size)
                largest = max(largest, min(1, share) * chunk.total_uncompressed_size)
            row_bytes += (chunk.total_uncompressed_size + largest * chunk.num_values) / rows
        return max(1, min(ROWS_AT_ONCE, int(BATCH_BYTES / row_bytes)))

    def documents(self) -> Iterator[Document]:
        done = 0
        for group in range(len(self.group_rows)):
            for batch in self.batches(group):
                documents = documents_in(batch, self.field, self.name, done)
                if not done and (first := next(documents, None)):
                    yield first if isinstance(first, Tokens) else replace(first, unused=self.unused(group, batch))
                yield from documents
                done += len(batch)

    def unused(self, group: int, batch: pa.RecordBatch) -> tuple[str, ...]:
        """The fields with text that the first row's document lacks. Only here are the other columns read."""
        row = batch[:1]
        for column in self.file.schema_arrow:
            is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
            if is_text and column.name not in self.all_columns and column.name not in IMAGE_FIELDS:
                values = next(self.file.iter_batches(1, row_groups=[group], columns=[column.name], use_threads=False))
                row = row.append_column(column.name, values[0])
        return getattr(next(documents_in(row, self.field, self.name, 0)), "unused", ())


def size_of(values: pa.Array) -> int:
    return (values.dictionary_decode() if pa.types.is_dictionary(values.type) else values).nbytes


def documents_in(batch: pa.RecordBatch, field: str | None, name: str, rows_before: int) -> Iterator[Document]:
    names, beside = batch.schema.names, Beside(dirname(name))
    for number, values in enumerate(zip(*map(_values, batch.columns), strict=True), rows_before + 1):
        yield from_record(dict(zip(names, values, strict=True)), field, f"{name}, row {number}", beside)


def holds_ids(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) and pa.types.is_integer(getattr(kind, "value_type", pa.null()))


def _values(column: pa.Array) -> Any:
    """Token ids stay in arrays: a Python object for each would take most of the time."""
    if holds_ids(column.type):
        return column.to_numpy(zero_copy_only=False)
    restore = restorer(column.type) if pa.types.is_nested(column.type) else None
    return [value and restore(value) for value in column.to_pylist()] if restore else column.to_pylist()


def restorer(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """What turns a value of this type back into the JSON that it was made from, if that takes anything.

    Arrow gives an object every key that any object in its column has, as null.
    """
    if getattr(kind, "extension_name", None) == "arrow.json":
        return from_json
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):  # which Arrow's JSON reader makes of such strings
        return lambda moment: moment.isoformat().removesuffix("T00:00:00")
    if pa.types.is_struct(kind):
        fields = {field.name: restorer(field.type) or same for field in kind}
        return lambda value: {key: fields[key](item) for key, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        restore = restorer(kind.item_type) or same
        return lambda pairs: {key: None if item is None else restore(item) for key, item in pairs}
    if pa.types.is_nested(kind) and hasattr(kind, "value_type") and (inner := restorer(kind.value_type)):
        return lambda items: [None if item is None else inner(item) for item in items]
    return None


def same(value: Any) -> Any:
    return value


def from_json(text: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:  # the datasets library may leave a string as it is
        return text
