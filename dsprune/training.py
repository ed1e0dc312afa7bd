"""The part of a run that spends `--tokens`: DIGS if the method has gates, then recovery."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from dsprune.console import say
from dsprune.data import Batch
from dsprune.digs.schedule import Schedule
from dsprune.distill.checkpoint import CheckpointStore, StudentState
from dsprune.distill.loop import Loop, Progress
from dsprune.distill.monitor import Monitor
from dsprune.distill.recovery import recover
from dsprune.parallel.world import World
from dsprune.preparation import Job
from dsprune.report.summary import trainable_parameters
from dsprune.run_folder import RunFolder
from dsprune.units.layout import Units


def train(
    start: StudentState, job: Job, held_out: Batch, run: RunFolder, world: World
) -> tuple[StudentState, dict[str, Any]]:
    """Carry on from the newest checkpoint, or else from `start`. Returns the student, and figures for the summary."""
    settings = job.settings
    store = CheckpointStore(run.checkpoints, world, settings.runtime.keep_checkpoints)
    resumed = store.latest()
    progress = Progress(**resumed.state["progress"]) if resumed else Progress(row=job.calibration_rows)
    student, first_step = replace(resumed.student, values=start.values) if resumed else start, progress.step
    if resumed:
        say(f"Resuming from step {first_step}.")
    with closing(Monitor(run.tensorboard, first_step, progress.tokens, settings.tokens, world.is_main)) as monitor:
        loop = Loop(world, settings, job.text, held_out, store, monitor, progress)
        with loop.saving_on_signals():
            if settings.uses_gates and progress.stage not in ("recover", "done"):
                milestones = run.milestones(settings.milestones)
                units = Units(start.model.architecture, origin=job.student.architecture)
                student = Schedule(loop, job.teacher, units, milestones).run(student, resumed)
            if progress.stage != "done":
                student = recover(loop, student, job.teacher)
    return student, {
        **progress.findings,
        "tokens": progress.tokens,
        "steps": progress.step,
        "epochs": (progress.row - job.calibration_rows) / job.text.rows_per_epoch,
        "tokens_per_second": progress.timed_tokens / progress.timed_seconds,
        "first_step_seconds": loop.first_step_seconds,
        "trainable_parameters": trainable_parameters(start.model.architecture, settings),
        "embeddings_frozen": settings.train.freeze_embeddings,
        "resumed_from_step": first_step if resumed else None,
    }
