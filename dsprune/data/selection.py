"""Choosing which of the documents in raw files are read."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing

from dsprune.data.documents import Document, estimated_tokens, is_conversation, is_empty
from dsprune.data.encoding import TextEncoder
from dsprune.data.formats import format_of
from dsprune.data.readers import read
from dsprune.data.storage import File
from dsprune.data.tokenizer_check import check_ids
from dsprune.errors import UserError

USUAL_COMPRESSION = 3
USUAL_IMAGE_TOKENS = 128


def read_files(
    files: Sequence[File],
    field: str | None,
    notes: list[str],
    limit: int | None,
    *,
    judge: TextEncoder | None = None,
    chat_tokens: float = 0,
) -> Iterator[Document]:
    """Every document, or about `limit` tokens of them, from the start of each file in proportion to its size.

    Conversations are read beyond that until there are `chat_tokens` of them.
    Token ids must be like those that `judge` makes.
    """
    sizes = [file.size * (USUAL_COMPRESSION if format_of(file.name)[1] else 1) for file in files]
    per_byte = float("inf") if limit is None else limit / sum(sizes)
    allowance, whole, empty = 0.0, True, 0
    for file, size in zip(files, sizes, strict=True):
        allowance += per_byte * size
        if allowance <= 0 and chat_tokens <= 0:
            whole = False
            continue
        found = False
        with closing(read(file, file.location, field)) as reader:
            documents, first = itertools.tee(reader)
            if judge:
                check_ids(first, file.location, judge)
            del first  # or tee would keep every document for it
            for document in documents:
                if is_empty(document):
                    empty += 1
                    continue
                found = True
                is_wanted = chat_tokens > 0 and is_conversation(document)
                if allowance <= 0 and not is_wanted:
                    whole = False
                    break
                tokens = estimated_tokens(document, USUAL_IMAGE_TOKENS)
                allowance, chat_tokens = allowance - tokens * (allowance > 0), chat_tokens - tokens * is_wanted
                yield document
        if not found:
            raise UserError(f"{file.location}: the file holds no text")
    if empty:
        notes.append(f"empty documents were left out: {empty:,}")
    if not whole:
        notes.append(f"only about {limit:,} tokens of the data were read, from the start of each file")
