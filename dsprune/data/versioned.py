"""The JSON files that describe prepared data."""

import hashlib
import json
from pathlib import Path
from typing import Any

import orjson

from dsprune.data import storage
from dsprune.errors import UserError
from dsprune.files import atomic


def digest(value: Any) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def read_versioned(path: str, newest: int) -> dict[str, Any]:
    try:
        content = json.loads(storage.read_whole(path))
        version = content["version"]
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is cut off or damaged") from error
    if version not in range(1, newest + 1):
        raise UserError(f"{path} has format version {version}, and this dsprune reads versions 1 to {newest}")
    return content


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps({"version": version} | content, indent=1))  # orjson refuses some file names
