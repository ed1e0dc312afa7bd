"""How the tokens in shards make rows of a given length: windows of text, and conversations side by side."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from dsprune.data.cache import Cache
from dsprune.data.in_place import AnyShard
from dsprune.data.pictures import Picture
from dsprune.data.shards import SAMPLE_TOKENS, Shard
from dsprune.errors import UserError

MAX_CONVERSATIONS = 50_000_000


class TextRows:
    """Full windows of all the text, joined into a ring. Text shorter than a window makes one short row."""

    def __init__(self, shards: Sequence[AnyShard], seq_len: int, cache: Cache, bos: Sequence[int] = ()) -> None:
        self.shards, self.cache, self.bos = shards, cache, bos
        self.starts = [0, *accumulate(shard.tokens for shard in shards)]
        self.total = self.starts[-1]
        self.length = min(seq_len, self.total)
        self.count = self.total // self.length if shards else 0
        self.tokens = self.count * self.length

    def row(self, number: int, turn: int) -> np.ndarray:
        """A window and the token after it, with the ring turned by `turn` tokens.

        BOS takes the place of the first token, which the window before this one predicts.
        """
        place = turn + number * self.length
        window = self.read(place, self.length + 1)
        if not self.bos:
            return window
        if window[1] == self.bos[0]:
            return self.read(place + 1, self.length + 1)
        return np.concatenate([self.bos, window[1:]])

    def in_order(self) -> Iterator[np.ndarray]:
        for place in range(0, self.total, self.length):
            yield self.read(place, min(self.length, self.total - place))

    def read(self, place: int, wanted: int) -> np.ndarray:
        pieces = []
        while wanted:
            place %= self.total
            at = bisect_right(self.starts, place) - 1
            shard = self.shards[at]
            sample, skip = divmod(shard.first + place - self.starts[at], SAMPLE_TOKENS)
            count = min(wanted, SAMPLE_TOKENS - skip, self.starts[at + 1] - place)
            pieces.append(shard.sample(sample, self.cache).ids[skip : skip + count])
            place, wanted = place + count, wanted - count
        return np.concatenate(pieces) if len(pieces) > 1 else pieces[0]


class Fitted(NamedTuple):
    """As much of a conversation as a row holds."""

    ids: np.ndarray
    responses: np.ndarray
    image_mask: np.ndarray | bool
    pictures: list[Picture]


class ChatRows:
    """Whole conversations, fitted into rows with little padding. Those with an image in `barred` are left out."""

    def __init__(self, shards: Sequence[Shard], seq_len: int, barred: Sequence[int] = ()) -> None:
        self.shards, self.seq_len = shards, seq_len
        self.starts = [0, *accumulate(shard.samples for shard in shards)]
        self.total = self.starts[-1]
        if self.total > MAX_CONVERSATIONS:
            raise UserError(f"the data has {self.total:,} conversations, and the limit is {MAX_CONVERSATIONS:,}")
        lengths, digests = np.zeros(self.total, np.int32), np.array(barred, np.uint64)
        self.truncated = self.barred = self.dropped = 0
        for shard, start in zip(shards, self.starts, strict=False):
            entries, spans = shard.entries(), shard.spans()
            answered, kept = entries["prompt"] < seq_len, np.minimum(entries["tokens"], seq_len)
            split = spans[(spans["start"] < seq_len) & (spans["stop"] > seq_len)]
            kept[split["sample"]] = split["start"]
            unwanted = np.unique(spans["sample"][np.isin(spans["digest"], digests)])
            wanted = np.ones(shard.samples, bool)
            wanted[unwanted] = wanted[shard.left_out] = False
            self.barred, self.dropped = self.barred + len(unwanted), self.dropped + int((wanted & ~answered).sum())
            answered &= wanted
            lengths[start : start + shard.samples] = kept * answered
            self.truncated += int((answered & (entries["tokens"] > seq_len)).sum())
        counts = np.bincount(lengths, minlength=1)
        self.tokens = int(lengths.sum(dtype=np.int64))
        self.by_length = np.argsort(lengths, kind="stable")
        self.patterns = list(patterns(counts.tolist(), seq_len))
        self.first_rows = [0, *accumulate(repeats for repeats, _ in self.patterns)]
        self.count = self.first_rows[-1]

    def row(self, number: int) -> Iterator[Fitted]:
        pattern = bisect_right(self.first_rows, number) - 1
        for first in self.patterns[pattern][1]:
            conversation = int(self.by_length[first + number - self.first_rows[pattern]])
            shard = bisect_right(self.starts, conversation) - 1
            yield self.fitted(self.shards[shard], conversation - self.starts[shard])

    def fitted(self, shard: Shard, number: int) -> Fitted:
        """A conversation that is too long stops before the first image that does not fit."""
        sample = shard.sample(number)
        assert sample.mask is not None
        stop = min([self.seq_len, *(image.start for image in sample.images if image.stop > self.seq_len)])
        ids, responses = sample.ids[:stop], sample.mask[:stop]
        if not (sample.images and shard.gallery):
            return Fitted(ids, responses, False, [])
        pictures = [shard.gallery.picture(image) for image in sample.images if image.stop <= stop]
        return Fitted(ids, responses, ids == shard.gallery.token, pictures)


def patterns(counts: list[int], seq_len: int) -> Iterator[tuple[int, list[int]]]:
    """Fill rows with the longest conversation that still fits, given how many there are of each length.

    Rows made of the same lengths are planned together, so the work follows the number of lengths, not of
    conversations. Each pattern is a number of rows, and where each slot's conversations start in order of length.
    """
    ends = list(accumulate(counts))
    lengths = [length for length, count in enumerate(counts) if length and count]
    while lengths:
        room, uses, below = seq_len, {}, len(lengths)
        while below := bisect_right(lengths, room, hi=below):
            below -= 1
            length = lengths[below]
            uses[length] = min(counts[length], room // length)
            room -= uses[length] * length
        repeats = min(counts[length] // used for length, used in uses.items())
        slots = []
        for length, used in uses.items():
            slots += [ends[length] - counts[length] + slot * repeats for slot in range(used)]
            counts[length] -= used * repeats
            if not counts[length]:
                del lengths[bisect_right(lengths, length) - 1]
        yield repeats, slots
