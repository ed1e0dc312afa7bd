"""Several sequences of rows made into one, each with its share, as a pure function of the row's number."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import accumulate

import torch

from dsprune.data.stream import Batch, Stream

Reader = Callable[[Sequence[int]], Batch]


def gathered(readers: Sequence[Reader], rows: Sequence[tuple[int, int]]) -> Batch:
    """The rows, each given as its reader and its number there, with one call of each reader."""
    dealt: dict[int, list[int]] = {}
    for at, (reader, _) in enumerate(rows):
        dealt.setdefault(reader, []).append(at)
    batches = [readers[reader]([rows[at][1] for at in places]) for reader, places in dealt.items()]
    return Batch.joined(batches)[torch.tensor([at for places in dealt.values() for at in places]).argsort()]


class Turns:
    """Deals the rows to the readers, as evenly as their weights allow. Each gets its own rows 0, 1, 2… in order."""

    def __init__(self, readers: Sequence[Reader], weights: Sequence[Fraction | int]) -> None:
        self._readers = readers
        scale = math.lcm(*(weight.denominator for weight in weights))
        self._totals = [0, *accumulate(int(weight * scale) for weight in weights)]

    def whose(self, row: int) -> tuple[int, int]:
        """The reader of a row, and the row's number there. The readers are halved until one is left."""
        low, high, totals = 0, len(self._readers), self._totals
        while high - low > 1:
            middle = (low + high) // 2
            upper, both = totals[high] - totals[middle], totals[high] - totals[low]
            before = row * upper // both
            if (row + 1) * upper // both > before:
                low, row = middle, before
            else:
                high, row = middle, row - before
        return low, row

    def read(self, rows: Sequence[int]) -> Batch:
        if len(self._readers) == 1 or not len(rows):
            return self._readers[0](rows)
        return gathered(self._readers, [self.whose(int(row)) for row in rows])


class Blend:
    """Streams with these shares of the rows. Without shares they go by size, and so end their epochs together."""

    def __init__(
        self, streams: "Sequence[Stream | Blend]", shares: Sequence[Fraction] | None = None, notes: Sequence[str] = ()
    ) -> None:
        self._streams = streams
        self.rows_per_epoch: int = sum(stream.rows_per_epoch for stream in streams)
        self.tokens_per_epoch: int = sum(stream.tokens_per_epoch for stream in streams)
        self.notes: list[str] = [*notes, *(note for stream in streams for note in stream.notes)]
        self._shares = shares or [Fraction(stream.rows_per_epoch, self.rows_per_epoch) for stream in streams]
        self.read: Reader = Turns([stream.read for stream in streams], self._shares).read

    def tokens_in(self, rows: int) -> float:
        """On average, without padding."""
        return sum(share * stream.tokens_in(rows) for share, stream in zip(self._shares, self._streams, strict=True))


def first_rows(streams: Sequence[Blend], weights: Sequence[Fraction | int], count: int) -> Batch:
    """Up to `count` different rows: one of each stream, and then by weight for as long as each has more."""
    turns = sorted(
        (row / weight, -weight, number, row)
        for number, (stream, weight) in enumerate(zip(streams, weights, strict=True))
        for row in range(min(count, stream.rows_per_epoch))
    )
    return gathered([stream.read for stream in streams], [turn[2:] for turn in turns[:count]])
