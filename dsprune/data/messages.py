"""A conversation's messages, from the spellings of OpenAI, ShareGPT and others."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dsprune.data.attachments import IMAGE_FIELDS, Message, is_image_part, listed_in
from dsprune.data.documents import CALLERS, REASONING, REASONING_KEYS, ROLES, speaker_of
from dsprune.data.losses import Loss
from dsprune.data.tool_calls import calls_in, structured
from dsprune.errors import UserError

MAX_MESSAGES = 100_000
CALL_KEYS = ("tool_calls", "function_call")
LOST = "dsprune.lost"  # a message's losses, until its conversation takes them
PLAIN_KEYS = {"role", "content", "from", "value"}
WEIGHT_KEYS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "loss_weight", "loss_scale")
# As in Anthropic's hh-rlhf and Glaive's function calls.
LABEL = re.compile(r"(?:\A|\n\n)(Human|Assistant|USER|ASSISTANT|FUNCTION RESPONSE):")


def turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def is_off(flag: Any, numbers: bool = True) -> bool:
    """False or 0, also as a spreadsheet spells them."""
    spelt = str(flag).strip().lower() if isinstance(flag, str | int | float) else ""
    return spelt == "false" or (numbers and spelt in ("0", "0.0"))


def transcript(text: str) -> list[Message]:
    """The turns of a text that is nothing but labelled turns."""
    if not LABEL.match(text := text.lstrip()):
        return []
    pieces = LABEL.split(text)[1:]
    said = (piece.strip().removesuffix("<|endoftext|>").rstrip() for piece in pieces[1::2])
    return list(map(turn, pieces[::2], said))


def messages_of(entries: Sequence[Any], where: str) -> list[Message]:
    """Each has a list of strings and image parts as its content, and a weight only if that is 0."""
    if len(entries) > MAX_MESSAGES:
        raise UserError(f"{where}: a conversation is limited to {MAX_MESSAGES:,} messages")
    messages: list[Message] = []
    for number, entry in enumerate(map(structured, entries), 1):
        new = message(entry, f"{where}, message {number}")
        # Where calls have a role of their own, they are part of the response that is being written.
        if "tool_calls" in new and speaker_of(entry) in CALLERS and messages and continues(messages[-1], new):
            messages[-1].setdefault("tool_calls", []).extend(new["tool_calls"])
        else:
            messages.append(new)
    return messages


def continues(last: Message, call: Message) -> bool:
    return last["role"] == "assistant" and last.get("weight") == call.get("weight") and not any(call["content"])


def message(entry: Any, where: str) -> Message:
    if not isinstance(entry, Mapping):
        raise UserError(f"{where}: expected an object with 'role' and 'content', found {type(entry).__name__}")
    given = {key: value for key, value in entry.items() if value is not None}
    speaker = speaker_of(given)
    role = ROLES.get(speaker)
    has_content = role == "tool" or given.keys() & {"content", "value", *CALL_KEYS}
    if not (given.keys() & {"role", "from"} and has_content):
        raise UserError(
            f"{where}: expected 'role' and 'content', or 'from' and 'value'. The fields with a value are {list(given)}"
        )
    if role is None:
        raise UserError(f"{where}: unknown role {speaker[:60]!r}. Use system, user, assistant or tool")
    content = given.get("value", given.get("content", ""))
    others = {key: value for key, value in given.items() if key not in PLAIN_KEYS}
    if speaker in CALLERS:
        thought, end, call = content.rpartition("</think>") if isinstance(content, str) else ("", "", content)
        if calls := calls_in(call):
            content, others["tool_calls"] = thought + end, calls
    parts = parts_of(content, role, where)
    if not others:
        return turn(role, parts)
    images = [{"type": "image", "image": image} for image in listed_in(others)]
    needs_call = role == "assistant" and given.keys().isdisjoint(("content", "value"))
    return with_standard_keys(others, needs_call) | turn(role, images + parts)


def parts_of(content: Any, role: str, where: str) -> list[Any]:
    if isinstance(content, str):
        return [content]
    parts = content if isinstance(content, list) else [content]
    read = [part.get("text") if isinstance(part, Mapping) and not is_image_part(part) else part for part in parts]
    if role == "tool" and not all(
        isinstance(part, Mapping) and (is_image_part(part) or (part.get("type") == "text" and "text" in part))
        for part in parts
    ):
        return [json.dumps(content, ensure_ascii=False, default=str)]  # a result that was stored as data
    if not all(isinstance(part, str) or is_image_part(part) for part in read):
        raise UserError(f"{where}: the content is not text or a list of text parts and image parts")
    return read


def with_standard_keys(given: dict[str, Any], needs_call: bool) -> dict[str, Any]:
    """Keys that are not known here go to the template as they are."""
    known = (*IMAGE_FIELDS, *WEIGHT_KEYS, *REASONING_KEYS, *CALL_KEYS, "masked")
    kept = {key: value for key, value in given.items() if key not in known}
    if any(is_off(given.get(key)) for key in WEIGHT_KEYS) or given.get("masked") is True:
        kept["weight"] = 0
    lost = []
    reasoning = next((given[key] for key in REASONING_KEYS if given.get(key)), None)
    if isinstance(reasoning, str):
        kept[REASONING] = reasoning
    elif reasoning:
        lost.append(Loss.BAD_REASONING)
    stored = structured(given.get("tool_calls")) or structured(given.get("function_call"))
    if stored and (calls := calls_in(stored)):
        kept["tool_calls"] = calls
    elif stored or needs_call:
        kept["weight"] = 0
        lost.append(Loss.BAD_CALLS)
    return kept | {LOST: lost} if lost else kept
