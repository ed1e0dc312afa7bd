"""What a document is: text, a conversation or token ids."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dsprune.data.attachments import MARKER, Image, Message

IGNORED = -100
CHARACTERS_PER_TOKEN = 4
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
REASONING = REASONING_KEYS[0]  # the one that a Conversation's messages have
CALLERS = ("function_call", "tool_call")  # roles whose text is a call
SPEAKERS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", *CALLERS),
    "tool": ("tool", "ipython", "observation", "function", "function_response", "function response", "tool_response"),
}
ROLES = {speaker: role for role, speakers in SPEAKERS.items() for speaker in speakers}


@dataclass(frozen=True)
class Text:
    """A document, or a passage of a text file, which need not open or close it."""

    text: str
    opens: bool = True
    closes: bool = True
    where: str = field(default="", compare=False)
    unused: tuple[str, ...] = field(default=(), compare=False)  # its record's other fields that hold text


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    where: str
    tools: list[Any] | None = None
    images: tuple[Image, ...] = ()  # one for each {"type": "image"} part of the messages
    plain: str = ""  # a question and its answer as one text, for a model with no chat template
    unused: tuple[str, ...] = ()


@dataclass(frozen=True)
class Placed:
    """An image among a conversation's tokens, which may not be cut between `start` and `stop`."""

    start: int
    stop: int
    grid: tuple[int, int]
    digest: int
    image: Image
    size: int = 0  # in bytes, once `image` no longer holds them


@dataclass(frozen=True)
class Tokens:
    """Token ids. Those of a conversation come with a mask that is true on its responses."""

    ids: np.ndarray
    mask: np.ndarray | None = None
    where: str = ""
    closes: bool = True
    images: tuple[Placed, ...] = ()
    family: int | None = None  # a 64-bit digest that the sequences made from one conversation share

    @property
    def kind(self) -> str:
        return "text" if self.mask is None else "chat"


Document = Text | Conversation | Tokens


def digest_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def text_of(message: Message) -> str:
    content = message["content"] or ""
    return content if isinstance(content, str) else "".join(part.get("text", MARKER) for part in content)


def speaker_of(entry: Mapping[str, Any]) -> str:
    return str(entry.get("from") or entry.get("role")).strip().lower()


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and speaker_of(value) in ROLES


def is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def leaves(value: Any) -> Iterator[Any]:
    """What is not a list or an object, at any depth and in order."""
    pending = [iter([value])]
    while pending:
        for item in pending[-1]:
            if isinstance(item, dict | list):
                pending.append(iter(item.values() if isinstance(item, dict) else item))
                break
            yield item
        else:
            pending.pop()


def estimated_tokens(document: Document, image_tokens: int = 0) -> float:
    if isinstance(document, Tokens):
        return len(document.ids)
    if isinstance(document, Text):
        return len(document.text) / CHARACTERS_PER_TOKEN
    characters = len(str(document.tools or ""))
    for message in document.messages:
        characters += len(text_of(message)) + len(message.get(REASONING, "")) + len(str(message.get("tool_calls", "")))
    return characters / CHARACTERS_PER_TOKEN + image_tokens * len(document.images)


def is_empty(document: Document) -> bool:
    if isinstance(document, Text):
        return document.opens and document.closes and not document.text.strip()
    return isinstance(document, Tokens) and len(document.ids) == 0


def is_conversation(document: Document) -> bool:
    return isinstance(document, Conversation) or (isinstance(document, Tokens) and document.mask is not None)
