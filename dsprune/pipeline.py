"""`prune`: from settings to a sliced model."""

import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dsprune.cocurve.rounds import CoCurve, calibration_tokens
from dsprune.config import Settings, parse_settings
from dsprune.console import say
from dsprune.distill.checkpoint import StudentState
from dsprune.export.hf import export_hf
from dsprune.parallel.hardware import reuse_freed_memory
from dsprune.parallel.world import World, join_world
from dsprune.preparation import Job, prepare
from dsprune.report import summary
from dsprune.run_folder import RunFolder

_NO_TRAINING: dict[str, Any] = {
    "calibration_tokens": 0,
    "tokens": 0,
    "tokens_per_second": None,
    "trainable_parameters": 0,
    "embeddings_frozen": True,
    "resumed_from_step": None,
}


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
            result = _run(job, run, world) | {"total_seconds": time.perf_counter() - started}
            world.on_main(lambda: run.write_summary(result))
    say(summary.describe_result(result, run.model))
    return result


def _run(job: Job, run: RunFolder, world: World) -> dict[str, Any]:
    settings = job.settings
    say(summary.describe_plan(settings, job.student.architecture, job.stream, world))
    student, figures = StudentState.fresh(job.student), dict(_NO_TRAINING)
    if settings.method == "cocurve":
        cocurve = CoCurve(world, settings, job.student, job.stream)
        student = cocurve.run(run.rounds, run.milestones(settings.milestones))
        figures["calibration_tokens"] = calibration_tokens(settings, job.stream)
        if not settings.tokens:
            figures |= asdict(cocurve.validate(student.model, job.teacher, job.held_out))
    if settings.tokens:
        from dsprune.training import train  # DeepSpeed is imported only by runs that use it

        student, trained = train(student, job, run, world)
        figures |= trained
    world.on_main(lambda: None if run.model.exists() else export_hf(student.model, run.model))
    sizes = summary.sizes(job.student.architecture, student.model.architecture)
    return {"method": settings.method, "teacher": settings.teacher or settings.model, **sizes, **figures}
