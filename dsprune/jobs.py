"""What comes before training: the model's own text, and the first student."""

from itertools import cycle

import torch

from dsprune.cocurve import protocols
from dsprune.cocurve.costs import token_costs
from dsprune.cocurve.stage import Stage
from dsprune.console import Meter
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
            costs = token_costs(job.student.architecture, writer.own.length)
            with Meter("writing own text", sum(len(part.kinds) for part in parts) * sum(costs)) as meter:
                for rows, cost in zip(writer.write(model, parts), cycle(costs)):
                    meter.advance(rows * cost)


def first_student(job: Job, run: RunFolder, world: World) -> StudentState:
    if not job.settings.uses_cocurve:
        return StudentState.fresh(job.student)
    milestones = run.milestones(job.settings.milestones)
    return protocols.prune(
        Stage(world, job.settings, job.goal, job.student, job.text, run.rounds, run.curvature, milestones)
    )
