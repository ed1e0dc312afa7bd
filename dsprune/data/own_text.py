"""Training data that the model writes itself.

Every row of a batch runs to the same length, going on to another document or another turn when one ends. So no
step computes a finished row, nothing is padded, and the size of a part is known before it is written.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import orjson
import torch

from dsprune.data.encoding import Encoder
from dsprune.data.holdout import SHARE
from dsprune.data.sampling import Sampler
from dsprune.data.shuffle import keyed
from dsprune.errors import UserError
from dsprune.files import atomic

MAX_ROWS = 128
MAX_LENGTH = 1024
MAX_PART_TOKENS = 2**16  # bounds the KV cache
QUESTION_SHARE = 1 / 3  # of a row, at most


def part_shape(seq_len: int) -> tuple[int, int]:
    length = seq_len // math.ceil(seq_len / MAX_LENGTH)  # so that whole conversations fill a training row
    return min(MAX_ROWS, MAX_PART_TOKENS // length), length


def own_text_parts(tokens: int, seq_len: int) -> int:
    """How many parts give `tokens` tokens to train on, besides those held out."""
    return max(1, math.ceil(tokens / (1 - SHARE) / math.prod(part_shape(seq_len))))


def write_own_text(model: Any, tokenizer: Any, folder: Path, parts: Iterable[int], *, seq_len: int, seed: int) -> None:
    """Write each part that `folder` lacks, as JSONL of token ids. A part depends on the seed and its number."""
    encoder = Encoder(tokenizer)
    rows, length = part_shape(seq_len)
    script = Script(encoder, length) if tokenizer.chat_template else None
    for part in parts:
        path = folder / f"part-{part:06d}.jsonl"
        if path.exists():
            continue
        writers = [Dialogue(script) if script else Prose(encoder) for _ in range(rows)]
        fill(writers, Sampler(model, encoder.size, length, keyed("own text", seed, part)), length)
        with atomic(path) as partial:
            partial.write_bytes(b"".join(orjson.dumps(writer.record()) + b"\n" for writer in writers))


def fill(writers: Sequence["Prose | Dialogue"], sampler: Sampler, length: int) -> None:
    fresh = torch.tensor([writer.ids for writer in writers])
    for _ in range(length - fresh.shape[1]):
        for writer, token in zip(writers, sampler.next_tokens(fresh), strict=True):
            writer.add(token)
        fresh = torch.tensor([writer.ids[-1:] for writer in writers])


class Prose:
    """A base model's row: whatever follows the start of a document."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.ids = list(encoder.bos or [encoder.end_of_text])

    def add(self, token: int) -> None:
        self.ids.append(token)

    def record(self) -> dict[str, list[int]]:
        return {"input_ids": [*self.ids[0 if self.encoder.bos else 1 :], self.encoder.end_of_text]}


class Script:
    """The tokens that the chat template puts around turns."""

    def __init__(self, encoder: Encoder, length: int) -> None:
        template = encoder.template
        opening, to_response = map(encoder.ids, template.around("user"))
        between = template.around("user", "assistant", "user")[2]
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
                "to write a conversation. Raise --seq-len, or give --data"
            )


class Dialogue:
    """An instruct model's row. It writes the user's turns too, and the script is put in when a turn ends."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self.ids = list(script.opening)
        self.mask = [False] * len(self.ids)
        self.scripted: deque[tuple[int, bool]] = deque()
        self.responding = False
        self.turn_length = 0

    def add(self, token: int) -> None:
        too_long = not self.responding and self.turn_length >= self.script.max_question
        if not self.scripted and (token in self.script.stops or too_long):
            self.scripted.extend(self.script.to_question if self.responding else self.script.to_response)
            self.responding, self.turn_length = not self.responding, 0
        if self.scripted:
            token, scored = self.scripted.popleft()
        else:
            scored = self.responding
            self.turn_length += 1
        self.ids.append(token)
        self.mask.append(scored)

    def record(self) -> dict[str, list[int]]:
        return {"input_ids": self.ids, "loss_mask": [int(scored) for scored in self.mask]}
