"""What a document is, and how one is found in a record of named fields."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsprune.data.attachments import IMAGE_FIELDS, MARKER, Beside, Image, Message, attach, is_image_part, listed_in
from dsprune.errors import UserError

IGNORED = -100
CHARACTERS_PER_TOKEN = 4
CONVERSATION_FIELDS = ("messages", "conversations", "conversation", "completion")
MAIN_FIELDS = (*CONVERSATION_FIELDS, "text", "input_ids", "tokens")
FIELDS_WITH_IMAGES = ("texts", "caption")  # too common to be taken for the document in other data
CAPTION_PROMPT = "Describe this image."
MASK_FIELDS = ("loss_mask", "assistant_masks")
SIDE_FIELDS = ("prompt", "system", "tools", "attention_mask", "labels", *MASK_FIELDS)
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")} | {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "observation": "tool",
}

NOWHERE = Beside()


@dataclass(frozen=True)
class Text:
    """A document, or a passage of a text file, which need not open or close it."""

    text: str
    opens: bool = True
    closes: bool = True


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    where: str
    tools: list[Any] | None = None
    images: tuple[Image, ...] = ()  # one for each {"type": "image"} part of the messages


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
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", MARKER) for part in content)


def estimated_tokens(document: Document, image_tokens: int = 0) -> float:
    if isinstance(document, Tokens):
        return len(document.ids)
    if isinstance(document, Text):
        return len(document.text) / CHARACTERS_PER_TOKEN
    characters = sum(len(text_of(message)) for message in document.messages)
    return characters / CHARACTERS_PER_TOKEN + image_tokens * len(document.images)


def is_empty(document: Document) -> bool:
    if isinstance(document, Text):
        return document.opens and document.closes and not document.text.strip()
    return isinstance(document, Tokens) and len(document.ids) == 0


def is_conversation(document: Document) -> bool:
    return isinstance(document, Conversation) or (isinstance(document, Tokens) and document.mask is not None)


def main_fields(names: Collection[str], field: str | None, where: str, beside: Beside = NOWHERE) -> list[str]:
    """The fields among `names` that may hold the document, best first."""
    with_images = beside.members or any(name in names for name in IMAGE_FIELDS)
    known = MAIN_FIELDS + FIELDS_WITH_IMAGES if with_images else MAIN_FIELDS
    found = [name for name in ([field] if field else known) if name in names]
    if not found:
        wanted = f"no field {field!r}" if field else "no field of text, messages or input_ids"
        there = ", ".join(repr(name) for name in list(names)[:30]) or "none"
        raise UserError(f"{where}: there is {wanted}. Its fields are {there}; choose one with --field")
    return found


def from_record(record: Any, field: str | None, where: str, beside: Beside = NOWHERE) -> Document:
    """The document in a JSON object, a Parquet row or a WebDataset sample."""
    if not isinstance(record, Mapping):
        raise UserError(f'{where}: expected an object such as {{"text": ...}}, found {type(record).__name__}')
    name = next((name for name in main_fields(record, field, where, beside) if record[name] is not None), None)
    if name is None:
        return Text("")
    value = record[name]
    if name == "completion" and not field:
        value = turns(record.get("prompt"), "user", where) + turns(value, "assistant", where)
    elif name == "texts" and isinstance(value, list) and all(isinstance(pair, Mapping) for pair in value):
        value = [{"role": role, "content": pair.get(role)} for pair in value for role in ("user", "assistant")]
    has_images = bool(beside.members or listed_in(record))
    if name in ("text", "caption") and isinstance(value, str) and has_images and not field:
        return captioned(value, record, where, beside)
    if isinstance(value, str):
        if name in MAIN_FIELDS and name != "text" and not field:
            raise UserError(f"{where}: {name!r} is a string, not a list. To read it as text, give --field {name}")
        return Text(value)
    if not isinstance(value, list | np.ndarray):
        raise UserError(f"{where}: {name!r} holds {type(value).__name__}, not text, messages or token ids")
    if len(value) == 0:
        return Text("")
    if isinstance(value[0], Mapping):
        return conversation(value, record, where, beside)
    if has_images and not field:
        raise UserError(f"{where}: {name!r} cannot go with an image. Give messages, or one caption as a string")
    return tokens(name, record, where)


def captioned(caption: str, record: Mapping[str, Any], where: str, beside: Beside) -> Document:
    if not caption.strip():
        return Text("")
    messages = turns(CAPTION_PROMPT, "user", where) + turns(caption.strip(), "assistant", where)
    return conversation(messages, record, where, beside)


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and str(value.get("from", value.get("role"))).strip().lower() in ROLES


def turns(value: Any, role: str, where: str) -> list[Any]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if isinstance(value, list):
        return value
    raise UserError(f"{where}: 'prompt' and 'completion' must both be text or lists of messages")


def conversation(entries: Any, record: Mapping[str, Any], where: str, beside: Beside) -> Conversation:
    messages = [message(entry, f"{where}, message {number}") for number, entry in enumerate(entries, 1)]
    messages, images = attach(messages, listed_in(record), beside, where)
    system, tools = record.get("system"), record.get("tools")
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return Conversation(messages, where, tools if tools and isinstance(tools, list) else None, tuple(images))


def message(entry: Any, where: str) -> Message:
    """With a list of strings and image parts as its content."""
    if not isinstance(entry, Mapping):
        raise UserError(f"{where}: expected an object with 'role' and 'content', found {type(entry).__name__}")
    # Parquet gives every message every key that any message has, as null.
    given = {key: value for key, value in entry.items() if value is not None}
    if not (given.keys() & {"role", "from"} and given.keys() & {"content", "value", "tool_calls"}):
        raise UserError(
            f"{where}: expected 'role' and 'content', or 'from' and 'value'. The fields with a value are {list(given)}"
        )
    speaker = given.pop("from", given.get("role"))
    role = ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise UserError(f"{where}: unknown role {speaker!r}. Use system, user, assistant or tool")
    content = given.pop("value", given.get("content", ""))
    parts = content if isinstance(content, list) else [content]
    content = [part.get("text") if isinstance(part, Mapping) and not is_image_part(part) else part for part in parts]
    if not all(isinstance(part, str) or is_image_part(part) for part in content):
        raise UserError(f"{where}: the content is not text or a list of text parts and image parts")
    content = [{"type": "image", "image": image} for image in listed_in(given)] + content
    given = {key: value for key, value in given.items() if key not in IMAGE_FIELDS}
    if not given.get("tool_calls"):
        given.pop("tool_calls", None)
    return given | {"role": role, "content": content}


def tokens(name: str, record: Mapping[str, Any], where: str) -> Tokens:
    def column(key: str, kinds: str = "iub", length: int | None = None) -> np.ndarray:
        try:
            values = np.asarray(record[key])
        except ValueError:
            values = np.asarray(None)
        if values.ndim != 1 or values.dtype.kind not in kinds:
            raise UserError(f"{where}: {key!r} is not a flat list of whole numbers")
        if length is not None and len(values) != length:
            raise UserError(f"{where}: {key!r} has {len(values)} entries for {length} tokens")
        return values

    ids, mask = column(name, "iu"), None
    if marks := next((key for key in MASK_FIELDS if record.get(key) is not None), None):
        mask = column(marks, length=len(ids)) != 0
    elif isinstance(record.get("labels"), list | np.ndarray):
        labels = column("labels", length=len(ids))
        mask = labels != IGNORED
        if (labels != ids)[mask].any():
            raise UserError(f"{where}: 'labels' must repeat {name!r}, unshifted, with {IGNORED} where there is no loss")
    if record.get("attention_mask") is not None:
        real = column("attention_mask", length=len(ids)) != 0
        ids, mask = ids[real], None if mask is None else mask[real]
    return Tokens(ids, None if mask is None or mask.all() else mask, where)
