"""Writing a packed folder from raw files."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from dsprune.data.documents import Tokens
from dsprune.data.encoding import Encoder
from dsprune.data.gallery import GalleryWriter
from dsprune.data.holdout import Holdout
from dsprune.data.imaging import Imaging
from dsprune.data.in_place import TOKENIZER
from dsprune.data.packed import Packed, identity, write_index
from dsprune.data.selection import read_files
from dsprune.data.shards import SAMPLE_TOKENS, Shard, ShardWriter
from dsprune.data.sources import Sources, find_raw
from dsprune.errors import UserError
from dsprune.files import partial_path, publish, remove

SHARD_TOKENS = 2**26
KINDS = ("text", "chat")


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
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} exists and is not an empty folder. Choose another, or remove it")
        partial = partial_path(folder.resolve())
        if not resumable:
            remove(partial)
        partial.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            publish(folder.resolve())
        finally:
            if not resumable:
                remove(partial)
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
    encoder, notes = Encoder(tokenizer, imaging), list(found.notes)
    # By kind and by whether there are images, so that the held-out part has some of each.
    holdouts = {group: Holdout() for group in (("text", False), ("chat", False), ("chat", True))}
    with ExitStack() as stack:
        gallery = stack.enter_context(closing(GalleryWriter(folder)))
        series = {
            (split, kind): stack.enter_context(closing(Series(folder, split, kind, encoder.dtype)))
            for split in ("train", "held-out")
            for kind in KINDS
        }
        progress = stack.enter_context(
            tqdm(desc="tokenizing", unit=" tokens", unit_scale=True, delay=2, leave=False, disable=None)
        )
        raw = read_files(
            found.files, field, notes, limit, judge=None if trust_ids else encoder, chat_tokens=chat_tokens
        )
        for document in encoder.encode_all(raw, notes, workers):
            holdout = holdouts[document.kind, bool(document.images)]
            series["train", document.kind].extend(holdout.add(gallery.add(document) if document.images else document))
            progress.update(len(document.ids))
        for (kind, _), holdout in holdouts.items():
            training, held_out = holdout.finish()
            series["train", kind].extend(training)
            series["held-out", kind].extend(map(encoder.ended, held_out))  # passages of one file are not neighbours
        shards = [shard for one in series.values() for shard in one.finish()]
        images = gallery.finish(encoder.illustrator, notes)
    if not any(shard.split == "held-out" for shard in shards):
        cause = "too little data to keep a part aside" if shards else "no conversation has an assistant's response"
        if skipped := encoder.tally.notes():
            cause = f"too little data is left: {skipped[0]}"
        elif images:
            cause += ". Conversations about one image stay together"
        raise UserError(f"{found.title}: {cause}")
    tokenizer.save_pretrained((folder / TOKENIZER).parent)
    documents = {"-".join(group): one.documents for group, one in series.items()}
    write_index(
        folder,
        shards,
        tokenizer=identity(tokenizer, encoder.used_template),
        documents=documents,
        notes=notes,
        images=images,
        skipped_images=len(encoder.tally.names),
    )


class Series:
    """The shards of one split and kind. A conversation is a sample; text is joined and cut into equal samples."""

    def __init__(self, folder: Path, split: str, kind: str, dtype: np.dtype) -> None:
        self.folder, self.split, self.kind, self.dtype = folder, split, kind, dtype
        self.shards: list[Shard] = []
        self.writer: ShardWriter | None = None
        self.text = np.zeros(0, dtype)
        self.documents = 0

    def extend(self, documents: Iterable[Tokens]) -> None:
        for document in documents:
            self.documents += 1
            if self.kind == "chat":
                self.write(document)
                continue
            self.text = np.concatenate([self.text, document.ids])
            while len(self.text) >= SAMPLE_TOKENS:
                self.write(Tokens(self.text[:SAMPLE_TOKENS]))
                self.text = self.text[SAMPLE_TOKENS:]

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
        if self.writer:
            self.writer.file.close()
