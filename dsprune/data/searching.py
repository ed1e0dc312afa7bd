"""Looking for what a record says in what was made of it, in time that grows with their length."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from dsprune.data.attachments import Message
from dsprune.data.documents import REASONING_KEYS, leaves
from dsprune.data.losses import Loss
from dsprune.data.tool_calls import function_of

THINK, END_THINK = "<think>", "</think>"
VALUES_SOUGHT = 64  # of one call's arguments
WORD = re.compile(r"\w+")

Said = tuple[Loss, list[str]]  # strings that may come in any order, and what it means if one is missing


def thought_and_answer(content: str) -> tuple[str, str]:
    """The first has its tags and the space after them."""
    answer = content.rpartition(END_THINK)[2].lstrip() if END_THINK in content else content
    return content[: len(content) - len(answer)], answer


def texts_in(message: Message) -> list[str]:
    content = message["content"] or ""
    return [content] if isinstance(content, str) else [part["text"] for part in content if "text" in part]


def in_response(message: Message) -> Iterator[Said]:
    thought, answer = thought_and_answer(message["content"] or "")
    if thought:
        yield Loss.REASONING, [thought.partition(END_THINK)[0].rpartition(THINK)[2], END_THINK]
    yield Loss.RESPONSE, [answer]
    if len(message) > 2:
        yield Loss.REASONING, [message[key] for key in REASONING_KEYS if key in message]
        for function in map(function_of, message.get("tool_calls", ())):
            values = islice(leaves(function["arguments"]), VALUES_SOUGHT)  # true, null and 1e-7 have many spellings
            yield Loss.CALLS, [function["name"], *(str(value) for value in values if type(value) in (str, int))]


def in_context(messages: Iterable[Message], tools: list[Any] | None) -> Iterator[Said]:
    """Templates rightly forget the reasoning of earlier responses."""
    for function in map(function_of, tools or ()):
        yield Loss.TOOLS, [text for key in ("name", "description") if isinstance(text := function.get(key), str)]
    for message in messages:
        if message["role"] == "assistant":
            yield from ((Loss.MESSAGE, said) for loss, said in in_response(message) if loss != Loss.REASONING)
        else:
            yield Loss.SYSTEM if message["role"] == "system" else Loss.MESSAGE, texts_in(message)


def missing(said: Iterable[Said], text: str, start: int = 0, stop: int | None = None) -> set[Loss]:
    """Each kind is sought from where the last of its kind was found, and no further once one is missing."""
    stop = len(text) if stop is None else stop
    lost: set[Loss] = set()
    places: dict[Loss, int] = {}
    for loss, strings in said:
        if strings and loss not in lost:
            place = places.get(loss, start)
            ends = [end_of(string.strip(), text, place, stop) for string in strings]
            if min(ends) < 0:
                lost.add(loss)
            places[loss] = max(ends)
    return lost


def end_of(string: str, text: str, start: int, stop: int) -> int:
    """Or -1. A template may escape a string or change its spacing, so its words in their order will do."""
    if (place := text.find(string, start, stop)) >= 0:
        return place + len(string)
    if (place := text.find(escaped := json.dumps(string)[1:-1], start, stop)) >= 0:
        return place + len(escaped)
    for match in WORD.finditer(string):
        if (place := text.find(match[0], start, stop)) < 0:
            return -1
        start = place + len(match[0])
    return start if WORD.search(string) else -1


def words_of(text: str) -> Counter[str]:
    """Without the differences that a tokenizer's normalizer makes on purpose."""
    return Counter(WORD.findall(unicodedata.normalize("NFKC", text).casefold()))
