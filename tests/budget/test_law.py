import numpy as np
import pytest

from dsprune.budget.ladder import next_c_g
from dsprune.budget.law import Law, Trial, estimate, fit

# Qwen2.5-VL-3B at 60%, from the DIGS paper.
PUBLISHED = [
    Trial(1.2e-2, 1.06e9),
    Trial(4.7e-3, 2.42e9),
    Trial(1.9e-3, 5.71e9),
    Trial(7.5e-4, 12.46e9),
    Trial(3e-4, 24.5e9),
]
TRUE = Law(40, 1.1, 2000)


def on(law, values, scatter=0, rng=None):
    return [Trial(c_g, law.tokens(c_g) * (1 + (scatter and rng.normal(0, scatter)))) for c_g in values]


def test_the_published_table_gives_the_published_coefficients():
    found = estimate(PUBLISHED, 114e9)
    assert found.law == pytest.approx((0.0389e9, 0.800, -0.289e9), rel=0.02)
    assert found.worst_error < 0.06
    assert not found.doubts


@pytest.mark.parametrize("law", [TRUE, Law(3e7, 0.4, -1e7), Law(1e-4, 3, 5e4)])
def test_exact_trials_give_their_law_back(law):
    assert fit(on(law, np.geomspace(1e-2, 3e-4, 5))) == pytest.approx(tuple(law), rel=0.02)


def test_the_interval_holds_the_truth_nine_times_in_ten():
    rng, values = np.random.default_rng(0), np.geomspace(1e-2, 3e-4, 6)
    intervals = [estimate(on(TRUE, values, 0.06, rng), TRUE.tokens(1e-4)).interval for _ in range(100)]
    assert 0.82 <= np.mean([low <= 1e-4 <= high for low, high in intervals]) <= 0.98


@pytest.mark.parametrize(
    ("trials", "tokens", "doubt"),
    [
        (PUBLISHED[:3] * 2, 1e10, "needs 4 values"),
        ([*PUBLISHED[:3], Trial(1e-4, 1e9, False)], 1e10, "and has 3"),
        (PUBLISHED, 1e12, "times the longest trial"),
        ([Trial(c_g, 1e6 * c_g) for c_g in (1, 2, 3, 4)], 1e7, "hardly grow"),
        ([Trial(c_g, 1e6) for c_g in (1, 2, 3, 4)], 1e7, "hardly grow"),
        (on(TRUE, [0.1, 0.03, 0.01, 0.003]), 1000, "no c_g needs fewer"),
        ([*PUBLISHED, Trial(1e-3, 3e9)], 3e10, "misses a trial"),
        ([*PUBLISHED, Trial(2e-4, 6e10, False)], 1e11, "a trial stalled"),
        ([Trial(8, 1e6), Trial(4, 1.3e6), Trial(2, 1.45e6), Trial(1, 2e6)], 1.5e7, "interval spans"),
    ],
)
def test_it_says_when_the_trials_cannot_support_the_answer(trials, tokens, doubt):
    assert doubt in " ".join(estimate(trials, tokens).doubts)


def test_a_trial_that_was_only_stopped_early_casts_no_doubt():
    assert not estimate([*PUBLISHED, Trial(1e-4, 3e10, False)], 1e11).doubts


@pytest.mark.parametrize("law", [TRUE, Law(1e3, 0.6, 1000), Law(1e-3, 2.5, 3000)])
@pytest.mark.parametrize("first", [0.03, 3e-4])
def test_the_ladder_spreads_its_trials_up_to_the_limit(law, first):
    trials, limit = [], 1e5
    while c_g := next_c_g(trials, first, 5, limit):
        trials.append(Trial(c_g, min(law.tokens(c_g), limit), law.tokens(c_g) <= limit))
    lengths = [trial.tokens for trial in trials if trial.reached]
    assert len(lengths) == 5
    assert max(lengths) > max(limit / 3, 3 * min(lengths))
    assert estimate(trials, 3 * limit).c_g == pytest.approx(law.c_g(3 * limit), rel=0.05)
