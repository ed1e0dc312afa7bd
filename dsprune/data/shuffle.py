"""A shuffled order that is computed one place at a time, in no memory."""

import hashlib

ROUNDS = 6
WORD = 2**64 - 1


def keyed(*parts: int | str) -> int:
    """63 bits that depend on the parts alone, on any machine and with any version of any library."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()) >> 1


def shuffled(place: int, size: int, key: int) -> int:
    """The item at `place` in a permutation of range(size): a Feistel network, applied until it lands in range."""
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    half = (1 << bits) - 1
    while True:
        left, right = place >> bits, place & half
        for step in range(1, ROUNDS + 1):
            mixed = (right + step * key) * 0x9E3779B97F4A7C15 & WORD
            mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 & WORD
            left, right = right, left ^ mixed >> (64 - bits)
        place = left << bits | right
        if place < size:
            return place


def shuffled_nearby(place: int, size: int, key: int, run: int, runs_at_once: int) -> int:
    """Like `shuffled`, but runs of `run` neighbours are shuffled first, and then the items of a few runs at a time."""
    window, within = divmod(place, run * runs_at_once)
    first = place - within
    slot = first + shuffled(within, min(run * runs_at_once, size - first), keyed(key, window))
    number, within = divmod(slot, run)
    return slot if number == size // run else shuffled(number, size // run, key) * run + within
