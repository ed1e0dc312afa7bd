"""Telling tokens that are not the model's: ours where transformers disagrees, and ids that another tokenizer made."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby, pairwise
from typing import Any

from dsprune.data.chat import Template
from dsprune.data.documents import Document, Tokens
from dsprune.data.encoding import Encoder, TextEncoder
from dsprune.errors import UserError

SAMPLE_TOKENS = 2**13
MAX_DOCUMENTS = 64
MIN_CHANGED, MIN_DOCUMENTS = 16, 16  # less proves nothing
EDGE_TOKENS = 2  # a passage may begin or end inside a word or a character
MAX_CHANGED = 0.025  # right ids give up to 0.3%, even as a model sampled them


def check_tokens(tokenizer: Any) -> None:
    """Raise unless a text and a conversation get the tokens from us that they get from stock transformers."""
    encoder = Encoder(tokenizer)
    try:
        template = Template(tokenizer)
    except UserError:  # it has none that can be followed, which matters only once there is a conversation
        return
    encoder.check_chat(template)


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
    """A tokenizer cuts its own text the same way again. Other ids decode to fragments, which it joins differently.

    Each pair of neighbours counts once, so the joints of a template that was tokenized in parts weigh little.
    """
    pairs: set[tuple[int, int]] = set()
    changed: set[tuple[int, int]] = set()
    for passage in passages(sample, encoder):
        inner = set(pairwise(passage[EDGE_TOKENS:-EDGE_TOKENS]))
        pairs |= inner
        changed |= inner - set(pairwise(encoder.ids(encoder.backend.decode(passage))))
    if len(changed) < MIN_CHANGED or len(changed) <= MAX_CHANGED * len(pairs):
        return None
    start = encoder.backend.decode(sample[0].ids[:16].tolist())
    return f"{len(changed) / len(pairs):.1%} of their pairs change when decoded and encoded again. They read {start!r}"


def passages(sample: list[Tokens], encoder: TextEncoder) -> Iterator[list[int]]:
    """An equal share of each document, cut where parts may have been joined: at added tokens and at blanks."""
    is_joint = cache(lambda token: token in encoder.added or not encoder.backend.decode([token]).strip())
    for document in sample:
        for joint, ids in groupby(document.ids[: SAMPLE_TOKENS // len(sample)].tolist(), is_joint):
            if not joint:
                yield list(ids)
