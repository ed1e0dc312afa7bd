"""All the text of a run: the user's data, with a share of the model's own writing among it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import torch

from dsprune.data.blend import Turns
from dsprune.data.corpus import Corpus
from dsprune.data.documents import IGNORED
from dsprune.data.own_text import OwnText
from dsprune.data.stream import Batch
from dsprune.errors import UserError

LONG_TOKENS = 4096
ROWS_SEARCHED = 4096


class Mixture:
    """An endless sequence of rows, as a pure function of the row's number. Epochs are those of the user's data."""

    def __init__(
        self,
        corpus: Corpus | None,
        own: OwnText | None,
        share: float,
        seq_len: int,
        seed: int,
        only_conversations: bool = False,
    ) -> None:
        self._corpus, self.own, self._seq_len, self._seed = corpus, own, seq_len, seed
        self.fingerprint = corpus.fingerprint if corpus else ""
        exact = Fraction(share).limit_denominator(10**9)
        self._stream = corpus.stream(seq_len, seed, only_conversations) if corpus else None
        present = [(source, part) for source, part in ((self._stream, 1 - exact), (own, exact)) if source]
        self._turns = Turns([source.read for source, _ in present], [part for _, part in present])
        self.notes = self._stream.notes if self._stream else []
        self._tokens_per_row = share * own.tokens_per_row if own else 0.0
        self.rows_per_epoch: float = own.rows if own else 0
        if self._stream:
            self._tokens_per_row += (1 - share) * self._stream.tokens_in(1)
            self.rows_per_epoch = self._stream.rows_per_epoch / (1 - share)

    def supervised(self) -> "Mixture":
        """The user's conversations or, if there are none, the user's text."""
        assert self._corpus
        return Mixture(self._corpus, None, 0, self._seq_len, self._seed, self._corpus.has_conversations)

    def first_image(self, rows: int) -> int | None:
        """About which of the first `rows` is the first with an image. Own text need not be written yet."""
        share = self._stream.rows_per_epoch / self.rows_per_epoch if self._stream else 0
        for row in range(min(math.ceil(share * rows), ROWS_SEARCHED)):
            if self._stream and self._stream.read([row]).pictures[0]:
                return math.ceil(row / share)
        return None

    def tokens_in(self, rows: float) -> float:
        """On average, without padding."""
        return rows * self._tokens_per_row

    def read(self, rows: Sequence[int]) -> Batch:
        """Any rows, from any thread."""
        return self._turns.read(rows)

    def held_out(self, max_tokens: int, seq_len: int | None = None) -> Batch:
        """Of the user's data, or else of every kind of the model's own in turn."""
        if self._corpus:
            return self._corpus.held_out(seq_len or self._seq_len, max_tokens)
        if seq_len not in (None, self._seq_len):
            raise UserError(
                f"This run's own text has rows of {self._seq_len} tokens. For another --seq-len, give --data."
            )
        kinds = list(self.own_held_out().values())
        in_turn = [kind[row : row + 1] for row in range(len(kinds[0])) for kind in kinds]
        return Batch.joined(in_turn[: max(1, max_tokens // self._seq_len)])

    def own_held_out(self) -> dict[str, Batch]:
        return self.own.held_out() if self.own else {}

    def long_held_out(self, length: int) -> Batch | None:
        """Rows of `length` tokens that are scored only beyond the positions that the run works on."""
        sources = [self._corpus.held_out(length, LONG_TOKENS)] if self._corpus else []
        if prose := self.own_held_out().get("prose"):
            sources.append(_end_to_end(prose, length))
        for rows in sources:
            scored = rows.loss_mask & (rows.position_ids >= self._seq_len)
            if scored.any():
                return replace(rows, loss_mask=scored, labels=rows.labels.where(scored, IGNORED))
        return None


def _end_to_end(documents: Batch, length: int) -> Batch:
    """Longer rows, in which each document sees those before it. Too few are repeated."""
    ids, labels = (tensor[documents.loss_mask] for tensor in (documents.input_ids, documents.labels))
    starts = torch.arange(max(1, len(ids) // length)) * length
    openings = (documents.position_ids[documents.loss_mask] == 0).nonzero()[:, 0]
    if len(ids[openings].unique()) == 1:  # BOS, with which a row must begin too
        starts = openings[torch.searchsorted(openings, starts, right=True) - 1]
    places = torch.arange(length).repeat(len(starts), 1)
    taken = (starts[:, None] + places) % len(ids)
    return Batch(ids[taken], places, places >= 0, labels[taken], torch.full([len(places)], length))
