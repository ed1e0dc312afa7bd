"""Which c_g to try next, so that the trials' lengths spread on a log scale up to their limit."""

import itertools
import math
from collections.abc import Sequence

from dsprune.budget.law import Trial
from dsprune.recipe import rounded

MOST_STALLS = 3
LONGEST_STRIDE = 3.0
_AIM = 0.8  # of the limit, for the longest trial
_LEAST_SLOPE = 0.6  # of log tokens against log c_g. It is flat at first, and steepens
_USUAL_GROWTH, _LEAST_GROWTH, _WIDE_ENOUGH = 1.5, 1.15, 4.0  # ratios of tokens: between neighbours, and over all


def next_c_g(trials: Sequence[Trial], first: float, count: int, limit: float) -> float | None:
    """None once `count` have reached the target, or too many have not."""
    done = sorted((trial for trial in trials if trial.reached), reverse=True)
    stalled = [trial.c_g for trial in trials if not trial.reached]
    if len(done) >= count or len(stalled) >= MOST_STALLS:
        return None
    if not done:
        return rounded(max(stalled) * LONGEST_STRIDE if stalled else first)
    c_g = rounded(_below(done, stalled, count, limit) or _above_or_between(done))
    return None if c_g in {trial.c_g for trial in trials} else c_g


def _below(done: Sequence[Trial], stalled: Sequence[float], count: int, limit: float) -> float | None:
    last, slope = done[-1], _LEAST_SLOPE
    if len(done) > 1:
        slope = max(slope, math.log(last.tokens / done[-2].tokens) / math.log(done[-2].c_g / last.c_g))
    room = _AIM * limit / last.tokens
    growth = min(room, max(_USUAL_GROWTH, room ** (1 / (count - len(done)))))
    stride = min(growth ** (1 / slope), LONGEST_STRIDE, math.sqrt(last.c_g / max(stalled)) if stalled else math.inf)
    return last.c_g / stride if stride**slope >= _LEAST_GROWTH else None


def _above_or_between(done: Sequence[Trial]) -> float:
    if len(done) < 4 and done[-1].tokens < _WIDE_ENOUGH * done[0].tokens:
        return done[0].c_g * LONGEST_STRIDE
    shorter, longer = max(itertools.pairwise(done), key=lambda pair: pair[1].tokens / pair[0].tokens)
    return math.sqrt(shorter.c_g * longer.c_g)
