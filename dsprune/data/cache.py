"""Keeping what was costly to read, within a number of bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary


class Cache:
    """Holds arrays and tables, dropping the least recently used. Threads that want the same one share one read."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._values: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._loading: WeakValueDictionary[Hashable, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, key: Hashable, load: Callable[[], Any]) -> Any:
        with self._lock:
            turn = self._loading.setdefault(key, threading.Semaphore())
        with turn:
            with self._lock:
                if key in self._values:
                    self._values.move_to_end(key)
                    return self._values[key][0]
            value = load()
            with self._lock:
                self._values[key] = value, value.nbytes
                self._room -= value.nbytes
                while self._room < 0:
                    self._room += self._values.popitem(last=False)[1][1]
            return value
