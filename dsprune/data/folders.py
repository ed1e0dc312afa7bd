"""The data in a folder, without what only lies there: descriptions, runs, models and second copies."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from posixpath import splitext

from dsprune.data import arrow, megatron, storage
from dsprune.data.formats import format_of, is_image
from dsprune.data.packed import Packed, is_packed
from dsprune.data.stamps import glimpse
from dsprune.data.storage import File

ABOUT_THE_DATA = {"readme", "license", "dataset_info", "dataset_infos", "dataset_dict"}
OUR_RECORDS = {"run.json", "corpus.json", "budget.json", "teacher-cache.json", "megatron.json"}
OUR_OPENING = re.compile(rb'\{\s*"(dsprune_run|format_version|version)": \d+,')
MODEL_CONFIGS = {"config.json", "adapter_config.json"}
SNAPSHOT = re.compile(r"(.*\bdatasets--[^/]+)/snapshots/([^/]+)(/|$)")


def is_data(name: str) -> bool:
    return arrow.is_arrow(name) or format_of(name)[0] is not None


def contents(folder: File, notes: list[str]) -> list[File]:
    """The data files and packed folders at any depth."""
    unknown: list[File] = []

    def walk(parent: File, above: frozenset[str]) -> Iterator[File]:
        if (real := storage.canonical(parent.location)) in above:  # a link back
            return
        if is_packed(parent.location):
            yield parent
            return
        entries = storage.listing(parent.location)
        names = {entry.name for entry in entries}
        if is_output(entries):
            notes.append(f"{parent.name} holds a run or a model, and was left out")
        elif arrow.is_saved_data_set(names):
            yield from arrow.saved_files(parent)
        else:
            for entry in entries:
                stem, suffix = splitext(entry.name)
                if stem.lower() in ABOUT_THE_DATA or (entry.name in ("blobs", "refs") and "snapshots" in names):
                    continue
                if arrow.is_left_by_map(entry.name, names):
                    continue
                if entry.is_folder:
                    yield from walk(entry, above | {real})
                elif suffix == ".idx" and f"{stem}.bin" not in names and opening(entry).startswith(megatron.MAGIC):
                    yield entry  # to be refused: its tokens are missing
                elif is_data(entry.name):
                    yield entry
                elif suffix != ".idx":
                    unknown.append(entry)

    known = list(walk(folder, frozenset()))
    if images := sum(is_image(file.name) for file in unknown):
        notes.append(f"{folder.name} has {images:,} image files, which are used only where a record names them")
    if unknown := [file for file in unknown if not is_image(file.name)]:
        notes.append(f"files of unknown kinds were left out: {len(unknown):,}, such as {unknown[0].name}")
    return known


def opening(file: File) -> bytes:
    return storage.read_range(file.location, 0, min(file.size, 64))


def is_output(entries: list[File]) -> bool:
    if any(
        entry.name in OUR_RECORDS and not entry.is_folder and OUR_OPENING.match(opening(entry)) for entry in entries
    ):
        return True
    names = {entry.name for entry in entries}
    return bool(names & MODEL_CONFIGS) and any(name.endswith((".safetensors", "_model.bin")) for name in names)


def outside_outputs(hits: list[File], top: str) -> list[File]:
    """Of what a pattern has matched below the folder `top`. Shards may be picked from a packed folder."""
    matched = {hit.location for hit in hits}

    @cache
    def is_within(folder: str, with_packed: bool) -> bool:
        if len(folder) <= len(top):
            return False
        if is_within(folder.rpartition("/")[0], True):
            return True
        return (with_packed or folder in matched) if is_packed(folder) else is_output(storage.listing(folder))

    return [hit for hit in hits if not is_within(hit.location.rpartition("/")[0], not hit.name.endswith(".tar"))]


def one_snapshot(entries: list[File], notes: list[str]) -> list[File]:
    """Of the revisions of a data set in a Hugging Face cache, the one that `main` names, or else the newest."""
    places = [
        None if storage.is_remote(it.location) else SNAPSHOT.match(storage.absolute(it.location)) for it in entries
    ]
    revisions: dict[str, set[str]] = {}
    for place in filter(None, places):
        revisions.setdefault(place[1], set()).add(place[2])
    chosen = {}
    for root, found in revisions.items():
        main = ref.read_text().strip() if (ref := Path(root, "refs/main")).is_file() else None
        ranked = ((it == main, Path(root, "snapshots", it).stat().st_mtime, it) for it in found)
        chosen[root] = max(ranked)[-1]
        if len(found) > 1:
            notes.append(f"of the {len(found)} snapshots in {Path(root).name}, only {chosen[root]} is read")
    return [entry for entry, place in zip(entries, places, strict=True) if not place or place[2] == chosen[place[1]]]


def originals(packed: Packed, files: list[File]) -> list[File]:
    """Those of the files that the folder is known to have been packed from."""
    known = {(size, seen) for _, size, seen in packed.made_from if seen}
    sizes = {size for size, _ in known}
    return [file for file in files if file.size in sizes and (file.size, glimpse(file)) in known]


def without_packed_copies(entries: list[File], notes: list[str]) -> list[File]:
    """Raw files are preferred to a folder that holds nothing else, since it may be for another tokenizer."""
    raw = [entry for entry in entries if not entry.is_folder]

    def is_copy(folder: File) -> bool:
        if (packed := Packed(folder.location)).in_place:
            indexed = {storage.canonical(shard.location) for shard in packed.listed}
            return indexed <= {storage.canonical(file.location) for file in raw}
        return 0 < len(packed.made_from) <= len(originals(packed, raw)) and len(raw) >= packed.raw_files

    copies = [entry for entry in entries if raw and entry.is_folder and is_copy(entry)]
    notes += [f"{copy.name} is a copy of the files beside it, and was left out" for copy in copies]
    return [entry for entry in entries if entry not in copies]
