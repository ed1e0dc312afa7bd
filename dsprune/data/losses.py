"""Counting what a record says and its tokens lack, and refusing data of which most is lost."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum

from dsprune.data.documents import Conversation
from dsprune.errors import UserError

NAMED_FIELDS = 8


class Loss(Enum):
    """Each value begins a note."""

    UNANSWERED = "conversations with no response were left out"
    UNWANTED = "conversations whose responses are all marked as not for training were left out"
    REFUSED = "responses in conversations that the model's chat template refuses were left out"
    RESPONSE = "responses that the model's chat template does not write whole were left out"
    TOO_MANY = "responses beyond the limit for a conversation that needs a sequence for each were left out"
    CALLS = "tool calls that the model's chat template cannot write were left out"
    ARGUMENTS = "responses with a tool call whose arguments are not valid JSON are not scored"
    BESIDE_CALLS = "texts beside a tool call, which the model's chat template does not write, were left out"
    REASONING = "responses lost their reasoning, for which the model's chat template has no place"
    TOOLS = "conversations lost their tool definitions, which the model's chat template does not write"
    SYSTEM = "conversations lost a system prompt, which the model's chat template does not write"
    MESSAGE = "responses follow a message that the model's chat template does not write"
    BAD_TOOLS = "conversations lost tools that are not definitions in valid JSON"
    BAD_CALLS = "responses with a tool call that has no name, or with no content and no call, are not scored"
    BAD_REASONING = "messages lost reasoning that is not text"
    WORDS = "documents, of those that were decoded again, have words that the tokenizer cannot spell"


@dataclass(frozen=True)
class PartlyRead(Conversation):
    """A conversation without the parts of its record that could not be understood."""

    lost: tuple[Loss, ...] = ()


@dataclass
class Losses:
    """Those of one document."""

    where: str = ""
    found: list[tuple[Loss, int, str]] = field(default_factory=list)  # with a count and a remark
    responses: int = 0  # that were meant to be scored
    intact: int = 0  # those that are, after all that they answer
    words: int = 0  # that were decoded again
    misspelt: int = 0
    unused: tuple[str, ...] = ()

    def add(self, loss: Loss, count: int = 1, remark: str = "") -> None:
        self.found.append((loss, count, remark))


class Audit:
    def __init__(self) -> None:
        self.counts: Counter[Loss] = Counter()
        self.examples: dict[Loss, str] = {}
        self.unused: dict[str, str] = {}  # a field's name, and where it first had text
        self.responses = self.intact = self.words = self.misspelt = 0

    def add(self, losses: Losses) -> None:
        self.responses, self.intact = self.responses + losses.responses, self.intact + losses.intact
        self.words, self.misspelt = self.words + losses.words, self.misspelt + losses.misspelt
        for loss, count, remark in losses.found:
            self.counts[loss] += count
            self.examples.setdefault(loss, f"{losses.where} ({remark})" if remark else losses.where)
        for name in losses.unused:
            if len(self.unused) < NAMED_FIELDS:
                self.unused.setdefault(name, losses.where)

    def note(self, loss: Loss) -> str:
        return f"{loss.value}: {self.counts[loss]:,}, such as {self.examples[loss]}"

    def notes(self) -> list[str]:
        unused = (f"the field {name!r} holds text that is not used, as in {at}" for name, at in self.unused.items())
        return [*(self.note(loss) for loss in Loss if loss in self.counts), *unused]

    def judge(self) -> None:
        if 2 * self.misspelt > self.words:
            raise UserError(
                f"most of the text would be lost: the tokenizer cannot spell {self.misspelt:,} of {self.words:,} "
                f"words, such as in {self.examples[Loss.WORDS]}. Check the model's tokenizer files, or use other data"
            )
        if 2 * self.intact < self.responses:
            harmless = (Loss.UNANSWERED, Loss.UNWANTED, Loss.WORDS)
            causes = "; ".join(self.note(loss) for loss, _ in self.counts.most_common() if loss not in harmless)
            raise UserError(
                f"most of the data would be lost, {self.responses - self.intact:,} of {self.responses:,} responses: "
                f"{causes}. Use data that this model's chat template can write, or give it as input_ids and labels"
            )
