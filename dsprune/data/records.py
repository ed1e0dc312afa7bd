"""Finding the document in a record of named fields."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from dsprune.data import tool_calls
from dsprune.data.attachments import IMAGE_FIELDS, Beside, Message, attach, listed_in
from dsprune.data.documents import (
    IGNORED,
    REASONING,
    REASONING_KEYS,
    Conversation,
    Document,
    Text,
    Tokens,
    is_message,
    leaves,
    text_of,
)
from dsprune.data.losses import Loss, PartlyRead
from dsprune.data.messages import LOST, is_off, messages_of, transcript, turn
from dsprune.data.questions import CHOICE_FIELDS, CONTEXT_FIELDS, whole_question, written
from dsprune.data.tool_calls import structured
from dsprune.errors import UserError

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
CONVERSATION_FIELDS = (*MESSAGE_FIELDS, "completion")
PLAIN_FIELDS = ("text", "input_ids", "tokens")
MAIN_FIELDS = (*CONVERSATION_FIELDS, *PLAIN_FIELDS)
FIELDS_WITH_IMAGES = ("texts", "caption")  # too common to be taken for the document in other data
CHAT_FIELDS = ("chat", "dialog", "dialogue")
QUESTION_FIELDS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user", "human")
CHOSEN_FIELDS = ("chosen", "chosen_response", "preferred_output")
ANSWER_FIELDS = (
    *("completion", *CHOSEN_FIELDS, "output", "response", "solution", "answer", "answers"),
    *("outputs", "target", "targets", "assistant"),
)
SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
TOOL_FIELDS = ("tools", "functions")
VERDICT_FIELDS = ("label", "kto_tag")
REJECTED_FIELDS = ("rejected", "rejected_response", "non_preferred_output")
MASK_FIELDS = ("loss_mask", "assistant_masks")
TOKEN_SIDE_FIELDS = ("attention_mask", "labels", *MASK_FIELDS)
CHAT_SIDE_FIELDS = (
    *(*QUESTION_FIELDS, *CONTEXT_FIELDS, *ANSWER_FIELDS, *REASONING_KEYS, "history"),
    *(*SYSTEM_FIELDS, *TOOL_FIELDS, *VERDICT_FIELDS, *CHOICE_FIELDS),
)
NEVER_MISSED = frozenset((*IMAGE_FIELDS, *REJECTED_FIELDS, *TOOL_FIELDS))
ALWAYS_MISSED = frozenset((*QUESTION_FIELDS, *CONTEXT_FIELDS, *CHOICE_FIELDS, *ANSWER_FIELDS))  # however short
CAPTION_PROMPT = "Describe this image."
COUNT = re.compile(r"\s*\d+(\.0)?\s*")
GLAIVE_SYSTEM = "SYSTEM: "
FIELDS_LOOKED_AT, VALUES_LOOKED_AT = 64, 8  # for text that is not used

NOWHERE = Beside()

Record = Mapping[str, Any]


def spelling(name: str) -> str:
    return str(name).strip().lower()


def main_fields(names: Collection[str], field: str | None, where: str, beside: Beside = NOWHERE) -> list[str]:
    """The fields among `names` that may hold the document, best first. `field` may name a question and its answer."""
    if field in names:
        return [str(field)]
    spelt = {spelling(name): name for name in names} | {name: name for name in names}
    if field:
        wanted = [spelling(name) for name in field.split(",", 1)]
        found = [spelt[name] for name in wanted] if spelt.keys() >= set(wanted) else []
    else:
        with_images = beside.members or any(name in names for name in IMAGE_FIELDS)
        answers = CHOSEN_FIELDS if spelt.keys().isdisjoint(QUESTION_FIELDS) else ANSWER_FIELDS
        known = (*MAIN_FIELDS, *(FIELDS_WITH_IMAGES if with_images else ()), *answers, *CHAT_FIELDS)
        found = [spelt[name] for name in known if name in spelt]
    if not found:
        lacking = f"no field {field!r}" if field else "no field of text, messages, a question's answer or input_ids"
        there = ", ".join(repr(name[:60]) for name in islice(names, 30)) or "none"
        raise UserError(
            f"{where}: there is {lacking}. Its fields are {there}. Name a question and its answer with "
            "--field QUESTION,ANSWER, or a field that holds the whole document with --field NAME"
        )
    return found


def from_record(record: Any, field: str | None, where: str, beside: Beside = NOWHERE) -> Document:
    """The document in a JSON value, a table's row or a WebDataset sample."""
    if isinstance(record, str) and not (field and record):
        return Text(record, where=where)
    if isinstance(record, list) and record and all(map(is_message, record)):
        record = {"messages": record}
    if not isinstance(record, Mapping):
        raise UserError(f'{where}: expected an object such as {{"text": ...}}, found {type(record).__name__}')
    name = None if field else next((name for name in MAIN_FIELDS if holds(record, name)), None)
    if name is None:
        found = main_fields(record, field, where, beside)
        if field and len(found) == 2:
            others = {key: value for key, value in record.items() if key not in found}
            paired = others | {"prompt": record[found[0]], "completion": record[found[1]]}
            if paired["prompt"] is None:
                return Text("")
            return with_unused(*exchange(paired, "completion", where, beside), paired)
        if not field:
            if "text" in record or "input_ids" in record:  # it is null
                found = [name for name in found if name in FIELDS_WITH_IMAGES]
            record = respelt(record)
            found = list(map(spelling, found))
        if (name := next((name for name in found if holds(record, name)), None)) is None:
            return Text("") if field else exchange_or_nothing(record, where, beside)
    elif name in PLAIN_FIELDS and not first_of([name], record):
        return exchange_or_nothing(record, where, beside)
    return with_unused(*from_field(record, name, bool(field), where, beside), record)


def exchange_or_nothing(record: Record, where: str, beside: Beside) -> Document:
    """For a row with no text. Tables that mix kinds of row give each the columns of the others."""
    record = respelt(record)
    if first_of(QUESTION_FIELDS, record) and (answer := first_of(ANSWER_FIELDS, record)):
        with suppress(UserError):  # then they only describe the missing text
            return with_unused(*exchange(record, answer, where, beside), record)
    return Text("")


def respelt(record: Record) -> Record:
    return {spelling(key): value for key, value in record.items()} | dict(record)


def holds(record: Record, name: str) -> bool:
    """A number in `tokens` is a count of them, also as a spreadsheet spells it."""
    value = record.get(name)
    is_count = name == "tokens" and isinstance(value, int | float | str) and COUNT.fullmatch(str(value))
    return value is not None and not (is_count and len(record) > 1)


def from_field(record: Record, name: str, named: bool, where: str, beside: Beside) -> tuple[Document, list[str]]:
    """The document, and the fields that it came from. `named` is whether the user chose the field."""
    value = record[name]
    if name in ANSWER_FIELDS and (not named or is_message(value) or is_message_list(value)):
        return exchange(record, name, where, beside)
    has_images = bool(beside.members or listed_in(record))
    if isinstance(value, str):
        if name in ("text", "caption") and has_images and not named:
            return captioned(value, record, where, beside), [name]
        if named or name not in (*MAIN_FIELDS, *CHAT_FIELDS) or name == "text":
            return Text(value, where=where), [name]
        if isinstance(value := transcript(value) or structured(value), str):
            raise UserError(
                f"{where}: {name!r} is a string, and not a list in valid JSON. If it is plain text, give --field {name}"
            )
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, row, strict=False)) for row in zip(*value.values(), strict=False)]  # a list a key
    if not isinstance(value, list | np.ndarray):
        raise UserError(f"{where}: {name!r} holds {type(value).__name__}, not text, messages or token ids")
    if len(value) == 0:
        return Text(""), [name]
    if name == "texts" and all(isinstance(pair, Mapping) for pair in value):
        value = [turn(role, pair.get(role)) for pair in value for role in ("user", "assistant")]
    if isinstance(value[0], Mapping) or name in (*MESSAGE_FIELDS, *CHAT_FIELDS):
        return dialogue(list(value), record, name, where, beside)
    if has_images and not named:
        raise UserError(f"{where}: {name!r} cannot go with an image. Give messages, or one caption as a string")
    return tokens(name, {**record, name: value}, where), [name]


def first_of(names: Collection[str], record: Record) -> str | None:
    """The first of these fields that is not missing, null or blank."""
    for name in names:
        value = record.get(name)
        if value is not None and (len(value) if isinstance(value, list | np.ndarray) else str(value).strip()):
            return name
    return None


def is_message_list(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and is_message(value[0])


def dialogue(entries: list[Any], record: Record, name: str, where: str, beside: Beside) -> tuple[Document, list[str]]:
    """A list of messages. If it ends in a question, the answer may be in a field of its own."""
    messages, used = messages_of(entries, where), [name]
    if messages[-1]["role"] != "assistant" and (answer := first_of(ANSWER_FIELDS, record)) and answer != name:
        with suppress(UserError):  # else the conversation is counted as having no response
            messages += messages_of(as_turns(record, answer, "assistant", where), where)
            used.append(answer)
    return conversation(judged(messages, record), record, where, beside), used


def exchange(record: Record, answer: str, where: str, beside: Beside) -> tuple[Document, list[str]]:
    """A question and its answer, each of which is text or messages."""
    if isinstance(nested := record.get("input"), dict) and "messages" in nested:  # OpenAI's preference files
        record = {**record, **nested, "input": nested["messages"]}
    is_pair = answer == "completion" and record.get("prompt") is not None
    question = "prompt" if is_pair else first_of(QUESTION_FIELDS, record)
    used = [name for name in (question, answer) if name]
    if answer in CHOSEN_FIELDS and isinstance(record[answer], str):
        whole = "".join(record[name] for name in used if isinstance(record[name], str))
        if (spoken := transcript(whole)) and spoken[-1]["role"].lower() == "assistant":
            return replace(conversation(messages_of(spoken, where), record, where, beside), plain=whole.strip()), used
        if record.keys().isdisjoint(QUESTION_FIELDS) and not is_message_list(structured(whole)):
            return Text(whole, where=where), used
    replies = as_turns(record, answer, "assistant", where)
    entries = as_turns(record, question, "user", where) if question else []
    if question and isinstance(record[question], str) and entries == [turn("user", record[question])]:
        asked, more = whole_question(record, question, answer, where)
        entries, used = [turn("user", asked)], used + more
    messages = messages_of(replies, where)
    if is_pair or not messages or messages[0]["role"] == "assistant":  # else it has the question in it
        if record.keys().isdisjoint(QUESTION_FIELDS):
            raise UserError(f"{where}: {answer!r} has no question beside it. Name that field 'prompt'")
        if not entries:
            return Text(""), used
        messages = messages_of([*([] if is_pair else history(record, where)), *entries, *replies], where)
    elif question:
        used.remove(question)
    if replies and (reasoning := first_of(REASONING_KEYS, record)) and isinstance(record[reasoning], str):
        messages[-1].setdefault(REASONING, record[reasoning])
        used.append(reasoning)
    found = conversation(judged(messages, record) if answer == "completion" else messages, record, where, beside)
    return replace(found, plain=as_text(found)), used


def as_turns(record: Record, name: str, role: str, where: str) -> list[Any]:
    value = record[name]
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        parsed = structured(value)
        has_tools = role == "assistant" and first_of(TOOL_FIELDS, record)
        if is_message_list(parsed) or (has_tools and tool_calls.calls_in(parsed)):
            value = parsed
    if is_message(value) or is_message_list(value):
        return value if isinstance(value, list) else [value]
    if role == "assistant" and not isinstance(value, str) and (calls := tool_calls.calls_in(value)):
        return [{"role": role, "tool_calls": calls}]
    if name == "answers":  # equally good ones, as in SQuAD
        value = value.get("text") if isinstance(value, dict) else value
        value = next(iter(value), "") if isinstance(value, list) else value
    if role == "assistant" and isinstance(record.get(first_of(QUESTION_FIELDS, record) or ""), str):
        value = written(value) if is_numbers(value) else value
    if value is None or isinstance(value, str | int | float):
        text = "" if value is None else str(value)
        return [turn(role, text)] if text.strip() or role == "user" else []
    if isinstance(value, list) and all(isinstance(entry, Mapping) for entry in value):
        return value  # what is wrong with them is said when they are read
    raise UserError(f"{where}: {name!r} holds {type(value).__name__}, not text or a list of messages")


def is_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, list) and all(type(n) in (int, float) for n in value))


def history(record: Record, where: str) -> list[Any]:
    """Alpaca's earlier exchanges."""
    pairs = structured(record["history"]) if first_of(["history"], record) else []
    if is_message_list(pairs):
        return pairs
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError(f"{where}: 'history' must be a list of messages, or of [question, answer] pairs")
    return [turn(role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True)]


def judged(messages: list[Message], record: Record) -> list[Message]:
    """KTO's data marks bad responses with a label that is false. A label of 0 may be any class."""
    if any(is_off(record.get(name), numbers=False) for name in VERDICT_FIELDS):
        return [message | {"weight": 0} for message in messages]
    return messages


def as_text(found: Conversation) -> str:
    """The messages with a blank line between them, unless they bring their own spacing."""
    pieces: list[str] = []
    if found.tools or found.images or any(message.keys() & {"tool_calls", "weight"} for message in found.messages):
        return ""
    for message in found.messages:
        for text in filter(None, (message.get(REASONING), text_of(message))):
            pieces += ["\n\n", text] if pieces and not (pieces[-1][-1].isspace() or text[0].isspace()) else [text]
    return "".join(pieces)


def captioned(caption: str, record: Record, where: str, beside: Beside) -> Document:
    if not caption.strip():
        return Text("")
    messages = messages_of([turn("user", CAPTION_PROMPT), turn("assistant", caption.strip())], where)
    return conversation(messages, record, where, beside)


def conversation(messages: list[Message], record: Record, where: str, beside: Beside) -> Conversation:
    lost = [loss for message in messages for loss in message.pop(LOST, ())]
    messages, images = attach(messages, listed_in(record), beside, where)
    system = record.get(first_of(SYSTEM_FIELDS, record) or "")
    if isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, turn("system", system.removeprefix(GLAIVE_SYSTEM)))
    name = first_of(TOOL_FIELDS, record)
    tools, are_all = tool_calls.definitions(record[name] if name else None)
    lost += [] if are_all else [Loss.BAD_TOOLS]
    if tools and messages[0]["role"] == "system" and tool_calls.are_written_in(tools, text_of(messages[0])):
        tools = []
    if lost:
        return PartlyRead(messages, where, tools or None, tuple(images), lost=tuple(lost))
    return Conversation(messages, where, tools or None, tuple(images))


def with_unused(document: Document, used: list[str], record: Record) -> Document:
    """The document, knowing which of the record's other fields hold text that it lacks."""
    if isinstance(document, Tokens) or len(record) == 1:
        return document
    unused, whole = [], None
    for name, value in islice(record.items(), FIELDS_LOOKED_AT):
        if name in (*CONTEXT_FIELDS, *CHOICE_FIELDS) and name not in used:
            value = written(value)
        if name in used or name in NEVER_MISSED or not isinstance(value, str | list | dict):
            continue
        for text in [value] if isinstance(value, str) else islice(leaves(value), VALUES_LOOKED_AT):
            if isinstance(text, str) and (is_prose(text) or (text is value and name in ALWAYS_MISSED)):
                if whole is None:
                    whole = document.text if isinstance(document, Text) else "".join(map(text_of, document.messages))
                is_respelt = name != spelling(name) and spelling(name) in record
                if not is_respelt and text.strip().removeprefix(GLAIVE_SYSTEM) not in whole:
                    unused.append(name)
                    break
    return replace(document, unused=tuple(unused)) if unused else document


def is_prose(text: str) -> bool:
    """Not a name, a label or a URL. Some scripts have no spaces."""
    return text.count(" ", 0, 200) >= 4 or (len(text) >= 16 and not text[:16].isascii())


def tokens(name: str, record: Record, where: str) -> Tokens:
    def column(key: str, kinds: str = "iub", length: int | None = None) -> np.ndarray:
        try:
            values = np.asarray(structured(record[key]))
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
