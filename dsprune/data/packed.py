"""A folder of packed shards, or an index of the user's files: the list of shards, and the tokenizer they suit."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import orjson

from dsprune.data import storage
from dsprune.data.background import each
from dsprune.data.gallery import Gallery
from dsprune.data.imaging import Imaging
from dsprune.data.in_place import AnyShard, InPlaceShard, Reading
from dsprune.data.shards import Shard
from dsprune.errors import UserError
from dsprune.files import atomic

INDEX = "dsprune-index.json"
VERSION = 2  # version 1 is the same without images
SHARDS_CHECKED_EARLY = 1024  # the rest are checked as they are read, so that starting does not grow with the data


def is_packed(folder: str) -> bool:
    return storage.look_up(f"{folder}/{INDEX}") is not None


def digest(value: Any) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def fingerprint(shards: Iterable[AnyShard]) -> str:
    return digest([shard.digest for shard in shards])


def identity(tokenizer: Any, with_template: bool) -> dict[str, Any]:
    return {
        "name": tokenizer.name_or_path or "an unnamed tokenizer",
        "vocabulary": digest(tokenizer.get_vocab()),
        "chat_template": digest(tokenizer.chat_template) if with_template else None,
    }


def read_versioned(path: str) -> dict[str, Any]:
    try:
        content = orjson.loads(storage.read_whole(path))
        version = content["version"]
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is cut off or damaged") from error
    if version not in (1, VERSION):
        raise UserError(f"{path} has format version {version}, and this dsprune reads versions 1 and {VERSION}")
    return content


def write_versioned(path: Path, **content: Any) -> None:
    with atomic(path) as partial:
        partial.write_bytes(orjson.dumps({"version": VERSION, **content}, option=orjson.OPT_INDENT_2))


def write_index(folder: Path, shards: Sequence[AnyShard], **content: Any) -> None:
    names = [field.name for field in fields(shards[0])[1:] if field.init]  # the first says where the folder is now
    write_versioned(folder / INDEX, **content, shards=[{name: getattr(s, name) for name in names} for s in shards])


class Packed:
    """With `names`, only those training shards are used. The held-out shards always are."""

    def __init__(self, folder: str, names: Sequence[str] | None = None) -> None:
        self.folder = folder
        index = read_versioned(f"{folder}/{INDEX}")
        self.in_place = "reading" in index
        self.shards: Sequence[AnyShard]
        try:
            self.gallery = Gallery(folder, **index["images"]) if index.get("images") else None
            self.skipped_images: int = index.get("skipped_images", 0)
            if self.in_place:
                reading = Reading(folder, **index["reading"])
                self.shards = [InPlaceShard(reading, **entry) for entry in index["shards"]]
            else:
                self.shards = [Shard(folder, **entry) for entry in index["shards"]]
                for shard in self.shards:
                    shard.gallery = self.gallery
            self.tokenizer = {key: index["tokenizer"][key] for key in ("name", "vocabulary", "chat_template")}
            self.documents: dict[str, int] = index["documents"] if names is None else {}
            self.notes: list[str] = index["notes"]
        except (TypeError, KeyError) as error:
            raise UserError(f"{folder}/{INDEX} is damaged ({error})") from error
        if names is not None:
            chosen = {f"{folder}/{name}" for name in names}
            if strangers := chosen - {shard.location for shard in self.shards}:
                raise UserError(f"{min(strangers)} lies in a packed folder whose index does not list it")
            self.shards = [shard for shard in self.shards if shard.location in chosen or shard.split != "train"]
        if not any(shard.split == "train" for shard in self.shards):
            raise UserError(f"{folder}: only held-out shards were named. Give the folder, or its train-*.tar")

    def check_files(self, *, every: bool = False) -> None:
        def check(expected: tuple[str, int]) -> None:
            location, size = expected
            if (found := storage.existing(location).size) != size:
                raise UserError(f"{location} is cut off or has changed: it has {found:,} bytes, not {size:,}")

        shards = self.shards if every else self.shards[:: math.ceil(len(self.shards) / SHARDS_CHECKED_EARLY)]
        sizes = {location: size for shard in shards for location, size in shard.file_sizes().items()}
        if self.gallery:
            sizes[self.gallery.copies] = self.gallery.bytes
            for location in self.gallery.witnesses:
                storage.existing(location)
        each(check, list(sizes.items()), remote=any(map(storage.is_remote, sizes)))

    def check_imaging(self, imaging: Imaging | None) -> None:
        if self.gallery:
            self.gallery.check_imaging(imaging)

    def check_tokenizer(self, tokenizer: Any) -> None:
        theirs = self.tokenizer
        ours = identity(tokenizer, with_template=theirs["chat_template"] is not None)
        for key in ("vocabulary", "chat_template"):
            if ours[key] != theirs[key]:
                raise UserError(
                    f"{self.folder} was made with the tokenizer of {theirs['name']}, and that of {ours['name']} has "
                    f"another {key.replace('_', ' ')}. Make it again with this model's tokenizer"
                )

    def summary(self) -> list[str]:
        lines = [f"tokenizer: {self.tokenizer['name']} (vocabulary {self.tokenizer['vocabulary'][:12]})"]
        if self.gallery:
            imaging = self.gallery.imaging
            lines.append(f"images: for {imaging.kind}, at most {imaging.settings['max_pixels']:,} pixels")
        for group in sorted({(shard.split, shard.kind) for shard in self.shards}, reverse=True):
            shards = [shard for shard in self.shards if (shard.split, shard.kind) == group]
            counts = {
                "tokens": sum(shard.tokens for shard in shards),
                "documents": self.documents.get("-".join(group)),
                "images": sum(shard.images for shard in shards),
                "files" if self.in_place else "shards": len({shard.location for shard in shards}),
            }
            shown = ", ".join(f"{name} {count:,}" for name, count in counts.items() if count)
            lines.append(f"{' '.join(group)}: {shown}")
        return lines + [f"note: {note}" for note in self.notes]
