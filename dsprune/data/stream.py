"""The endless sequence of training rows, as a pure function of the row's number."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from dsprune.data.background import each
from dsprune.data.cache import Cache
from dsprune.data.documents import IGNORED
from dsprune.data.in_place import CACHE_BYTES, AnyShard, runs_at_once
from dsprune.data.pictures import Picture
from dsprune.data.rows import ChatRows, TextRows
from dsprune.data.shards import Shard
from dsprune.data.shuffle import keyed, shuffled, shuffled_nearby
from dsprune.data.storage import is_remote
from dsprune.errors import UserError

FEW_RUNS = 8
TENSORS = ("input_ids", "position_ids", "loss_mask", "labels", "lengths", "image_mask")


@dataclass(frozen=True)
class Batch:
    """CPU tensors of rows × seq_len, with any padding at the end of a row."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor  # from 0 in each conversation, which is what keeps them from seeing each other
    loss_mask: torch.Tensor  # whether the output at this position is scored
    labels: torch.Tensor  # the token that this position predicts, or -100
    lengths: torch.Tensor  # one a row: the tokens that are not padding
    # Left out, these two are filled in for rows with no images.
    image_mask: torch.Tensor = None  # type: ignore[assignment]  # where an image's features replace the embedding
    pictures: tuple[tuple[Picture, ...], ...] = ()  # those of each row, in order

    def __post_init__(self) -> None:
        if not any(self.pictures):
            object.__setattr__(self, "image_mask", torch.zeros_like(self.input_ids, dtype=torch.bool))
            object.__setattr__(self, "pictures", ((),) * len(self))

    @classmethod
    def joined(cls, batches: Sequence["Batch"]) -> "Batch":
        tensors = {name: torch.cat([getattr(batch, name) for batch in batches]) for name in TENSORS}
        return cls(**tensors, pictures=tuple(row for batch in batches for row in batch.pictures))

    def __getitem__(self, rows: slice | torch.Tensor) -> "Batch":
        pictures = tuple(self.pictures[row] for row in torch.arange(len(self))[rows].tolist())
        return Batch(**{name: getattr(self, name)[rows] for name in TENSORS}, pictures=pictures)

    def decoded(self) -> "Batch":
        """The same rows, with the pixels of their pictures in memory."""
        # Reading and Pillow both release the GIL.
        done = iter(each(Picture.decoded, [picture for row in self.pictures for picture in row], remote=True))
        return replace(self, pictures=tuple(tuple(next(done) for _ in row) for row in self.pictures))

    def __len__(self) -> int:
        return len(self.lengths)


class Stream:
    """Each epoch is a new order of all rows. Where tokens come in large blocks, it stays in a few blocks at a time."""

    def __init__(
        self,
        shards: Sequence[AnyShard],
        seq_len: int,
        seed: int,
        *,
        memory: int = CACHE_BYTES,
        barred: Sequence[int] = (),
        bos: Sequence[int] = (),
    ) -> None:
        if seq_len < 2:
            raise UserError(f"--seq-len must be at least 2, not {seq_len}")
        self.seq_len, self.seed = seq_len, seed
        self.remote = any(is_remote(shard.location) for shard in shards)
        largest = max(shard.block_bytes for shard in shards)
        self.runs_at_once = runs_at_once(largest, memory)
        usual = sum(shard.block_tokens * shard.tokens for shard in shards) // sum(shard.tokens for shard in shards)
        self.run = usual // seq_len
        cache = Cache(3 * largest * self.runs_at_once)  # a run may reach into a block at each end
        self.text = TextRows([shard for shard in shards if shard.kind == "text"], seq_len, cache, bos)
        chats = [shard for shard in shards if isinstance(shard, Shard) and shard.kind == "chat"]
        self.chat = ChatRows(chats, seq_len, barred)
        self.rows_per_epoch = self.text.count + self.chat.count
        self.tokens_per_epoch = self.text.tokens + self.chat.tokens
        if not self.rows_per_epoch and not self.chat.dropped:
            raise UserError("every training conversation shares an image with a held-out one, or is a copy of one")
        if not self.rows_per_epoch:
            raise UserError(
                f"no {'training' if shards[0].split == 'train' else 'held-out'} conversation reaches a response "
                f"within its first {seq_len:,} tokens. Raise --seq-len"
                + ", or lower the cap on an image's pixels"
                * any(shard.images for shard in shards)
            )
        self.notes: list[str] = []
        if self.runs_at_once < FEW_RUNS and self.rows_per_epoch > self.run * self.runs_at_once:
            self.notes.append(
                f"the data has row groups or samples of {largest >> 20:,} MiB, so a batch draws on only "
                f"{self.runs_at_once} places in it. Pack it unless its documents are in random order"
            )
        for count, fate in (
            (self.chat.truncated, f"truncated to {seq_len:,} tokens"),
            (self.chat.dropped, f"dropped, having no response in their first {seq_len:,} tokens"),
        ):
            if count:
                self.notes.append(f"{count:,} of {self.chat.total:,} conversations are {fate} (--seq-len)")
        if self.chat.barred:
            self.notes.append(f"conversations that share a held-out image are left out: {self.chat.barred:,}")

    def tokens_in(self, rows: int) -> float:
        """On average, without padding."""
        return rows * self.tokens_per_epoch / self.rows_per_epoch

    def read(self, rows: Sequence[int]) -> Batch:
        """Any rows. Row r belongs to epoch r // rows_per_epoch."""
        shape = (len(rows), self.seq_len)
        ids, labels = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
        positions = np.tile(np.arange(self.seq_len, dtype=np.int64), (len(rows), 1))
        lengths = np.zeros(len(rows), np.int64)
        image_mask = np.zeros(shape, bool)
        pictures: list[tuple[Picture, ...]] = [()] * len(rows)
        epochs = {epoch: self._keys(epoch) for epoch in {row // self.rows_per_epoch for row in rows}}

        def fill(task: tuple[int, int, int]) -> None:
            turn, number, at = task
            if number < self.text.count:
                window = self.text.row(number, turn)
                stop = len(window) - 1
                ids[at, :stop], labels[at, :stop] = window[:-1], window[1:]
            else:
                stop = 0
                for tokens, responses, seen, shown in self.chat.row(number - self.text.count):
                    start, stop = stop, stop + len(tokens)
                    ids[at, start:stop], image_mask[at, start:stop] = tokens, seen
                    pictures[at] += tuple(shown)
                    np.copyto(labels[at, start : stop - 1], tokens[1:], where=responses[1:])
                    positions[at, start:] = np.arange(self.seq_len - start)
            lengths[at] = stop

        tasks = []
        for at, row in enumerate(rows):
            epoch, place = divmod(int(row), self.rows_per_epoch)
            order, turn = epochs[epoch]
            tasks.append((turn, self._number(place, order), at))
        each(fill, sorted(tasks), remote=self.remote)  # rows of one block come together
        arrays = zip(TENSORS, (ids, positions, labels != IGNORED, labels, lengths, image_mask), strict=True)
        return Batch(**{name: torch.from_numpy(array) for name, array in arrays}, pictures=tuple(pictures))

    def _keys(self, epoch: int) -> tuple[int, int]:
        """Later epochs cut the text at other places, so the part-window that is left over changes too."""
        if epoch < 0:
            raise ValueError("a row's number is negative")
        return keyed("order", self.seed, epoch), keyed("turn", self.seed, epoch) if epoch else 0

    def _number(self, place: int, key: int) -> int:
        if self.run > 1:
            return shuffled_nearby(place, self.rows_per_epoch, key, self.run, self.runs_at_once)
        return shuffled(place, self.rows_per_epoch, key)
