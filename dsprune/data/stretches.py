"""Setting aside the held-out part of files that are used in place, as stretches spread evenly over them."""

from collections.abc import Sequence

import numpy as np

from dsprune.data import holdout
from dsprune.data.cache import Cache
from dsprune.data.cuts import text_with
from dsprune.data.in_place import CACHE_BYTES, InPlaceShard, runs_at_once
from dsprune.data.rows import TextRows
from dsprune.errors import UserError

MIN_STRETCHES = 4  # every rank reads a block for each, so large blocks get fewer
MIN_STRETCH_TOKENS = 256
MAX_REACH = 2**14


def split(shards: Sequence[InPlaceShard], title: str) -> list[InPlaceShard]:
    """The same tokens in the same order, in shards that are each for training or held out."""
    total = sum(shard.tokens for shard in shards)
    due = holdout.share_of(total)
    if total < 4 * due:
        raise UserError(f"{title}: too little data to keep a part aside")
    most = max(MIN_STRETCHES, runs_at_once(max(shard.block_bytes for shard in shards)))
    count = max(1, min(most, due // MIN_STRETCH_TOKENS))
    text = TextRows(shards, min(MAX_REACH, total // count // 8), Cache(CACHE_BYTES))

    def next_document(place: int) -> int:
        """Where it starts, or `place` itself inside a very long one."""
        ends = np.flatnonzero(text.row(0, place - 1) == shards[0].reading.end_of_text)
        return place + int(ends[0]) if len(ends) else place

    cuts = []
    for number in range(count):
        start = next_document((2 * number + 1) * total // (2 * count))
        cuts.append((start, min(total, next_document(start + due // count))))
    return text_with(shards, cuts, "held-out")
