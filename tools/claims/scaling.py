"""Every method at every budget. What a method leaves to be chosen is chosen on validation text, with the first seed."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from claims.runs import Bench, Values
from dsprune.recipe import rounded

COMPILED_FROM = 10_000  # steps
MOST_TRIES = 5


@dataclass(frozen=True)
class Search:
    key: str
    start: float
    factor: float
    budgets: int | None = None  # only the first few are searched, and the others take the last winner
    drift: float = 1  # of the starting point, from one budget's winner to the next budget


@dataclass(frozen=True)
class Arm:
    name: str
    settings: Values = field(default_factory=dict)
    search: Search | None = None
    base: str | None = None  # an arm whose choices this one takes


# Steps of so small a model cost the same after it has shrunk.
_DIGS, _L0 = ({"method": method, "digs.shrink": False} for method in ("digs", "l0-dual"))
ARMS = (
    Arm("auto"),
    Arm("DIGS, paced", _DIGS),
    Arm("DIGS, fixed c_g", _DIGS, Search("digs.c_g", 0.1, 2, drift=0.5)),
    Arm("L0-Dual", _L0, Search("l0.lr", 0.3, 3, budgets=3)),
    Arm("L0-Dual, clipped", _L0, Search("l0.clip", 0.03, 3, budgets=2), "L0-Dual"),
    Arm("L0-Dual, capped", _L0, Search("l0.cap", 10, 3, budgets=2), "L0-Dual"),
)


@dataclass(frozen=True)
class Cell:
    """One arm at one budget."""

    job: Values
    tried: dict[float, float]  # validation KL by the value searched
    runs: list[Values] = field(default_factory=list)


def measure(bench: Bench, budgets: Sequence[int], batch_tokens: int, seeds: int) -> dict[str, list[Cell]]:
    """`budgets` are in steps."""
    tuned: dict[str, Future[list[Cell]]] = {}
    outline = [
        {"tokens": steps * batch_tokens, "batch_tokens": batch_tokens, "seed": 0}
        | ({"runtime.compile": "always"} if steps >= COMPILED_FROM else {})
        for steps in budgets
    ]

    def tune(arm: Arm) -> list[Cell]:
        jobs = [cell.job for cell in tuned[arm.base].result()] if arm.base else outline
        return _tuned(bench, [job | arm.settings for job in jobs], arm.search)

    def repeat(arm: Arm) -> list[Cell]:
        cells = tuned[arm.name].result()
        for seed in range(seeds):
            for cell, run in zip(cells, bench.run([cell.job | {"seed": seed} for cell in cells]), strict=True):
                cell.runs.append(run)
        return cells

    with ThreadPoolExecutor(2 * len(ARMS)) as threads:
        for arm in ARMS:
            tuned[arm.name] = threads.submit(tune, arm)
        return dict(zip(tuned, threads.map(repeat, ARMS), strict=True))


def _tuned(bench: Bench, jobs: list[Values], search: Search | None) -> list[Cell]:
    if not search:
        return [Cell(job, {}) for job in jobs]
    cells, value = [], search.start
    for job in jobs:
        tried = _climb(bench, job, search, value) if len(cells) < (search.budgets or len(jobs)) else {}
        value = min(tried, key=tried.__getitem__, default=value)
        cells.append(Cell(job | {search.key: value}, tried))
        value *= search.drift
    return cells


def _climb(bench: Bench, job: Values, search: Search, start: float) -> dict[float, float]:
    """Until the best value has a neighbour on each side."""

    def value(power: int) -> float:
        return rounded(start * search.factor**power)

    scores: dict[int, float] = {}
    wanted = [0, -1, 1]
    while wanted and len(scores) < MOST_TRIES:
        runs = bench.run([job | {search.key: value(power)} for power in wanted])
        scores |= {power: run["kl"] for power, run in zip(wanted, runs, strict=True)}
        best = min(scores, key=scores.__getitem__)
        wanted = [power for power in (best - 1, best + 1) if power not in scores]
    return {value(power): score for power, score in scores.items()}
