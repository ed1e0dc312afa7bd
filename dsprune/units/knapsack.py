"""The multiple-choice knapsack, by dynamic programming. It knows nothing of models."""

import math
from collections.abc import Sequence

import numpy as np

_MAX_CELLS = 2**15  # sizes are counted in cells, which for large models are slightly rounded


def choose(classes: Sequence[Sequence[tuple[float, float]]], budget: float, window: float) -> list[int]:
    """One (cost, value) of each class: the most valuable choice within `window` of the budget, or else the nearest."""
    exact = math.gcd(*(int(cost) for items in classes for cost, _ in items))
    cell = max(exact, sum(max(items)[0] for items in classes) / _MAX_CELLS)
    sizes = [[round(cost / cell) for cost, _ in items] for items in classes]
    best = np.zeros(1)  # the most value that the classes so far can hold, by their total size
    picks = []
    for items, own_sizes in zip(classes, sizes, strict=True):
        grown = np.full(len(best) + max(own_sizes), -np.inf)
        pick = np.zeros(len(grown), np.int32)
        for number, (size, (_, value)) in enumerate(zip(own_sizes, items, strict=True)):
            reached, candidate = slice(size, size + len(best)), best + value
            pick[reached][candidate > grown[reached]] = number
            np.maximum(grown[reached], candidate, out=grown[reached])
        best = grown
        picks.append(pick)
    distance = np.where(np.isfinite(best), np.abs(cell * np.arange(len(best)) - budget), np.inf)
    total = np.where(distance <= max(window, distance.min()), best, -np.inf).argmax()
    choices = []
    for pick, own_sizes in zip(reversed(picks), reversed(sizes), strict=True):
        choices.append(int(pick[total]))
        total -= own_sizes[choices[-1]]
    return choices[::-1]
