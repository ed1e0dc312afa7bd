"""Reading text within limits, since a small compressed file can hold any amount of it."""

import io
from collections.abc import Iterator

from dsprune.errors import UserError

MAX_RECORD_CHARACTERS = 2**24
FREE_BLANKS = 2**20  # characters
BLANKS_PER_CHARACTER = 16
EMPTY_RECORD = 4  # counts as so many blank characters


class Blanks:
    """Stops the reading of a file that goes on and on with nothing in it."""

    def __init__(self, name: str) -> None:
        self.name, self.allowance = name, FREE_BLANKS

    def blank(self, characters: int = EMPTY_RECORD) -> None:
        self.allowance -= characters
        if self.allowance < 0:
            raise UserError(
                f"{self.name}: the file is nearly all blank lines, spaces or empty records. These are limited to "
                f"{FREE_BLANKS:,} characters, and {BLANKS_PER_CHARACTER} more for each character of text before them"
            )

    def filled(self, characters: int) -> None:
        self.allowance += BLANKS_PER_CHARACTER * characters

    def count(self, text: str) -> None:
        filled = len(text.strip())
        self.filled(filled)
        self.blank(len(text) - filled)


def decoded(stream: io.BufferedReader) -> io.TextIOWrapper:
    return io.TextIOWrapper(stream, "utf-16" if stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def too_long(where: str) -> UserError:
    return UserError(
        f"{where}: a record is limited to {MAX_RECORD_CHARACTERS:,} characters. Split it, or give it as a .txt file"
    )


def lines_of(stream: io.TextIOWrapper, name: str) -> Iterator[str]:
    blanks = Blanks(name)
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if line.isspace():
            blanks.blank(len(line))
        elif len(line) - line.endswith("\n") > MAX_RECORD_CHARACTERS:
            raise too_long(f"{name}, line {number}")
        else:
            blanks.count(line)
        yield line
