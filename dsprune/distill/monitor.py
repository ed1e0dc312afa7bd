"""What training shows: its progress, and its curves."""

import os
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from dsprune.console import Meter
from dsprune.distill.forwarding import Forwarder
from dsprune.errors import UserError, blaming

_SHOWN = {"train/loss": "loss {:.3f}", "gates/sparsity": "sparsity {:.1%}", "gates/lambda": "λ {:.3g}"}


class Monitor:
    """Does nothing on ranks other than the first. TensorBoard's own writer would fail on a thread, naming no file."""

    def __init__(
        self, folder: Path, step: int, tokens: int, budget: int, active: bool, forwarders: Sequence[Forwarder] = ()
    ) -> None:
        self.failure: UserError | None = None  # to be raised once the work is saved
        self._forwarders, self._records = forwarders, None
        self._meter = Meter("training", budget, "tokens", done=tokens) if active else None
        if active:
            self._path = folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
            with blaming(f"Cannot write {self._path}"):
                folder.mkdir(parents=True, exist_ok=True)
                self._records = RecordWriter(self._path.open("wb"))
            self._write(file_version="brain.Event:2")
            self._write(step=step + 1, session_log=SessionLog(status=SessionLog.START))  # drops the later steps

    def record(self, step: int, values: Mapping[str, float]) -> None:
        # One record a step: each costs a checksum in Python, which shows beside a small model's step.
        if self._records:
            scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
            self._write(step=step, summary=Summary(value=scalars))
        for forwarder in self._forwarders:
            forwarder.record(step, values)

    def advance(self, stage: str, tokens: int, values: Mapping[str, float]) -> None:
        if self._meter:
            shown = (form.format(values[name]) for name, form in _SHOWN.items() if name in values)
            self._meter.advance(tokens, ", ".join([stage, *shown]))

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def close(self, is_finished: bool = False) -> None:
        if self._meter:
            self._meter.close(is_finished)
        if self._records:
            with suppress(OSError):  # every record has been flushed, or has failed already
                self._records.close()

    def _write(self, **fields: Any) -> None:
        if self._records and not self.failure:
            try:
                with blaming(f"Cannot write {self._path}"):
                    self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
                    self._records.flush()
            except UserError as error:
                self.failure = error
