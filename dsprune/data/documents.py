"""What a document is, and how one is found in a record of named fields."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsprune.errors import UserError

IGNORED = -100
CHARACTERS_PER_TOKEN = 4
MAIN_FIELDS = ("messages", "conversations", "conversation", "completion", "text", "input_ids", "tokens")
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

Message = dict[str, Any]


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


@dataclass(frozen=True)
class Tokens:
    """Token ids. Those of a conversation come with a mask that is true on its responses."""

    ids: np.ndarray
    mask: np.ndarray | None = None
    where: str = ""
    closes: bool = True

    @property
    def kind(self) -> str:
        return "text" if self.mask is None else "chat"


Document = Text | Conversation | Tokens


def estimated_tokens(document: Document) -> float:
    if isinstance(document, Tokens):
        return len(document.ids)
    if isinstance(document, Text):
        return len(document.text) / CHARACTERS_PER_TOKEN
    return sum(len(message["content"]) for message in document.messages) / CHARACTERS_PER_TOKEN


def is_empty(document: Document) -> bool:
    if isinstance(document, Text):
        return document.opens and document.closes and not document.text.strip()
    return isinstance(document, Tokens) and len(document.ids) == 0


def is_conversation(document: Document) -> bool:
    return isinstance(document, Conversation) or (isinstance(document, Tokens) and document.mask is not None)


def main_fields(names: Collection[str], field: str | None, where: str) -> list[str]:
    """The fields among `names` that may hold the document, best first."""
    found = [name for name in ([field] if field else MAIN_FIELDS) if name in names]
    if not found:
        wanted = f"no field {field!r}" if field else "no field of text, messages or input_ids"
        there = ", ".join(repr(name) for name in list(names)[:30]) or "none"
        raise UserError(f"{where}: there is {wanted}. Its fields are {there}; choose one with --field")
    return found


def from_record(record: Any, field: str | None, where: str) -> Document:
    """The document in a JSON object, a Parquet row or a WebDataset sample."""
    if not isinstance(record, Mapping):
        raise UserError(f'{where}: expected an object such as {{"text": ...}}, found {type(record).__name__}')
    name = next((name for name in main_fields(record, field, where) if record[name] is not None), None)
    if name is None:
        return Text("")
    value = record[name]
    if name == "completion" and not field:
        value = turns(record.get("prompt"), "user", where) + turns(value, "assistant", where)
    if isinstance(value, str):
        if name in MAIN_FIELDS and name != "text" and not field:
            raise UserError(f"{where}: {name!r} is a string, not a list. To read it as text, give --field {name}")
        return Text(value)
    if not isinstance(value, list | np.ndarray):
        raise UserError(f"{where}: {name!r} holds {type(value).__name__}, not text, messages or token ids")
    if len(value) == 0:
        return Text("")
    if isinstance(value[0], Mapping):
        return conversation(value, record, where)
    return tokens(name, record, where)


def turns(value: Any, role: str, where: str) -> list[Any]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if isinstance(value, list):
        return value
    raise UserError(f"{where}: 'prompt' and 'completion' must both be text or lists of messages")


def conversation(entries: Any, record: Mapping[str, Any], where: str) -> Conversation:
    messages = [message(entry, f"{where}, message {number}") for number, entry in enumerate(entries, 1)]
    system, tools = record.get("system"), record.get("tools")
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return Conversation(messages, where, tools if tools and isinstance(tools, list) else None)


def message(entry: Any, where: str) -> Message:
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
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else None  # type: ignore[arg-type]
    if not isinstance(content, str):
        raise UserError(f"{where}: the content is not text or a list of text parts")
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
