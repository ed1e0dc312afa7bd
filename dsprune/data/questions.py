"""Writing a question's context and choices into its text."""

import json
import math
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

import numpy as np

from dsprune.data.documents import leaves
from dsprune.data.tool_calls import structured
from dsprune.errors import UserError

CONTEXT_FIELDS = ("input", "context", "passage", "question")
CHOICE_FIELDS = ("choices", "options")


def written(value: Any) -> str:
    """Text as it is, a list of texts joined, and anything else as JSON. pandas has NaN for a missing value."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if value is None or value == {} or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def whole_question(record: Mapping[str, Any], question: str, answer: str, where: str) -> tuple[str, list[str]]:
    """The text, and the other fields that it holds. The prompt of a completion often has them in it already."""
    asked, is_prompt = record[question], answer == "completion"
    names = [name for name in (*CONTEXT_FIELDS, *CHOICE_FIELDS) if name != question and name in record]
    parts = [asked]
    for name in names:
        if is_prompt and all(written(leaf).strip() in asked for leaf in leaves(record[name])):
            continue
        text = written_choices(record, name, answer, where) if name in CHOICE_FIELDS else written(record[name])
        if text.strip() not in ("", asked.strip()):
            parts.append(text)
    return "\n\n".join(filter(None, parts)), names


def written_choices(record: Mapping[str, Any], name: str, answer: str, where: str) -> str:
    """One a line, with letters if the answer is a letter and they have none."""
    choices, reply = structured(record[name]), written(record[answer]).strip()
    if not isinstance(choices, list | np.ndarray) or not len(choices):
        return written(choices)
    texts = list(map(written, choices.tolist() if isinstance(choices, np.ndarray) else choices))
    if reply.isdecimal() and reply not in texts and answer != "completion":
        raise UserError(
            f"{where}: {answer!r} is the number of one of the {name!r}, which may count from 0 or from 1. "
            "Give that choice's text or its letter"
        )
    letters = list(ascii_uppercase[: len(texts)])
    if reply in letters and len(letters) == len(texts) and not all(map(str.startswith, texts, letters)):
        texts = [f"{letter}. {text}" for letter, text in zip(letters, texts, strict=True)]
    return "\n".join(texts)
