"""A run's data: packed folders, its own or the user's, listed in one small file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dsprune.data.packed import Packed, fingerprint, read_versioned, write_versioned
from dsprune.data.packing import new_folder, write_packed
from dsprune.data.shards import Shard
from dsprune.data.sources import find
from dsprune.data.stream import Batch, Stream
from dsprune.errors import UserError

MANIFEST = "corpus.json"
OWN_PART = "packed"
BUDGETS_READ = 4
MIN_TOKENS_READ = 4_000_000


def prepare(sources: Sequence[str], tokenizer: Any, folder: Path, *, field: str | None, tokens: int) -> None:
    """Leave in `folder` what Corpus needs for a run of `tokens` tokens, or check what is there already."""

    def checked(packed: Packed) -> Packed:
        packed.check_tokenizer(tokenizer)
        packed.check_files()
        return packed

    if (folder / MANIFEST).is_file():
        for packed in Corpus(folder).parts:
            checked(packed)
        return
    found = find(sources)
    parts = [
        {"path": str(path), "shards": names, "fingerprint": fingerprint(checked(Packed(path, names)).shards)}
        for path, names in found.packed.items()
    ]
    with new_folder(folder) as partial:
        if found.files:
            own = partial / OWN_PART
            own.mkdir()
            write_packed(found, tokenizer, own, field=field, limit=max(BUDGETS_READ * tokens, MIN_TOKENS_READ))
            parts.append({"path": OWN_PART, "shards": None, "fingerprint": fingerprint(Packed(own).shards)})
        write_versioned(partial / MANIFEST, parts=parts)


class Corpus:
    """What `prepare` left. Opening it reads the folders' indexes and no shard."""

    def __init__(self, folder: Path) -> None:
        self.parts: list[Packed] = []
        for part in read_versioned(folder / MANIFEST)["parts"]:
            packed = Packed(folder / part["path"], part["shards"])
            if fingerprint(packed.shards) != part["fingerprint"]:
                raise UserError(f"{packed.folder} has changed since this run began. Restore it, or start a new run")
            self.parts.append(packed)
        self.shards = [shard for packed in self.parts for shard in packed.shards]
        self.has_conversations = any(shard.kind == "chat" for shard in self.shards)
        self.fingerprint = fingerprint(self.shards)

    def stream(self, seq_len: int, seed: int) -> Stream:
        notes = [note for packed in self.parts for note in packed.notes]
        return Stream([shard for shard in self.shards if shard.split == "train"], seq_len, seed, notes)

    def held_out(self, seq_len: int, max_tokens: int) -> Batch:
        """Rows that training never sees: as many as fit in `max_tokens`, at least one, and the same on every call."""
        return _first_rows([shard for shard in self.shards if shard.split == "held-out"], seq_len, max_tokens)

    def sample(self, seq_len: int, max_tokens: int) -> Batch:
        """Like `held_out`, but drawn from all the data. For files that exist only to be scored."""
        return _first_rows(self.shards, seq_len, max_tokens)


def _first_rows(shards: Sequence[Shard], seq_len: int, max_tokens: int) -> Batch:
    stream = Stream(shards, seq_len, seed=0)
    return stream.read(range(max(1, min(max_tokens // seq_len, stream.rows_per_epoch))))
