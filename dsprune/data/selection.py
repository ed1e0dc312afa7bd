"""Reading the documents in raw files: all of them, or an even sample."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache, partial

from dsprune.data.documents import Document, is_conversation, is_empty
from dsprune.data.encoding import TextEncoder
from dsprune.data.formats import format_of
from dsprune.data.spreading import Spreader, read_file
from dsprune.data.storage import File
from dsprune.data.tokenizer_check import check_ids
from dsprune.errors import UserError

USUAL_COMPRESSION = 3
FILES_LOOKED_AT = 256


def read_files(
    files: Sequence[File],
    field: str | None,
    notes: list[str],
    limit: int | None,
    *,
    judge: TextEncoder | None = None,
    chat_tokens: float = 0,
) -> Iterator[Document]:
    """Every document, or about `limit` tokens of them, from places spread evenly over the files.

    Files of conversations give `chat_tokens` at least. Token ids must be like those that `judge` makes.
    """
    spreader, empty = Spreader(files, field, limit or math.inf, judge.end_of_text if judge else None), 0

    def take(file: File, tokens: float) -> Iterator[Document]:
        nonlocal empty
        found, gaps = False, spreader.gaps
        with closing(spreader.of_file(file, tokens)) as reader:
            documents, first = itertools.tee(reader)
            if judge:
                check_ids(first, file.location, judge)
            del first  # or tee would keep every document for it
            for document in documents:
                if is_empty(document):
                    empty += 1
                else:
                    found = True
                    yield document
        if not found and gaps == spreader.gaps:
            raise UserError(f"{file.location}: the file holds no text")

    dues = _dues(files, field, limit, chat_tokens) if limit else [math.inf] * len(files)
    yield from spreader.spread(zip(dues, (partial(take, file) for file in files), strict=True), spreader.least)
    if empty:
        notes.append(f"empty documents were left out: {empty:,}")
    if spreader.gaps:
        notes.append(f"only about {limit:,} tokens of the data were read, from places spread evenly over it")


def _dues(files: Sequence[File], field: str | None, limit: int, chat_tokens: float) -> list[float]:
    """The tokens to take from each file. Of a great many, one that is looked at speaks for its neighbours."""

    @cache
    def holds_conversations(file: File) -> bool:
        with closing(read_file(file, field)) as reader:
            return any(map(is_conversation, itertools.islice(reader, 1)))

    sizes = [file.size * (USUAL_COMPRESSION if format_of(file.name)[1] else 1) for file in files]
    step = math.ceil(len(files) / FILES_LOOKED_AT)
    chats = [size if chat_tokens and holds_conversations(files[at - at % step]) else 0 for at, size in enumerate(sizes)]
    total, chat_total = sum(sizes), sum(chats) or 1
    return [max(limit * size / total, chat_tokens * chat / chat_total) for size, chat in zip(sizes, chats, strict=True)]
