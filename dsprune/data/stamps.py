"""Knowing files again by their contents, at a cost that does not grow with their size."""

import hashlib
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from dsprune.data import storage
from dsprune.data.background import each
from dsprune.data.shuffle import keyed
from dsprune.data.storage import File

WHOLE_BYTES, WHOLE_REMOTE_BYTES = 2**30, 2**20  # of all the files together
FILES_SAMPLED, REMOTE_FILES_SAMPLED = 4096, 16
BLOCKS, BLOCK_BYTES = 8, 2**13
READ_BYTES = 2**24


class Stamp(NamedTuple):
    location: str
    size: int
    written: str
    digest: str  # or nothing, for a file that is known by its name
    is_validation: bool

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    @property
    def content(self) -> tuple[Any, ...]:
        return self.size, self.digest or self.name, self.is_validation


class Stamper(NamedTuple):
    """Small files are read whole, and large ones in a few blocks. Of a great many, only some are read."""

    whole_bytes: int
    one_in: int

    @classmethod
    def suited_to(cls, files: Sequence[File]) -> "Stamper":
        is_remote = any(storage.is_remote(file.location) for file in files)
        left, most = (WHOLE_REMOTE_BYTES, REMOTE_FILES_SAMPLED) if is_remote else (WHOLE_BYTES, FILES_SAMPLED)
        whole_bytes = left
        for size in sorted(file.size for file in files):
            if (left := left - size) < 0:
                return cls(size - 1, math.ceil(len(files) / most))
        return cls(whole_bytes, 1)

    def stamps(self, files: Sequence[File], validation: Sequence[File], before: Sequence[Stamp] = ()) -> list[Stamp]:
        """A store says when a file is written again, so what `before` knows of its files is believed."""
        known = {stamp[:3]: stamp.digest for stamp in before if stamp.written and storage.is_remote(stamp.location)}
        every = [*files, *validation]

        def stamp(number: int) -> Stamp:
            file = every[number]
            facts = storage.absolute(file.location), file.size, file.stamp
            return Stamp(*facts, known.get(facts) or self.digest(file), number >= len(files))

        return each(stamp, range(len(every)), remote=any(storage.is_remote(file.location) for file in every))

    def digest(self, file: File) -> str:
        if file.size <= self.whole_bytes:
            starts, size = list(range(0, file.size, READ_BYTES)), READ_BYTES
        elif keyed(os.fsencode(file.name).hex()) % self.one_in == 0:
            starts, size = [max(0, file.size - BLOCK_BYTES) * at // (BLOCKS - 1) for at in range(BLOCKS)], BLOCK_BYTES
        else:
            return ""
        digest = hashlib.sha256()
        for start in starts:
            digest.update(storage.read_range(file.location, start, min(size, file.size - start)))
        return digest.hexdigest()[:32]


def glimpse(file: File) -> str:
    """Enough to tell shards of one name and size apart. Files in a store are not worth the requests."""
    return "" if storage.is_remote(file.location) else Stamper(0, 1).digest(file)
