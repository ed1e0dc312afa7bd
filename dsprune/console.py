"""Talking to the user, once for all ranks."""

import math
import os
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self, TextIO, TypeVar

from tqdm import tqdm

T = TypeVar("T")

_ERASE_LINE = "\r\x1b[K"
_BAR_WIDTH = 10
_SECONDS_BETWEEN_DRAWS, _SECONDS_BETWEEN_LINES = 0.2, 20
_LINES = 5  # for a stage in a log, besides its first and last
_RECENT_SHARE = 0.25  # of a kind of work. Its rate before that fades from the estimate


def say(text: str) -> None:
    if _on_terminal():
        _write(sys.stderr, _ERASE_LINE)
    _write(sys.stdout, f"{text}\n")


def _write(stream: TextIO, text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        with suppress(OSError):  # the work matters more than a log that nobody reads any longer
            print(text, end="", file=stream, flush=True)


def _on_terminal() -> bool:
    return bool(sys.stderr) and sys.stderr.isatty()


@dataclass
class _Work:
    """Of one kind, whose cost turns into seconds at one rate."""

    planned: float = 0
    done: float = 0
    reports: int = 0
    timed_cost: float = 0
    timed_seconds: float = 0

    def add(self, cost: float, seconds: float) -> None:
        # The first report holds loading and compiling, and counts only until there is another.
        kept = 0 if self.reports == 1 else math.exp(-cost / (_RECENT_SHARE * self.planned or math.inf))
        self.timed_cost, self.timed_seconds = kept * self.timed_cost + cost, kept * self.timed_seconds + seconds
        self.done, self.reports = self.done + cost, self.reports + 1


class Meter:
    """How far a stage is, and how long it will take: one line that is redrawn on a terminal, and a few in a log.

        with Meter("tokenizing", total, "tokens") as meter:
            meter.advance(count)

    The total may be unknown. Work of several kinds is planned with `task` instead.
    """

    def __init__(self, name: str, total: float | None = None, unit: str = "", done: float = 0) -> None:
        self._name, self._unit, self._note = name, unit, ""
        self._work: dict[str, _Work] = defaultdict(_Work, {"": _Work(total or 0, done)})
        self._started = self._advanced_at = self._shown_at = time.monotonic()
        self._shown_part: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.close(is_finished=not failure)

    def close(self, is_finished: bool) -> None:
        if self._shown_part is not None:
            ending = f"{self._name}: done in {_clock(time.monotonic() - self._started)}\n"
            _write(sys.stderr, _ERASE_LINE * _on_terminal() + ending * is_finished)

    def task(self, kind: str, cost: float, label: str) -> "Task":
        """Costs are compared between kinds only until each kind's own rate has been measured."""
        self.plan(kind, cost)
        return Task(self, kind, cost, label)

    def plan(self, kind: str, cost: float) -> None:
        self._work[kind].planned += cost

    def advance(self, cost: float, note: str = "", kind: str = "") -> None:
        """The time since the last call is taken to have gone into this work."""
        now = time.monotonic()
        self._work[kind].add(cost, now - self._advanced_at)
        self._advanced_at, self._note = now, note
        share = self._share()
        if _on_terminal():
            if now - self._shown_at >= _SECONDS_BETWEEN_DRAWS:
                bar = "" if share is None else f"[{'#' * round(share * _BAR_WIDTH):{_BAR_WIDTH}}] "
                _write(sys.stderr, _ERASE_LINE + self._line(bar)[: shutil.get_terminal_size().columns - 1])
                self._shown_at, self._shown_part = now, 0
        elif now - self._shown_at >= _SECONDS_BETWEEN_LINES and sum(each.reports for each in self._work.values()) > 1:
            # With no total, each line comes after four times as long as the last.
            part = math.log((now - self._started) / _SECONDS_BETWEEN_LINES, 4) if share is None else share * _LINES
            if int(part) != self._shown_part and share != 1:
                _write(sys.stderr, f"{self._line()}\n")
                self._shown_at, self._shown_part = now, int(part)

    def seconds_left(self) -> float | None:
        timed = [work for work in self._work.values() if work.timed_cost]
        if not timed or self._share() is None:
            return None
        usual = sum(work.timed_seconds for work in timed) / sum(work.timed_cost for work in timed)
        return sum(
            max(work.planned - work.done, 0) * (work.timed_seconds / work.timed_cost if work.timed_cost else usual)
            for work in self._work.values()
        )

    def _share(self) -> float | None:
        planned = sum(work.planned for work in self._work.values())
        return min(sum(work.done for work in self._work.values()) / planned, 1) if planned > 0 else None

    def _line(self, bar: str = "") -> str:
        share, left, counted = self._share(), self.seconds_left(), self._work[""]
        parts = [
            share is not None and f"{share:.0%}",
            self._unit and f"{short(counted.done)} {self._unit}",
            f"{_clock(self._advanced_at - self._started)} spent",
            left is not None and f"{_clock(left)} left",
            self._note,
        ]
        return f"{self._name}: {bar}{', '.join(part for part in parts if part)}"


@dataclass(frozen=True)
class Task:
    """Work that a meter has planned, for the code that does it to report on."""

    meter: Meter | None = None
    kind: str = ""
    cost: float = 0
    label: str = ""

    def part(self, share: float) -> "Task":
        return replace(self, cost=self.cost * share)

    def over(self, items: Sequence[T], weights: Sequence[float] = ()) -> Iterator[T]:
        """The task is to deal with these items, which by default take equally long."""
        weights = weights or [1] * len(items)
        whole = sum(weights)
        for number, (item, weight) in enumerate(zip(items, weights, strict=True), 1):
            yield item
            if self.meter:
                self.meter.advance(self.cost * weight / whole, f"{self.label} {number}/{len(items)}", self.kind)

    def skip(self) -> None:
        if self.meter:
            self.meter.plan(self.kind, -self.cost)


UNWATCHED = Task()


def _clock(seconds: float) -> str:
    return tqdm.format_interval(round(seconds))


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.{2 if count < 10 * 2**30 else 1}f} GiB"


def short(count: float) -> str:
    """134,515,008 as 134.5M."""
    for scale, suffix in (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if count >= scale:
            return f"{count / scale:.4g}{suffix}"
    return f"{count:.0f}"


def table(rows: dict[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join(f"  {name:{width}}  {text}" for name, text in rows.items())
