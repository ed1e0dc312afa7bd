"""The part of a run that spends `--tokens`: DIGS if the method has gates, recovery, and any fine-tuning."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from dsprune import files, stopping
from dsprune.console import say
from dsprune.data import Batch
from dsprune.digs.schedule import Schedule
from dsprune.distill.checkpoint import Checkpoint, StudentState
from dsprune.distill.forwarding import forwarding
from dsprune.distill.loop import Loop, Progress
from dsprune.distill.monitor import Monitor
from dsprune.distill.recovery import fine_tune, recover
from dsprune.distill.store import CheckpointStore
from dsprune.forking import state_of_fork
from dsprune.manifest import SLICED_STAGES
from dsprune.parallel.world import World
from dsprune.parallel.zero import start_deepspeed
from dsprune.preparation import Job
from dsprune.report.summary import trainable_parameters
from dsprune.run_folder import RunFolder


class Training:
    def __init__(self, job: Job, run: RunFolder, world: World) -> None:
        """Finds the checkpoint to go on from."""
        self._job, self._run, self._world = job, run, world
        settings, record = job.settings, world.on_main(run.record)
        self._store = CheckpointStore(run.checkpoints, world, settings.runtime.keep_checkpoints, record)
        self._resumed: Checkpoint | None = self._store.latest()
        if settings.fork and not self._resumed:
            self._resumed = self._store.take_over(run.parent, partial(state_of_fork, record=record))
        world.on_main(lambda: files.remove(run.parent))

    def run(self, first_student: Callable[[], StudentState], held_out: Batch) -> tuple[StudentState, dict[str, Any]]:
        """Returns the student, and figures for the summary."""
        job, settings, resumed = self._job, self._job.settings, self._resumed
        with self._looping(first_student, held_out) as (loop, student):
            progress, first_step = loop.progress, loop.progress.step
            if settings.uses_gates and progress.stage not in SLICED_STAGES:
                schedule = Schedule(loop, job.teacher, job.goal, self._run.milestones(settings.milestones))
                student = schedule.run(student, resumed)
            if progress.stage not in ("sft", "done"):
                student = recover(loop, student, job.teacher)
            if progress.stage == "sft":
                loop.read_from(job.text.supervised())
                student = fine_tune(loop, student, job.teacher)
            loop.stop_if_asked()
        return student, {
            **progress.findings,
            "tokens": progress.tokens,
            "steps": progress.step,
            "epochs": ((progress.sft_start_row if settings.sft.tokens else progress.row) - progress.first_row)
            / job.text.rows_per_epoch,
            "tokens_per_second": progress.timed_tokens / progress.timed_seconds,
            "first_step_seconds": loop.first_step_seconds,
            "embeddings_frozen": settings.train.freeze_embeddings,
            "resumed_from_step": first_step if resumed else None,
        }

    def trial(self, first_student: Callable[[], StudentState], held_out: Batch, limit: int) -> tuple[int, bool]:
        """The tokens until the gates arrive, or else the limit, and whether they did."""
        with self._looping(first_student, held_out) as (loop, student):
            arrived = Schedule(loop, self._job.teacher, self._job.goal, {}).arrives(student, self._resumed, limit)
        return loop.progress.tokens, arrived

    @contextmanager
    def _looping(
        self, first_student: Callable[[], StudentState], held_out: Batch
    ) -> Iterator[tuple[Loop, StudentState]]:
        job, world, settings = self._job, self._world, self._job.settings
        if resumed := self._resumed:
            student, progress = resumed.student, Progress(**resumed.state["progress"])
            say(f"Resuming from step {progress.step}.")
        else:
            student, progress = first_student(), Progress(row=job.calibration_rows, first_row=job.calibration_rows)
            progress.findings["trainable_parameters"] = trainable_parameters(student.model.architecture, settings)
        start_deepspeed()  # its monitors ask it for the rank
        with stopping.deferred() as request, self._monitoring(progress) as monitor:
            loop = Loop(world, settings, job.text, held_out, self._store, monitor, progress, request)
            with closing(loop):
                yield loop, student

    @contextmanager
    def _monitoring(self, progress: Progress) -> Iterator[Monitor]:
        run, world, settings, step = self._run, self._world, self._job.settings, progress.step
        with ExitStack() as stack:
            with world.agreeing():
                forwarders = stack.enter_context(forwarding(run.path, step, settings)) if world.is_main else []
                monitor = Monitor(run.tensorboard, step, progress.tokens, settings.tokens, world.is_main, forwarders)
                stack.push(lambda failure, *_: monitor.close(is_finished=not failure))
            yield monitor
