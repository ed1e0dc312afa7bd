"""The records in JSONL and JSON files, one at a time."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import orjson

from dsprune.data import lines
from dsprune.data.documents import is_message
from dsprune.data.lines import Blanks, lines_of, too_long
from dsprune.errors import UserError

CHUNK_CHARACTERS = 2**16
LONGEST_LITERAL = 16  # an error this near the end of what has been read may only mean that more is to come
SPACE = re.compile(r"\s*")

Placed = tuple[Any, str]  # a record, and where it is


def read_lines(stream: io.TextIOWrapper, name: str) -> Iterator[Placed]:
    for number, line in enumerate(lines_of(stream, name), 1):
        if not (content := line.lstrip("\ufeff").strip()):  # `cat` leaves each file's mark at a line's start
            continue
        where = f"{name}, line {number}"
        record = parse(content, where) if content[0] != "[" or content[-1] == "]" else []
        if isinstance(record, list) and not (record and all(map(is_message, record))):
            raise UserError(f"{where}: expected an object. A file of one JSON array must be named .json")
        yield record, where


def parse(content: str, where: str) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError as error:
        raise invalid(where, error.msg, error.colno, content[error.pos : error.pos + 20]) from error


def invalid(where: str, cause: str, column: int, found: str) -> UserError:
    shown = f", at {found!r}" if found else ""
    return UserError(f"{where}: the JSON is cut off or not valid ({cause}, column {column}{shown})")


def read_values(stream: io.TextIOWrapper, name: str, field: str | None = None) -> Iterator[Placed]:
    """Objects and arrays of them, spaced in any way. An array of messages is one record, unless `field` is in them."""
    scanner = Scanner(stream, name)
    while first := scanner.peek():
        if first != "[":
            where = scanner.where()
            yield scanner.value(), where
            continue
        where, items = scanner.where(), scanner.items()
        for item in items:
            if is_message(item) and item.keys() & {"content", "value"} and (field or "text") not in item:
                yield scanner.gathered(chain([item], items)), where
            else:
                yield from ((each, f"{name}, record {at}") for at, each in enumerate(chain([item], items), 1))


class Scanner:
    """Holds little more of the file than the value that is being read."""

    def __init__(self, stream: io.TextIOWrapper, name: str) -> None:
        self.stream, self.name, self.blanks = stream, name, Blanks(name)
        self.text, self.place = "", 0
        self.line, self.column, self.characters = 1, 1, 0  # of that place in the file
        self.decoder = json.JSONDecoder()

    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    def advance(self, place: int) -> None:
        last_break = self.text.rfind("\n", self.place, place)
        self.column = place - last_break if last_break >= 0 else self.column + place - self.place
        self.line += self.text.count("\n", self.place, place)
        self.characters += place - self.place
        self.place = place

    def read_more(self) -> bool:
        more = self.stream.read(max(CHUNK_CHARACTERS, len(self.text) - self.place))
        if more:
            self.text, self.place = self.text[self.place :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            end = SPACE.match(self.text, self.place).end()  # type: ignore[union-attr]
            self.blanks.blank(end - self.place)
            self.advance(end)
            if end < len(self.text) or not self.read_more():
                return self.text[self.place : self.place + 1]

    def value(self) -> Any:
        """The standard library finds where it ends. orjson reads it, as strictly as a line of JSONL."""
        self.peek()
        while True:
            try:
                end, failure = self.decoder.raw_decode(self.text, self.place)[1], None
            except json.JSONDecodeError as error:
                end, failure = len(self.text) if error.msg.startswith("Unterminated") else error.pos, error
            except (RecursionError, ValueError) as error:
                raise UserError(f"{self.where()}: the JSON is nested too deeply, or has an endless number") from error
            if end - self.place > lines.MAX_RECORD_CHARACTERS:
                raise too_long(self.where())
            if end < len(self.text) - LONGEST_LITERAL or not self.read_more():
                break
        if failure:
            self.advance(failure.pos)
            raise self.invalid(failure.msg)
        value = parse(self.text[self.place : end], self.where())
        self.blanks.filled(end - self.place)
        self.advance(end)
        return value

    def items(self) -> Iterator[Any]:
        """Those of the array that begins here."""
        self.advance(self.place + 1)
        mark = "]" if self.peek() == "]" else ","
        while mark == ",":
            yield self.value()
            if (mark := self.peek()) not in (",", "]"):
                raise self.invalid("expected a comma or the array's end")
            self.advance(self.place + (mark == ","))
        self.advance(self.place + 1)

    def gathered(self, items: Iterator[Any]) -> list[Any]:
        where, start, found = self.where(), self.characters, []
        for item in items:
            if self.characters - start > lines.MAX_RECORD_CHARACTERS:
                raise too_long(where)
            found.append(item)
        return found

    def invalid(self, cause: str) -> UserError:
        return invalid(self.where(), cause, self.column, self.text[self.place : self.place + 20])
