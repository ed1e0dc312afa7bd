"""Writing a conversation so that each response follows the prompt that it has at inference, and finding it there.

The template's own text of the whole conversation is used if that loses nothing. Otherwise each response is put after
its own generation prompt, which may make several sequences.
"""

import re
from dataclasses import dataclass
from itertools import zip_longest

from dsprune.data.attachments import PLACE, Message
from dsprune.data.chat import MARK, Refusal, Template
from dsprune.data.dialect import Dialect, in_tags, without
from dsprune.data.documents import REASONING_KEYS, Conversation, is_scored
from dsprune.data.losses import Loss, Losses
from dsprune.data.messages import turn
from dsprune.data.searching import END_THINK, THINK, in_context, in_response, missing, thought_and_answer

# Each prompt repeats all that came before it, so these bound work that grows with the square of the turns.
MAX_PROMPTS = 128
MAX_PROMPT_CHARACTERS = 2**25
STUB = turn("user", MARK)
NOT_PLAIN = frozenset(("tool_calls", *REASONING_KEYS))

Span = tuple[int, int]


@dataclass(frozen=True)
class Rendering:
    text: str
    spans: list[Span]  # the characters of each scored response, with its end of turn
    messages: list[Message]

    @property
    def images(self) -> int:
        return sum(each["content"].count(PLACE) for each in self.messages if isinstance(each["content"], list))


class Renderer:
    def __init__(self, template: Template) -> None:
        self.template, self.dialect = template, Dialect(template)

    def renderings(self, conversation: Conversation, losses: Losses) -> list[Rendering]:
        losses.responses = sum(map(is_scored, conversation.messages))
        if not losses.responses:
            return []
        conversation = self.dialect.adapted(conversation, losses)
        if not (scored := [place for place, message in enumerate(conversation.messages) if is_scored(message)]):
            return []
        try:
            text = self.template.render(conversation.messages, conversation.tools)
        except Refusal as refusal:
            losses.add(Loss.REFUSED, len(scored), str(refusal))
            return []
        if spans := self.spans_in(conversation, text):
            losses.intact = len(spans)
            return [Rendering(text, spans, conversation.messages)]
        return self.after_prompts(conversation, scored, losses)

    def spans_in(self, conversation: Conversation, text: str) -> list[Span] | None:
        """Those of the scored responses, if each is whole and comes after all that was said before it."""
        messages, tools = conversation.messages, conversation.tools
        if messages[0]["role"] == "system" and self.dialect.moves_system:
            return None
        turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        if not (found := self.by_marks(conversation, turns, text) or self.by_neighbours(conversation, turns, text)):
            return None
        spans, done, end = [], 0, 0
        for place, (start, stop) in zip(turns, found, strict=True):
            if is_scored(messages[place]):
                context, response = in_context(messages[done:place], tools), in_response(messages[place])
                if missing(context, text, end, start) or missing(response, text, start, stop):
                    return None
                spans.append((start, stop))
                done, end, tools = place + 1, stop, None
        return spans

    def by_marks(self, conversation: Conversation, turns: list[int], text: str) -> list[Span] | None:
        """Render with a mark for each response; the responses are what `text` has in the marks' places."""
        template, messages = self.template, list(conversation.messages)
        if not all(NOT_PLAIN.isdisjoint(messages[place]) for place in turns):
            return None
        for place in turns:
            messages[place] = messages[place] | {"content": MARK}
        first, *others = template.attempt(messages, conversation.tools).split(MARK)
        if len(others) != len(turns) or not text.startswith(first):
            return None
        spans, start = [], len(first)
        for place, after in zip(turns, others, strict=True):
            content = conversation.messages[place]["content"]
            if place == turns[-1]:
                stop = len(text) - len(after) if text.endswith(after) else -1
            else:
                kept = next((form for form in (content, content.strip()) if text.startswith(form + after, start)), "")
                stop = text.find(after, start + len(kept))
            if stop < start:
                return None
            closes = after.startswith(template.closing)
            closing = template.closing if closes else re.split(r"\S", after, maxsplit=1)[0]
            spaces = template.spaces * text.endswith(" " * template.spaces, 0, start)
            spans.append((start - spaces, stop + len(closing)))
            start = stop + len(after)
        return spans

    def by_neighbours(self, conversation: Conversation, turns: list[int], text: str) -> list[Span] | None:
        """For reasoning and tool calls. What lies from one response to the next is rendered alone, and must match."""
        template, messages = self.template, conversation.messages
        prompt = template.attempt(messages[: turns[0]], conversation.tools, prompt=True)
        if not prompt or not text.startswith(prompt):
            return None
        spans, start = [], len(prompt)
        for place, following in zip_longest(turns, turns[1:]):
            if following is None:
                stretch = text[start:]
            else:
                alone = template.attempt([STUB, *messages[place:following]], prompt=True)
                stretch = alone[len(template.asking) :]
                if not alone.startswith(template.asking) or not text.startswith(stretch, start):
                    return None
            if not (length := self.response_length(stretch, messages[place])):
                return None
            spans.append((start, start + length))
            start += len(stretch)
        return spans

    def response_length(self, stretch: str, message: Message) -> int:
        """Of the response with which `stretch` begins, or 0 if that is not clear."""
        if not (end := self.template.end_of_turn):
            response = self.written(message)
            return len(response) if stretch.startswith(response) else 0
        quoted = sum(string.count(end) for _, strings in in_response(message) for string in strings)
        *ended, rest = stretch.split(end, quoted + 1)
        return len(stretch) - len(rest) if len(ended) > quoted else 0

    def after_prompts(self, conversation: Conversation, scored: list[int], losses: Losses) -> list[Rendering]:
        messages, tools = conversation.messages, conversation.tools
        renderings: list[Rendering] = []
        lacking: set[Loss] = set()
        characters = 0
        for done, place in enumerate(scored):
            if done == MAX_PROMPTS or characters > MAX_PROMPT_CHARACTERS:
                limits = f"at most {MAX_PROMPTS} responses, and {MAX_PROMPT_CHARACTERS:,} characters of prompts"
                losses.add(Loss.TOO_MANY, len(scored) - done, limits)
                break
            try:
                prompt = self.template.render(messages[:place], tools, prompt=True)
            except Refusal as refusal:
                losses.add(Loss.REFUSED, 1, str(refusal))
                continue
            prompt, response = self.answered(prompt, messages[: place + 1], conversation)
            characters += len(prompt)
            if not response:
                losses.add(Loss.RESPONSE)
                continue
            absent = missing(in_context(messages[:place], tools), prompt)
            if Loss.MESSAGE in absent:
                losses.add(Loss.MESSAGE)
            else:
                losses.intact += 1
            lacking |= absent
            earlier = renderings.pop().spans if renderings and prompt.startswith(renderings[-1].text) else []
            spans = [*earlier, (len(prompt), len(prompt) + len(response))]
            renderings.append(Rendering(prompt + response, spans, messages[: place + 1]))
        for loss in lacking - {Loss.MESSAGE}:
            losses.add(loss)
        return renderings

    def answered(self, prompt: str, messages: list[Message], conversation: Conversation) -> tuple[str, str]:
        """The prompt and the last message as its response, which is empty if it cannot be written whole."""
        message, whole = messages[-1], self.template.attempt(messages, conversation.tools)
        if whole.startswith(prompt) and is_whole(message, response := self.closed(whole[len(prompt) :])):
            return prompt, response
        if not is_whole(message, response := self.written(message)):
            response = self.as_given(message)
        if not is_whole(message, response):
            return prompt, ""
        if not prompt.rstrip().endswith(THINK):
            return prompt, response
        if END_THINK not in response:  # an answer with no reasoning must not stand for reasoning
            return prompt.removesuffix(self.template.opening), response
        reasoning = response.lstrip().removeprefix(THINK)
        return prompt, reasoning.lstrip() if prompt[-1].isspace() else reasoning

    def written(self, message: Message) -> str:
        """The response as the template writes it after a first question."""
        text = self.template.attempt([STUB, message])
        return self.closed(text[len(self.template.asked) :]) if text.startswith(self.template.asked) else ""

    def as_given(self, message: Message) -> str:
        """The response as the record has it. Only its calls are left to the template."""
        thought, answer = thought_and_answer(message["content"] or "")
        thought += "".join(in_tags(message[key]) for key in REASONING_KEYS if key in message)
        if "tool_calls" in message:
            bare = without(message, *REASONING_KEYS) | {"content": message["content"] and answer}
            return thought + self.written(bare)
        return " " * self.template.spaces + thought + answer + self.template.closing

    def closed(self, response: str) -> str:
        """Without what the template puts after the end of a turn."""
        body, end, _ = response.rpartition(self.template.end_of_turn) if self.template.end_of_turn else ("", "", "")
        return body + end or response


def is_whole(message: Message, response: str) -> bool:
    return bool(response) and not missing(in_response(message), response)
