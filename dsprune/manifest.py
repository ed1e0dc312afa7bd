"""A checkpoint's table of contents. It needs no torch, so that `--from` is checked at once."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsprune.errors import UserError

FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"
SLICED_STAGES = "recover", "sft", "done"


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    stated = manifest.pop("own_sha256", None)
    intact = stated == _digest(manifest)
    if (version := manifest["format_version"]) != FORMAT_VERSION and (intact or not stated):
        raise UserError(f"{folder} has format version {version}, and this dsprune reads version {FORMAT_VERSION}.")
    if not intact:
        raise ValueError(f"{MANIFEST} does not match its checksum")
    return manifest


@dataclass(frozen=True)
class Outset:
    """A checkpoint that a command goes on from. Whatever came before it needs no memory and no time."""

    folder: Path
    is_sliced: bool
    tokens: int

    @classmethod
    def at(cls, folder: Path) -> "Outset":
        progress = read_manifest(folder)["state"]["progress"]
        return cls(folder, progress["stage"] in SLICED_STAGES, progress["tokens"])


def write_manifest(folder: Path, values: dict[str, Any]) -> None:
    manifest = {"format_version": FORMAT_VERSION} | values
    (folder / MANIFEST).unlink(missing_ok=True)  # it may be a link to another run's
    (folder / MANIFEST).write_text(json.dumps(manifest | {"own_sha256": _digest(manifest)}, indent=1))


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
