"""Showing what is in data, and which of its tokens are scored."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any

from dsprune.data.cache import Cache
from dsprune.data.documents import Conversation, Document, Text, Tokens, text_of
from dsprune.data.encoding import Encoder
from dsprune.data.imaging import Imaging
from dsprune.data.in_place import CACHE_BYTES, stored_backend
from dsprune.data.packed import Packed
from dsprune.data.preparing import MIN_TOKENS_READ
from dsprune.data.selection import read_files
from dsprune.data.sources import Sources, find
from dsprune.errors import UserError

SHOWN_CHARACTERS = 300  # of each scored or unscored stretch
REPEATS = re.compile(r"(<[^<>]+>)\1+")

Decode = Callable[[list[int]], str]


def inspect(
    sources: Sequence[str],
    tokenizer: Any | None,
    *,
    field: str | None = None,
    samples: int = 3,
    imaging: Imaging | None = None,
) -> str:
    """Counts, the tokenizer, and `samples` samples of text and of conversations, with scored tokens in ⟦ ⟧."""
    if samples < 0:
        raise UserError(f"--samples must be 0 or more, not {samples}")
    found = find(sources)
    sections = [packed_lines(packed, tokenizer, samples, imaging) for packed in found.folders()]
    if found.files:
        sections.append(raw_lines(found, tokenizer, field, samples, imaging))
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections)


def packed_lines(packed: Packed, tokenizer: Any | None, samples: int, imaging: Imaging | None) -> Iterator[str]:
    packed.check_files(every=True)
    if imaging:
        packed.check_imaging(imaging)
    if tokenizer is None:
        decode = partial(stored_backend(packed.folder).decode, skip_special_tokens=False)
    else:
        packed.check_tokenizer(tokenizer)
        decode = tokenizer.decode
    yield f"{packed.folder}: {'an index of files in place' if packed.in_place else 'a packed folder'}"
    yield from packed.summary()
    shown: list[Tokens] = []
    cache = Cache(CACHE_BYTES)
    for kind in ("text", "chat"):
        shards = (shard for shard in packed.shards if (shard.split, shard.kind) == ("train", kind))
        shown += islice((shard.sample(number, cache) for shard in shards for number in range(shard.samples)), samples)
    yield from sample_lines(shown, decode)


def raw_lines(
    found: Sources, tokenizer: Any | None, field: str | None, samples: int, imaging: Imaging | None
) -> Iterator[str]:
    notes = list(found.notes)
    encoder = None if tokenizer is None else Encoder(tokenizer, imaging)
    documents: Iterable[Document] = read_files(found.files, field, notes, MIN_TOKENS_READ, judge=encoder)
    if encoder:
        documents = encoder.encode_all(documents, notes, workers=None)
    counts: dict[str, Counter[str]] = {}
    shown = []
    for document in documents:
        kind, sizes = measure(document)
        counts.setdefault(kind, Counter()).update(documents=1, **sizes)
        if counts[kind]["documents"] <= samples:
            shown.append(document)
    yield f"{found.title}: raw data"
    if tokenizer is None:
        yield "tokenizer: none. Give --tokenizer to count tokens and see the loss mask"
    else:
        yield f"tokenizer: {tokenizer.name_or_path or 'unnamed'}"
    for kind, count in counts.items():
        yield f"{kind}: " + ", ".join(f"{name} {number:,}" for name, number in count.items())
    yield from (f"note: {note}" for note in notes)
    yield from sample_lines(shown, None if tokenizer is None else tokenizer.decode)


def measure(document: Document) -> tuple[str, dict[str, int]]:
    if isinstance(document, Text):
        return "text", {"characters": len(document.text)}
    if isinstance(document, Conversation):
        images = {"images": len(document.images)} if document.images else {}
        return "chat", {"messages": len(document.messages)} | images
    scored = {} if document.mask is None else {"scored": int(document.mask.sum())}
    if document.images:
        scored |= {"images": len(document.images), "image tokens": sum(math.prod(it.grid) for it in document.images)}
    return document.kind, {"tokens": len(document.ids)} | scored


def sample_lines(documents: list[Document] | list[Tokens], decode: Decode | None) -> Iterator[str]:
    if documents:
        yield "samples:" if decode is None else "samples, with the scored tokens in ⟦ ⟧:"
    for number, document in enumerate(documents, 1):
        yield f"{number}. {show(document, decode)}"


def show(document: Document, decode: Decode | None) -> str:
    if isinstance(document, Text):
        return shortened(document.text)
    if isinstance(document, Conversation):
        return " ".join(f"[{message['role']}] {shortened(text_of(message))}" for message in document.messages)
    ids = document.ids.tolist()
    mask = [True] * len(ids) if document.mask is None else document.mask.tolist()
    stretches = []
    for scored, pairs in groupby(zip(ids, mask, strict=True), lambda pair: pair[1]):
        stretch = [token for token, _ in pairs]
        text = (decode or str)(stretch)
        text = shortened(REPEATS.sub(counted, text) if document.images else text)
        stretches.append(f"⟦{text}⟧" if scored else text)
    return "".join(stretches)


def counted(repeats: re.Match[str]) -> str:
    return f"{repeats[1]}×{len(repeats[0]) // len(repeats[1])}"


def shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"


def printable(line: str) -> str:
    """Data must not be able to move the cursor or recolour the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)
