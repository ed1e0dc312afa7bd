"""Finding a run's inputs again after the folder that holds both has moved."""

import glob
import os
from itertools import takewhile
from pathlib import Path

_LEVELS_ABOVE = 3


def found_again(location: str, run: Path) -> str:
    """The longest end of a path that is gone, under one of the few folders above the run's. Else `location`."""
    path = Path(location)
    if not path.is_absolute() or _is_there(path):
        return location
    above = [folder for folder in run.resolve().parents[:_LEVELS_ABOVE] if folder != folder.parent]
    moved = (folder.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)) for folder in above)
    return next((str(each) for each in moved if _is_there(each)), location)


def _is_there(path: Path) -> bool:
    """A pattern is, if anything matches it up to its braces."""
    plain = "".join(takewhile(lambda character: character != "{", str(path)))
    return os.path.lexists(path) or any(glob.iglob(plain + "*" * (plain != str(path)), recursive=True))  # noqa: PTH207
