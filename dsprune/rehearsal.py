"""`prune --dry-run`: each kind of work once, on the real model and layout, in a folder that is then removed."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from dsprune.config import duration, parse_settings
from dsprune.digs.cutting import cut
from dsprune.digs.learner import GateLearner
from dsprune.distill.checkpoint import Checkpoint, StudentState
from dsprune.distill.loop import Loop, Progress
from dsprune.distill.monitor import Monitor
from dsprune.distill.store import CheckpointStore
from dsprune.distill.trainer import Trainer
from dsprune.errors import UserError
from dsprune.export.hf import export_hf
from dsprune.models.folder import open_model
from dsprune.parallel.world import World
from dsprune.preparation import Job
from dsprune.recipe import share_with_gates
from dsprune.run_folder import RunFolder

TIMED_STEPS = 2


def shortened(job: Job, scratch: RunFolder) -> Job:
    """Steps as they are, but one round of CoCurve on one batch, and own text only where there is no other."""
    settings = job.settings
    changes = {"milestones": [], "own_text": int(not settings.data), "train.own_text_tokens": settings.seq_len}
    changes |= {"sft.tokens": 0, "sft.lr": None}  # its steps are those of recovery, less the teacher
    if settings.uses_cocurve:
        first_image = settings.images.prune_tower and job.text.first_image(job.calibration_rows)
        tokens = max(settings.cocurve.batch_tokens, (1 + (first_image or 0)) * settings.seq_len)
        changes |= {"cocurve.step": 1, "cocurve.curvature_tokens": tokens, "cocurve.refit_tokens": tokens}
    settings = parse_settings(settings.given() | changes)
    text = scratch.text(settings)
    writer = None
    if job.writer and text.own:
        writer = copy.copy(job.writer)
        writer.own = text.own
    return replace(job, settings=settings, text=text, writer=writer)


@dataclass
class Rehearsal:
    job: Job
    scratch: RunFolder
    world: World
    seconds: dict[str, float] = field(default_factory=dict)

    def run(self, first_student: Callable[[], StudentState]) -> dict[str, Any]:
        settings = self.job.settings
        figures: dict[str, Any] = {}
        if outset := self.job.placement.outset:
            student = Checkpoint.open(outset.folder).student
        else:
            with self._timed("a small round of CoCurve") if settings.uses_cocurve else nullcontext():
                student = first_student()
        if settings.tokens:
            student, figures = self._train(student)
        with self._timed("the export"):
            self.world.on_main(lambda: export_hf(student.model, self.scratch.model), slow=True)
            open_model(str(self.scratch.model))
        return {"seconds": self.seconds, **figures}

    def _train(self, student: StudentState) -> tuple[StudentState, dict[str, Any]]:
        job, world, settings, outset = self.job, self.world, self.job.settings, self.job.placement.outset
        store = CheckpointStore(self.scratch.checkpoints, world, 1, {})
        monitor = Monitor(self.scratch.tensorboard, 0, 0, settings.tokens, active=False)
        loop = Loop(world, settings, job.text, job.text.held_out(settings.seq_len), store, monitor, Progress())
        gated = share_with_gates(settings, outset)
        speeds = {}
        with closing(loop):
            if gated:
                speeds["with gates"], student = self._prune(loop, student, gated * settings.tokens)
            with self._timed("the cut" if gated else "loading"):
                trainer = Trainer(world, settings, student, job.teacher, (1 - gated) * settings.tokens)
            speeds["in recovery"] = self._speed(loop, trainer)
            self._save(loop, trainer)
            del trainer
            with self._timed("a resume, with its first step"):
                resumed = store.latest()
                assert resumed
                trainer = Trainer(world, settings, resumed.student, job.teacher, (1 - gated) * settings.tokens)
                loop.step(trainer)
            trainer.close()
        if loop.progress.findings.get("skipped_steps"):
            raise UserError("The loss or its gradient is not finite. Check the model's weights.")
        step_seconds = settings.batch_tokens * (
            gated / speeds.get("with gates", 1) + (1 - gated) / speeds["in recovery"]
        )
        every = settings.checkpoint_every
        between = int(every) * step_seconds if every.isdigit() else max(duration(every).total_seconds(), step_seconds)
        per_hour = 3600 / step_seconds * settings.batch_tokens * between / (between + self.seconds["a save"])
        return resumed.student, {
            "tokens_per_second": speeds,
            "tokens_per_hour": per_hour,
            "hours": (settings.tokens - (outset.tokens if outset else 0)) / per_hour,
        }

    def _prune(self, loop: Loop, student: StudentState, tokens: float) -> tuple[float, StudentState]:
        settings, goal = loop.settings, self.job.goal
        with self._timed("loading"):
            trainer = Trainer(self.world, settings, student, self.job.teacher, tokens)
        learner = GateLearner(trainer, settings, goal, tokens, max(round(tokens / settings.batch_tokens), 1))
        speed, last = self._speed(loop, trainer, learner), self._save(loop, trainer, learner)
        return speed, last.student.sliced(*self.world.on_main(lambda: cut(last, goal)))

    def _speed(self, loop: Loop, trainer: Trainer, learner: GateLearner | None = None) -> float:
        with self._timed("a first step, with any compiling"):
            loop.step(trainer, learner)
        tokens, seconds = loop.progress.timed_tokens, loop.progress.timed_seconds
        for _ in range(TIMED_STEPS):
            loop.step(trainer, learner)
        return (loop.progress.timed_tokens - tokens) / (loop.progress.timed_seconds - seconds)

    def _save(self, loop: Loop, trainer: Trainer, learner: GateLearner | None = None) -> Checkpoint:
        with self._timed("a save"):
            checkpoint = loop.save(trainer, learner, keep_as="rehearsal")
        trainer.close()
        return checkpoint

    @contextmanager
    def _timed(self, work: str) -> Iterator[None]:
        """Keeps the longest time of each kind of work."""
        started = time.perf_counter()
        yield
        self.seconds[work] = max(self.seconds.get(work, 0), time.perf_counter() - started)
