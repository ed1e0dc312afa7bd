"""Getting a run's data ready: what is used as it is, what is indexed in place, and what is packed."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from itertools import islice
from pathlib import Path
from posixpath import dirname
from typing import Any

from dsprune import files
from dsprune.data import storage
from dsprune.data.corpus import MANIFEST, Corpus
from dsprune.data.documents import CHARACTERS_PER_TOKEN, Tokens, is_conversation
from dsprune.data.imaging import Imaging
from dsprune.data.indexing import spans_of, write_in_place
from dsprune.data.journal import JOURNAL
from dsprune.data.layouts import layout_of
from dsprune.data.packed import Packed, fingerprint, write_versioned
from dsprune.data.packing import new_folder, write_packed
from dsprune.data.readers import read
from dsprune.data.sources import Sources, find
from dsprune.data.storage import File
from dsprune.errors import UserError

BUDGETS_READ = 4
MIN_TOKENS_READ = 4_000_000
MAX_COPIED_BYTES = 2**32
DOCUMENTS_LOOKED_AT = 256


def prepare(
    sources: Sequence[str],
    tokenizer: Any,
    folder: Path,
    *,
    field: str | None,
    tokens: int,
    weights: Sequence[float] | None = None,
    imaging: Imaging | None = None,
    chat_tokens: int = 0,
    begun: bool = False,
    scoring: bool = False,
) -> None:
    """Leave in `folder` what Corpus needs for a run of `tokens` tokens, or check what is there already.

    `weights` gives each source its share of the rows. Without them, all the data is one pool. Conversations
    are read for `chat_tokens` at least, however small their share.
    """
    shares = shares_of(weights, len(sources))
    if (folder / MANIFEST).is_file():
        corpus = Corpus(folder)
        if corpus.shares != shares:
            raise UserError(f"the data in {folder} was prepared with other --data-weights")
        for packed in corpus.parts:
            _checked(packed, tokenizer, imaging)
        return
    groups = [sources] if weights is None else [[source] for source in sources]
    found = [find(group) for group in groups]
    given = [[_checked(Packed(*part), tokenizer, imaging) for part in each.packed.items()] for each in found]
    _check_distinct(found, given)
    listed = []
    try:
        with new_folder(folder, resumable=True) as partial:
            for number, (group, share, each, ready) in enumerate(zip(groups, shares, found, given, strict=True)):
                limit = max(math.ceil(BUDGETS_READ * tokens * share), MIN_TOKENS_READ)
                parts = [_listed(packed, packed.folder, each.packed[packed.folder]) for packed in ready]
                for own in _write_own(each, tokenizer, partial, number, field, limit, imaging, 2 * chat_tokens):
                    parts.append(_listed(Packed(str(own)), own.name, None))
                listed.append({"name": " ".join(group), "share": str(share), "parts": parts})
            used = {partial / part["path"] for source in listed for part in source["parts"]}  # type: ignore[index]
            for leftover in set(partial.iterdir()) - used:
                files.remove(leftover)
            write_versioned(partial / MANIFEST, tokens=tokens, sources=listed)
    except UserError:
        if files.partial_path(folder.resolve()).is_dir():
            files.remove(files.partial_path(folder.resolve()))
        raise
    for journal in folder.glob(f"*/{JOURNAL}"):
        journal.unlink()


def shares_of(weights: Sequence[float] | None, sources: int) -> list[Fraction]:
    if weights is None:
        return [Fraction(1)]
    if len(weights) != sources:
        raise UserError(
            f"--data-weights has {len(weights)} numbers for {sources} sources. Give one for each, and quote patterns"
        )
    if not all(0 < weight < math.inf for weight in weights):
        raise UserError(f"--data-weights must be positive numbers, not {' '.join(map(str, weights))}")
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(exact) for weight in exact]


def _checked(packed: Packed, tokenizer: Any, imaging: Imaging | None) -> Packed:
    packed.check_imaging(imaging)
    packed.check_tokenizer(tokenizer)
    packed.check_files()
    return packed


def _check_distinct(found: Sequence[Sources], given: Sequence[Sequence[Packed]]) -> None:
    """What is held out of a file in one place would be trained on in another."""
    groups = [{file.location for file in each.files} for each in found]
    groups += [{shard.location for shard in one.shards if shard.split == "train"} for parts in given for one in parts]
    if sum(map(bool, groups)) < 2:
        return
    seen: set[str] = set()
    for group in (set(map(storage.canonical, group)) for group in groups):
        if twice := seen & group:
            raise UserError(f"{min(twice)} is in the data twice, under two sources or beside its own index")
        seen |= group


def _listed(packed: Packed, path: str, names: list[str] | None) -> dict[str, Any]:
    return {"path": path, "shards": names, "fingerprint": fingerprint(packed.shards)}


def _write_own(
    found: Sources,
    tokenizer: Any,
    folder: Path,
    number: int,
    field: str | None,
    limit: int,
    imaging: Imaging | None,
    chat_tokens: int,
) -> list[Path]:
    kept = _kept_in_place(found.files, field, limit)
    written = []
    if indexed := [file for file in found.files if file in kept]:
        written.append(folder / f"index-{number}")
        written[-1].mkdir(exist_ok=True)
        some = replace(found, files=indexed)
        write_in_place(some, spans_of(some, field), tokenizer, written[-1])
    if copied := [file for file in found.files if file not in kept]:
        written.append(folder / f"packed-{number}")
        files.remove(written[-1])
        written[-1].mkdir()
        write_packed(
            Sources(copied, notes=[] if kept else found.notes),
            tokenizer,
            written[-1],
            field=field,
            limit=limit,
            chat_tokens=chat_tokens,
            imaging=imaging,
        )
    return written


def _kept_in_place(found: Sequence[File], field: str | None, limit: int) -> set[File]:
    """Token ids, and text that is too large to copy and would all be read anyway. Never conversations.

    The first file of a kind in a folder speaks for the others.
    """
    alike: dict[tuple[str, type], list[File]] = {}
    for file in found:
        if layout := layout_of(file.name):
            alike.setdefault((dirname(file.location), layout), []).append(file)
    large = MAX_COPIED_BYTES < sum(file.size for file in found) <= CHARACTERS_PER_TOKEN * limit
    kept = set()
    for group in alike.values():
        with closing(read(group[0], group[0].location, field)) as reader:
            first = list(islice(reader, DOCUMENTS_LOOKED_AT))
        if not any(map(is_conversation, first)) and (large or any(isinstance(each, Tokens) for each in first)):
            kept.update(group)
    return kept
