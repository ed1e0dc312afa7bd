"""`prune`: from settings to a sliced model."""

import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from dsprune.config import Settings, parse_settings
from dsprune.console import say
from dsprune.digs.schedule import Schedule
from dsprune.distill.checkpoint import CheckpointStore
from dsprune.distill.loop import Loop, Progress
from dsprune.distill.monitor import Monitor
from dsprune.export.hf import export_hf
from dsprune.parallel.hardware import reuse_freed_memory
from dsprune.parallel.world import World, join_world
from dsprune.preparation import Job, prepare
from dsprune.report import summary
from dsprune.run_folder import RunFolder


def prune(model: str | Path, **settings: Any) -> dict[str, Any]:
    """Prune a model, or resume doing so, and return the run's summary. Under a launcher, every rank calls it.

    Takes the settings of docs/settings.md: `prune(name, sparsity=0.3, tokens="250k", out="run", train={"lr": 1e-4})`.
    """
    return prune_with(parse_settings({"model": model, **settings}))


def prune_with(settings: Settings) -> dict[str, Any]:
    started = time.perf_counter()
    world = join_world()
    reuse_freed_memory(world.device)
    run = RunFolder(Path(settings.out))
    with ExitStack() as stack:
        world.on_main(lambda: stack.enter_context(run.claimed()))
        job = prepare(settings, run, world)
        if not (result := world.on_main(run.read_summary)):
            world.on_main(lambda: run.begin(job.settings, job.data_fingerprint))
            result = _train(job, run, world) | {"total_seconds": time.perf_counter() - started}
            world.on_main(lambda: run.write_summary(result))
    say(summary.describe_result(result, run.model))
    return result


def _train(job: Job, run: RunFolder, world: World) -> dict[str, Any]:
    settings = job.settings
    say(summary.describe_plan(settings, job.student.architecture, job.stream, job.tokens_per_step, world))
    store = CheckpointStore(run.checkpoints, world, settings.runtime.keep_checkpoints)
    resumed = store.latest()
    progress = Progress(**resumed.state["progress"]) if resumed else Progress()
    first_step = progress.step
    if resumed:
        say(f"Resuming from step {first_step}.")
    with closing(Monitor(run.tensorboard, first_step, progress.tokens, settings.tokens, world.is_main)) as monitor:
        loop = Loop(world, settings, job.stream, job.held_out, store, monitor, progress)
        milestones = {sparsity: run.milestone(sparsity) for sparsity in settings.milestones}
        with loop.saving_on_signals():
            pruned = (
                Schedule(loop, job.teacher, job.tokens_per_step, milestones).run(job.student, resumed).student.model
            )
    world.on_main(lambda: None if run.model.exists() else export_hf(pruned, run.model))
    return {
        **summary.sizes(job.student.architecture, pruned.architecture),
        **progress.findings,
        "teacher": settings.teacher or settings.model,
        "tokens": progress.tokens,
        "steps": progress.step,
        "epochs": progress.row / job.stream.rows_per_epoch,
        "tokens_per_second": progress.timed_tokens / progress.timed_seconds,
        "first_step_seconds": loop.first_step_seconds,
        "trainable_parameters": summary.trainable_parameters(job.student.architecture, settings),
        "embeddings_frozen": settings.train.freeze_embeddings,
        "resumed_from_step": first_step if resumed else None,
    }
