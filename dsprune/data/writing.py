"""Having the model write text of several kinds.

Every row of a batch runs to the same length, going on to another document or another turn when one ends. So no
step computes a finished row, nothing is padded, and the size of a part is known before it is written.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

import torch

from dsprune.data.encoding import Encoder
from dsprune.data.openers import opener
from dsprune.data.own_text import OwnText, Part
from dsprune.data.sampling import Sampler
from dsprune.data.shuffle import keyed
from dsprune.errors import UserError

BATCH_TOKENS = 2**16  # bounds the KV cache
CHAT_TEMPERATURES = 0.6, 1.0  # as models are used. Documents, which are there for their variety, are sampled at 1
QUESTION_SHARE = 1 / 3  # of a row, at most


class Writer:
    def __init__(self, own: OwnText, tokenizer: Any, can_chat: bool, alone: bool) -> None:
        self.own, self.encoder, self.alone = own, Encoder(tokenizer), alone
        self.script = Script(self.encoder, own.length) if can_chat else None
        pieces = self.encoder.backend.decode_batch([[token] for token in range(self.encoder.size)])
        # Where the tokenizer shows which tokens begin a word, take only those.
        words = sorted({piece[1:] for piece in pieces if piece[:1] == " " and piece.strip()} or set(pieces))
        self.words = [word for word in words if len(word) > 3 and word.isalpha()] or ["word"]

    def missing_parts(self) -> list[Part]:
        return self.own.missing_parts(bool(self.script), self.alone)

    def write(self, model: Any, parts: Sequence[Part]) -> Iterator[int]:
        """Write the parts, yielding the number of tokens after each step. A row's draws depend on its part alone."""
        length = self.own.length
        most = max(1, BATCH_TOKENS // (length * max(len(part.kinds) for part in parts)))
        batches = -(-len(parts) // most)
        for batch in (parts[first::batches] for first in range(batches)):
            groups = [[self._row(part, place) for place in range(len(part.kinds))] for part in batch]
            rows = [row for group in groups for row in group]
            sampler = Sampler(model, self.encoder.size)
            temperatures = torch.tensor([row.temperature for row in rows])
            for _ in range(length):
                fresh = torch.tensor([row.ids[-1:] for row in rows])
                tokens = sampler.next_tokens(fresh, torch.tensor([row.rng.random() for row in rows]), temperatures)
                for row, token in zip(rows, tokens, strict=True):
                    row.add(token)
                yield len(rows)
            for part, group in zip(batch, groups, strict=True):
                self.own.store(part, [row.ids for row in group], [row.scored for row in group])

    def _row(self, part: Part, place: int) -> "Row":
        rng = Random(keyed("own text", self.own.seed, part.name, place))
        text, asks = opener(part.kinds[place], bool(self.script), self.words, rng)
        if self.script and asks:
            return Dialogue(self.script, self.encoder.ids(self.script.space + text), rng)
        return Row([(token, True) for token in self.encoder.bos + self.encoder.ids(text)], rng)


class Row:
    """A document: its opening tokens, each with whether it is scored, and then whatever the model writes."""

    def __init__(self, opening: Sequence[tuple[int, bool]], rng: Random) -> None:
        self.ids, self.scored = [opening[0][0]], [False]
        self.scripted, self.rng = deque(opening[1:]), rng
        self.scoring, self.temperature = True, 1.0

    def add(self, token: int) -> None:
        token, scored = self.scripted.popleft() if self.scripted else (token, self.scoring)
        self.ids.append(token)
        self.scored.append(scored)


class Script:
    """The tokens that the chat template puts around turns."""

    def __init__(self, encoder: Encoder, length: int) -> None:
        template = encoder.template
        before, after = template.around("user")
        between = template.around("user", "assistant", "user")[2]
        # The space after "User:" belongs to the first word's token, unless the tokenizer puts one there itself.
        bare = before.rstrip(" ")
        joins = encoder.ids(bare) + encoder.ids(" a") == encoder.ids(f"{bare} a")
        self.space = " " if before == f"{bare} " and joins else ""
        opening, to_response = encoder.ids(before.removesuffix(self.space)), encoder.ids(after)
        between = between.removesuffix(self.space)
        closing = template.closing if between.startswith(template.closing) else ""
        self.opening = encoder.missing_bos(opening) + opening or [encoder.end_of_text]
        self.to_response = [(token, False) for token in to_response]
        self.to_question = [(token, True) for token in encoder.ids(closing)]
        self.to_question += [(token, False) for token in encoder.ids(between[len(closing) :])]
        self.stops = {*template.special, encoder.end_of_text}
        overhead = len(self.opening) + len(to_response)
        self.max_question = int((length - overhead) * QUESTION_SHARE)
        if self.max_question < 1:
            raise UserError(
                f"the model's chat template takes {overhead} tokens, which leaves no room in {length} for the model "
                "to write a conversation. Raise --seq-len, or give --data with --own-text 0"
            )


class Dialogue(Row):
    """The model writes the user's turns too, and the script is put in when a turn ends. Responses are scored."""

    def __init__(self, script: Script, question: list[int], rng: Random) -> None:
        question = question[: script.max_question]
        super().__init__([(token, False) for token in script.opening + question], rng)
        self.script, self.scoring, self.turn_length = script, False, len(question)
        self.temperature = rng.uniform(*CHAT_TEMPERATURES)

    def add(self, token: int) -> None:
        too_long = not self.scoring and self.turn_length >= self.script.max_question
        if not self.scripted and (token in self.script.stops or too_long):
            self.scripted.extend(self.script.to_question if self.scoring else self.script.to_response)
            self.scoring, self.turn_length = not self.scoring, 0
        self.turn_length += not self.scripted
        super().add(token)
