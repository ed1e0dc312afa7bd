"""Checking a conversation's images, and giving each its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dsprune.data import storage
from dsprune.data.attachments import Image
from dsprune.data.decoding import BadImage, decode
from dsprune.data.documents import Conversation, Placed, Tokens, digest_of
from dsprune.data.imaging import Imaging, Shape
from dsprune.data.losses import Losses
from dsprune.data.responses import Renderer, Rendering
from dsprune.errors import UserError

MAX_IMAGE_BYTES = 2**28
FEW_BAD = 5  # are skipped whatever their share
HOPELESS = 1000  # if none of the first so many images is good, the rest are not tried
NAMED = 3
SHAPES_KEPT = 2**12


@dataclass(frozen=True)
class Spoilt:
    """A conversation that is left out."""

    images: int
    faults: list[tuple[str, str]]  # the name of each bad image, and what to say about it


@dataclass(frozen=True)
class Checked:
    image: Image  # with its content
    digest: int
    shape: Shape


class Illustrator:
    """Safe to use from several threads, which Pillow lets decode at once."""

    def __init__(self, imaging: Imaging, encoder: Any) -> None:
        self.imaging, self.encoder = imaging, encoder
        added = encoder.tokenizer.get_added_vocab()
        if imaging.token not in added:
            raise UserError(f"the tokenizer of {encoder.tokenizer.name_or_path} has no image token {imaging.token}")
        self.token: int = added[imaging.token]
        self.brackets = [added.get(name) for name in imaging.brackets]
        self.spelt = encoder.ids(imaging.token[:-1]) + encoder.ids(imaging.token[-1])
        self.shapes: dict[int, Shape] = {}  # neighbouring conversations are often about one image

    def check(self, conversation: Conversation) -> list[Checked] | Spoilt:
        good, faults = [], []
        for image in conversation.images:
            try:
                good.append(self.checked(image))
            except BadImage as error:
                origin = f", named in {conversation.where}" if image.content is None else ""
                faults.append((image.name, f"{image.name} ({error}{origin})"))
        return Spoilt(len(conversation.images), faults) if faults else good

    def checked(self, image: Image) -> Checked:
        content = content_of(image.location) if image.content is None else image.content
        digest = digest_of(content)
        if not (shape := self.shapes.get(digest)):
            if len(self.shapes) > SHAPES_KEPT:
                self.shapes = {}
            shape = self.shapes[digest] = self.imaging.shape(*decode(content).size)
        return Checked(replace(image, content=content), digest, shape)

    def renderings(
        self, renderer: Renderer, conversation: Conversation, losses: Losses
    ) -> list[tuple[Rendering, list[int]]]:
        """The renderer's, each with the characters at which it has images. The token may stand in the text too."""
        token = self.imaging.token
        if not conversation.images:
            return [(rendering, []) for rendering in renderer.renderings(conversation, losses)]
        disguise = "\ue001".ljust(len(token), "\uf8fe")
        messages, tools = swapped([conversation.messages, conversation.tools], token, disguise)
        illustrated = []
        for rendering in renderer.renderings(replace(conversation, messages=messages, tools=tools), losses):
            before = rendering.text.split(token)[:-1]
            if len(before) != rendering.images:
                raise UserError(
                    f"{conversation.where}: the model's chat template writes {token} {len(before)} times for "
                    f"{rendering.images} images"
                )
            places = np.cumsum([len(piece) + len(token) for piece in before], dtype=int) - len(token)
            illustrated.append((replace(rendering, text=rendering.text.replace(disguise, token)), places.tolist()))
        return illustrated

    def expanded(self, tokens: Tokens, places: Sequence[int], images: Sequence[Checked]) -> Tokens:
        """The image tokens at `places` become those of `images`. Any others are spelt out as text."""
        assert tokens.mask is not None
        at_place = dict(zip(places, images, strict=True))
        ids: list[int] = []
        repeats, placed, done = np.ones(len(tokens.ids), int), [], 0
        for at in np.flatnonzero(tokens.ids == self.token).tolist():
            ids += tokens.ids[done:at].tolist()
            new = self.spelt
            if found := at_place.get(at):
                new = self.encoder.ids(found.shape.text)
                margin = int(tokens.ids[at - 1 : at + 2 : 2].tolist() == self.brackets != [])
                start, stop = len(ids) - margin, len(ids) + len(new) + margin
                placed.append(Placed(start, stop, found.shape.grid, found.digest, found.image))
            ids += new
            repeats[at], done = len(new), at + 1
        ids += tokens.ids[done:].tolist()
        return Tokens(np.array(ids, tokens.ids.dtype), tokens.mask.repeat(repeats), images=tuple(placed))


def content_of(location: str) -> bytes:
    try:
        file = storage.existing(location)
        if file.is_folder or not 0 < file.size <= MAX_IMAGE_BYTES:
            raise BadImage("a folder" if file.is_folder else f"a file of {file.size:,} bytes")
        return storage.read_range(location, 0, file.size)
    except storage.Outage:
        raise
    except storage.Unreadable as error:
        raise BadImage(str(error).removeprefix(f"cannot read {location}: ")) from error


def swapped(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: swapped(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [swapped(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


class Tally:
    """Counts bad images, and stops the work when there are too many. An image counts each time that it is used."""

    def __init__(self, most_bad: float) -> None:
        self.most_bad = most_bad
        self.seen = self.bad = self.conversations = 0
        self.names: set[str] = set()
        self.examples: list[str] = []

    def add(self, result: Tokens | Spoilt) -> None:
        if isinstance(result, Tokens):
            self.seen += len(result.images)
            return
        self.seen, self.bad = self.seen + result.images, self.bad + len(result.faults)
        self.conversations += 1
        for name, fault in result.faults:
            if name not in self.names and len(self.examples) < NAMED:
                self.examples.append(fault)
            self.names.add(name)
        if self.bad == self.seen >= HOPELESS:
            self.judge()

    def judge(self) -> None:
        if len(self.names) > FEW_BAD and self.bad > self.most_bad * self.seen:
            raise UserError(
                f"{self.bad:,} of {self.seen:,} images cannot be read, and at most {100 * self.most_bad:g}% may be "
                f"skipped: {'; '.join(self.examples)}. Paths are relative to the file that names them"
            )

    def notes(self) -> list[str]:
        if not self.names:
            return []
        return [
            f"images that cannot be read were skipped: {len(self.names):,}, with {self.conversations:,} "
            f"conversations, such as {self.examples[0]}"
        ]
