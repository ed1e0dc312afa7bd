"""Writing a packed folder from raw files."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dsprune import files
from dsprune.console import Meter
from dsprune.data import holdout
from dsprune.data.copies import ALL_COPIES, COPIES_NOTE
from dsprune.data.documents import Document, Tokens
from dsprune.data.encoding import Encoder
from dsprune.data.gallery import GalleryWriter
from dsprune.data.holdout import Holdout, Known
from dsprune.data.imaging import Imaging
from dsprune.data.in_place import TOKENIZER
from dsprune.data.likeness import ONE_ROW, ROW, Likeness, table_name
from dsprune.data.packed import KINDS, Packed, identity, write_index
from dsprune.data.selection import read_files
from dsprune.data.shards import SAMPLE_TOKENS, Shard, ShardWriter
from dsprune.data.sources import Sources, find_raw
from dsprune.data.stamps import glimpse
from dsprune.data.storage import File
from dsprune.errors import UserError

SHARD_TOKENS = 2**26
FILES_NAMED = 1024


def pack(
    sources: Sequence[str],
    tokenizer: Any,
    out: Path,
    *,
    field: str | None = None,
    workers: int | None = None,
    trust_ids: bool = False,
    imaging: Imaging | None = None,
) -> str:
    """Tokenize raw files into the new folder `out`, and return a short report."""
    found = find_raw(sources)
    folder = out.resolve()  # `out` may be the working directory, which is about to be replaced
    with new_folder(out) as partial:
        write_packed(found, tokenizer, partial, field=field, workers=workers, trust_ids=trust_ids, imaging=imaging)
    return "\n".join([f"packed into {out}", *Packed(str(folder)).summary()])


@contextmanager
def new_folder(folder: Path, *, resumable: bool = False) -> Iterator[Path]:
    """A folder that appears whole or not at all, where there is nothing yet.

    If `resumable`, the block finds what an earlier one had written when it was stopped.
    """
    target = folder.resolve()
    try:
        with files.exclusive(target):
            if target.exists() and (not target.is_dir() or any(target.iterdir())):
                raise UserError(f"{folder} exists and is not an empty folder. Choose another, or remove it")
            if not resumable:
                files.remove(files.partial_path(target))
            partial = files.make_partial_folder(target)
            try:
                yield partial
                files.publish(target)
            finally:
                if not resumable:
                    files.remove(partial)
    except OSError as error:
        raise UserError(f"cannot write {folder}: {error.strerror}") from error


def write_packed(
    found: Sources,
    tokenizer: Any,
    folder: Path,
    *,
    field: str | None,
    workers: int | None = None,
    limit: int | None = None,
    chat_tokens: int = 0,
    trust_ids: bool = False,
    imaging: Imaging | None = None,
) -> None:
    """Nothing is held out of data that has a validation split."""
    encoder, notes = Encoder(tokenizer, imaging), list(found.notes)
    likeness = Likeness(encoder.backend)
    with ExitStack() as stack:
        gallery = stack.enter_context(closing(GalleryWriter(folder)))
        series = {
            (split, kind): stack.enter_context(closing(Series(folder, split, kind, encoder.dtype)))
            for split in ("train", "held-out")
            for kind in KINDS
        }
        meter = stack.enter_context(Meter("tokenizing", unit="tokens"))

        def raw(some: list[File], most: int | None, notes: list[str], chat_tokens: int = 0) -> Iterator[Document]:
            return read_files(some, field, notes, most, judge=None if trust_ids else encoder, chat_tokens=chat_tokens)

        def encoded(documents: Iterator[Document], notes: list[str]) -> Iterator[Tokens]:
            for document in encoder.encode_all(documents, notes, workers):
                meter.advance(len(document.ids))
                yield gallery.add(document) if document.images else with_bos(document, encoder)

        validation = list(encoded(raw(found.validation, holdout.MAX_TOKENS, []), [])) if found.validation else []
        documents = encoded(raw(found.files, limit, notes, chat_tokens), notes)
        if found.has_validation:
            sorted_out = beside_validation(documents, validation, likeness, notes)
        else:
            sorted_out = with_holdout(documents, likeness)
        for split, (document, alike) in sorted_out:
            # Held-out passages of one file are not neighbours.
            series[split, document.kind].add(encoder.ended(document) if split == "held-out" else document, alike)
        shards = [shard for one in series.values() for shard in one.finish()]
        for kind in KINDS:
            series["train", kind].join_table(series["held-out", kind])
        images = gallery.finish(encoder.illustrator, notes)
    splits = {shard.split for shard in shards}
    if found.files and found.has_validation and "train" not in splits:
        raise UserError(f"{found.title}: {ALL_COPIES}, or has nothing to score")
    if "held-out" not in splits and not found.packed_validation:
        cause = "too little data to keep a part aside"
        if found.validation or not shards:
            cause = "no conversation has an assistant's response"
        if skipped := encoder.tally.notes():
            cause = f"too little data is left: {skipped[0]}"
        elif images:
            cause += ". Conversations about one image stay together"
        raise UserError(f"{found.validation[0].location if found.validation else found.title}: {cause}")
    save_tokenizer(tokenizer, (folder / TOKENIZER).parent)
    write_index(
        folder,
        shards,
        tokenizer=identity(tokenizer, encoder.used_template),
        documents={"-".join(group): one.documents for group, one in series.items()},
        made_from=[(file.name, file.size, glimpse(file)) for file in found.files[:FILES_NAMED]],
        raw_files=len(found.files),
        has_validation=bool(found.validation),
        notes=notes,
        images=images,
        skipped_images=len(encoder.tally.names),
    )


def with_bos(document: Tokens, encoder: Encoder) -> Tokens:
    """A conversation that came as token ids may lack it. Text gets it when it is cut into windows."""
    if document.mask is None or not (bos := encoder.missing_bos(document.ids[:1].tolist())):
        return document
    return replace(document, ids=np.insert(document.ids, 0, bos), mask=np.insert(document.mask, 0, False))


def with_holdout(documents: Iterable[Tokens], likeness: Likeness) -> Iterator[tuple[str, Known]]:
    """Each document with its split."""
    # By kind and by whether there are images, so that the held-out part has some of each.
    holdouts = {group: Holdout(likeness.of) for group in (("text", False), ("chat", False), ("chat", True))}
    family = None
    for document in documents:
        if document.family is None or document.family != family:
            chosen, family = holdouts[document.kind, bool(document.images)], document.family
        yield from (("train", known) for known in chosen.add(document))
    for training, held_out in map(Holdout.finish, holdouts.values()):
        yield from (("train", known) for known in training)
        yield from (("held-out", known) for known in held_out)


def beside_validation(
    documents: Iterable[Tokens], validation: list[Tokens], likeness: Likeness, notes: list[str]
) -> Iterator[tuple[str, Known]]:
    held_out = [Known(document, likeness.of(document)) for document in validation]
    yield from (("held-out", known) for known in held_out)
    barred, copies = {tie for known in held_out for tie in known.ties}, 0
    for document in documents:
        if barred.isdisjoint((known := Known(document, likeness.of(document))).ties):
            yield "train", known
        else:
            copies += 1
    if copies:
        notes.append(COPIES_NOTE.format(copies))


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Without the paths from which it was loaded."""
    tokenizer.save_pretrained(folder)
    config = json.loads((path := folder / "tokenizer_config.json").read_bytes())
    public = {key: value for key, value in config.items() if not key.endswith(("name_or_path", "_file"))}
    path.write_text(json.dumps(public, indent=2))


class Series:
    """The shards of one split and kind. A conversation is a sample; text is joined and cut into equal samples."""

    def __init__(self, folder: Path, split: str, kind: str, dtype: np.dtype) -> None:
        self.folder, self.split, self.kind, self.dtype = folder, split, kind, dtype
        self.shards: list[Shard] = []
        self.writer: ShardWriter | None = None
        self.text = np.zeros(0, dtype)
        self.documents = self.size = 0
        self.table = (folder / (table_name(kind) + ".held-out" * (split == "held-out"))).open("w+b")

    def add(self, document: Tokens, likeness: int) -> None:
        size = len(document.ids) if self.kind == "text" else 1
        self.table.write(ONE_ROW.pack(likeness, self.size, size))
        self.documents, self.size = self.documents + 1, self.size + size
        if self.kind == "chat":
            self.write(document)
            return
        self.text = np.concatenate([self.text, document.ids])
        while len(self.text) >= SAMPLE_TOKENS:
            self.write(Tokens(self.text[:SAMPLE_TOKENS]))
            self.text = self.text[SAMPLE_TOKENS:]

    def join_table(self, later: "Series") -> None:
        """Leave one table for both, or none if they are empty."""
        later.table.seek(0)
        rows = np.frombuffer(later.table.read(), ROW).copy()
        rows["start"] += self.size
        self.table.write(rows.tobytes())
        for unused in [later] if self.table.tell() else [later, self]:
            unused.table.close()
            Path(unused.table.name).unlink()

    def write(self, sample: Tokens) -> None:
        if self.writer is None:
            self.writer = ShardWriter(self.folder, self.split, self.kind, len(self.shards), self.dtype)
        self.writer.add(sample)
        if self.writer.tokens >= SHARD_TOKENS:
            self.shards.append(self.writer.finish())
            self.writer = None

    def finish(self) -> list[Shard]:
        if len(self.text):
            self.write(Tokens(self.text))
        return [*self.shards, self.writer.finish()] if self.writer else self.shards

    def close(self) -> None:
        self.table.close()
        if self.writer:
            self.writer.file.close()
