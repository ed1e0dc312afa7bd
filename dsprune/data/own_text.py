"""The text that a model wrote for its own pruning: which parts there are, and reading them as rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.functional import pad

from dsprune import tensor_files
from dsprune.data.documents import IGNORED
from dsprune.data.openers import kinds
from dsprune.data.shuffle import keyed, shuffled
from dsprune.data.stream import Batch

FORMAT_VERSION = 1
MAX_LENGTH = 1024
PART_PIECES = 16
HELD_OUT_TOKENS = 2048  # of each kind
GENERAL_WEIGHT = 3  # of prose and of chat against each other kind, where no data of the user's stands in for them


@dataclass(frozen=True)
class Part:
    name: str
    kinds: list[str]  # one for each piece


class OwnText:
    """Pieces of equal length, of which a row holds one or several. A piece is the same however many are written."""

    def __init__(self, folder: Path, *, seq_len: int, tokens: int, seed: int) -> None:
        self.folder, self.seq_len, self.seed = folder, seq_len, seed
        self.pieces_per_row = math.ceil(seq_len / MAX_LENGTH)
        self.length = seq_len // self.pieces_per_row
        self.tokens_per_row = self.length * self.pieces_per_row
        self.rows = math.ceil(tokens / self.tokens_per_row)

    def missing_parts(self, can_chat: bool, alone: bool) -> list[Part]:
        every = kinds(can_chat)
        cycle = every + [kind for kind in every if kind in ("prose", "chat")] * (GENERAL_WEIGHT - 1) * alone
        held_out_pieces = math.ceil(HELD_OUT_TOKENS / self.tokens_per_row) * self.pieces_per_row
        parts = [Part(f"held-out-{kind}", [kind] * held_out_pieces) for kind in every] + [
            Part(_part_name(first), [cycle[piece % len(cycle)] for piece in range(first, first + PART_PIECES)])
            for first in range(0, self.rows * self.pieces_per_row, PART_PIECES)
        ]
        return [part for part in parts if not self._path(part.name).exists()]

    def store(self, part: Part, ids: list[list[int]], scored: list[list[bool]]) -> None:
        """Each piece comes with the token after it."""
        tensors = {"ids": torch.tensor(ids, dtype=torch.int32), "scored": torch.tensor(scored)}
        tensor_files.write(self._path(part.name), tensors, FORMAT_VERSION)

    def read(self, rows: Sequence[int]) -> Batch:
        """Any rows. The first epoch keeps the order of writing, in which the kinds alternate."""
        if not rows:  # a rank may have no rows, and still needs their shape
            return self.read([0])[:0]
        pieces: list[int] = []
        for epoch, place in (divmod(row, self.rows) for row in rows):
            number = shuffled(place, self.rows, keyed("own order", self.seed, epoch)) if epoch else place
            pieces += range(number * self.pieces_per_row, (number + 1) * self.pieces_per_row)
        parts = {name: self._load(name) for name in set(map(_part_name, pieces))}
        return self._as_rows(
            *(
                torch.stack([parts[_part_name(piece)][key][piece % PART_PIECES] for piece in pieces])
                for key in ("ids", "scored")
            )
        )

    def held_out(self) -> dict[str, Batch]:
        """By kind. Nothing is calibrated or trained on these."""
        written = (kind for kind in kinds(can_chat=True) if self._path(f"held-out-{kind}").exists())
        return {kind: self._as_rows(**self._load(f"held-out-{kind}")) for kind in written}

    def _as_rows(self, ids: torch.Tensor, scored: torch.Tensor) -> Batch:
        def laid_out(pieces: torch.Tensor, filler: int) -> torch.Tensor:
            rows = pieces.long().reshape(-1, self.tokens_per_row)
            return pad(rows, (0, self.seq_len - self.tokens_per_row), value=filler)

        inputs, labels = laid_out(ids[:, :-1], 0), laid_out(ids.where(scored, IGNORED)[:, 1:], IGNORED)
        positions = (torch.arange(self.seq_len) % self.length).repeat(len(inputs), 1)
        return Batch(inputs, positions, labels != IGNORED, labels, torch.full([len(inputs)], self.tokens_per_row))

    def _load(self, name: str) -> dict[str, torch.Tensor]:
        return tensor_files.read(self._path(name), FORMAT_VERSION)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"


def _part_name(piece: int) -> str:
    return f"part-{piece // PART_PIECES:06}"
