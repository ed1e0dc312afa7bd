"""From what the user typed (files, folders, URLs, patterns, names on the Hub) to raw files and packed folders."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from posixpath import dirname

from braceexpand import braceexpand

from dsprune.data import folders, hub, megatron, storage
from dsprune.data.background import each
from dsprune.data.formats import KNOWN, format_of
from dsprune.data.packed import Packed, is_packed
from dsprune.data.splits import OTHER, TEST, TRAIN, VALIDATION, siblings, splits_of
from dsprune.data.storage import File, Missing
from dsprune.errors import UserError, blaming

Entries = dict[str, File]  # files and packed folders, by their paths from what the user named


@dataclass
class Sources:
    files: list[File] = field(default_factory=list)
    validation: list[File] = field(default_factory=list)
    packed: dict[str, list[str] | None] = field(default_factory=dict)  # the shards named, or None for all
    packed_validation: set[str] = field(default_factory=set)  # those of `packed` that are a validation split
    missing: list[Missing] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        first, *others = self.files or self.validation
        return first.location + (f" and {len(others):,} more" if others else "")

    @property
    def has_validation(self) -> bool:
        return bool(self.validation or self.packed_validation)

    def folders(self) -> list[Packed]:
        return [
            Packed(path, names, is_validation=path in self.packed_validation) for path, names in self.packed.items()
        ]


def absolute(source: str) -> str:
    """The same source from any working directory. A URL or a name on the Hub is left as it is."""
    return source if hub.is_name(source) else storage.absolute(source)


def check_sources(sources: Sequence[str], *, scoring: bool = False) -> None:
    """Raise unless everything exists, is not empty and is of a known kind."""
    for packed in find(sources, scoring=scoring).folders():
        packed.check_files()


def find_raw(sources: Sequence[str]) -> Sources:
    found = find(sources)
    if found.packed:
        raise UserError(f"{next(iter(found.packed))} is packed or indexed already. Give it to --data as it is")
    return found


def find(
    sources: Sequence[str], *, scoring: bool = False, may_be_missing: bool = False, everything: bool = False
) -> Sources:
    """For `scoring`, only a split that is not for training is taken from data that has one.

    `everything` takes all splits, snapshots and copies for training, in the order of their names.
    """
    if not sources:
        raise UserError("no data files were given")
    found = Sources()
    groups: dict[str, Entries] = {}
    for source in map(storage.checked, sources):
        with reading(source, found, may_be_missing):
            groups |= matches(source, found, everything)
    files: dict[str, dict[str, File]] = {TRAIN: {}, VALIDATION: {}}
    packed_folder = cache(lambda folder: storage.canonical(folder) if is_packed(folder) else None)
    for name, members in with_splits(groups, everything).items():
        with reading(name, found, may_be_missing):
            for entry, split in in_use(members, found, scoring):
                if entry.is_folder:
                    found.packed[whole := storage.canonical(entry.location)] = None
                    found.packed_validation.update([whole] * (split == VALIDATION))
                elif entry.name.endswith(".tar") and (folder := packed_folder(dirname(entry.location) or ".")):
                    if (names := found.packed.setdefault(folder, [])) is not None:
                        names.append(entry.name)
                else:
                    file = checked_file(entry)
                    files[split].setdefault(storage.canonical(file.location), file)
    training = list(files[TRAIN].values())
    beside = found.folders() if training and not everything else []
    copied = {file for packed in beside for file in folders.originals(packed, training)}
    found.files = [file for file in training if file not in copied]
    found.validation = [file for name, file in files[VALIDATION].items() if name not in files[TRAIN]]
    if copied:
        found.notes.append(f"files that are also given packed are read from there: {len(copied):,}")
    if not (found.files or found.packed or may_be_missing):
        raise UserError(f"{sources[0]} holds a run or a model, not data")
    return found


@contextmanager
def reading(source: str, found: Sources, may_be_missing: bool) -> Iterator[None]:
    try:
        with blaming(f"cannot read {source}"):
            yield
    except Missing as error:
        if not may_be_missing:
            raise
        found.missing.append(error)


def with_splits(groups: dict[str, Entries], everything: bool) -> dict[str, list[tuple[File, str]]]:
    """The entries of each name with their splits. Names that are splits of one another become one group."""
    if everything:
        return {name: [(entry, TRAIN) for entry in entries.values()] for name, entries in groups.items()}
    families = siblings([name for name in groups if not hub.is_name(name)])
    joined = {name: (next(iter(family)), split) for family in families for name, split in family.items()}
    result: dict[str, list[tuple[File, str]]] = {}
    for name, entries in groups.items():
        first, split = joined.get(name, (name, TRAIN))
        splits = splits_of(list(entries)) if split == TRAIN else [split] * len(entries)
        result.setdefault(first, []).extend(zip(entries.values(), splits, strict=True))
    return result


def matches(source: str, found: Sources, everything: bool) -> dict[str, Entries]:
    """Braces name each of their alternatives outright."""
    if not source:
        raise UserError("the name of a data file is empty")
    if hub.is_name(source):
        splits = hub.files_by_split(source).items()
        return {source: {f"{split}/{number}": file for split, files in splits for number, file in enumerate(files)}}
    source = os.path.expanduser(source)  # noqa: PTH111 (Path's raises on an unknown user)
    folder, rest = storage.literal_start(source)
    try:
        names = [source] if os.path.lexists(source) else [folder + name for name in braceexpand(rest)]
    except ValueError as error:
        raise UserError(f"{source}: no such file, and its braces do not match") from error
    groups = each(partial(named, everything=everything), names, remote=storage.is_remote(source))
    found.notes += [note for _, notes in groups for note in notes]
    return {storage.absolute(name).rstrip("/"): entries for name, (entries, _) in zip(names, groups, strict=True)}


def named(name: str, everything: bool) -> tuple[Entries, list[str]]:
    """What a name or a glob stands for, and notes on it."""
    name, notes = storage.checked(name).rstrip("/") or "/", list[str]()
    if exact := storage.look_up(name) or storage.look_up(f"{name}.bin"):  # Megatron names a dataset by its prefix
        if not exact.is_folder:
            return {"": exact}, notes
        top, entries = name, folders.contents(exact, notes)
        if not (entries or folders.is_output(storage.listing(name))):
            raise Missing(f"{name}: the folder has no data files ({KNOWN})")
    else:
        top, pattern = storage.literal_start(name)
        if not glob.has_magic(pattern):
            raise Missing(f"{name}: no such file or folder")
        hits = folders.outside_outputs(storage.matching(top, pattern), top := top.rstrip("/"))
        entries = [entry for hit in hits for entry in (folders.contents(hit, notes) if hit.is_folder else [hit])]
        if not entries:
            raise Missing(f"{name}: no file matches")
    if not everything:
        entries = folders.without_packed_copies(folders.one_snapshot(entries, notes), notes)
    return {entry.location.removeprefix(top).lstrip("/"): entry for entry in entries}, notes


def in_use(members: list[tuple[File, str]], found: Sources, scoring: bool) -> Iterator[tuple[File, str]]:
    """The entries that are read, each for training or for validation. What becomes of the others is noted."""
    entries: dict[str, list[File]] = {}
    for entry, split in members:
        entries.setdefault(split, []).append(entry)

    def shown(split: str) -> str:
        first, *others = entries[split]
        return first.name + (f" and {len(others):,} more" if others else "")

    uses = {TRAIN: TRAIN, VALIDATION: VALIDATION}
    if len(entries) > 1 and scoring:
        uses = {VALIDATION if VALIDATION in entries else TEST: TRAIN}
    elif len(entries) > 1 and TRAIN not in entries:
        raise UserError(
            f"{entries[VALIDATION][0].location} is of a validation split, beside a test split and none for "
            "training. To train on one of them, name it"
        )
    elif len(entries) > 1:
        fates = {
            VALIDATION: "the validation split ({}) is the held-out part",
            TEST: "the test split ({}) is not read",
            OTHER: "what lies beside the splits ({}) is not read",
        }
        found.notes += [fate.format(shown(split)) for split, fate in fates.items() if split in entries]
    return ((entry, uses[split]) for split, group in entries.items() if split in uses for entry in group)


def checked_file(file: File) -> File:
    if file.name.endswith(".idx"):
        file = storage.existing(file.location.removesuffix("idx") + "bin")
    if not folders.is_data(file.name):
        raise UserError(f"{file.location}: unknown kind of file. The name must end in {KNOWN}")
    if file.size == 0:
        raise UserError(f"{file.location}: the file is empty")
    if format_of(file.name)[0] == "megatron" and not storage.look_up(index := megatron.index_of(file.location)):
        raise UserError(f"{file.location}: a .bin file is read as a Megatron dataset, but there is no {index}")
    if not storage.is_remote(file.location):
        storage.read_range(file.location, 0, 1)
    return file
