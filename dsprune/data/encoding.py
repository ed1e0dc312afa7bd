"""Turning documents into tokens, on several threads."""

import copy
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from dsprune.data.attachments import MARKER
from dsprune.data.chat import Span, Template
from dsprune.data.documents import Conversation, Document, Text, Tokens, estimated_tokens, text_of
from dsprune.data.illustrating import Illustrator, Spoilt, Tally
from dsprune.data.imaging import Imaging
from dsprune.errors import UserError

BATCH_TOKENS = 2**15
BATCH_IMAGES = 8  # whose bytes are held until their turn comes
MAX_DEFAULT_WORKERS = 16
# An instruct model's eos_token often ends a turn, while one of these divided its pre-training documents.
END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")


class TextEncoder:
    """Encodes text and token ids. It needs only what an index stores."""

    def __init__(self, backend: Any, bos: list[int], end_of_text: int) -> None:
        self.backend, self.bos, self.end_of_text = backend, bos, end_of_text
        self.added = frozenset(backend.get_added_tokens_decoder())
        self.size = max(backend.get_vocab().values()) + 1
        self.dtype = np.dtype("<u2" if self.size <= 2**16 else "<u4")

    def ids(self, text: str) -> list[int]:
        return self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def missing_bos(self, ids: list[int]) -> list[int]:
        return [] if ids[:1] == self.bos else self.bos

    def plain(self, document: Text | Tokens) -> Tokens:
        if isinstance(document, Text):
            ids = self.ids(document.text)
            tokens = Tokens(np.array(self.missing_bos(ids) + ids if document.opens else ids, self.dtype))
            return self.ended(tokens) if document.closes else tokens
        self.check_range(document)
        tokens = Tokens(document.ids.astype(self.dtype), document.mask)
        return self.ended(tokens) if document.closes and self.end_of_text not in tokens.ids else tokens

    def check_range(self, document: Tokens) -> None:
        wrong = document.ids[(document.ids < 0) | (document.ids >= self.size)]
        if len(wrong):
            raise UserError(
                f"{document.where}: token id {wrong[0]} is outside the tokenizer's range, 0 to {self.size - 1}. "
                "Was the data made with another tokenizer?"
            )

    def ended(self, tokens: Tokens) -> Tokens:
        """Text with the end-of-text token last. A conversation ends as its template has it."""
        if tokens.mask is not None or self.end_of_text in tokens.ids[-1:]:
            return tokens
        return Tokens(np.append(tokens.ids, self.dtype.type(self.end_of_text)))


class Encoder(TextEncoder):
    def __init__(self, tokenizer: Any, imaging: Imaging | None = None) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(f"the tokenizer of {tokenizer.name_or_path} has no tokenizer.json form, which is needed")
        # A tokenizer.json may come with truncation or padding switched on.
        backend = copy.deepcopy(tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()
        added = tokenizer.get_added_vocab()
        end_of_text = next((added[name] for name in END_OF_TEXT if name in added), tokenizer.eos_token_id)
        if end_of_text is None:
            raise UserError(f"the tokenizer of {tokenizer.name_or_path} has no end-of-text token (eos_token)")
        bos = [tokenizer.bos_token_id] if backend.encode("a").ids[0] == tokenizer.bos_token_id else []
        super().__init__(backend, bos, end_of_text)
        self.tokenizer, self.used_template = tokenizer, False
        self.illustrator = Illustrator(imaging, self) if imaging else None
        self.tally = Tally(imaging.most_bad if imaging else 0)

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer)

    def encode(self, document: Document) -> Tokens | Spoilt:
        return self.conversation(document) if isinstance(document, Conversation) else self.plain(document)

    def conversation(self, document: Conversation) -> Tokens | Spoilt:
        if document.images and not self.illustrator:
            raise UserError(
                f"{document.where}: this has an image, and {self.tokenizer.name_or_path or 'the model'} takes none "
                "that dsprune supports. Use a Qwen2.5-VL or SmolVLM model, or choose plain text with --field"
            )
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{document.where}: this is a conversation, and {self.tokenizer.name_or_path or 'the tokenizer'} has "
                "no chat template. Use an instruct model, or choose a field of plain text with --field"
            )
        self.used_template = True
        if not self.illustrator:
            return self.masked(*self.template.responses(document))[0]
        text, spans, places = self.illustrator.responses(self.template, document)
        tokens, stops = self.masked(text, spans)
        images = self.illustrator.check(document) if places else []
        if isinstance(images, Spoilt):
            return images
        return self.illustrator.expanded(tokens, np.searchsorted(stops, places, "right").tolist(), images)

    def masked(self, text: str, spans: list[Span]) -> tuple[Tokens, np.ndarray]:
        """The tokens, and the character at which each stops."""
        (encoded,) = self.backend.encode_batch([text], add_special_tokens=False)
        starts, stops = np.array(encoded.offsets).reshape(-1, 2).T
        before = self.missing_bos(encoded.ids)
        mask = np.zeros(len(before) + len(starts), bool)
        for start, stop in spans:
            # Some tokenizers report a token of spaces as having no width.
            mask[len(before) :] |= (starts < stop) & ((stops > start) | (starts >= start))
        return Tokens(np.array(before + encoded.ids, self.dtype), mask), np.pad(stops, (len(before), 0))

    def encode_all(self, documents: Iterable[Document], notes: list[str], workers: int | None) -> Iterator[Tokens]:
        """The documents' tokens, in order, without the conversations that have no response or a bad image."""
        unanswered = 0
        for tokens in self.in_parallel(noting_markers(documents, notes) if self.illustrator else documents, workers):
            self.tally.add(tokens)
            if isinstance(tokens, Spoilt):
                continue
            if tokens.mask is None or tokens.mask[1:].any():
                yield tokens
            else:
                unanswered += 1
        self.tally.judge()
        notes += self.tally.notes()
        if unanswered:
            notes.append(f"conversations with no response were left out: {unanswered:,}")

    def in_parallel(self, documents: Iterable[Document], workers: int | None) -> Iterator[Tokens | Spoilt]:
        workers = worker_count(workers)
        waiting: deque[Future[list[Tokens | Spoilt]]] = deque()
        with own_threads_only(), ThreadPoolExecutor(workers) as pool:
            for batch in batches(documents):
                waiting.append(pool.submit(list, map(self.encode, batch)))
                if len(waiting) > 2 * workers:
                    yield from waiting.popleft().result()
            for future in waiting:
                yield from future.result()


def noting_markers(documents: Iterable[Document], notes: list[str]) -> Iterator[Document]:
    """A marker with no image may mean that the images are in a field of another name."""
    count, first = 0, ""
    for document in documents:
        if isinstance(document, Conversation):
            asked = (text_of(message) for message in document.messages if message["role"] != "assistant")
            if sum(text.count(MARKER) for text in asked) > len(document.images):
                count, first = count + 1, first or document.where
        yield document
    if count:
        notes.append(f"conversations in which {MARKER} has no image and is read as text: {count:,}, such as {first}")


def worker_count(workers: int | None) -> int:
    if workers is None:
        return min(len(os.sched_getaffinity(0)), MAX_DEFAULT_WORKERS)
    if workers < 1:
        raise UserError(f"--workers must be at least 1, not {workers}")
    return workers


def batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch, size = [], 0.0
    for document in documents:
        batch.append(document)
        size += estimated_tokens(document, BATCH_TOKENS // BATCH_IMAGES) + 1
        if size >= BATCH_TOKENS:
            yield batch
            batch, size = [], 0.0
    yield batch


@contextmanager
def own_threads_only() -> Iterator[None]:
    """The library's batch calls release the GIL. Its own pool cannot be resized, and would ignore --workers."""
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("TOKENIZERS_PARALLELISM", None)
        else:
            os.environ["TOKENIZERS_PARALLELISM"] = before
