"""`prune`: from settings to a sliced model."""

import shutil
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from dsprune import disk, files, serving
from dsprune.assessment import assess
from dsprune.config import Settings
from dsprune.console import say
from dsprune.distill.checkpoint import StudentState
from dsprune.errors import UserError, blaming
from dsprune.export.hf import export_hf
from dsprune.forking import settings_from
from dsprune.in_memory import InMemory
from dsprune.jobs import first_student, write_own_text
from dsprune.models.folder import open_model
from dsprune.opening import begin, opened
from dsprune.parallel.hardware import peak_memory_bytes, release_memory
from dsprune.parallel.world import World
from dsprune.preparation import Job
from dsprune.report import summary
from dsprune.report.card import write_card
from dsprune.report.history import History
from dsprune.report.outcome import sizes
from dsprune.run_folder import RunFolder
from dsprune.settings_file import write_settings_file
from dsprune.units.layout import Units
from dsprune.units.mask_file import write_mask

_NO_TRAINING: dict[str, Any] = {
    "tokens": 0,
    "tokens_per_second": None,
    "trainable_parameters": 0,
    "embeddings_frozen": True,
    "resumed_from_step": None,
}


def prune(model: Any = None, *, tokenizer: Any = None, dry_run: bool = False, **settings: Any) -> dict[str, Any]:
    """Prune a model, or resume doing so, and return the run's summary. Under a launcher, every rank calls it.

    Takes the settings of docs/settings.md: `prune(name, sparsity=0.3, tokens="250k", out="run", train={"lr": 1e-4})`.
    `model` and `teacher` may be in memory, with their `tokenizer`. `data` may be a `datasets.Dataset`, or a list of
    texts, conversations or records. With `dry_run`, it rehearses the run and returns what it measured.
    """
    in_memory = InMemory(RunFolder(Path(str(settings.get("out")))).inputs, tokenizer)
    return prune_with(settings_from(in_memory.settings({"model": model, **settings})), dry_run, in_memory)


def prune_with(settings: Settings, dry_run: bool, in_memory: InMemory | None = None) -> dict[str, Any]:
    started = time.perf_counter()
    with opened(settings, dry_run, in_memory) as (job, run, world):
        if dry_run:
            result = _rehearse(job, run, world)
        elif not (result := world.on_main(run.read_summary)):
            begin(job, run, world)
            world.on_main(lambda: write_settings_file(run.config, job.settings.model_dump(mode="json")))
            result = _run(job, run, world) | _peak_memory(world) | {"total_seconds": time.perf_counter() - started}
            world.on_main(lambda: _finish(run, result))
        say(summary.describe_rehearsal(result) if dry_run else summary.describe_result(result, run.model))
        if settings.runtime.report and not dry_run:
            world.on_main(lambda: _report(run), slow=True)
    return result


def _finish(run: RunFolder, result: dict[str, Any]) -> None:
    for outdated in run.report, run.showcase:  # of a `report` while the run was going
        files.remove(outdated)
    run.write_summary(result)
    files.remove(run.rounds)  # the same weights as the model's, or those that training began with


def _report(run: RunFolder) -> None:
    """The model is safe by now, so a page that cannot be made does not fail the job."""
    from dsprune.reporting import write_report

    release_memory()
    try:
        with blaming("No report was written"):
            say(f"The report is {run.report if run.report.exists() else write_report(run.path)}")
    except UserError as error:
        say(f"{error}\n`dsprune report` tries again.")


def _run(job: Job, run: RunFolder, world: World) -> dict[str, Any]:
    settings = job.settings
    say(summary.describe_plan(settings, job.goal, job.text, world, serving.foresee(job.goal, settings)))
    if lender := settings.curvature:
        world.on_main(lambda: run.borrow_from(RunFolder(Path(lender))), slow=True)
    if settings.tokens:
        from dsprune.training import Training  # DeepSpeed is imported only by runs that use it

        training = Training(job, run, world)
    write_own_text(job, world)
    with world.agreeing():
        held_out = job.text.held_out(settings.train.validation_tokens)
    start = partial(first_student, job, run, world)
    student, figures = training.run(start, held_out) if settings.tokens else (start(), _NO_TRAINING)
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
        if job.imaging:
            job.imaging.limit_processor(folder)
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
        write_own_text(short, world)
        figures = Rehearsal(short, scratch, world).run(partial(first_student, short, scratch, world))
        planned = sum(job.placement.footprint(settings).peak().values())
        figures |= _peak_memory(world) | {
            "planned_memory_bytes": planned,
            "available_bytes": job.placement.machine.memory,
        }
    return figures | {"disk_bytes": needed, "free_disk_bytes": free}


def _peak_memory(world: World) -> dict[str, int]:
    return {"peak_memory_bytes": max(world.gather(peak_memory_bytes(world.device)))}
