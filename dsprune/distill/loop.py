"""Spending the token budget a step at a time, with validation, checkpoints and logging on the way."""

import copy
import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from dsprune.config import Settings
from dsprune.data import Batch, Mixture, Prefetcher
from dsprune.distill.checkpoint import Checkpoint
from dsprune.distill.monitor import Monitor
from dsprune.distill.pair import Quality
from dsprune.distill.store import CheckpointStore, Saving, checkpoint_name
from dsprune.distill.trainer import Trainer
from dsprune.errors import Interrupted, UserError
from dsprune.parallel.world import World
from dsprune.stopping import Request

MAX_SKIPPED_IN_A_ROW = 5
STEPS_READ_AHEAD = 2


@dataclass
class Progress:
    stage: str = "dense"
    stage_start_tokens: int = 0
    step: int = 0
    warmup_start: int = 0  # the step at which the learning rate began to rise
    row: int = 0  # the place in the data
    first_row: int = 0
    sft_start_row: int = 0  # fine-tuning reads its own rows, from the first
    tokens: int = 0
    # The first step after each start holds the compile, and is timed apart.
    timed_tokens: int = 0
    timed_seconds: float = 0.0
    findings: dict[str, Any] = field(default_factory=dict)  # for the run's summary

    def enter(self, stage: str) -> None:
        self.stage, self.stage_start_tokens = stage, self.tokens


class Pruner(Protocol):
    """A method that changes the student while it is distilled."""

    def begin_step(self, progress: Progress) -> None: ...

    def after_backward(self) -> None:
        """Called once a step, between its last backward pass and the engine's step."""

    def readings(self) -> Tensor:
        """What `end_step` needs to know from the device. It is fetched with the loop's own figures."""

    def end_step(self, readings: list[float]) -> Mapping[str, float]:
        """Returns values to log."""

    def rest(self) -> None:
        """Put the student in its deterministic state."""

    def state(self) -> tuple[dict[str, Any], Mapping[str, Tensor]]: ...


@dataclass
class Loop:
    world: World
    settings: Settings
    stream: Mixture
    held_out: Batch
    store: CheckpointStore
    monitor: Monitor
    progress: Progress
    stop_request: Request = field(default_factory=Request)
    first_step_seconds: float | None = None
    _last_saved: float = field(default_factory=time.monotonic)
    _saving: Saving | None = None
    _skipped_in_a_row: int = 0

    def __post_init__(self) -> None:
        self._reader, self._saved_step = Prefetcher(self._read), self.progress.step

    def step(self, trainer: Trainer, pruner: Pruner | None = None) -> bool:
        """Take one step, or return False if the budget does not cover it."""
        started = time.perf_counter()
        world, settings, progress = self.world, self.settings, self.progress
        end_row = progress.row + settings.batch_rows
        own, *upcoming = map(self._own_rows, range(1 + STEPS_READ_AHEAD))
        try:
            with world.agreeing():
                rows = self._reader.read(own, upcoming)
        except UserError:
            if progress.step != self._saved_step:
                self.save(trainer, pruner)
            self._finish_saving(trainer)
            raise
        tokens, scored = (
            int(total) // world.tensor.size for total in world.total(int(rows.lengths.sum()), int(rows.loss_mask.sum()))
        )
        if progress.tokens + tokens > _stage_end(settings, progress):
            return False
        lr = learning_rate(settings, progress)
        if pruner:
            pruner.begin_step(progress)
        figures, applied = trainer.step(rows, scored, lr, pruner.after_backward if pruner else None)
        # The one place in a step where we wait for the device.
        loss_sum, grad_norm, *readings = (torch.cat([figures, pruner.readings()]) if pruner else figures).tolist()
        logged = dict(pruner.end_step(readings)) if pruner else {}
        progress.step, progress.row, progress.tokens = progress.step + 1, end_row, progress.tokens + tokens
        due = settings.checkpoint_due(progress.step, time.monotonic() - self._last_saved)
        writing = bool(self._saving and self._saving.is_busy)
        loss_sum, save, stop, busy = world.total(loss_sum, due, self._must_stop, writing)
        seconds = time.perf_counter() - started
        if self.first_step_seconds is None:
            self.first_step_seconds = seconds
        else:
            progress.timed_tokens += tokens
            progress.timed_seconds += seconds
        logged |= {
            "train/loss": loss_sum / scored,
            "train/lr": lr,
            "train/grad_norm": grad_norm,
            "train/tokens_per_second": tokens / seconds,
            "train/tokens": progress.tokens,
            "train/epoch": self._row / self.stream.rows_per_epoch,
        }
        self.monitor.record(progress.step, logged)
        self.monitor.advance(progress.stage, tokens, logged)
        if not (busy and applied):
            self._finish_saving(trainer)
        self._count_skipped(applied)
        if stop or (save and applied):
            self._start_saving(trainer, pruner)
        if stop:
            self._finish_saving(trainer)
            trainer.close()
            self._stop()
        if progress.step % settings.runtime.validate_every == 0:
            if pruner:
                pruner.rest()
            self.validate(trainer)
        return True

    def validate(self, trainer: Trainer) -> Quality:
        quality = trainer.validate(self.held_out)
        names = "kl", "perplexity", "top1_agreement"
        self.monitor.record(self.progress.step, {f"held_out/{name}": getattr(quality, name) for name in names})
        return quality

    def recent_kl(self, trainer: Trainer) -> float:
        """On the last rows trained on. Choices are made with this, never with the held-out rows."""
        count = min(len(self.held_out), self.settings.batch_rows)
        first = max(self.progress.row - count, 0)
        with self.world.agreeing():
            rows = self.stream.read(range(first, first + count))
        return trainer.validate(rows).kl

    def save(self, trainer: Trainer, pruner: Pruner | None = None, keep_as: str | None = None) -> Checkpoint:
        self._start_saving(trainer, pruner, keep_as)
        checkpoint = self._finish_saving(trainer)
        assert checkpoint
        return checkpoint

    def read_from(self, stream: Mixture) -> None:
        self.close()
        self.stream = stream
        self._reader = Prefetcher(self._read)

    def close(self) -> None:
        self._reader.close()
        wait(self._saving.work if self._saving else [])  # after a failure, lest they write in the next job's folder

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Count work other than steps against the run's tokens per second."""
        started = time.perf_counter()
        yield
        self.progress.timed_seconds += time.perf_counter() - started

    def stop_if_asked(self) -> None:
        """For a request that came after the last step, once that is saved."""
        if self.world.total(self._must_stop)[0]:
            self._stop()

    @property
    def _must_stop(self) -> bool:
        return bool(self.stop_request or self.monitor.failure)

    def _stop(self) -> NoReturn:
        with self.world.agreeing():
            self.monitor.check()
        raise Interrupted(f"Stopped and saved at step {self.progress.step}. The same command resumes the run.")

    def _start_saving(self, trainer: Trainer, pruner: Pruner | None, keep_as: str | None = None) -> None:
        self._finish_saving(trainer)
        method_state, unit_tensors = pruner.state() if pruner else (None, {})
        state = copy.deepcopy({"progress": asdict(self.progress), "method": method_state})
        self._saving = self.store.save(checkpoint_name(self.progress.step, keep_as), trainer, state, unit_tensors)
        self._last_saved, self._saved_step = time.monotonic(), self.progress.step

    def _finish_saving(self, trainer: Trainer) -> Checkpoint | None:
        if not (saving := self._saving):
            return None
        self._saving = None
        checkpoint = saving.finish()
        trainer.start = checkpoint.student  # the checkpoint that it started from may be deleted next
        return checkpoint

    def _read(self, rows: range) -> Batch:
        return self.stream.read(rows).decoded()

    @property
    def _row(self) -> int:
        return self.progress.row - (self.progress.stage == "sft") * self.progress.sft_start_row

    def _own_rows(self, steps_ahead: int) -> range:
        count, team = self.settings.batch_rows, self.world.data
        first = self._row + steps_ahead * count
        return range(first + team.rank, first + count, team.size)

    def _count_skipped(self, applied: bool) -> None:
        self._skipped_in_a_row = 0 if applied else self._skipped_in_a_row + 1
        if not applied:
            self.progress.findings["skipped_steps"] = self.progress.findings.get("skipped_steps", 0) + 1
        if self._skipped_in_a_row == MAX_SKIPPED_IN_A_ROW:
            raise UserError(
                f"The gradient was not finite in {MAX_SKIPPED_IN_A_ROW} steps in a row, up to step "
                f"{self.progress.step}. Check the model's weights, or try a lower train.lr."
            )


def _stage_end(settings: Settings, progress: Progress) -> int:
    return settings.tokens if progress.stage == "sft" else settings.distill_tokens


def learning_rate(settings: Settings, progress: Progress) -> float:
    """A linear warm-up, constant while pruning, and a decay over recovery. Fine-tuning rises and falls again."""
    train = settings.train
    lr = (settings.sft.lr if progress.stage == "sft" else train.lr) * min(
        1, (progress.step - progress.warmup_start + 1) / max(train.warmup_steps, 1)
    )
    if progress.stage not in ("recover", "sft") or train.lr_decay == "none":
        return lr
    spent = (progress.tokens - progress.stage_start_tokens) / (
        _stage_end(settings, progress) - progress.stage_start_tokens
    )
    return lr * (1 - spent if train.lr_decay == "linear" else (1 + math.cos(math.pi * spent)) / 2)
