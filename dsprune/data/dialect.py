"""Putting a conversation in the form that one chat template takes, which is found by trying it on small ones."""

import json
from collections import deque
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, product
from typing import Any

from dsprune.data.attachments import Message
from dsprune.data.chat import Template
from dsprune.data.documents import REASONING, REASONING_KEYS, Conversation, digest_of, is_scored
from dsprune.data.losses import Loss, Losses
from dsprune.data.messages import turn
from dsprune.data.searching import END_THINK, THINK
from dsprune.data.tool_calls import function_of

SOUGHT, NAME, TOOL = "zqsought", "zqname", "zqtool"  # words that no template has
QUESTION, ANSWER = turn("user", "zqquestion"), turn("assistant", "zqanswer")
FUNCTION = {"name": TOOL, "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"type": "function", "function": {"name": NAME, "arguments": {"key": SOUGHT}}}
RESULT_TAG = "<tool_response>"


@dataclass(frozen=True)
class CallStyle:
    short_ids: bool  # Mistral's templates insist on nine letters or digits
    null_content: bool
    flat: bool  # with no "function" around the name and the arguments
    text_arguments: bool

    def applied(self, messages: list[Message]) -> list[Message]:
        styled = []
        for message in with_short_ids(messages) if self.short_ids else messages:
            if "tool_calls" in message:
                content = message["content"] or (None if self.null_content else "")
                message = message | {"content": content, "tool_calls": list(map(self.call, message["tool_calls"]))}
            styled.append(message)
        return styled

    def call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if self.text_arguments and not isinstance(function["arguments"], str):
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}
        rest = {key: value for key, value in call.items() if key != "function"}
        return rest | (function if self.flat else {"function": function})


def with_short_ids(messages: list[Message]) -> list[Message]:
    """A result that names no call answers the earliest that is still open."""

    def short(given: Any) -> str:
        name = str(given)
        return name if len(name) == 9 and name.isalnum() else f"{digest_of(name.encode()):016x}"[:9]

    renamed: list[Message] = []
    waiting: deque[str] = deque()
    for place, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            calls = [call | {"id": short(call.get("id", (place, at, call)))} for at, call in enumerate(calls)]
            message, waiting = message | {"tool_calls": calls}, deque(call["id"] for call in calls)
        elif message["role"] == "tool":
            earliest = waiting.popleft() if waiting else place
            message = message | {"tool_call_id": short(message.get("tool_call_id", earliest))}
        renamed.append(message)
    return renamed


class Dialect:
    def __init__(self, template: Template) -> None:
        self.template = template

    @cached_property
    def takes_system(self) -> bool:
        return SOUGHT in self.template.attempt([turn("system", SOUGHT), QUESTION], prompt=True)

    @cached_property
    def moves_system(self) -> bool:
        """To the last question, as Mistral's do, so that only a prompt has it."""
        text = self.template.attempt([turn("system", SOUGHT), QUESTION, ANSWER, turn("user", "Go on."), ANSWER])
        return SOUGHT not in text.partition(ANSWER["content"])[0]

    @cached_property
    def takes_tools(self) -> bool:
        return TOOL in self.template.attempt([QUESTION], TOOLS, prompt=True)

    @cached_property
    def takes_bare_tools(self) -> bool:
        return TOOL in self.template.attempt([QUESTION], [FUNCTION], prompt=True)

    @cached_property
    def call_style(self) -> CallStyle | None:
        def merit(style: CallStyle) -> tuple[bool, ...]:
            texts = [self.with_call(style, call) for call in (CALL, CALL | {"id": "call_of_any_length"})]
            # An object that is printed as it is comes out in Python's spelling.
            return min((NAME in text, SOUGHT in text, f"'{SOUGHT}'}}" not in text) for text in texts)

        best = max((CallStyle(*choices) for choices in product((False, True), repeat=4)), key=merit)
        return best if merit(best)[0] else None

    def with_call(self, style: CallStyle, call: dict[str, Any], content: str = "", *following: Message) -> str:
        messages = [QUESTION, turn("assistant", content) | {"tool_calls": [call]}, *following]
        return self.template.attempt(style.applied(messages), TOOLS)

    @cached_property
    def takes_text_beside_calls(self) -> bool:
        text = self.with_call(self.call_style, CALL, ANSWER["content"]) if self.call_style else ""
        return NAME in text and ANSWER["content"] in text

    @cached_property
    def takes_results(self) -> bool:
        following = turn("tool", "zqresult"), ANSWER
        if self.call_style:
            return "zqresult" in self.with_call(self.call_style, CALL, "", *following)
        return "zqresult" in self.template.attempt([QUESTION, *following])

    @cached_property
    def reasoning_key(self) -> str | None:
        keys = (key for key in REASONING_KEYS if SOUGHT in self.template.attempt([QUESTION, ANSWER | {key: SOUGHT}]))
        return next(keys, None)

    @cached_property
    def source(self) -> str:
        return str(self.template.tokenizer.chat_template)

    def adapted(self, conversation: Conversation, losses: Losses) -> Conversation:
        """With what the template cannot write left out, and counted."""
        messages, tools = conversation.messages, conversation.tools
        if tools and not self.takes_tools:
            losses.add(Loss.TOOLS)
            tools = None
        elif tools and not self.takes_bare_tools:
            tools = [{"type": "function", "function": function_of(tool)} for tool in tools]
        if any(len(message) > 2 for message in messages):
            messages = [
                kept for each in messages if (kept := self.with_calls(self.with_reasoning(each, losses), losses))
            ]
        if not all(map(self.takes_role, messages)):
            messages = self.as_questions(messages)
        if any("tool_calls" in message or message["role"] == "tool" for message in messages) and self.call_style:
            messages = self.call_style.applied(messages)
        unchanged = messages is conversation.messages and tools is conversation.tools
        return conversation if unchanged else replace(conversation, messages=messages, tools=tools)

    def with_reasoning(self, message: Message, losses: Losses) -> Message:
        if REASONING not in message:
            return message
        reasoning, rest = message[REASONING], without(message, REASONING)
        if message["role"] != "assistant":
            return rest
        if self.reasoning_key:
            return rest | {self.reasoning_key: reasoning}
        if THINK in self.source or END_THINK in self.source:
            return rest | {"content": in_tags(reasoning) + message["content"]}
        if is_scored(message):
            losses.add(Loss.REASONING)
        return rest

    def with_calls(self, message: Message, losses: Losses) -> Message | None:
        if not (calls := message.get("tool_calls")):
            return message
        has_text = not isinstance(message["content"], str) or message["content"].strip()
        if not self.call_style:
            losses.add(Loss.CALLS, len(calls))
            return without(message, "tool_calls") if has_text else None
        if is_scored(message) and any(isinstance(call["function"]["arguments"], str) for call in calls):
            losses.add(Loss.ARGUMENTS)
            message = message | {"weight": 0}
        if has_text and not self.takes_text_beside_calls:
            losses.add(Loss.BESIDE_CALLS)
            return message | {"content": ""}
        return message

    def takes_role(self, message: Message) -> bool:
        if message["role"] == "tool":  # Hermes's results come in the tags that its template would add
            tagged = str(message["content"]).startswith(RESULT_TAG) and RESULT_TAG in self.source
            return self.takes_results and not tagged
        return message["role"] != "system" or self.takes_system

    def as_questions(self, messages: list[Message]) -> list[Message]:
        """What has no role in the template is said by the user, as Gemma's makers advise for a system prompt."""
        merged = []
        for is_asked, group in groupby(messages, lambda each: each["role"] == "user" or not self.takes_role(each)):
            neighbours = list(group)
            if is_asked and not all(map(self.takes_role, neighbours)):
                neighbours = [turn("user", joined([each["content"] for each in neighbours if each["content"]]))]
            merged += neighbours
        return merged


def without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def in_tags(reasoning: str) -> str:
    return f"{THINK}\n{reasoning.strip()}\n{END_THINK}\n\n"


def joined(contents: list[Any]) -> Any:
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(contents)
    parts: list[Any] = []
    for content in contents:
        parts += [{"type": "text", "text": "\n\n"}] if parts else []
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts
