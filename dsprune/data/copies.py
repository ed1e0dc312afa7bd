"""Finding the training documents that are copies of held-out ones, in an index or across folders."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dsprune.data import storage
from dsprune.data.cache import Cache
from dsprune.data.cuts import bounds
from dsprune.data.in_place import CACHE_BYTES, AnyShard
from dsprune.data.likeness import ROW, Likeness, TextTable, table_name
from dsprune.data.rows import TextRows

ROWS_AT_ONCE = 2**20
TOKENS_AT_ONCE = 2**20
MAX_COPIES = 256  # a document with more is boilerplate, and leaves the held-out part instead
COPIES_NOTE = "copies were left out, so that no document is both trained on and held out: {:,}"
ALL_COPIES = "every training document is a copy of a held-out one"


@dataclass
class Documents:
    """Those of one kind in one folder."""

    folder: str
    shards: Sequence[AnyShard]
    table: bytes | None = None  # where the folder has none

    def rows(self, *, held_out: bool) -> Iterator[np.ndarray]:
        """A document counts as held out if any of it is."""
        edges = np.array(bounds(self.shards))
        held = np.cumsum([0, *(np.diff(edges) * [shard.split == "held-out" for shard in self.shards])])
        for content in self._contents():
            rows = np.frombuffer(content, ROW)
            before, after = (np.interp(place, edges, held) for place in (rows["start"], rows["start"] + rows["size"]))
            yield rows[(after > before) == held_out]

    def _contents(self) -> Iterator[bytes]:
        if self.table is not None:
            yield self.table
            return
        file, step = storage.existing(f"{self.folder}/{table_name(self.shards[0].kind)}"), ROWS_AT_ONCE * ROW.itemsize
        if file.size % ROW.itemsize or not file.size:
            raise storage.Unreadable(f"{file.location} is cut off. Restore it, or prepare the data again")
        for start in range(0, file.size, step):
            yield storage.read_range(file.location, start, min(step, file.size - start))


def table_of(shards: Sequence[AnyShard], likeness: Likeness, end_of_text: int) -> bytes:
    """Read from the tokens, for a folder that keeps no table."""
    cache = Cache(CACHE_BYTES)
    if shards[0].kind == "chat":
        samples = (shard.sample(number, cache) for shard in shards for number in range(shard.samples))
        return np.array([(likeness.of(sample), at, 1) for at, sample in enumerate(samples)], ROW).tobytes()
    table = TextTable(likeness, end_of_text)
    for ids in TextRows(shards, TOKENS_AT_ONCE, cache).in_order():
        table.add(ids)
    return table.finish()


def cuts_for(folders: Sequence[Documents]) -> list[list[list[int]]]:
    """For each, what to leave out. One alone is compared with itself, and several with each other."""
    held = [np.concatenate(list(each.rows(held_out=True))) for each in folders]
    copies = []
    for each in folders:
        others = [rows["likeness"] for other, rows in zip(folders, held, strict=True) if other is not each]
        wanted = np.concatenate(others) if others else held[0]["likeness"]
        copies.append(np.concatenate([rows[np.isin(rows["likeness"], wanted)] for rows in each.rows(held_out=False)]))
    found, counts = np.unique(np.concatenate(copies)["likeness"], return_counts=True)
    common, result = found[counts > MAX_COPIES], []
    for own, copied in zip(held, copies, strict=True):
        rows = np.concatenate([own[np.isin(own["likeness"], common)], copied[~np.isin(copied["likeness"], common)]])
        result.append(sorted([start, start + size] for _, start, size in rows.tolist()))
    return result
