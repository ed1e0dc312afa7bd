"""Choosing the held-out documents in one pass and bounded memory."""

from collections.abc import Hashable

from dsprune.data.documents import Tokens, digest_of

SHARE = 0.025
MAX_TOKENS = 2**19


class Holdout:
    """Keeps back the documents whose contents hash lowest, so that copies of a document share its fate.

    Conversations with images go by the lowest hash of an image, so that those about one image stay together.

    `add` and `settle` return the documents that are now certain to be for training.
    """

    def __init__(self) -> None:
        self.waiting: list[tuple[int, Tokens]] = []
        self.kept: list[Tokens] = []
        self.bar = 2**64  # whatever hashes higher is for training
        self.released: set[int] = set()  # and so are these, below the bar
        self.seen_tokens = 0
        self.new_tokens = 0

    def add(self, document: Tokens) -> list[Tokens]:
        self.seen_tokens += len(document.ids)
        key = min(image.digest for image in document.images) if document.images else digest_of(document.ids.tobytes())
        if key > self.bar or key in self.released:
            return [document]
        self.waiting.append((key, document))
        self.new_tokens += len(document.ids)
        return self.settle() if self.new_tokens > 2 * MAX_TOKENS else []

    def settle(self) -> list[Tokens]:
        """Keep back only the share that is due so far."""
        distinct: dict[int, dict[Hashable, Tokens]] = {}
        for key, document in self.waiting:
            content = (document.ids.tobytes(), *(image.digest for image in document.images))
            distinct.setdefault(key, {})[content] = document
        due = min(SHARE * self.seen_tokens, MAX_TOKENS)
        sizes = dict.fromkeys(distinct, 0)
        for key, document in self.waiting:
            sizes[key] += len(document.ids)
        kept, total = {}, 0
        for key in sorted(key for key in distinct if sizes[key] <= due):
            kept[key] = distinct[key]
            total += sizes[key]
            if total >= due:
                self.bar = key
                break
        if distinct and not kept:
            smallest = min(distinct, key=lambda key: (sizes[key], key))
            kept[smallest] = distinct[smallest]
        self.released = {key for key in self.released | (distinct.keys() - kept.keys()) if key <= self.bar}
        training = [document for key, document in self.waiting if key not in kept]
        self.waiting = [(key, document) for key, document in self.waiting if key in kept]
        self.kept, self.new_tokens = [document for group in kept.values() for document in group.values()], 0
        return training

    def finish(self) -> tuple[list[Tokens], list[Tokens]]:
        """The last documents for training, and the held-out ones."""
        training = self.settle()
        copies = [document for _, document in self.waiting]
        if not copies or sum(len(document.ids) for document in copies) < self.seen_tokens:
            return training, self.kept
        # There is only one document. A text can spare its end.
        only = copies[0]
        cut = len(only.ids) - max(2, min(round(SHARE * len(only.ids)), MAX_TOKENS))
        if only.mask is not None or cut < 2:
            return copies, []
        return [Tokens(only.ids[:cut])] * len(copies), [Tokens(only.ids[cut:])]
