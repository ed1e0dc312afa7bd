"""What comes before training: the model's own text, and the first student."""

import torch
from tqdm import tqdm

from dsprune.cocurve import protocols
from dsprune.cocurve.stage import Stage
from dsprune.distill.checkpoint import StudentState
from dsprune.parallel.hardware import memory_bytes
from dsprune.parallel.world import World
from dsprune.preparation import Job
from dsprune.run_folder import RunFolder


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
