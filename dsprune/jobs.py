"""The first steps of any command that works on a model under a launcher."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from tqdm import tqdm

from dsprune.cocurve import protocols
from dsprune.cocurve.stage import Stage
from dsprune.config import Settings, duration
from dsprune.distill.checkpoint import StudentState
from dsprune.parallel.hardware import memory_bytes, reuse_freed_memory
from dsprune.parallel.world import World, join_world
from dsprune.preparation import Job, prepare
from dsprune.run_folder import RunFolder


@contextmanager
def opened(settings: Settings, dry_run: bool = False) -> Iterator[tuple[Job, RunFolder, World]]:
    """Join the other ranks, hold the folder, and check and prepare the inputs."""
    world = join_world(settings.tp, duration(settings.runtime.timeout))
    run = RunFolder(Path(settings.out))
    with world.noticing_losses(), ExitStack() as stack:
        world.on_main(lambda: stack.enter_context(run.claimed()))
        # ZeRO-3 replaces this for good with one that rounds differently, which would change the caller's next run.
        stack.callback(setattr, torch.nn.functional, "linear", torch.nn.functional.linear)
        job = prepare(settings, run, world, dry_run)
        reuse_freed_memory(world.device, not job.settings.runtime.frugal)
        yield job, run, world


def begin(job: Job, run: RunFolder, world: World) -> None:
    dense_config = json.loads(job.goal.origin.config.to_json_string())
    world.on_main(lambda: run.begin(job.settings, job.text.fingerprint, dense_config))


def write_own_text(job: Job, world: World) -> None:
    if not (writer := job.writer):
        return
    parts = world.on_main(writer.missing_parts)[world.rank :: world.size]
    with world.agreeing(slow=True):
        if parts:
            budget = memory_bytes(world.device, world.local_size) // 2
            model = job.student.load_within(budget, getattr(torch, job.settings.dtype), world.device)
            total = sum(len(part.kinds) for part in parts) * writer.own.length
            with tqdm(total=total, desc="own text", unit="tok", unit_scale=True, disable=not world.is_main) as shown:
                for tokens in writer.write(model, parts):
                    shown.update(tokens)


def first_student(job: Job, run: RunFolder, world: World) -> StudentState:
    if not job.settings.uses_cocurve:
        return StudentState.fresh(job.student)
    milestones = run.milestones(job.settings.milestones)
    return protocols.prune(
        Stage(world, job.settings, job.goal, job.student, job.text, run.rounds, run.curvature, milestones)
    )
