"""Distilling the sliced student with the tokens that are left."""

from dataclasses import asdict

from dsprune.distill.checkpoint import StudentState
from dsprune.distill.loop import Loop
from dsprune.distill.trainer import Trainer
from dsprune.models.source import ModelSource


def recover(loop: Loop, start: StudentState, teacher: ModelSource) -> StudentState:
    progress = loop.progress
    if just_cut := progress.stage != "recover":
        progress.enter("recover")
    with loop.timed():
        trainer = Trainer(loop.world, loop.settings, start, teacher, loop.settings.tokens - progress.stage_start_tokens)
    if just_cut:
        progress.findings["kl_after_cut"] = loop.validate(trainer).kl
    while loop.step(trainer):
        pass
    progress.findings |= asdict(loop.validate(trainer))
    progress.enter("done")
    checkpoint = loop.save(trainer, keep_as="recover-end")
    trainer.close()
    return checkpoint.student
