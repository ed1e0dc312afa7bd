"""Giving parts of shards another use than the rest. A place counts through the shards, laid end to end."""

import copy
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TypeVar

from dsprune.data.in_place import AnyShard, InPlaceShard
from dsprune.data.shards import Shard
from dsprune.data.versioned import digest

LEFT_OUT = "left-out"

Cuts = Sequence[Sequence[int]]  # starts and stops, in order
S = TypeVar("S", bound=Shard | InPlaceShard)


def bounds(shards: Sequence[AnyShard]) -> list[int]:
    """Text counts in tokens, and conversations one by one."""
    return [0, *accumulate(shard.tokens if shard.kind == "text" else shard.samples for shard in shards)]


def pieces(shards: Sequence[S], cuts: Cuts) -> Iterator[tuple[S, int, int, bool]]:
    """Each piece's shard, its start and stop there, and whether it is in a cut."""
    starts, passed = bounds(shards), 0
    edges = [*(edge for cut in cuts for edge in cut), starts[-1]]
    for shard, start, end in zip(shards, starts, starts[1:], strict=False):
        place = start
        while place < end:
            while edges[passed] <= place:
                passed += 1
            stop = min(end, edges[passed])
            yield shard, place - start, stop - start, passed % 2 == 1
            place = stop


def text_with(shards: Sequence[S], cuts: Cuts, split: str) -> list[S]:
    """The same tokens in the same order, with those in the cuts in shards of `split`."""
    result = []
    for shard, first, stop, is_cut in pieces(shards, cuts):
        result.append(piece := copy.copy(shard))
        piece.first, piece.tokens, piece.digest = shard.first + first, stop - first, digest([shard.digest, first, stop])
        piece.split = split if is_cut else shard.split
    return result


def without(shards: Sequence[AnyShard], cuts: Cuts) -> list[AnyShard]:
    """The shards are of one kind."""
    if not cuts:
        return list(shards)
    if shards[0].kind == "text":
        return text_with(shards, cuts, LEFT_OUT)
    chats = [copy.copy(shard) for shard in shards if isinstance(shard, Shard)]
    for shard in chats:
        shard.left_out = []
    for shard, first, stop, is_cut in pieces(chats, cuts):
        shard.left_out += range(first, stop) if is_cut else ()
    return list(chats)
