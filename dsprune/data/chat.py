"""Finding the responses in what a chat template writes, without help from the template."""

import re
from typing import Any

from dsprune.data.attachments import Message
from dsprune.data.documents import Conversation
from dsprune.errors import UserError

# Private-use characters, which a template has no reason to touch.
MARK = "\ue000\uf8ff\ue000"

Span = tuple[int, int]


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.special = {
            number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self.wants_parts = False
        try:
            _, lead, tail = self.around("user", "assistant")
        except UserError:  # some vision-language models' templates take content only as a list
            self.wants_parts = True
            _, lead, tail = self.around("user", "assistant")
        # SmolVLM's prompt ends at "Assistant:", so the space after it is the model's to write.
        prompt = self.around("user")[-1]
        self.spaces = len(lead) - len(prompt) if lead.rstrip(" ") == prompt else 0
        ends: list[tuple[int, str]] = [(tail.find(token), token) for token in self.special.values() if token in tail]
        place, self.end_of_turn = min(ends, default=(len(tail), ""))
        self.closing = tail[: place + len(self.end_of_turn)]

    def render(self, conversation: Conversation, messages: list[Message], prompt: bool = False) -> str:
        if self.wants_parts:
            messages = [
                each | {"content": [{"type": "text", "text": each["content"]}]}
                if isinstance(each["content"], str)
                else each
                for each in messages
            ]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=conversation.tools, tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise UserError(f"{conversation.where}: the model's chat template refuses it: {error}") from error

    def around(self, *roles: str) -> list[str]:
        """What the template writes before, between and after turns of these roles, with a response to follow."""
        probe = Conversation([{"role": role, "content": MARK} for role in roles], "a plain conversation")
        pieces = self.render(probe, probe.messages, prompt=roles[-1] == "user").split(MARK)
        if len(pieces) != len(roles) + 1:
            raise UserError("the model's chat template does not write each message once, so responses cannot be found")
        return pieces

    def responses(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The conversation as the model sees it, and the characters of each response with its end of turn."""
        turns = [number for number, message in enumerate(conversation.messages) if message["role"] == "assistant"]
        if not turns:
            return "", []
        text = self.render(conversation, conversation.messages)
        spans = self.by_marks(conversation, turns, text) or self.by_prompts(conversation, turns, text)
        if not spans:
            raise UserError(
                f"{conversation.where}: the model's chat template rewrites this conversation so that its responses "
                "cannot be found. Give it as input_ids and labels"
            )
        return text, spans

    def by_marks(self, conversation: Conversation, turns: list[int], text: str) -> list[Span] | None:
        """Render with a mark for each response; the responses are what `text` has in the marks' places."""
        messages = list(conversation.messages)
        if any(messages[turn].get(key) for turn in turns for key in ("tool_calls", "reasoning_content", "thinking")):
            return None
        for turn in turns:
            messages[turn] = messages[turn] | {"content": MARK}
        first, *others = self.render(conversation, messages).split(MARK)
        if len(others) != len(turns) or not text.startswith(first):
            return None
        spans, start = [], len(first)
        for turn, after in zip(turns, others, strict=True):
            content = conversation.messages[turn]["content"]
            if turn == turns[-1]:
                stop = len(text) - len(after) if text.endswith(after) else -1
            else:
                kept = next((form for form in (content, content.strip()) if text.startswith(form + after, start)), "")
                stop = text.find(after, start + len(kept))
            if stop < start:
                return None
            closing = self.closing if after.startswith(self.closing) else re.split(r"\S", after, maxsplit=1)[0]
            spans.append((start - self.spaces * text.endswith(" " * self.spaces, 0, start), stop + len(closing)))
            start = stop + len(after)
        return spans

    def by_prompts(self, conversation: Conversation, turns: list[int], text: str) -> list[Span] | None:
        """For responses with reasoning or tool calls: from the prompt that asks for each to the next end of turn."""
        spans = []
        for turn in turns:
            prompt = self.render(conversation, conversation.messages[:turn], prompt=True)
            response = self.render(conversation, conversation.messages[: turn + 1])[len(prompt) :]
            stop = text.find(self.end_of_turn, len(prompt))
            if not text.startswith(prompt) or stop < 0 or response.count(self.end_of_turn) != 1:
                return None
            spans.append((len(prompt), stop + len(self.end_of_turn)))
        return spans
