"""The spans of an index that are finished, kept so that a build that was stopped goes on from there."""

import fcntl
import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from dsprune.data.in_place import ENTRIES
from dsprune.errors import UserError

JOURNAL = "journal.jsonl"


class Journal:
    """Both files only grow, and a line is written after the entries that it describes are on disk."""

    def __init__(self, folder: Path) -> None:
        self._lines = (folder / JOURNAL).open("a+b", buffering=0)
        try:
            fcntl.flock(self._lines, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            self._lines.close()
            raise UserError(f"another command is building an index in {folder}") from error
        self.entries = (folder / ENTRIES).open("ab")
        self.done: dict[str, dict[str, Any]] = {}
        for line in (folder / JOURNAL).read_bytes().splitlines():
            with suppress(orjson.JSONDecodeError):  # a line that a kill cut short
                self.done.update(orjson.loads(line))

    def add(self, key: str, entries: bytes, facts: dict[str, Any]) -> None:
        self.done[key] = facts | {"entries_at": self.entries.tell(), "digest": hashlib.sha256(entries).hexdigest()[:32]}
        self.entries.write(entries)
        self.entries.flush()
        os.fsync(self.entries.fileno())
        self._lines.write(b"\n" + orjson.dumps({key: self.done[key]}))

    def close(self) -> None:
        self.entries.close()
        self._lines.close()
