"""The images of a packed folder: copied into one file of it, or left where they lie."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from dsprune.data import storage
from dsprune.data.attachments import Image
from dsprune.data.decoding import decode
from dsprune.data.documents import Placed, Tokens, digest_of
from dsprune.data.illustrating import Illustrator
from dsprune.data.imaging import Imaging
from dsprune.data.pictures import Inputs, Picture
from dsprune.errors import UserError
from dsprune.moving import found_again

COPIES = "images.bytes"
MAX_COPIED_BYTES = 2**30  # after which only images that cannot be read in place are copied
OFFSETS_KEPT = 2**20


class GalleryWriter:
    def __init__(self, folder: Path) -> None:
        self.path = folder / COPIES
        self.file = self.path.open("wb")
        self.offsets: dict[int, int] = {}
        self.count = self.in_place = 0
        self.witnesses: list[str] = []  # a few of the files in place, to notice at once when they have moved

    def add(self, conversation: Tokens) -> Tokens:
        """The same, with where its images can be read in place of their bytes."""
        return replace(conversation, images=tuple(map(self.keep, conversation.images)))

    def keep(self, placed: Placed) -> Placed:
        image, content = placed.image, placed.image.content
        assert content
        self.count += 1
        if placed.digest not in self.offsets:
            if image.location and self.file.tell() + len(content) > MAX_COPIED_BYTES:
                self.in_place += 1
                if self.in_place.bit_count() == 1:
                    self.witnesses.append(image.location)
                return replace(placed, image=replace(image, content=None), size=len(content))
            if len(self.offsets) > OFFSETS_KEPT:
                self.offsets.clear()
            self.offsets[placed.digest] = self.file.tell()
            self.file.write(content)
        return replace(placed, image=Image("", offset=self.offsets[placed.digest]), size=len(content))

    def finish(self, illustrator: Illustrator | None, notes: list[str]) -> dict[str, Any] | None:
        """What the index says about the images."""
        size = self.file.tell()
        self.close()
        if not (self.count and illustrator):
            self.path.unlink()
            return None
        if self.in_place:
            notes.append(f"images that were not copied, and must stay where they are: {self.in_place:,}")
        made = {"kind": illustrator.imaging.kind, "settings": illustrator.imaging.settings, "token": illustrator.token}
        return made | {"bytes": size, "witnesses": self.witnesses}

    def close(self) -> None:
        self.file.close()


def to_json(images: tuple[Placed, ...]) -> bytes:
    return orjson.dumps(
        [
            {"start": each.start, "stop": each.stop, "grid": each.grid, "digest": f"{each.digest:016x}"}
            | {"file": each.image.location, "offset": each.image.offset, "size": each.size}
            for each in images
        ]
    )


def from_json(content: bytes) -> tuple[Placed, ...]:
    return tuple(
        Placed(
            start=each["start"],
            stop=each["stop"],
            grid=tuple(each["grid"]),
            digest=int(each["digest"], 16),
            image=Image(each["file"], each["file"], each["offset"]),
            size=each["size"],
        )
        for each in orjson.loads(content)
    )


class Gallery:
    def __init__(
        self, folder: str, kind: str, settings: dict[str, Any], token: int, bytes: int, witnesses: list[str]
    ) -> None:
        self.folder, self.token, self.bytes, self.witnesses = folder, token, bytes, witnesses
        self.copies = f"{folder}/{COPIES}"
        self.imaging = Imaging.restored(kind, settings)

    def picture(self, placed: Placed) -> Picture:
        return Picture(math.prod(placed.grid), placed.grid, partial(self.inputs, placed))

    def where(self, location: str) -> str:
        """An image that was not copied may have moved together with the folder."""
        return found_again(location, self.folder)

    def inputs(self, placed: Placed) -> Inputs:
        location = self.where(placed.image.location) if placed.image.location else self.copies
        content = storage.read_range(location, placed.image.offset, placed.size)
        if digest_of(content) != placed.digest:
            raise UserError(
                f"{location} has changed since {self.folder} was made: an image fails its checksum. Restore the file, "
                "or pack the data again"
            )
        return self.imaging.inputs(decode(content))

    def check_imaging(self, imaging: Imaging | None) -> None:
        if imaging is None:
            raise UserError(f"{self.folder} holds images, and the model takes none")
        theirs, ours = ({"kind": it.kind} | it.settings["processor"] | it.settings for it in (self.imaging, imaging))
        for key in ("kind", "max_pixels", *theirs):
            if theirs[key] != ours.get(key):
                what = "cap on an image's pixels" if key == "max_pixels" else "image processor"
                raise UserError(
                    f"{self.folder} was made with another {what}: its {key} is {theirs[key]}, and this run's is "
                    f"{ours.get(key)}. Use the same, or pack the data again"
                )
