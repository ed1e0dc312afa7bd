"""A run's data: packed folders and indexes, its own or the user's, listed in one small file."""

import math
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from dsprune.console import short
from dsprune.data import holdout
from dsprune.data.blend import Blend, first_rows
from dsprune.data.copies import ALL_COPIES, COPIES_NOTE
from dsprune.data.in_place import CACHE_BYTES, AnyShard, stored_backend
from dsprune.data.packed import Packed, fingerprint, is_packed
from dsprune.data.shards import Shard
from dsprune.data.shuffle import keyed
from dsprune.data.stream import Batch, Stream
from dsprune.data.versioned import digest, read_versioned
from dsprune.errors import UserError
from dsprune.moving import found_again

MANIFEST = "corpus.json"
VERSION = 3  # version 2 has no stamps of files, and its windows of text had no BOS
SHARDS_MEASURED = 64


class Corpus:
    """What `prepare` left. Opening it reads the folders' indexes and no shard."""

    def __init__(self, folder: Path) -> None:
        manifest = read_versioned(str(folder / MANIFEST), VERSION)
        self._budget: int = manifest["tokens"]
        self._names: list[str] = [source["name"] for source in manifest["sources"]]
        self.shares = [Fraction(source["share"]) for source in manifest["sources"]]
        self._sources = [[opened(folder, part) for part in source["parts"]] for source in manifest["sources"]]
        self.parts = [packed for parts in self._sources for packed in parts]
        self.shards = [shard for packed in self.parts for shard in packed.shards]
        self.has_conversations = any(shard.kind == "chat" for shard in self.shards)
        self.has_images = any(shard.images for shard in self.shards)
        self.skipped_images = sum({packed.folder: packed.skipped_images for packed in self.parts}.values())
        cuts = [part.get("cuts", {}) for source in manifest["sources"] for part in source["parts"]]
        self.fingerprint = digest(
            [[source["share"], [part["fingerprint"] for part in source["parts"]]] for source in manifest["sources"]]
            + cuts * any(cuts)
        )
        self._bos: list[int] = manifest["bos"] if "bos" in manifest else _stored_bos(self.parts[0])
        notes = [*manifest.get("notes", ()), *(note for packed in self.parts for note in packed.notes)]
        if copies := sum(len(some) for by_kind in cuts for some in by_kind.values()):
            notes.append(f"across the parts of the data, {COPIES_NOTE.format(copies)}")
        self._notes = list(dict.fromkeys(notes))

    def check_size(self) -> None:
        """Refuse data that is too small to measure a run on."""
        if (tokens := sum(shard.tokens for shard in _of(self.parts, ("held-out",)))) < holdout.MIN_TOKENS:
            is_given = any(packed.has_validation for packed in self.parts)
            advice = f"Give at least {holdout.MIN_DATA_TOKENS:,} tokens, in documents that are not copies"
            raise UserError(
                f"{' '.join(self._names)}: the data is too small to measure quality on. Only {tokens:,} tokens are "
                f"held out, and {holdout.MIN_TOKENS} are needed. "
                + ("Give a larger validation split, or name the training split alone" if is_given else advice)
            )

    def stream(self, seq_len: int, seed: int, only_conversations: bool = False) -> Blend:
        sources = [
            [shard for shard in _of(parts, ("train",)) if shard.kind == "chat" or not only_conversations]
            for parts in self._sources
        ]
        used = [number for number, shards in enumerate(sources) if shards]
        if not used:
            raise UserError(f"{' '.join(self._names)}: {ALL_COPIES}")
        shares = [self.shares[number] / sum(self.shares[each] for each in used) for number in used]
        memory = CACHE_BYTES // max(1, sum(any(shard.block_tokens for shard in shards) for shards in sources))
        # Packing cannot know that a held-out image is also in another source, or one of several in a conversation.
        held_out = [shard for shard in _of(self.parts, ("held-out",)) if isinstance(shard, Shard)]
        barred = [image for shard in held_out for image in shard.spans()["digest"].tolist()]
        streams = [
            self._by_size(sources[number], seq_len, keyed(seed, number) if number else seed, memory, barred)
            for number in used
        ]
        blend = Blend(streams, shares, self._notes)
        if len(streams) > 1:
            rows = self._budget / blend.tokens_in(1)
            blend.notes += [
                f"{self._names[number]}: {100 * float(share):.3g}% of the data's rows, "
                f"{short(stream.tokens_per_epoch)} tokens, up to {rows * share / stream.rows_per_epoch:,.2f} epochs"
                for number, share, stream in zip(used, shares, streams, strict=True)
            ]
        return blend

    def conversation_lengths(self) -> np.ndarray:
        """The tokens in each training conversation: of all, or of shards spread evenly over a great many."""
        shards = [shard for shard in _of(self.parts, ("train",)) if isinstance(shard, Shard) and shard.kind == "chat"]
        some = shards[:: math.ceil(len(shards) / SHARDS_MEASURED) or 1]
        lengths = (np.delete(shard.entries()["tokens"], shard.left_out) for shard in some)
        return np.concatenate([np.zeros(0, np.int64), *lengths])

    def held_out(self, seq_len: int, max_tokens: int) -> Batch:
        """Rows that training never sees: as many as fit in `max_tokens`, at least one, and the same on every call."""
        return self._first_rows(("held-out",), seq_len, max_tokens)

    def sample(self, seq_len: int, max_tokens: int) -> Batch:
        """Like `held_out`, but drawn from all the data that has no validation split. For files to be scored."""
        return self._first_rows(("train", "held-out"), seq_len, max_tokens)

    def _first_rows(self, splits: Sequence[str], seq_len: int, max_tokens: int) -> Batch:
        """Each part counts as much as it does in training, though its held-out part is capped."""
        chosen: dict[str, tuple[list[AnyShard], Fraction]] = {}
        for parts, share in zip(self._sources, self.shares, strict=True):
            wanted = ("held-out",) if any(packed.has_validation for packed in parts) else splits
            parts = [packed for packed in parts if _of([packed], wanted)]
            sizes = [sum(shard.tokens for shard in packed.shards) for packed in parts]
            for packed, size in zip(parts, sizes, strict=True):
                shards = _of([packed], wanted)
                key = fingerprint(shards)  # two sources may be shards of one folder, with one held-out part
                chosen[key] = shards, chosen.get(key, ([], Fraction()))[1] + share * size / sum(sizes)
        if not chosen:
            self.check_size()
        streams = [self._by_size(shards, seq_len, 0, CACHE_BYTES // len(chosen)) for shards, _ in chosen.values()]
        return first_rows(streams, [weight for _, weight in chosen.values()], max(1, max_tokens // seq_len))

    def _by_size(
        self, shards: Sequence[AnyShard], seq_len: int, seed: int, memory: int, barred: Sequence[int] = ()
    ) -> Blend:
        """Shards with large blocks get a stream of their own, so that the others are shuffled in full."""
        groups = [it for it in shards if not it.block_tokens], [it for it in shards if it.block_tokens]
        return Blend([Stream(it, seq_len, seed, memory=memory, barred=barred, bos=self._bos) for it in groups if it])


def is_own(part: dict[str, Any]) -> bool:
    """As opposed to a folder of the user's."""
    return "/" not in part["path"]


def opened(folder: Path, part: dict[str, Any]) -> Packed:
    """A part that `folder` lists. One of the user's is looked for nearby if it is no longer where it was."""

    def at(path: str) -> Packed:
        options = {key: part[key] for key in ("is_validation", "cuts", "moved") if key in part}
        return Packed(path, part["shards"], **options)

    def fits(path: str) -> bool:
        return is_packed(path) and at(path).fingerprint == part["fingerprint"]

    if is_own(part):
        packed = at(str(folder / part["path"]))
    elif is_packed(part["path"]) and (packed := at(part["path"])).fingerprint == part["fingerprint"]:
        return packed
    else:
        packed = at(found_again(part["path"], str(folder), fits))
    if packed.fingerprint != part["fingerprint"]:
        raise UserError(f"{packed.folder} has changed since this run began. Restore it, or start a new run")
    return packed


def _stored_bos(packed: Packed) -> list[int]:
    backend = stored_backend(packed.folder)
    backend.no_padding()
    encoded = backend.encode("a")
    return encoded.ids[:1] if encoded.special_tokens_mask[0] else []


def _of(parts: Sequence[Packed], splits: Sequence[str]) -> list[AnyShard]:
    return [shard for packed in parts for shard in packed.shards if shard.split in splits]
