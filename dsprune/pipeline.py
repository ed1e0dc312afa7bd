"""`prune`: from settings to a sliced model."""

import json
import shutil
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from dsprune import disk, files, serving
from dsprune.assessment import assess
from dsprune.cocurve import protocols
from dsprune.cocurve.stage import Stage
from dsprune.config import Settings, duration
from dsprune.console import say
from dsprune.data.writing import Writer
from dsprune.distill.checkpoint import StudentState
from dsprune.export.hf import export_hf
from dsprune.forking import settings_from
from dsprune.models.folder import open_model
from dsprune.parallel.hardware import memory_bytes, peak_memory_bytes, release_memory, reuse_freed_memory
from dsprune.parallel.world import World, join_world
from dsprune.preparation import Job, prepare
from dsprune.report import summary
from dsprune.report.card import write_card
from dsprune.report.history import History
from dsprune.report.outcome import sizes
from dsprune.run_folder import RunFolder
from dsprune.units.layout import Units
from dsprune.units.mask_file import write_mask

_NO_TRAINING: dict[str, Any] = {
    "tokens": 0,
    "tokens_per_second": None,
    "trainable_parameters": 0,
    "embeddings_frozen": True,
    "resumed_from_step": None,
}


def prune(model: str | Path | None = None, *, dry_run: bool = False, **settings: Any) -> dict[str, Any]:
    """Prune a model, or resume doing so, and return the run's summary. Under a launcher, every rank calls it.

    Takes the settings of docs/settings.md: `prune(name, sparsity=0.3, tokens="250k", out="run", train={"lr": 1e-4})`.
    With `dry_run`, it rehearses the run and returns what it measured.
    """
    return prune_with(settings_from({"model": model, **settings}), dry_run)


def prune_with(settings: Settings, dry_run: bool) -> dict[str, Any]:
    started = time.perf_counter()
    world = join_world(settings.tp, duration(settings.runtime.timeout))
    run = RunFolder(Path(settings.out))
    with world.noticing_losses(), ExitStack() as stack:
        world.on_main(lambda: stack.enter_context(run.claimed()))
        # ZeRO-3 replaces this for good with one that rounds differently, which would change the caller's next run.
        stack.callback(setattr, torch.nn.functional, "linear", torch.nn.functional.linear)
        job = prepare(settings, run, world, dry_run)
        reuse_freed_memory(world.device, not job.settings.runtime.frugal)
        if dry_run:
            result = _rehearse(job, run, world)
        elif not (result := world.on_main(run.read_summary)):
            dense_config = json.loads(job.goal.origin.config.to_json_string())
            world.on_main(lambda: run.begin(job.settings, job.text.fingerprint, dense_config))
            result = _run(job, run, world) | _peak_memory(world) | {"total_seconds": time.perf_counter() - started}
            world.on_main(lambda: run.write_summary(result))
    say(summary.describe_rehearsal(result) if dry_run else summary.describe_result(result, run.model))
    return result


def _run(job: Job, run: RunFolder, world: World) -> dict[str, Any]:
    settings = job.settings
    say(summary.describe_plan(settings, job.goal, job.text, world, serving.foresee(job.goal, settings)))
    if lender := settings.curvature:
        world.on_main(lambda: run.borrow_from(RunFolder(Path(lender))), slow=True)
    if settings.tokens:
        from dsprune.training import Training  # DeepSpeed is imported only by runs that use it

        training = Training(job, run, world)
    if job.writer:
        _write_own_text(job.writer, job, world)
    with world.agreeing():
        held_out = job.text.held_out(settings.train.validation_tokens)
    first_student = partial(_first_student, job, run, world)
    student, figures = training.run(first_student, held_out) if settings.tokens else (first_student(), _NO_TRAINING)
    release_memory()
    world.on_main(lambda: None if run.model.exists() else export_hf(student.model, run.model), slow=True)
    result = {
        "method": settings.method,
        "teacher": settings.teacher or settings.model,
        "calibration_tokens": round(job.text.tokens_in(job.calibration_rows)),
        **sizes(job.goal.origin, student.model.architecture, job.goal.vision),
        "served": serving.describe(student.model.architecture, settings.runtimes),
        **figures,
        **assess(open_model(str(run.model)), job, None if settings.tokens else held_out, world),
    }
    world.on_main(lambda: _describe_models(job, run, student, result))
    return result


def _describe_models(job: Job, run: RunFolder, student: StudentState, result: dict[str, Any]) -> None:
    settings, goal = job.settings, job.goal
    write_mask(run.mask, Units(goal.origin), student.unit_ids)
    for folder in filter(Path.exists, [run.model, *run.milestones(settings.milestones).values()]):
        model = open_model(str(folder))
        figures = result if folder == run.model else sizes(goal.origin, model.architecture, goal.vision)
        write_card(folder, model, History.of(settings.model, settings.method, figures))


def _rehearse(job: Job, run: RunFolder, world: World) -> dict[str, Any]:
    from dsprune.rehearsal import Rehearsal, shortened

    settings, student, scratch = job.settings, job.student.architecture, run.rehearsal()
    say(summary.describe_plan(settings, job.goal, job.text, world, serving.foresee(job.goal, settings)))
    needed, free = disk.run_bytes(settings, student, periodic=True), shutil.disk_usage(run.path).free
    with ExitStack() as stack:
        world.on_main(lambda: stack.enter_context(files.scratch(scratch.path)))
        short = shortened(job, scratch)
        if short.writer:
            _write_own_text(short.writer, short, world)
        figures = Rehearsal(short, scratch, world).run(partial(_first_student, short, scratch, world))
        planned = sum(job.placement.footprint(settings).peak().values())
        figures |= _peak_memory(world) | {
            "planned_memory_bytes": planned,
            "available_bytes": job.placement.machine.memory,
        }
    return figures | {"disk_bytes": needed, "free_disk_bytes": free}


def _peak_memory(world: World) -> dict[str, int]:
    return {"peak_memory_bytes": max(world.gather(peak_memory_bytes(world.device)))}


def _first_student(job: Job, run: RunFolder, world: World) -> StudentState:
    if not job.settings.uses_cocurve:
        return StudentState.fresh(job.student)
    milestones = run.milestones(job.settings.milestones)
    return protocols.prune(
        Stage(world, job.settings, job.goal, job.student, job.text, run.rounds, run.curvature, milestones)
    )


def _write_own_text(writer: Writer, job: Job, world: World) -> None:
    parts = world.on_main(writer.missing_parts)[world.rank :: world.size]
    with world.agreeing(slow=True):
        if parts:
            budget = memory_bytes(world.device, world.local_size) // 2
            model = job.student.load_within(budget, getattr(torch, job.settings.dtype), world.device)
            total = sum(len(part.kinds) for part in parts) * writer.own.length
            with tqdm(total=total, desc="own text", unit="tok", unit_scale=True, disable=not world.is_main) as shown:
                for tokens in writer.write(model, parts):
                    shown.update(tokens)
