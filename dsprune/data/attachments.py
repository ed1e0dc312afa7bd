"""The images that a record names or holds, and their places in its messages."""

import base64
import binascii
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from posixpath import basename, join
from typing import Any
from urllib.parse import unquote

from dsprune.data import storage
from dsprune.errors import UserError

IMAGE_FIELDS = ("image", "images", "image_path", "image_paths")
PART_TYPES = ("image", "image_url", "input_image")
SOURCE_KEYS = ("bytes", "base64", "image", "image_url", "path", "url")
MARKER = "<image>"
PLACE = {"type": "image"}
MAX_PATH = 4096

Message = dict[str, Any]


@dataclass(frozen=True)
class Image:
    """An image file's bytes, or where they lie, or both."""

    name: str
    location: str = ""
    offset: int = 0
    content: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Beside:
    """What lies around a record: the folder of its file, and the images of its WebDataset sample by extension."""

    folder: str = ""
    members: Mapping[str, Image] = field(default_factory=dict)

    def images(self, values: Sequence[Any], where: str) -> list[Image]:
        if not self.members:
            return [self.image(value, f"{where}, image {number}") for number, value in enumerate(values, 1)]
        by_name = {basename(image.name): image for image in self.members.values()} | dict(self.members)
        names = [basename(source) if isinstance(source := source_of(value), str) else None for value in values]
        if values and all(name in by_name for name in names):
            return [by_name[str(name)] for name in names]
        # A record often still names the files from which its sample was made.
        if values and len(values) != len(self.members):
            raise UserError(f"{where}: it names {len(values)} images, and its sample has {len(self.members)}")
        return [self.members[extension] for extension in sorted(self.members, key=by_number)]

    def image(self, value: Any, where: str) -> Image:
        source = source_of(value)
        if isinstance(source, bytes):
            return Image(where, content=source)
        if not isinstance(source, str):
            raise UserError(f"{where}: expected a path, a data: URI or an image's bytes, found {type(value).__name__}")
        if source.startswith("data:"):
            return Image(where, content=from_base64(source.partition(",")[2]))
        path = unquote(source.removeprefix("file://")) if source.startswith("file://") else source
        if storage.is_remote(path):
            raise UserError(
                f"{where}: this is a URL, and those inside data are never fetched. Download the images and give their "
                "paths, or choose a field of plain text with --field"
            )
        if len(path) > MAX_PATH or "\0" in path:
            raise UserError(f"{where}: {path[:40]!r}… is not a path. Write base64 as data:image/png;base64,…")
        path = path.replace("\\", "/")
        location = storage.absolute(join(self.folder or ".", path.removeprefix("./")))
        return Image(location, location)


def by_number(name: str) -> list[str]:
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]


def from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text + "==")
    except (binascii.Error, ValueError):
        return text.encode()  # to be counted with the other images that cannot be decoded


def source_of(value: Any) -> Any:
    """The path, URI or bytes in a content part or a Hugging Face Image, if it has any."""
    while isinstance(value, Mapping):
        key = next((key for key in SOURCE_KEYS if value.get(key)), None)
        value = value.get(key)
        if key in ("bytes", "base64") and isinstance(value, str) and not value.startswith("data:"):
            return from_base64(value)
    return value.strip() if isinstance(value, str) else value


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and (part["type"] in PART_TYPES if part.get("type") else bool(part.get("image")))


def listed_in(record: Mapping[str, Any]) -> list[Any]:
    for value in map(record.get, IMAGE_FIELDS):
        given = value if isinstance(value, list) else [value]
        if found := [each for each in given if each is not None and not (isinstance(each, str) and not each.strip())]:
            return found
    return []


def attach(messages: list[Message], listed: list[Any], beside: Beside, where: str) -> tuple[list[Message], list[Image]]:
    """Messages as a chat template takes them, and their images in order.

    The content that comes in is a list of strings and image parts. It goes out as a string unless it has images.
    """
    parts = [part for message in messages for part in message["content"] if not isinstance(part, str)]
    bare = sum(source_of(part) is None for part in parts)
    if not parts or bare == len(parts):
        images = beside.images(listed, where)
        found = len(images)
    else:
        found, others = len(listed), iter(listed)
        images = beside.images([next(others, None) if source_of(part) is None else part for part in parts], where)
    if bare and bare != found:
        raise UserError(f"{where}: the messages have places for {bare} of the record's images, and it has {found}")
    if images and not parts:
        messages = at_markers(messages, len(images), where)
    return [message | {"content": for_template(message, where)} for message in messages], images


def at_markers(messages: list[Message], count: int, where: str) -> list[Message]:
    """LLaVA's way. Markers beyond the images' number, and those in responses, are text."""
    placed, left = [], count
    for message in messages:
        first, *rest = "".join(message["content"]).split(MARKER, 0 if message["role"] == "assistant" else left)
        placed.append(message | {"content": [first, *(part for text in rest for part in (PLACE, text))]})
        left -= len(rest)
    if 0 < left < count:
        raise UserError(f"{where}: there are {count} images and {count - left} {MARKER} markers. Mark each, or none")
    if left:
        asking = next((message for message in placed if message["role"] == "user"), None)
        if asking is None:
            raise UserError(f"{where}: there is an image, and no user's message to put it in")
        asking["content"] = [PLACE] * count + asking["content"]
    return placed


def for_template(message: Message, where: str) -> str | list[dict[str, str]]:
    parts = message["content"]
    if all(isinstance(part, str) for part in parts):
        return "".join(parts)
    if message["role"] == "assistant":
        raise UserError(f"{where}: a response has an image, and the model can only write text")
    return [{"type": "text", "text": part} if isinstance(part, str) else PLACE for part in parts if part != ""]
