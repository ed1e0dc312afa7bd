"""A digest that copies of a document share, and the table of it that a packed folder or an index keeps."""

import re
import struct
import unicodedata
from functools import lru_cache
from typing import Any

import numpy as np

from dsprune.data.documents import Tokens, digest_of

# A document's place counts tokens, or conversations, through the folder's shards of its kind.
ROW = np.dtype([("likeness", "<u8"), ("start", "<u8"), ("size", "<u4")])
ONE_ROW = struct.Struct("<QQI")
MAX_DOCUMENT_TOKENS = 2**22  # text that goes on longer without an end is taken in pieces
MOST_REMEMBERED_CHARACTERS = 128
PART_OF_A_CHARACTER = "\ufffd"
FRAGMENTS = re.compile(r"<(?:\d+><)*\d+>")  # tokens that are parts of characters, until they are decoded together
NOT_A_LETTER = re.compile(r"[\W_]+")


def table_name(kind: str) -> str:
    return f"{kind}.likeness"


def letters(text: str) -> str:
    """Without case, accents, white space or punctuation."""
    return NOT_A_LETTER.sub("", unicodedata.normalize("NFKD", text).casefold())


class Likeness(dict[int, str]):
    """Remembers the letters of each token, since looking them up is much quicker than decoding."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.joined = lru_cache(2**16)(self._joined)

    def __missing__(self, token: int) -> str:
        piece = self.backend.decode([token])
        self[token] = f"<{token}>" if PART_OF_A_CHARACTER in piece else letters(piece)
        return self[token]

    def letters(self, ids: np.ndarray) -> str:
        """Special tokens have none."""
        text = "".join(map(self.__getitem__, ids.tolist()))
        return FRAGMENTS.sub(self._decoded, text)

    def _decoded(self, found: re.Match[str]) -> str:
        """In a script that the tokenizer spells in bytes, a whole document is one run of fragments."""
        return (self.joined if len(found[0]) <= MOST_REMEMBERED_CHARACTERS else self._joined)(found[0])

    def _joined(self, fragments: str) -> str:
        return letters(self.backend.decode([int(token) for token in fragments[1:-1].split("><")]))

    def of(self, document: Tokens) -> int:
        content = self.letters(document.ids).encode() or document.ids.tobytes()
        return digest_of(content + b"".join(image.digest.to_bytes(8) for image in document.images))


class TextTable:
    """The rows for joined text, in which a document runs up to the next end-of-text token."""

    def __init__(self, likeness: Likeness, end_of_text: int) -> None:
        self.likeness, self.end_of_text = likeness, end_of_text
        self.rows = bytearray()
        self.pieces: list[np.ndarray] = []
        self.start = self.stop = 0

    def add(self, ids: np.ndarray) -> None:
        for piece in filter(len, np.split(ids, np.flatnonzero(ids == self.end_of_text) + 1)):
            self.pieces.append(piece)
            self.stop += len(piece)
            if piece[-1] == self.end_of_text or self.stop - self.start > MAX_DOCUMENT_TOKENS:
                self.end_document()

    def end_document(self) -> None:
        document = Tokens(np.concatenate(self.pieces))
        self.rows += ONE_ROW.pack(self.likeness.of(document), self.start, len(document.ids))
        self.pieces, self.start = [], self.stop

    def finish(self) -> bytes:
        if self.pieces:
            self.end_document()
        return bytes(self.rows)
