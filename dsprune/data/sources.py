"""From what the user typed (files, folders, globs, brace patterns) to raw files and packed folders."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from braceexpand import braceexpand

from dsprune.data.packed import Packed, is_packed
from dsprune.errors import UserError

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    ".parquet": "parquet",
    ".npy": "npy",
    ".tar": "tar",
}
KNOWN = ".txt, .md, .jsonl, .json or .tar (each also as .gz or .zst), .parquet or .npy"
ABOUT_THE_DATA = {"readme", "license", "dataset_info", "dataset_infos"}


def format_of(name: str) -> tuple[str | None, str | None]:
    """The format and the compression that a file's name gives."""
    path = Path(name.lower())
    if path.suffix == ".tgz":
        return "tar", "gzip"
    compression = COMPRESSIONS.get(path.suffix)
    found = FORMATS.get(Path(path.stem).suffix if compression else path.suffix)
    return None if compression and found in ("parquet", "npy") else found, compression


@dataclass
class Sources:
    files: list[Path] = field(default_factory=list)
    packed: dict[Path, list[str] | None] = field(default_factory=dict)  # the shards named, or None for all
    notes: list[str] = field(default_factory=list)


def check_sources(sources: Sequence[str]) -> None:
    """Raise unless everything exists, is not empty and is of a known kind."""
    for folder, names in find(sources).packed.items():
        Packed(folder, names).check_files()


def find(sources: Sequence[str]) -> Sources:
    if not sources:
        raise UserError("no data files were given")
    found = Sources()
    files: dict[Path, Path] = {}
    try:
        for path in (path for source in sources for path in matches(source)):
            for entry in contents(path, found.notes) if path.is_dir() else [path]:
                if entry.is_dir():
                    found.packed[entry.resolve()] = None
                elif entry.suffix == ".tar" and is_packed(entry.parent):
                    names = found.packed.setdefault(entry.parent.resolve(), [])
                    if names is not None:
                        names.append(entry.name)
                else:
                    check_file(entry)
                    files.setdefault(entry.resolve(), entry)
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error
    found.files = list(files.values())
    return found


def matches(source: str) -> Iterator[Path]:
    if not source:
        raise UserError("the name of a data file is empty")
    if "://" in source:
        raise UserError(f"{source}: only local files can be read; download it first")
    try:
        names = [source] if os.path.lexists(source) else braceexpand(source)
        for name in (os.path.expanduser(name) for name in names):  # noqa: PTH111 (Path's raises on an unknown user)
            hits = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
            if not hits:
                raise UserError(f"{name}: {'no file matches' if glob.has_magic(name) else 'no such file or folder'}")
            yield from map(Path, hits)
    except ValueError as error:
        raise UserError(f"{source}: no such file, and its braces do not match") from error


def contents(folder: Path, notes: list[str]) -> list[Path]:
    """The data files and packed folders at any depth."""

    def walk(path: Path) -> Iterator[Path]:
        if not path.is_dir() or is_packed(path):
            yield path
            return
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith(".") and entry.stem.lower() not in ABOUT_THE_DATA:
                yield from walk(entry)

    known: list[Path] = []
    unknown: list[Path] = []
    for entry in walk(folder):
        (known if entry.is_dir() or format_of(entry.name)[0] else unknown).append(entry)
    if not known:
        raise UserError(f"{folder}: the folder has no data files ({KNOWN})")
    if unknown:
        notes.append(f"files of unknown kinds were left out: {len(unknown):,}, such as {unknown[0]}")
    return known


def check_file(path: Path) -> None:
    if format_of(path.name)[0] is None:
        raise UserError(f"{path}: unknown kind of file. The name must end in {KNOWN}")
    if path.stat().st_size == 0:
        raise UserError(f"{path}: the file is empty")
    path.open("rb").close()
