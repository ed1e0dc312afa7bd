"""A lazy tensor that is made of runs of other tensors' rows."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Run(NamedTuple):
    """`read(first, first + length)` gives all of it."""

    read: Callable[[int, int], Tensor]
    first: int
    length: int


def stitched(runs: Iterable[Run], start: int, stop: int) -> Tensor:
    """These rows of the runs laid end to end. Runs outside them are not read."""
    parts = []
    for read, first, length in runs:
        if start < length:
            parts.append(read(first + max(start, 0), first + min(stop, length)))
        start, stop = start - length, stop - length
        if stop <= 0:
            break
    if not parts:  # no rows, from the very end
        return read(first, first)
    return parts[0] if len(parts) == 1 else torch.cat(parts)
