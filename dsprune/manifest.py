"""A checkpoint's table of contents. It needs no torch, so that `--from` is checked at once."""

import hashlib
import json
from pathlib import Path
from typing import Any

from dsprune.errors import UserError

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if (version := manifest["format_version"]) != FORMAT_VERSION:
        raise UserError(f"{folder} has format version {version}, and this dsprune reads version {FORMAT_VERSION}.")
    if manifest.pop("own_sha256") != _digest(manifest):
        raise ValueError(f"{MANIFEST} does not match its checksum")
    return manifest


def write_manifest(folder: Path, values: dict[str, Any]) -> None:
    manifest = {"format_version": FORMAT_VERSION} | values
    (folder / MANIFEST).write_text(json.dumps(manifest | {"own_sha256": _digest(manifest)}, indent=1))


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
