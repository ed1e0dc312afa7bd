"""Tokenizing a long text a window at a time, with the ids that it has in one piece.

The library takes some 250 bytes a character. Windows overlap, and are joined where both have the same tokens.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

WINDOW = 2**17  # characters
OVERLAP = 2**11
AGREED = 4  # tokens in a row, on which two windows are joined
SHIFTS = 32  # tried for a window's start: in a run of one character, the tokens depend on where it began


class Window(NamedTuple):
    ids: np.ndarray
    starts: np.ndarray  # each token's characters in the whole text
    stops: np.ndarray

    def part(self, start: int, stop: int | None = None) -> "Window":
        return Window(self.ids[start:stop], self.starts[start:stop], self.stops[start:stop])


def encoded(backend: Any, text: str, start: int, stop: int) -> Window:
    (encoding,) = backend.encode_batch([text[start:stop]], add_special_tokens=False)
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64, 2 * len(encoding)) + start
    return Window(np.array(encoding.ids, np.uint32), offsets[::2], offsets[1::2])


def windows(backend: Any, text: str) -> Iterator[Window]:
    """Every token of `text`, once and in order."""
    start, stop, given = 0, WINDOW, 0
    current = encoded(backend, text, start, stop)
    while stop < len(text):
        if not (joint := next_window(backend, text, current.part(given), stop)):
            stop += stop - start  # nothing agrees, so this window has to grow
            current = encoded(backend, text, start, stop)
            continue
        start, following, end, first = joint
        yield current.part(given, given + end)
        current, given, stop = following, first, start + WINDOW
    yield current.part(given)


def next_window(backend: Any, text: str, current: Window, stop: int) -> tuple[int, Window, int, int] | None:
    """Its first character, its tokens, and the place of one token in the current window and in it."""
    places = np.searchsorted(current.starts, [stop - OVERLAP, stop - OVERLAP // 2])
    if places[1] + AGREED > len(current.ids):
        return None
    end = int(places[1])
    wanted = current.part(end, end + AGREED)
    for start in range(int(current.starts[places[0]]), int(current.starts[places[0]]) + SHIFTS):
        following = encoded(backend, text, start, start + WINDOW)
        first = int(np.searchsorted(following.starts, wanted.starts[0]))
        if first and all(map(np.array_equal, following.part(first, first + AGREED), wanted)):
            return start, following, end, first
    return None
