"""A folder of packed shards, or an index of the user's files: the list of shards, and the tokenizer they suit."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from dsprune.data import storage
from dsprune.data.background import each
from dsprune.data.cuts import LEFT_OUT, Cuts, without
from dsprune.data.gallery import Gallery
from dsprune.data.imaging import Imaging
from dsprune.data.in_place import AnyShard, InPlaceShard, Reading
from dsprune.data.shards import Shard
from dsprune.data.versioned import digest, read_versioned, write_versioned
from dsprune.errors import UserError
from dsprune.moving import found_again

INDEX = "dsprune-index.json"
VERSION = 2  # version 1 is the same without images
KINDS = ("text", "chat")
SHARDS_CHECKED_EARLY = 1024  # the rest are checked as they are read, so that starting does not grow with the data


def is_packed(folder: str) -> bool:
    return storage.look_up(f"{folder}/{INDEX}") is not None


def fingerprint(shards: Iterable[AnyShard]) -> str:
    return digest([shard.digest for shard in shards])


def identity(tokenizer: Any, with_template: bool) -> dict[str, Any]:
    name = str(tokenizer.name_or_path)  # a folder may be shared, and a path on this disk is private
    return {
        "name": (Path(name).resolve().name if name and Path(name).exists() else name) or "an unnamed tokenizer",
        "vocabulary": digest(tokenizer.get_vocab()),
        "chat_template": digest(tokenizer.chat_template) if with_template else None,
    }


def write_index(folder: Path, shards: Sequence[AnyShard], **content: Any) -> None:
    names = [field.name for field in fields(shards[0])[1:] if field.init]  # the first says where the folder is now
    entries = [{name: getattr(shard, name) for name in names} for shard in shards]
    write_versioned(folder / INDEX, VERSION, content | {"lists_documents": True, "shards": entries})


class Packed:
    """With `names`, only those training shards are used. The held-out shards always are.

    `cuts` is what a run leaves out, by kind, and `moved` says where it has found files in place.
    """

    def __init__(
        self,
        folder: str,
        names: Sequence[str] | None = None,
        *,
        is_validation: bool = False,
        cuts: Mapping[str, Cuts] | None = None,
        moved: Mapping[str, str] | None = None,
    ) -> None:
        self.folder = folder
        index = read_versioned(f"{folder}/{INDEX}", VERSION)
        self.in_place = "reading" in index
        self.listed: Sequence[AnyShard]  # all, as they were written
        try:
            self.gallery = Gallery(folder, **index["images"]) if index.get("images") else None
            self.skipped_images: int = index.get("skipped_images", 0)
            self.made_from: list[tuple[str, int, str]] = index.get("made_from", [])  # name, size and glimpse
            self.raw_files: int = index.get("raw_files", 0)  # of which `made_from` may have only the first
            if self.in_place:
                reading = Reading(folder, **index["reading"])
                self.listed = _found([InPlaceShard(reading, **entry) for entry in index["shards"]], moved or {})
                self.indexed = {entry["location"]: entry["bytes"] for entry in index["shards"]}  # where they were then
            else:
                self.listed = [Shard(folder, **entry) for entry in index["shards"]]
                for shard in self.listed:
                    shard.gallery = self.gallery
            self.tokenizer = {key: index["tokenizer"][key] for key in ("name", "vocabulary", "chat_template")}
            self.documents: dict[str, int] = index["documents"] if names is None else {}
            self.notes: list[str] = index["notes"]
        except (TypeError, KeyError) as error:
            raise UserError(f"{folder}/{INDEX} is damaged ({error})") from error
        self.lists_documents: bool = index.get("lists_documents", False)
        self.has_validation: bool = is_validation or index.get("has_validation", False)
        chosen = {f"{folder}/{name}" for name in names or ()}
        if chosen and (strangers := chosen - {shard.location for shard in self.listed}):
            raise UserError(f"{min(strangers)} lies in a packed folder whose index does not list it")

        def used(shards: Iterable[AnyShard]) -> list[AnyShard]:
            named = (it for it in shards if names is None or it.location in chosen or it.split != "train")
            return [shard for shard in named if shard.split != LEFT_OUT]

        self.shards = used(self.listed)
        if is_validation:
            for part in self.shards:
                part.split = "held-out"
        self.fingerprint = fingerprint(self.shards)
        if names is not None and not any(shard.split == "train" for shard in self.shards):
            raise UserError(f"{folder}: only held-out shards were named. Give the folder, or its train-*.tar")
        if cuts:
            self.shards = used(it for kind in KINDS for it in without(self.of_kind(kind), cuts.get(kind, ())))

    def of_kind(self, kind: str) -> list[AnyShard]:
        return [shard for shard in self.listed if shard.kind == kind]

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
                storage.existing(self.gallery.where(location))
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


def _found(shards: list[InPlaceShard], moved: Mapping[str, str]) -> list[InPlaceShard]:
    """With their files where they are now. One file is looked for in each folder."""
    places: dict[str, str] = {}
    for shard in shards:
        before, _, name = shard.location.rpartition("/")
        if shard.location not in moved and before not in places:
            fits = partial(storage.has_size, size=shard.bytes)
            places[before] = found_again(shard.location, shard.reading.folder, fits).rpartition("/")[0]
        shard.location = moved.get(shard.location) or f"{places[before]}/{name}"
    return shards
