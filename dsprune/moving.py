"""Finding inputs again after the folder that holds them and their run or index has moved."""

import glob
import os
from collections.abc import Callable
from pathlib import Path


def _is_there(location: str) -> bool:
    """A pattern is, if anything matches it up to its braces."""
    plain, brace, _ = location.partition("{")
    return os.path.lexists(location) or any(glob.iglob(plain + "*" * len(brace), recursive=True))  # noqa: PTH207


def found_again(location: str, near: str | Path, fits: Callable[[str], bool] = _is_there) -> str:
    """Where something is now, if it has moved together with the folder `near`. Else where it was.

    The longest end of its path is looked for first, in the folders above `near`.
    """
    if not Path(location).is_absolute() or "://" in str(near) or fits(location):
        return location
    names, parents = Path(location).parts[1:], Path(near).resolve().parents
    above = parents[:-1] or parents[:]  # the root is everyone's, so a name in it says little
    places = (str(Path(folder, *names[first:])) for first in range(len(names)) for folder in above)
    return next(filter(fits, places), location)
