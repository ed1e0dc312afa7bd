"""A model's chat template, and what it writes around the turns of a plain conversation."""

from os.path import commonprefix
from typing import Any

from dsprune.data.attachments import Message
from dsprune.errors import UserError

# Private-use characters, which a template has no reason to touch.
MARK = "\ue000\uf8ff\ue000"


class Refusal(Exception):
    """The template raised an error, whose message this has."""


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.special = {
            number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self.wants_parts = False
        try:
            before, lead, tail = self.around("user", "assistant")
        except UserError:  # some vision-language models' templates take content only as a list
            self.wants_parts = True
            before, lead, tail = self.around("user", "assistant")
        start, prompt = self.around("user")
        # SmolVLM's prompt ends at "Assistant:", so the space after it is the model's to write.
        self.spaces = len(lead) - len(prompt) if lead.rstrip(" ") == prompt else 0
        header = commonprefix([lead, prompt])  # noqa: RUF071 (these are not paths)
        self.asking = start + MARK + prompt  # the prompt for a question that is just MARK
        self.asked = before + MARK + header  # what precedes the response to that question
        self.opening = prompt[len(header) :]  # what only a prompt has, such as DeepSeek-R1's <think>
        ends: list[tuple[int, str]] = [(tail.find(token), token) for token in self.special.values() if token in tail]
        place, self.end_of_turn = min(ends, default=(len(tail), ""))
        self.closing = tail[: place + len(self.end_of_turn)]

    def shaped(self, messages: list[Message]) -> list[Message]:
        if not self.wants_parts:
            return messages
        return [
            each | {"content": [{"type": "text", "text": each["content"]}]}
            if isinstance(each["content"], str)
            else each
            for each in messages
        ]

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                self.shaped(messages), tools=tools, tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise Refusal(str(error)[:300]) from error

    def attempt(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """Like `render`, and empty where the template refuses."""
        try:
            return self.render(messages, tools, prompt)
        except Refusal:
            return ""

    def around(self, *roles: str) -> list[str]:
        """What the template writes before, between and after turns of these roles, with a response to follow."""
        try:
            text = self.render([{"role": role, "content": MARK} for role in roles], prompt=roles[-1] == "user")
        except Refusal as error:
            raise UserError(f"the model's chat template refuses a plain conversation: {error}") from error
        if len(pieces := text.split(MARK)) != len(roles) + 1:
            raise UserError("the model's chat template does not write each message once, so responses cannot be found")
        return pieces
