"""Whether the data that a command names is what a folder was prepared from, wherever it lies now."""

import copy
from collections.abc import Sequence
from pathlib import Path
from posixpath import basename
from typing import Any

from dsprune.data import hub, unstamped
from dsprune.data.corpus import is_own, opened
from dsprune.data.encoding import Encoder
from dsprune.data.sources import Sources, find
from dsprune.data.stamps import Stamp, Stamper
from dsprune.errors import UserError

Manifest = dict[str, Any]  # corpus.json
Source = dict[str, Any]  # one that it lists


class Changed(UserError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. Restore the data, or start a new run with another --out")


class Lacking(Changed):
    def __init__(self, location: str) -> None:
        super().__init__(f"this run began with {location}, which is not among the data now")


def unchanged(folder: Path, manifest: Manifest, groups: Sequence[list[str]], found: Sequence[Sources]) -> Manifest:
    """The manifest with the places of today. Before a run begins, nothing may be missing or in doubt."""
    sources = []
    for before, given, each in zip(manifest["sources"], groups, found, strict=True):
        source, pairs = _recognized(folder, before, each, may_lack=False)
        for then, now in pairs:
            if then.size > Stamper(*source["stamper"]).whole_bytes and then.written != now.written:
                raise Changed(f"{now.location} was written again")
        sources.append(source | {"name": " ".join(given), "given": given})
    return manifest | {"sources": sources}


def resumed(
    folder: Path, manifest: Manifest, groups: Sequence[list[str]], tokenizer: Any, field: str | None
) -> Manifest:
    """Likewise for a run that has begun. It keeps its revision from the Hub, and needs no file that it has copied."""
    sources, has_splits = [], False
    for before, given in zip(manifest["sources"], groups, strict=True):
        source, found = _resumed(folder, before, given, tokenizer, field)
        sources.append(source)
        has_splits |= "bos" not in manifest and unstamped.has_splits(found)
    manifest = manifest | {"sources": sources}
    if "bos" in manifest:
        return manifest
    bos = Encoder(tokenizer).bos
    has_text = any(opened(folder, part).of_kind("text") for source in sources for part in source["parts"])
    notes = [unstamped.BOS_NOTE] * bool(bos and has_text) + [unstamped.SPLITS_NOTE] * has_splits
    return manifest | {"bos": bos, "notes": notes}


def _resumed(
    folder: Path, source: Source, given: Sequence[str], tokenizer: Any, field: str | None
) -> tuple[Source, Sources]:
    before = source.get("given") or unstamped.given(source)
    asked = [each for each in given if not (hub.is_name(each) and each in before)]
    # Release 0.1.0, which kept no stamps, read every split, snapshot and copy.
    found = find(asked, may_be_missing=True, everything="files" not in source) if asked else Sources()
    has_same_names = sorted(map(_last_name, given)) == sorted(map(_last_name, before))
    if found.missing and not has_same_names:
        raise found.missing[0]
    if "files" in source:
        return _recognized(folder, source, found, may_lack=has_same_names)[0], found
    source = _with_packed_folders(folder, copy.deepcopy(source), found, may_lack=has_same_names)
    if cause := unstamped.difference(folder, source, found, tokenizer, field, may_lack=has_same_names):
        raise Changed(cause)
    return source, found


def _last_name(source: str) -> str:
    return basename(source.rstrip("/"))


def _recognized(
    folder: Path, source: Source, found: Sources, *, may_lack: bool
) -> tuple[Source, list[tuple[Stamp, Stamp]]]:
    """The source with its files and folders where they are now, and each file's stamps then and now."""
    stamps = [Stamp(*stamp) for stamp in source["files"]]
    unseen: dict[tuple[Any, ...], list[Stamp]] = {}
    for stamp in reversed(stamps):
        unseen.setdefault(stamp.content, []).append(stamp)
    pairs = []
    for now in Stamper(*source["stamper"]).stamps(found.files, found.validation, stamps):
        if not unseen.get(now.content):
            is_new = all(stamp.name != now.name for stamp in stamps)
            cause = "is not among the data that this run began with" if is_new else "has changed since this run began"
            raise Changed(f"{now.location} {cause}")
        pairs.append((unseen[now.content].pop(), now))
    if not may_lack and (lacking := [stamp for group in unseen.values() for stamp in group]):
        raise Lacking(lacking[0].location)
    source = _with_packed_folders(folder, copy.deepcopy(source), found, may_lack=may_lack)
    for part in source["parts"]:
        if part["path"].startswith("index-"):
            places = part.get("moved", {}) | {before.location: now.location for before, now in pairs}
            part["moved"] = {before: now for before, now in places.items() if before != now}
    return source, pairs


def _with_packed_folders(folder: Path, source: Source, found: Sources, *, may_lack: bool) -> Source:
    unseen, lacking = found.folders(), []
    for part in (part for part in source["parts"] if not is_own(part)):
        if same := next((packed for packed in unseen if packed.fingerprint == part["fingerprint"]), None):
            unseen.remove(same)
            part["path"] = same.folder
        elif may_lack:
            part["path"] = opened(folder, part).folder
        else:
            lacking.append(part["path"])
    if unseen:
        raise Changed(f"{unseen[0].folder} has changed since this run began, or is not the data that it began with")
    if lacking:
        raise Lacking(lacking[0])
    return source
