"""Keeping the user's own paths out of files that get published."""

import re
from typing import Any

_PATH_KEY = re.compile(r"(^|_)(path|file|dir|folder)$")
_ABSOLUTE_PATH = re.compile(r"(~?/|[A-Za-z]:[\\/]|\\\\|\w+://)[^\n{}<>]*[\\/]")
_TEXT_KEY = re.compile(r"token$|tokens|template|label|prefix|stop_strings")  # whose values may look like anything


def without_paths(value: Any) -> Any:
    """JSON, less the entries that say where something was stored."""
    if isinstance(value, list):
        return [without_paths(each) for each in value if not _is_path("", each)]
    if not isinstance(value, dict):
        return value
    kept = {key: each for key, each in value.items() if not _is_path(key, each)}
    return {key: each if _TEXT_KEY.search(key) else without_paths(each) for key, each in kept.items()}


def _is_path(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    return bool(_PATH_KEY.search(key) or (_ABSOLUTE_PATH.match(value) and not _TEXT_KEY.search(key)))
