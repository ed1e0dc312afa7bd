"""Reading on other threads. All are daemons, so a read that never returns cannot keep the process alive."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

REQUESTS_AT_ONCE = 32
CLOSING_SECONDS = 2.0

T = TypeVar("T")
R = TypeVar("R")


class Threads:
    """ThreadPoolExecutor would wait for its threads when the interpreter exits."""

    def __init__(self, count: int) -> None:
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[Any], Any], Any] | None] = SimpleQueue()
        self._threads = [threading.Thread(target=self._work, name="dsprune-data", daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def submit(self, function: Callable[[T], R], argument: T) -> Future[R]:
        future: Future[R] = Future()
        self._tasks.put((future, function, argument))
        return future

    def close(self, unwanted: Iterable[Future[Any]], wait: float = 0) -> None:
        for future in unwanted:
            future.cancel()
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join(wait)

    def _work(self) -> None:
        for future, function, argument in iter(self._tasks.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(argument))
                except BaseException as error:
                    future.set_exception(error)


def each(function: Callable[[T], R], items: Sequence[T], *, remote: bool) -> list[R]:
    """`function` of each item, in order. Requests to a store overlap, since each spends its time waiting."""
    if not remote or len(items) < 2:
        return [function(item) for item in items]
    threads = Threads(min(len(items), REQUESTS_AT_ONCE))
    futures = [threads.submit(function, item) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        threads.close(futures)


class Prefetcher(Generic[R]):
    """Reads the next steps' rows while this step trains. For use from one thread."""

    def __init__(self, read: Callable[[range], R]) -> None:
        self._read = read
        self._thread = Threads(1)
        self._ahead: dict[range, Future[R]] = {}

    def read(self, rows: range, upcoming: Sequence[range]) -> R:
        """`read(rows)`. What goes wrong with `upcoming` is raised only when those rows are asked for."""
        ahead, self._ahead = self._ahead, {}
        current = ahead.pop(rows, None)
        begun = current is not None and not current.cancel()  # else it may be queued behind a read that is stuck
        for later in dict.fromkeys(upcoming):
            self._ahead[later] = ahead.pop(later) if later in ahead else self._thread.submit(self._read, later)
        for unwanted in ahead.values():
            unwanted.cancel()
        return current.result() if current and begun else self._read(rows)

    def close(self) -> None:
        """Waits briefly for a read in progress, since native code can crash if Python stops under it."""
        self._thread.close(self._ahead.values(), CLOSING_SECONDS)
        self._ahead = {}
