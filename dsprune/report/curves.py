"""Reading back the curves that a run gave to TensorBoard."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

_HEADER, _CHECKSUM = struct.Struct("<QI"), 4


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


def read_curves(folder: Path) -> dict[str, Curve]:
    """A step that was taken again after a resume counts once, as it was the last time."""
    points: dict[str, dict[int, float]] = defaultdict(dict)
    starts = [events for path in folder.glob("events.out.tfevents.*") if (events := _Events(path)).began]
    for events in sorted(starts, key=lambda each: each.began):
        for event in events:
            if event.session_log.status == SessionLog.START:
                for name, kept in points.items():
                    points[name] = {step: value for step, value in kept.items() if step < event.step}
            for scalar in event.summary.value:
                points[scalar.tag][event.step] = scalar.simple_value
    return {name: Curve(np.array([*own]), np.array([*own.values()])) for name, own in points.items() if own}


class _Events:
    """One file's. TensorBoard's own reader checks every byte in Python, and takes minutes over a long run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.began = next((event.wall_time for event in self), 0)

    def __iter__(self) -> Iterator[Event]:
        """A job that is running, or was killed, leaves a last record in part."""
        size = self._path.stat().st_size
        with self._path.open("rb") as file:
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                if file.tell() + (length := _HEADER.unpack(header)[0]) + _CHECKSUM > size:
                    return
                try:
                    yield Event.FromString(file.read(length + _CHECKSUM)[:length])
                except DecodeError:
                    return
