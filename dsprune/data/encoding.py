"""Turning documents into tokens, on several threads."""

import copy
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tokenizers.models import WordLevel

from dsprune.data.attachments import MARKER
from dsprune.data.chat import Template
from dsprune.data.documents import Conversation, Document, Text, Tokens, digest_of, estimated_tokens, is_scored, text_of
from dsprune.data.illustrating import Illustrator, Spoilt, Tally
from dsprune.data.imaging import Imaging
from dsprune.data.losses import Audit, Loss, Losses, PartlyRead
from dsprune.data.messages import turn
from dsprune.data.responses import Renderer, Span
from dsprune.data.searching import words_of
from dsprune.data.windows import WINDOW, windows
from dsprune.errors import UserError, blaming

BATCH_TOKENS = 2**15
BATCH_IMAGES = 8  # whose bytes are held until their turn comes
MAX_DEFAULT_WORKERS = 16
MAX_WAITING_TOKENS = 2**24  # so that many workers do not each hold very long documents
# An instruct model's eos_token often ends a turn, while one of these divided its pre-training documents.
END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")
PROBE = "Two  spaces, 12345 numbers\n\tand an é."
SPELT_CHARACTERS = 1024  # of a document, that are decoded again
SPELT_FIRST = 64  # documents; after these, one of each batch


class Encoded(NamedTuple):
    sequences: list[Tokens] | Spoilt
    losses: Losses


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
            if len(document.text) <= WINDOW:
                ids = np.array(self.ids(document.text), self.dtype)
            else:
                ids = np.concatenate([part.ids.astype(self.dtype) for part in windows(self.backend, document.text)])
            before = self.missing_bos(ids[:1].tolist()) if document.opens else []
            tokens = Tokens(np.concatenate([np.array(before, self.dtype), ids]) if before else ids)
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
        if tokens.mask is not None or tokens.ids[-1:].tolist() == [self.end_of_text]:
            return tokens
        return Tokens(np.concatenate([tokens.ids, np.array([self.end_of_text], self.dtype)]))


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
        probe = backend.encode("a")
        bos = probe.ids[:1] if probe.special_tokens_mask[0] or probe.ids[0] == tokenizer.bos_token_id else []
        super().__init__(backend, bos, end_of_text)
        self.tokenizer, self.used_template = tokenizer, False
        self.illustrator = Illustrator(imaging, self) if imaging else None
        self.tally = Tally(imaging.most_bad if imaging else 0)
        self.can_decode = backend.decoder is not None or isinstance(backend.model, WordLevel)
        self.check_text()

    @property
    def name(self) -> str:
        return self.tokenizer.name_or_path or "the model"

    @cached_property
    def template(self) -> Template:
        template = Template(self.tokenizer)
        self.check_chat(template)
        return template

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.template)

    def check_text(self) -> None:
        """Ending a document is up to us, so a tokenizer's own end token is left aside."""
        with blaming(f"the tokenizer of {self.name} cannot encode text"):
            stock = self.tokenizer(PROBE)["input_ids"]
        ours = self.plain(Text(PROBE, closes=False)).ids.tolist()
        self.compare("a text", ours, stock[:-1] if len(stock) > len(ours) and stock[-1] in self.added else stock)

    def check_chat(self, template: Template) -> None:
        """A template that leaves BOS to the tokenizer has none in `apply_chat_template`, and gets it here."""
        messages = [turn("user", PROBE), turn("assistant", "Yes.")]
        with blaming(f"the tokenizer of {self.name} cannot encode a conversation"):
            stock = self.tokenizer.apply_chat_template(template.shaped(messages), tokenize=True, return_dict=False)
        ours = self.masked(template.render(messages), [])[0].ids.tolist()
        self.compare("a conversation", ours, self.missing_bos(stock) + stock)

    def compare(self, what: str, ours: list[int], stock: list[int]) -> None:
        if ours != stock:
            at = next(at for at in range(len(ours) + 1) if ours[at : at + 1] != stock[at : at + 1])
            raise UserError(
                f"the tokenizer of {self.name} does more than its tokenizer.json says, so the model would be pruned "
                f"on other tokens than it sees at inference. From token {at} of {what}, transformers gives "
                f"{stock[at : at + 4]} and dsprune {ours[at : at + 4]}"
            )

    def encode(self, document: Document, spell: bool = False) -> Encoded:
        """With `spell`, the start of the document is decoded again, to count the words that its tokens lose."""
        losses = Losses(document.where, unused=() if isinstance(document, Tokens) else document.unused)
        if spell and self.can_decode and not isinstance(document, Tokens):
            self.spell(document, losses)
        if not isinstance(document, Conversation):
            return Encoded([self.plain(document)], losses)
        lost = document.lost if isinstance(document, PartlyRead) else ()
        for loss in lost:
            losses.add(loss)
        sequences = self.conversation(document, losses)
        if sequences == [] and not losses.responses and Loss.BAD_CALLS not in lost:
            answered = any(message["role"] == "assistant" for message in document.messages)
            losses.add(Loss.UNWANTED if answered else Loss.UNANSWERED)
        return Encoded(sequences, losses)

    def spell(self, document: Text | Conversation, losses: Losses) -> None:
        text = document.text if isinstance(document, Text) else " ".join(map(text_of, document.messages))
        words = words_of(text := text[:SPELT_CHARACTERS])
        lost = words - words_of(self.backend.decode(self.ids(text), skip_special_tokens=False))
        losses.words, losses.misspelt = words.total(), lost.total()
        if lost:
            losses.add(Loss.WORDS, remark=repr(next(iter(lost))[:40]))

    def conversation(self, document: Conversation, losses: Losses) -> list[Tokens] | Spoilt:
        if document.images and not self.illustrator:
            raise UserError(
                f"{document.where}: this has an image, and {self.name} takes none that dsprune supports. Use a "
                "Qwen2.5-VL or SmolVLM model, or choose plain text with --field"
            )
        if not self.tokenizer.chat_template:
            return self.without_template(document)
        self.used_template = True
        if not self.illustrator:
            renderings = self.renderer.renderings(document, losses)
            return related([self.masked(each.text, each.spans)[0] for each in renderings])
        illustrated = self.illustrator.renderings(self.renderer, document, losses)
        images = self.illustrator.check(document) if illustrated else []
        if isinstance(images, Spoilt):
            return images
        sequences = []
        for rendering, characters in illustrated:
            tokens, places = self.masked(rendering.text, rendering.spans, characters)
            sequences.append(self.illustrator.expanded(tokens, places, images[: len(places)]))
        return related(sequences)

    def without_template(self, document: Conversation) -> list[Tokens]:
        if not any(map(is_scored, document.messages)):
            return []
        if not document.plain:
            raise UserError(
                f"{document.where}: this is a conversation, and {self.name} has no chat template. Use an instruct "
                'model, or give each exchange as {"prompt": ..., "response": ...}, which is then read as plain text'
            )
        return [self.plain(Text(document.plain))]

    def masked(self, text: str, spans: list[Span], characters: Sequence[int] = ()) -> tuple[Tokens, list[int]]:
        """The tokens, and the places of those that hold `characters`."""
        starts, stops = np.array([*spans, (len(text) + 1, len(text) + 1)]).T
        ids, masks, places = [], [], np.zeros(len(characters), int)
        for window in windows(self.backend, text):
            nearest = starts[np.searchsorted(stops, window.starts, "right")]
            # Some tokenizers report a token of spaces as having no width.
            masks.append((window.stops > nearest) | (window.starts >= nearest))
            ids.append(window.ids.astype(self.dtype))
            if characters:
                places += np.searchsorted(window.stops, characters, "right")
        before = np.array(self.missing_bos(ids[0][:1].tolist()), self.dtype)
        mask = np.concatenate([np.zeros(len(before), bool), *masks])
        return Tokens(np.concatenate([before, *ids]), mask), (places + len(before)).tolist()

    def encode_all(self, documents: Iterable[Document], notes: list[str], workers: int | None) -> Iterator[Tokens]:
        """The documents' tokens, in order. What they lack of the documents is in `notes` once all are given."""
        audit = Audit()
        documents = noting_markers(documents, notes) if self.illustrator else documents
        for sequences, losses in self.in_parallel(documents, workers):
            if isinstance(sequences, Spoilt):
                self.tally.add(sequences)
                continue
            for tokens in sequences:
                self.tally.add(tokens)
                if tokens.mask is None or tokens.mask[1:].any():
                    yield tokens
                else:
                    losses.add(Loss.UNANSWERED)
            audit.add(losses)
        self.tally.judge()
        audit.judge()
        notes += self.tally.notes() + audit.notes()

    def in_parallel(self, documents: Iterable[Document], workers: int | None) -> Iterator[Encoded]:
        workers, done = worker_count(workers), 0
        waiting: deque[tuple[Future[list[Encoded]], float]] = deque()
        with own_threads_only(), ThreadPoolExecutor(workers) as pool:
            for batch, size in batches(documents):
                spelt = [place == 0 or done + place < SPELT_FIRST for place in range(len(batch))]
                waiting.append((pool.submit(list, map(self.encode, batch, spelt)), size))
                done += len(batch)
                while len(waiting) > 2 * workers or sum(size for _, size in waiting) > MAX_WAITING_TOKENS:
                    yield from waiting.popleft()[0].result()
            for future, _ in waiting:
                yield from future.result()


def related(sequences: list[Tokens]) -> list[Tokens]:
    if len(sequences) < 2:
        return sequences
    family = digest_of(sequences[0].ids.tobytes())
    return [replace(tokens, family=family) for tokens in sequences]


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


def batches(documents: Iterable[Document]) -> Iterator[tuple[list[Document], float]]:
    batch, size = [], 0.0
    for document in documents:
        batch.append(document)
        size += estimated_tokens(document, BATCH_TOKENS // BATCH_IMAGES) + 1
        if size >= BATCH_TOKENS:
            yield batch, size
            batch, size = [], 0.0
    yield batch, size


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
