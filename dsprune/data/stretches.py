"""Setting aside the held-out part of files that are used in place, as stretches spread evenly over them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dsprune.data import holdout
from dsprune.data.cache import Cache
from dsprune.data.in_place import CACHE_BYTES, InPlaceShard, runs_at_once
from dsprune.data.packed import digest
from dsprune.data.rows import TextRows
from dsprune.errors import UserError

MIN_STRETCHES = 4  # every rank reads a block for each, so large blocks get fewer
MIN_STRETCH_TOKENS = 256
MAX_REACH = 2**14


def split(shards: Sequence[InPlaceShard], title: str) -> list[InPlaceShard]:
    """The same tokens in the same order, in shards that are each for training or held out."""
    total = sum(shard.tokens for shard in shards)
    due = max(2, min(round(holdout.SHARE * total), holdout.MAX_TOKENS))
    if total < 4 * due:
        raise UserError(f"{title}: too little data to keep a part aside")
    most = max(MIN_STRETCHES, runs_at_once(max(shard.block_bytes for shard in shards)))
    count = max(1, min(most, due // MIN_STRETCH_TOKENS))
    text = TextRows(shards, min(MAX_REACH, total // count // 8), Cache(CACHE_BYTES))

    def next_document(place: int) -> int:
        """Where it starts, or `place` itself inside a very long one."""
        ends = np.flatnonzero(text.row(0, place - 1) == shards[0].reading.end_of_text)
        return place + int(ends[0]) if len(ends) else place

    cuts = [total]
    for number in range(count):
        start = next_document((2 * number + 1) * total // (2 * count))
        cuts[-1:] = [start, min(total, next_document(start + due // count)), total]
    pieces, passed = [], 0
    for shard, start in zip(shards, text.starts, strict=False):
        first = 0
        while first < shard.tokens:
            while cuts[passed] <= start + first:
                passed += 1
            stop = min(shard.tokens, cuts[passed] - start)
            changes = {"split": "held-out" if passed % 2 else "train", "digest": digest([shard.digest, first, stop])}
            pieces.append(replace(shard, first=first, tokens=stop - first, **changes))  # type: ignore[arg-type]
            first = stop
    return pieces
