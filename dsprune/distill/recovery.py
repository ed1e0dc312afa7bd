"""Training the sliced student with the tokens that are left: distillation, and then any supervised fine-tuning."""

from dataclasses import asdict, replace

from dsprune.distill.checkpoint import StudentState
from dsprune.distill.loop import Loop
from dsprune.distill.trainer import Trainer
from dsprune.models.source import ModelSource


def recover(loop: Loop, start: StudentState, teacher: ModelSource) -> StudentState:
    progress, settings = loop.progress, loop.settings
    if just_cut := progress.stage != "recover":
        progress.enter("recover")
    with loop.timed():
        trainer = Trainer(loop.world, settings, start, teacher, settings.distill_tokens - progress.stage_start_tokens)
    if just_cut:
        progress.findings["kl_after_cut"] = loop.validate(trainer).kl
    _spend(loop, trainer)
    if settings.sft.tokens:
        progress.findings |= {f"{name}_before_sft": progress.findings[name] for name in ("kl", "perplexity")}
        progress.sft_start_row, progress.warmup_start = progress.row, progress.step
    return _end(loop, trainer, "recover-end", "sft" if settings.sft.tokens else "done")


def fine_tune(loop: Loop, start: StudentState, teacher: ModelSource) -> StudentState:
    """The teacher is there for validation alone."""
    if loop.progress.row == loop.progress.sft_start_row:  # Adam's moments are those of a much smaller gradient
        start = replace(start, moments={}, optimizer_steps=0)
    with loop.timed():
        trainer = Trainer(loop.world, loop.settings, start, teacher, loop.settings.sft.tokens, supervised=True)
    _spend(loop, trainer)
    loop.progress.findings["sft_tokens"] = loop.progress.tokens - loop.progress.stage_start_tokens
    loop.progress.findings["sft_epochs"] = (
        loop.progress.row - loop.progress.sft_start_row
    ) / loop.stream.rows_per_epoch
    return _end(loop, trainer, "sft-end", "done")


def _spend(loop: Loop, trainer: Trainer) -> None:
    while loop.step(trainer):
        pass
    loop.progress.findings |= asdict(loop.validate(trainer))


def _end(loop: Loop, trainer: Trainer, label: str, next_stage: str) -> StudentState:
    loop.progress.enter(next_stage)
    checkpoint = loop.save(trainer, keep_as=label)
    trainer.close()
    return checkpoint.student
