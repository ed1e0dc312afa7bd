"""Getting a run's data ready: what is used as it is, what is indexed in place, and what is packed."""

import math
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from fractions import Fraction
from itertools import islice
from pathlib import Path
from posixpath import dirname
from typing import Any

from dsprune import files
from dsprune.data import recognition, storage
from dsprune.data.copies import Documents, cuts_for, table_of
from dsprune.data.corpus import MANIFEST, VERSION, Corpus, opened
from dsprune.data.documents import CHARACTERS_PER_TOKEN, Tokens, is_conversation
from dsprune.data.encoding import Encoder
from dsprune.data.imaging import Imaging
from dsprune.data.indexing import spans_of, write_in_place
from dsprune.data.journal import remove_journal
from dsprune.data.layouts import layout_of
from dsprune.data.likeness import Likeness
from dsprune.data.packed import KINDS, Packed, identity
from dsprune.data.packing import new_folder, write_packed
from dsprune.data.readers import read
from dsprune.data.sources import Sources, absolute, find
from dsprune.data.spreading import cheap_bytes
from dsprune.data.stamps import Stamper
from dsprune.data.storage import File
from dsprune.data.versioned import digest, read_versioned, write_versioned
from dsprune.errors import UserError

BUDGETS_READ = 4
MIN_TOKENS_READ = 4_000_000
MAX_COPIED_BYTES = 2**32
DOCUMENTS_LOOKED_AT = 256
MAX_SEARCHED_TOKENS = 2**26  # for copies, in a folder that does not list its documents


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
    """Leave in `folder` what Corpus needs for a run of `tokens` tokens, unless it is there already.

    `weights` gives each source its share of the rows. Without them, all the data is one pool. Conversations
    are read for `chat_tokens` at least, however small their share. If a run has `begun` on what is there, other
    data is refused. Data for `scoring` is not taken from a training split where there is another.
    """
    shares = shares_of(weights, len(sources))
    groups = [list(map(absolute, group)) for group in ([sources] if weights is None else [[it] for it in sources])]
    manifest = read_versioned(str(folder / MANIFEST), VERSION) if (folder / MANIFEST).is_file() else None
    if manifest and begun:
        if [Fraction(source["share"]) for source in manifest["sources"]] != shares:
            raise UserError(f"the data in {folder} was prepared with other --data-weights")
        _keep(folder, manifest, recognition.resumed(folder, manifest, groups, tokenizer, field), tokenizer, imaging)
        return
    found = [find(group, scoring=scoring) for group in groups]
    given = [[_checked(packed, tokenizer, imaging) for packed in each.folders()] for each in found]
    _check_distinct(found, given)
    encoder, pictures = Encoder(tokenizer), imaging and [imaging.kind, imaging.settings, imaging.most_bad]
    words = identity(tokenizer, with_template=True) | {"name": None, "rules": encoder.backend.to_str()}
    recipe = digest([field, str(tokens), str(chat_tokens), scoring, list(map(str, shares)), words, repr(pictures)])
    if manifest and manifest.get("recipe") == recipe:
        with suppress(UserError):
            _keep(folder, manifest, recognition.unchanged(folder, manifest, groups, found), tokenizer, imaging)
            # The images that records name have no stamps, so only packing them again can tell.
            if not (any(each.files for each in found) and Corpus(folder).has_images):
                return
    if manifest:
        files.remove(folder)
    with new_folder(folder, resumable=True) as partial:
        try:
            listed: list[dict[str, Any]] = []
            for number, (group, share, each, ready) in enumerate(zip(groups, shares, found, given, strict=True)):
                limit = max(math.ceil(BUDGETS_READ * tokens * share), MIN_TOKENS_READ)
                stamper = Stamper.suited_to(each.files + each.validation)
                stamps = list(map(list, stamper.stamps(each.files, each.validation)))
                parts = [_listed(packed, packed.folder, each) for packed in ready]
                for own in _write_own(each, tokenizer, partial, number, field, limit, imaging, 2 * chat_tokens):
                    parts.append(_listed(Packed(str(own)), own.name, each))
                listed.append({"name": " ".join(group), "given": group, "share": str(share), "parts": parts})
                listed[-1] |= {"stamper": list(stamper), "files": stamps}
            parts = [part for source in listed for part in source["parts"]]
            for leftover in set(partial.iterdir()) - {partial / part["path"] for part in parts}:
                files.remove(leftover)
            notes = [note for each in found for note in each.notes]
            notes += _cut_copies(partial, parts, encoder) if len(parts) > 1 and not scoring else []
            content = {"tokens": tokens, "bos": encoder.bos, "recipe": recipe, "notes": notes, "sources": listed}
            write_versioned(partial / MANIFEST, VERSION, content)
        except UserError:
            files.remove(partial)
            raise
    for index in folder.glob("index-*"):
        remove_journal(index)


def _keep(folder: Path, before: dict[str, Any], now: dict[str, Any], tokenizer: Any, imaging: Imaging | None) -> None:
    """Go on with what is prepared, and remember where its files are now."""
    for part in (part for source in now["sources"] for part in source["parts"]):
        _checked(opened(folder, part), tokenizer, imaging)
    if now != before:
        write_versioned(folder / MANIFEST, VERSION, now | {"version": VERSION})


def _cut_copies(folder: Path, parts: list[dict[str, Any]], encoder: Encoder) -> list[str]:
    """Mark in the parts what one would train on and another holds out. Returns notes."""
    every = [opened(folder, part) for part in parts]
    folders = {packed.folder: packed for packed in every}  # two sources may be shards of one
    likeness, notes = Likeness(encoder.backend), []
    for kind in KINDS:
        compared, having = [], [packed for packed in folders.values() if packed.of_kind(kind)]
        for packed in having if len(having) > 1 else ():
            shards = packed.of_kind(kind)
            if packed.lists_documents:
                compared.append(Documents(packed.folder, shards))
            elif sum(shard.tokens for shard in shards) <= MAX_SEARCHED_TOKENS:
                compared.append(Documents(packed.folder, shards, table_of(shards, likeness, encoder.end_of_text)))
            else:
                notes.append(f"{packed.folder} is from release 0.1.0. Make it again to have it searched for copies")
        found = dict(zip((it.folder for it in compared), cuts_for(compared), strict=True)) if compared[1:] else {}
        for packed, part in zip(every, parts, strict=True):
            if cuts := found.get(packed.folder):
                part.setdefault("cuts", {})[kind] = cuts
    return notes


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


def _listed(packed: Packed, path: str, found: Sources) -> dict[str, Any]:
    part = {"path": path, "shards": found.packed.get(path), "fingerprint": packed.fingerprint}
    return part | ({"is_validation": True} if path in found.packed_validation else {})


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
        some = Sources(indexed)
        write_in_place(some, spans_of(some, field), tokenizer, written[-1], is_validated=found.has_validation)
    if (copied := [file for file in found.files if file not in kept]) or found.validation:
        written.append(folder / f"packed-{number}")
        files.remove(written[-1])
        written[-1].mkdir()
        write_packed(
            replace(found, files=copied, notes=[]),
            tokenizer,
            written[-1],
            field=field,
            limit=limit,
            chat_tokens=chat_tokens,
            imaging=imaging,
        )
    return written


def _kept_in_place(found: Sequence[File], field: str | None, limit: int) -> set[File]:
    """Token ids, and text that is too large to copy. Never conversations, nor much data of which little is needed.

    The first file of a kind in a folder speaks for the others.
    """
    size = sum(file.size for file in found)
    if size > max(cheap_bytes(found), CHARACTERS_PER_TOKEN * limit):
        return set()
    alike: dict[tuple[str, type], list[File]] = {}
    for file in found:
        if layout := layout_of(file.name):
            alike.setdefault((dirname(file.location), layout), []).append(file)
    large = MAX_COPIED_BYTES < size <= CHARACTERS_PER_TOKEN * limit
    kept = set()
    for group in alike.values():
        with closing(read(group[0], group[0].location, field)) as reader:
            first = list(islice(reader, DOCUMENTS_LOOKED_AT))
        if not any(map(is_conversation, first)) and (large or any(isinstance(each, Tokens) for each in first)):
            kept.update(group)
    return kept
