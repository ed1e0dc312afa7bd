"""Telling token ids that another tokenizer made, even when all of them are in range."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby

from dsprune.data.documents import Document, Tokens
from dsprune.data.encoding import TextEncoder
from dsprune.errors import UserError

SAMPLE_TOKENS = 2**13
MAX_DOCUMENTS = 64
MIN_TOKENS, MIN_DOCUMENTS = 256, 16  # less proves nothing
PASSAGE_TOKENS = 256
EDGE_TOKENS = 2  # a passage may begin or end inside a word or a character
MAX_CHANGED = 0.05


def check_ids(documents: Iterable[Document], name: str, encoder: TextEncoder) -> None:
    """Judge a file by its first documents."""
    sample: list[Tokens] = []
    for document in documents:
        if not isinstance(document, Tokens) or len(sample) == MAX_DOCUMENTS:
            break
        if len(document.ids):
            encoder.check_range(document)
            sample.append(document)
        if sum(len(each.ids) for each in sample) > MAX_DOCUMENTS * SAMPLE_TOKENS:
            break
    if sample and (evidence := foreign_ending(sample, encoder) or foreign_spelling(sample, encoder)):
        raise UserError(
            f"{name}: the token ids look like another tokenizer's: {evidence}. Tokenize the text with this model's "
            "tokenizer. If the ids are right, give the file to `data index` or `data pack` with --trust-ids"
        )


def foreign_ending(sample: list[Tokens], encoder: TextEncoder) -> str | None:
    """An id that ends every document, and stands nowhere else, marks ends. It should not be a word."""
    whole = [document.ids for document in sample if document.closes]
    if len(whole) < MIN_DOCUMENTS:
        return None
    last = int(whole[0][-1])
    if last in encoder.added or any(ids[-1] != last or last in ids[1:-1] for ids in whole):
        return None
    text = encoder.backend.decode([last])
    if not any(map(str.isalnum, text)):  # text may well end in a stop or a line break
        return None
    return f"every document ends in id {last}, which is {text!r} here, while end of text is id {encoder.end_of_text}"


def foreign_spelling(sample: list[Tokens], encoder: TextEncoder) -> str | None:
    """A tokenizer cuts its own text the same way again. Other ids decode to fragments, which it joins differently."""
    changed = total = 0
    for passage in passages(sample, encoder):
        again = encoder.ids(encoder.backend.decode(passage))
        changed += max(0, (Counter(passage) - Counter(again)).total() - EDGE_TOKENS)
        total += len(passage)
        if total >= SAMPLE_TOKENS:
            break
    if total < MIN_TOKENS or changed <= MAX_CHANGED * total:
        return None
    start = encoder.backend.decode(sample[0].ids[:16].tolist())
    return f"{changed / total:.0%} of them change when decoded and encoded again, and they read {start!r}"


def passages(sample: list[Tokens], encoder: TextEncoder) -> Iterator[list[int]]:
    """An equal share of each document, cut at added tokens, around which text is encoded separately."""
    share = max(PASSAGE_TOKENS, SAMPLE_TOKENS // len(sample))
    for document in sample:
        for added, ids in groupby(document.ids[:share].tolist(), encoder.added.__contains__):
            if not added:
                yield list(ids)
