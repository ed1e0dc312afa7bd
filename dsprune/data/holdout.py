"""Choosing the held-out documents in one pass and bounded memory."""

import mmap
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import NamedTuple

from dsprune.data.documents import Tokens, digest_of

SHARE = 0.025
MIN_TOKENS, MAX_TOKENS = 256, 2**19
MIN_DATA_TOKENS = 8 * MIN_TOKENS  # less cannot spare MIN_TOKENS
PLENTY_TOKENS = 4096
REMEMBERED_BITS = 2**29


def least_of(tokens: int) -> int:
    """What data of this size holds out, however little its share comes to."""
    return MIN_TOKENS if tokens >= MIN_DATA_TOKENS else 2


def share_of(tokens: int) -> int:
    return max(least_of(tokens), min(round(SHARE * tokens), MAX_TOKENS))


class Known(NamedTuple):
    document: Tokens
    likeness: int

    @property
    def ties(self) -> list[int]:
        """What it has in common with the documents that must share its fate."""
        return [tie for tie in (self.document.family, self.likeness) if tie is not None]


class Holdout:
    """Keeps back the documents whose contents hash lowest. Later copies of a document, and its family, follow it.

    Conversations with images go by the lowest hash of an image, so that those about one image stay together.

    `add` and `settle` return the documents that are now certain to be for training.
    """

    def __init__(self, likeness: Callable[[Tokens], int]) -> None:
        self.likeness = likeness
        self.waiting: list[tuple[int, Known]] = []
        self.keys: dict[int, int] = {}  # of the waiting documents, by their ties
        self.kept: dict[int, list[Known]] = {}  # by key, each content once
        self.bar = 2**64  # whatever hashes higher is for training
        self.released: set[int] = set()  # and so are these, below the bar
        self.seen_tokens = 0
        self.new_tokens = 0

    @cached_property
    def trained(self) -> mmap.mmap:
        """A bit for each tie. A collision only sends to training a document that might have been held out."""
        return mmap.mmap(-1, REMEMBERED_BITS // 8, mmap.MAP_PRIVATE)

    def add(self, document: Tokens) -> list[Known]:
        self.seen_tokens += len(document.ids)
        known = self.known(document)
        key = next((self.keys[tie] for tie in known.ties if tie in self.keys), None)
        if key is None:
            images = [image.digest for image in document.images]
            key = min(images) if images else digest_of(document.ids.tobytes())
            if key not in self.kept and (key > self.bar or key in self.released or self.is_like_training(known)):
                return self.release([known])
        self.waiting.append((key, known))
        self.keys.update(dict.fromkeys(known.ties, key))
        self.new_tokens += len(document.ids)
        return self.settle() if self.new_tokens > 2 * MAX_TOKENS else []

    def known(self, document: Tokens) -> Known:
        return Known(document, self.likeness(document))

    def is_like_training(self, known: Known) -> bool:
        return any(self.trained[tie % REMEMBERED_BITS // 8] >> tie % 8 & 1 for tie in known.ties)

    def release(self, training: list[Known]) -> list[Known]:
        for tie in (tie for known in training for tie in known.ties):
            self.trained[tie % REMEMBERED_BITS // 8] |= 1 << tie % 8
        return training

    def settle(self) -> list[Known]:
        """Keep back only the share that is due so far."""
        distinct: dict[int, dict[Hashable, Known]] = {}
        sizes: Counter[int] = Counter()
        for key, known in self.waiting:
            content = (known.document.ids.tobytes(), *(image.digest for image in known.document.images))
            distinct.setdefault(key, {})[content] = known
            sizes[key] += len(known.document.ids)
        due, total, self.kept = min(SHARE * self.seen_tokens, MAX_TOKENS), 0, {}
        for key in sorted(key for key in distinct if sizes[key] <= due):
            self.kept[key] = list(distinct[key].values())
            total += sizes[key]
            if total >= due:
                self.bar = key
                break
        # Where the documents that fit in the share are few, the smallest of the others make up for it.
        lacking = max(min(due / 2, PLENTY_TOKENS), least_of(self.seen_tokens)) - sum(map(worth, self.kept.values()))
        for key in sorted(distinct.keys() - self.kept.keys(), key=lambda key: (sizes[key], key)):
            if lacking <= 0:
                break
            self.kept[key] = list(distinct[key].values())
            lacking -= worth(self.kept[key])
        self.released = {key for key in self.released | (distinct.keys() - self.kept.keys()) if key <= self.bar}
        training = [known for key, known in self.waiting if key not in self.kept]
        self.waiting = [(key, known) for key, known in self.waiting if key in self.kept]
        self.keys, self.new_tokens = {tie: key for key, known in self.waiting for tie in known.ties}, 0
        return self.release(training)

    def finish(self) -> tuple[list[Known], list[Known]]:
        """The last documents for training, and the held-out ones."""
        training, end = self.settle(), []
        if 2 * sum(len(known.document.ids) for _, known in self.waiting) > self.seen_tokens:
            # The last to be kept is too much of the data. A text can spare its end.
            last, _ = self.kept.popitem()
            copies = [known for key, known in self.waiting if key == last]
            texts, spared = [known.document.ids for known in copies], share_of(self.seen_tokens)
            if copies[0].document.mask is None and min(map(len, texts)) >= spared + 2:
                copies = [self.known(Tokens(ids[:-spared])) for ids in texts]
                end = [self.known(Tokens(texts[0][-spared:]))]
            training += copies
        return training, [known for group in self.kept.values() for known in group] + end


def worth(group: list[Known]) -> int:
    """The tokens that are not copies."""
    return sum({known.likeness: len(known.document.ids) for known in group}.values())
