"""The budget law, tokens = a·c_g^(−m) + b: fitting it, inverting it, and how far to trust the answer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LEAST_TRIALS = 4
MOST_ERROR = 0.25  # of the law, at any trial
MOST_REACH = 10  # times the longest trial
MOST_WIDTH = 3  # of the interval, as the ratio of the tokens at its ends
LEAST_SCATTER = 0.02  # runs that differ only in their seed are no closer than this
_EXPONENTS = np.geomspace(0.05, 8, 800)[:, None]
_STUDENT_T = (6.31, 2.92, 2.35, 2.13, 2.02, 1.94, 1.89, 1.86, 1.83, 1.81)  # for 90%, by degrees of freedom
_SEARCHED = np.geomspace(1 / 100, 100, 461)  # times the estimate


class Trial(NamedTuple):
    c_g: float
    tokens: float
    reached: bool = True  # if not, it was stopped after these tokens


class Law(NamedTuple):
    a: float
    m: float
    b: float

    def tokens(self, c_g: float) -> float:
        return self.a * c_g**-self.m + self.b

    def c_g(self, tokens: float) -> float:
        return (self.a / (tokens - self.b)) ** (1 / self.m)


class Estimate(NamedTuple):
    doubts: list[str]  # why the trials cannot support it
    law: Law | None = None
    worst_error: float | None = None
    c_g: float | None = None
    interval: tuple[float, float] | None = None


def fit(trials: Sequence[Trial]) -> Law:
    """Least squares on the relative error. Given m, that is linear in a and b."""
    c_g, tokens, _ = np.array(trials, dtype=float).T
    scale, unit = c_g.min(), tokens.max()
    exponents = _EXPONENTS
    for _ in range(2):  # and again between the best one's neighbours
        powers = (c_g / scale) ** -exponents
        design = np.stack([powers, np.ones_like(powers)], axis=-1) * (unit / tokens)[:, None]
        solutions = np.linalg.pinv(design).sum(-1)
        best = np.square(np.einsum("mtk,mk->mt", design, solutions) - 1).sum(1).argmin()
        m, (a, b) = exponents[best, 0], unit * solutions[best]
        exponents = m * np.geomspace(0.99, 1.01, 200)[:, None]
    return Law(float(a * scale**m), float(m), float(b))


def estimate(trials: Sequence[Trial], tokens: float) -> Estimate:
    """The c_g that takes `tokens`, with a 90% interval."""
    done = [trial for trial in trials if trial.reached]
    if (count := len({trial.c_g for trial in done})) < LEAST_TRIALS:
        return Estimate([f"The law needs {LEAST_TRIALS} values of c_g that reached the sparsity, and has {count}."])
    law, longest = fit(done), max(trial.tokens for trial in done)
    errors = np.array([law.tokens(trial.c_g) / trial.tokens - 1 for trial in done])
    worst = float(np.abs(errors).max())
    if law.a <= 0 or longest < 1.5 * min(trial.tokens for trial in done):
        return Estimate(["The trials hardly grow longer as c_g falls. Try smaller values."], law, worst)
    if tokens <= law.b:
        return Estimate([f"By the law, no c_g needs fewer than {law.b:,.0f} tokens."], law, worst)
    c_g = law.c_g(tokens)
    low, high = _interval(done, tokens, c_g, float(errors @ errors))
    is_wide = law.tokens(low) > MOST_WIDTH * law.tokens(high)
    blocked = [
        each.c_g for each in trials if not each.reached and each.tokens > (1 + MOST_ERROR) * law.tokens(each.c_g)
    ]
    checks = {
        f"The law misses a trial by {worst:.0%}. Repeat the trials with larger batches.": worst > MOST_ERROR,
        f"The budget is {tokens / longest:.3g} times the longest trial, and the law is not trusted beyond "
        f"{MOST_REACH}. Run longer trials.": tokens > MOST_REACH * longest,
        f"The interval spans a factor of {high / low:.3g}. Run more or longer trials.": is_wide,
        f"At c_g = {max(blocked, default=0):.3g} a trial stalled where the law has it arrive, and this answer is no "
        "larger. Raise --batch-tokens, or leave digs.c_g unset.": c_g <= max(blocked, default=0),
    }
    return Estimate([doubt for doubt, holds in checks.items() if holds], law, worst, c_g, (low, high))


def _interval(trials: Sequence[Trial], budget: float, best: float, least_squares: float) -> tuple[float, float]:
    """The profile likelihood: every c_g for which some law that takes the budget there still fits the trials."""
    c_g, tokens, _ = np.array(trials, dtype=float).T
    freedom = len(trials) - 3
    variance = max(least_squares / freedom, LEAST_SCATTER**2)
    allowed = least_squares + variance * _STUDENT_T[min(freedom, len(_STUDENT_T)) - 1] ** 2
    wanted = 1 - budget / tokens

    def fits(candidate: float) -> bool:
        shapes = ((c_g / candidate) ** -_EXPONENTS - 1) / tokens
        a = np.maximum(shapes @ wanted / np.square(shapes).sum(1), 0)
        return bool(np.square(a[:, None] * shapes - wanted).sum(1).min() <= allowed)

    plausible = [best, *filter(fits, best * _SEARCHED)]
    return float(min(plausible)), float(max(plausible))
