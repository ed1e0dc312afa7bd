"""The records in CSV and TSV files, whose first row names the columns."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

from dsprune.data import lines
from dsprune.data.lines import lines_of, too_long
from dsprune.data.records import is_message_list, main_fields, spelling
from dsprune.data.tool_calls import structured
from dsprune.errors import UserError

SEPARATORS = ",;\t|"
UNAMBIGUOUS = "Save the table as JSONL, or with every cell in quotes and the quotes inside doubled"
EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')


def read_rows(stream: io.TextIOWrapper, name: str, field: str | None, usual: str) -> Iterator[tuple[Any, str]]:
    """Records and their places. `usual` is the separator that the file's name suggests."""
    rows = iter(Rows(stream, name, usual))
    if (first := next(rows, None)) is None:
        return
    header, where = [cell.strip() for cell in first[0]], first[1]
    names = list(filter(None, header))
    main = main_fields(names, field, f"{where}, which must name the columns, with no title above them")
    if twice := [key for key, count in Counter(map(spelling, names)).items() if count > 1]:
        raise UserError(f"{where}: two columns are named {twice[0]!r}")
    needed = header.index(names[-1]) + 1
    for cells, where in rows:
        if not any(map(str.strip, cells)):
            yield "", where
        elif len(cells) < needed or any(map(str.strip, cells[needed:])):
            raise UserError(
                f"{where}: this row has {len(cells)} cells, and the first names {needed} columns. The file is cut "
                "off, or a cell with a separator or a line break in it is not in quotes"
            )
        else:
            record: dict[str, Any] = {key: cell or None for key, cell in zip(header, cells, strict=False) if key}
            if field and is_message_list(messages := structured(record[main[0]])):
                record[main[0]] = messages
            yield record, where


class Rows:
    """Each row's cells and its place, from the first row that has any."""

    def __init__(self, stream: io.TextIOWrapper, name: str, usual: str) -> None:
        self.name, self.lines = name, enumerate(lines_of(stream, name), 1)
        self.start, self.size = 0, 0  # of the row that is being read
        self.tabs: list[int] = []  # in each of its lines that is not blank
        number, first = self.filled_line()
        if hint := EXCEL_HINT.fullmatch(first):
            self.separator, (number, first) = hint[1], self.filled_line()
        else:
            self.separator = max(usual + SEPARATORS, key=re.sub(r'"[^"]*"', "", first).count)
        self.may_be_unquoted = self.separator == "\t" and '"' not in first
        spaced = f"{self.separator} " in first
        self.reader = csv.reader(
            self.fed((number, first)), delimiter=self.separator, skipinitialspace=spaced, strict=True
        )

    def filled_line(self) -> tuple[int, str]:
        return next(((number, line) for number, line in self.lines if line.strip(f"{SEPARATORS} \n")), (0, ""))

    def fed(self, first: tuple[int, str]) -> Iterator[str]:
        for number, line in chain([first], self.lines):
            if not self.size:
                self.start = number
            self.size += len(line)
            if line.strip():
                self.tabs.append(line.count("\t"))
            if self.size > lines.MAX_RECORD_CHARACTERS + 1:
                raise too_long(f"{self.where} (is a quote never closed?)")
            yield line

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.start}"

    def __iter__(self) -> Iterator[tuple[list[str], str]]:
        while (cells := self.next_cells()) is not None:
            if self.may_be_unquoted and len(self.tabs) > 1 and set(self.tabs) == {len(cells) - 1}:
                raise UserError(
                    f"{self.where}: these {len(self.tabs)} lines may be one row with a cell in quotes, or a row each "
                    f"with quotes in their text. {UNAMBIGUOUS}"
                )
            if len(cells) > 1 or "".join(cells).strip():
                yield cells, self.where

    def next_cells(self) -> list[str] | None:
        self.size, self.tabs = 0, []
        limit = csv.field_size_limit(2 * lines.MAX_RECORD_CHARACTERS)  # which is the whole process's
        try:
            return next(self.reader, None)
        except csv.Error as error:
            raise UserError(
                f"{self.where}: a quote is not closed, or a quote inside a cell is not doubled ({error}). {UNAMBIGUOUS}"
            ) from error
        finally:
            csv.field_size_limit(limit)
