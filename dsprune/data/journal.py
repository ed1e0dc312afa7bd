"""The spans of an index that are finished, kept so that a build that was stopped goes on from there."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from dsprune.data.in_place import ENTRIES

JOURNAL, DOCUMENTS = "journal.jsonl", "journal.likeness"


class Journal:
    """The files only grow, and a line is written after what it describes is on disk."""

    def __init__(self, folder: Path) -> None:
        self._lines = (folder / JOURNAL).open("a+b", buffering=0)
        self._documents = (folder / DOCUMENTS).open("a+b")
        self.entries = (folder / ENTRIES).open("ab")
        self.done: dict[str, dict[str, Any]] = {}
        for line in (folder / JOURNAL).read_bytes().splitlines():
            with suppress(orjson.JSONDecodeError):  # a line that a kill cut short
                self.done.update(orjson.loads(line))

    def add(self, key: str, entries: bytes, documents: bytes, facts: dict[str, Any]) -> None:
        facts = facts | {"documents": [self._documents.tell(), len(documents)]}
        self.done[key] = facts | {"entries_at": self.entries.tell(), "digest": hashlib.sha256(entries).hexdigest()[:32]}
        for file, content in (self.entries, entries), (self._documents, documents):
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        self._lines.write(b"\n" + orjson.dumps({key: self.done[key]}))

    def documents(self, key: str) -> bytes:
        start, size = self.done[key]["documents"]
        return os.pread(self._documents.fileno(), size, start)

    def close(self) -> None:
        for file in self.entries, self._documents, self._lines:
            file.close()


def remove_journal(folder: Path) -> None:
    for name in JOURNAL, DOCUMENTS:
        (folder / name).unlink(missing_ok=True)
