"""From what the user typed (files, folders, URLs, globs, brace patterns) to raw files and packed folders."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from posixpath import dirname, splitext

from braceexpand import braceexpand

from dsprune.data import megatron, storage
from dsprune.data.background import each
from dsprune.data.formats import KNOWN, format_of, is_image
from dsprune.data.packed import Packed, is_packed
from dsprune.data.storage import File
from dsprune.errors import UserError, blaming

ABOUT_THE_DATA = {"readme", "license", "dataset_info", "dataset_infos"}


@dataclass
class Sources:
    files: list[File] = field(default_factory=list)
    packed: dict[str, list[str] | None] = field(default_factory=dict)  # the shards named, or None for all
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return self.files[0].location + (f" and {len(self.files) - 1:,} more" if len(self.files) > 1 else "")


def check_sources(sources: Sequence[str]) -> None:
    """Raise unless everything exists, is not empty and is of a known kind."""
    for folder, names in find(sources).packed.items():
        Packed(folder, names).check_files()


def find_raw(sources: Sequence[str]) -> Sources:
    found = find(sources)
    if found.packed:
        raise UserError(f"{next(iter(found.packed))} is packed or indexed already. Give it to --data as it is")
    return found


def find(sources: Sequence[str]) -> Sources:
    if not sources:
        raise UserError("no data files were given")
    found = Sources()
    files: dict[str, File] = {}
    packed_folder = cache(lambda folder: storage.canonical(folder) if is_packed(folder) else None)
    for source in map(storage.checked, sources):
        with blaming(f"cannot read {source}"):
            for match in matches(source):
                for entry in contents(match, found.notes) if match.is_folder else [match]:
                    if entry.is_folder:
                        found.packed[storage.canonical(entry.location)] = None
                    elif entry.name.endswith(".tar") and (folder := packed_folder(dirname(entry.location) or ".")):
                        if (names := found.packed.setdefault(folder, [])) is not None:
                            names.append(entry.name)
                    else:
                        file = checked_file(entry)
                        files.setdefault(storage.canonical(file.location), file)
    found.files = list(files.values())
    return found


def matches(source: str) -> list[File]:
    if not source:
        raise UserError("the name of a data file is empty")
    try:
        names = [source] if os.path.lexists(source) else list(braceexpand(source))
    except ValueError as error:
        raise UserError(f"{source}: no such file, and its braces do not match") from error
    return [file for files in each(named, names, remote=storage.is_remote(source)) for file in files]


def named(name: str) -> list[File]:
    name = os.path.expanduser(storage.checked(name)).rstrip("/") or "/"  # noqa: PTH111 (Path's raises on an unknown user)
    if exact := storage.look_up(name) or storage.look_up(f"{name}.bin"):  # Megatron names a dataset by its prefix
        return [exact]
    if not glob.has_magic(name):
        raise UserError(f"{name}: no such file or folder")
    if not (hits := storage.matching(name)):
        raise UserError(f"{name}: no file matches")
    return hits


def contents(folder: File, notes: list[str]) -> list[File]:
    """The data files and packed folders at any depth."""
    unknown: list[File] = []

    def walk(parent: File) -> Iterator[File]:
        if is_packed(parent.location):
            yield parent
            return
        entries = storage.listing(parent.location)
        names = {entry.name for entry in entries}
        for entry in entries:
            stem, suffix = splitext(entry.name)
            if stem.lower() in ABOUT_THE_DATA:
                continue
            if entry.is_folder:
                yield from walk(entry)
            elif suffix == ".idx" and f"{stem}.bin" not in names and is_megatron_index(entry):
                yield entry  # to be refused: its tokens are missing
            elif format_of(entry.name)[0]:
                yield entry
            elif suffix != ".idx":
                unknown.append(entry)

    if not (known := list(walk(folder))):
        raise UserError(f"{folder.location}: the folder has no data files ({KNOWN})")
    if images := sum(is_image(file.name) for file in unknown):
        notes.append(f"{folder.location} has {images:,} image files, which are used only where a record names them")
    if unknown := [file for file in unknown if not is_image(file.name)]:
        notes.append(f"files of unknown kinds were left out: {len(unknown):,}, such as {unknown[0].location}")
    return known


def is_megatron_index(file: File) -> bool:
    return storage.read_range(file.location, 0, min(file.size, len(megatron.MAGIC))) == megatron.MAGIC


def checked_file(file: File) -> File:
    if file.name.endswith(".idx"):
        file = storage.existing(file.location.removesuffix("idx") + "bin")
    kind = format_of(file.name)[0]
    if kind is None:
        raise UserError(f"{file.location}: unknown kind of file. The name must end in {KNOWN}")
    if file.size == 0:
        raise UserError(f"{file.location}: the file is empty")
    if kind == "megatron" and not storage.look_up(index := megatron.index_of(file.location)):
        raise UserError(f"{file.location}: a .bin file is read as a Megatron dataset, but there is no {index}")
    if not storage.is_remote(file.location):
        storage.read_range(file.location, 0, 1)
    return file
