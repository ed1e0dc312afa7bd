"""dsprune's training: a whole DIGS run, and single steps with gates and in recovery."""

import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dsprune
from benchmarks.timing import Values, rates, seconds_of, step_flops, timed
from dsprune.config import parse_settings
from dsprune.digs.learner import GateLearner
from dsprune.distill.checkpoint import StudentState
from dsprune.distill.loop import Loop, Progress
from dsprune.distill.monitor import Monitor
from dsprune.distill.store import CheckpointStore
from dsprune.distill.trainer import Trainer
from dsprune.models.folder import open_architecture, open_model
from dsprune.parallel.hardware import reuse_freed_memory
from dsprune.parallel.world import join_world
from dsprune.preparation import Job, prepare
from dsprune.run_folder import RunFolder
from dsprune.units.selector import select


def whole_run(values: Values) -> Values:
    """All steps but the first, with the cut and any rebuilding and recompiling."""
    summary = dsprune.prune(method="digs", **values)
    settings, dense = parse_settings(values), open_architecture(str(values["model"]))
    curves = EventAccumulator(str(RunFolder(Path(values["out"])).tensorboard), {"scalars": 0}).Reload()
    gone = [event.value for event in curves.Scalars("gates/sliced_out")]
    gone += [summary["sparsity"]] * (summary["steps"] - len(gone))
    flops = step_flops(dense, dense, settings, kept=1 - statistics.mean(gone))
    figures = {key: summary[key] for key in ("kl", "first_step_seconds", "total_seconds")}
    return figures | {"student_sizes": len(set(gone))} | rates(summary["tokens_per_second"], settings, flops)


def gates(values: Values, steps: int) -> Values:
    """Steps with the gates and their hook take turns with steps of the same engine that have neither."""
    job = prepared(values | {"method": "digs"})
    with stepping(job, StudentState.fresh(job.student)) as (loop, trainer, figures):
        learner = GateLearner(trainer, job.settings, job.goal, job.settings.tokens, 1000)
        gated = [module for module in trainer.student.modules() if isinstance(module, torch.nn.Linear)]
        gated = [(module, dict(module._forward_pre_hooks)) for module in gated if module._forward_pre_hooks]

        def step(with_gates: bool) -> float:
            for module, hooks in gated:
                module._forward_pre_hooks.clear()
                module._forward_pre_hooks.update(hooks if with_gates else {})
            return seconds_of(partial(loop.step, trainer, learner if with_gates else None))

        (first, _), *pairs = [(step(True), step(False)) for _ in range(1 + steps)]
    flops = step_flops(job.student.architecture, job.teacher.architecture, job.settings)
    figures |= {"first_step_seconds": first, "added_time": statistics.median(a / b - 1 for a, b in pairs)}
    return figures | rates(job.settings.batch_tokens / statistics.median(a for a, _ in pairs), job.settings, flops)


def recovery(values: Values, steps: int, student: str | None) -> Values:
    """A random cut leaves most layers a shape of their own. With a real student, the held-out KL is reported too."""
    job = prepared(values | {"method": "cocurve"})
    start = StudentState.fresh(open_model(student) if student else job.student)
    if not student:
        units = job.goal.units(job.student.architecture)
        worth = units.cost * torch.rand(units.count, generator=torch.manual_seed(0))
        for part in (part for layer in units.split(worth) for part in layer):
            part *= 1 + torch.rand(())
        start = start.sliced(select(units, worth, job.goal))
    with stepping(job, start) as (loop, trainer, figures):
        loop.progress.enter("recover")
        flops = step_flops(start.model.architecture, job.teacher.architecture, job.settings)
        figures |= timed(partial(loop.step, trainer), steps, job.settings, flops)
        return figures | ({"kl": loop.validate(trainer).kl} if student else {})


def prepared(values: Values) -> Job:
    world, run = join_world(), RunFolder(Path(values["out"]))
    with mock.patch("dsprune.disk.check_disk"):  # for checkpoints, of which none is written
        job = prepare(
            parse_settings({"runtime.validate_every": 10**9} | values), run, world, dry_run=False, revisions={}
        )
    reuse_freed_memory(world.device, not job.settings.runtime.frugal)
    return job


@contextmanager
def stepping(job: Job, student: StudentState) -> Iterator[tuple[Loop, Trainer, Values]]:
    world, settings, started = join_world(), job.settings, time.perf_counter()
    trainer, run = Trainer(world, settings, student, job.teacher, settings.tokens), RunFolder(Path(settings.out))
    figures = {
        "micro_batch": settings.micro_batch,
        "recomputed_blocks": trainer.recomputed,
        "block_shapes": len(set(student.model.architecture.layers)),
        "loading_seconds": time.perf_counter() - started,
    }
    store = CheckpointStore(run.checkpoints, world, 1, {})
    monitor = Monitor(run.tensorboard, 0, 0, settings.tokens, active=False)
    held_out = job.text.held_out(settings.train.validation_tokens)
    with closing(trainer), closing(Loop(world, settings, job.text, held_out, store, monitor, Progress())) as loop:
        yield loop, trainer, figures
    if loop.progress.findings.get("skipped_steps"):
        raise ArithmeticError("A gradient was not finite.")
