"""Progress, on a clock that the tests move."""

import io
import re
import sys
import threading
from types import SimpleNamespace

import pytest

from dsprune import console
from dsprune.console import Meter


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(console, "time", clock)
    return clock


@pytest.mark.parametrize("total", [10_000, None])
def test_a_week_of_work_leaves_a_few_plain_lines_in_a_log(clock, capsys, total):
    with Meter("training", total, "tokens") as meter:
        for _ in range(10_000):
            clock.now += 60
            meter.advance(1)
    first, *others, last = capsys.readouterr().err.split("\n")[:-1]
    assert first == "training: " + ("0%, 2 tokens, 02:00 spent, 166:38:00 left" if total else "2 tokens, 02:00 spent")
    assert 4 <= len(others) <= 7
    assert all(line.isprintable() for line in others)
    assert last == "training: done in 166:40:00"


def test_the_time_left_follows_each_kind_of_work_and_forgets_the_start(clock):
    meter = Meter("stage")
    rounds = [(meter.task("fast", cost, ""), meter.task("slow", cost, "")) for cost in (10, 40, 1000)]
    for task in rounds.pop():
        task.skip()
    clock.now += 500  # loading
    for task, seconds in zip(rounds[0], (1, 7), strict=True):
        for _ in task.over(range(10)):
            clock.now += seconds
    assert meter.seconds_left() == pytest.approx(40 * 1 + 40 * 7)


def test_a_resumed_stage_counts_only_its_own_time(clock):
    meter = Meter("training", 1000, done=900)
    clock.now += 30
    meter.advance(10)
    assert meter.seconds_left() == pytest.approx(270)


def test_a_terminal_gets_one_line_that_is_redrawn(clock, monkeypatch):
    terminal, threads = io.StringIO(), threading.enumerate()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    with Meter("CoCurve") as meter:
        for _ in meter.task("refit", 5, "sublayer").over(range(60)):
            clock.now += 1
    assert re.findall(r"sublayer (\d+)/60", terminal.getvalue()) == [str(number) for number in range(1, 61)]
    assert "[#####     ] 50%, 00:30 spent, 00:30 left, sublayer 30/60\r" in terminal.getvalue()
    assert terminal.getvalue().count("\n") == 1
    assert threading.enumerate() == threads
