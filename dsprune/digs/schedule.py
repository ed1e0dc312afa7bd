"""The stages of a DIGS run: dense warm-up, pruning and the cut."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from dsprune.console import say
from dsprune.digs.cutting import cut
from dsprune.digs.gates import MANY_UNDECIDED
from dsprune.digs.learner import GateLearner
from dsprune.digs.multiplier import STALLING
from dsprune.distill.checkpoint import Checkpoint, StudentState
from dsprune.distill.loop import Loop
from dsprune.distill.trainer import Trainer
from dsprune.export.hf import export_hf
from dsprune.models.source import ModelSource
from dsprune.units.goal import Goal
from dsprune.units.selector import TOLERANCE
from dsprune.units.slicing import slice_model

_LOOKS_FOR_CLOSED = 50  # times in the stage


@dataclass
class Schedule:
    loop: Loop
    teacher: ModelSource
    goal: Goal
    milestones: dict[float, Path]

    def run(self, student: StudentState, checkpoint: Checkpoint | None) -> StudentState:
        """Carry on from the checkpoint, if there is one, and return the sliced student."""
        loop = self.loop
        last = checkpoint if checkpoint and loop.progress.stage == "cut" else self._prune(student, checkpoint)
        self._export_milestones(last, self._missing_milestones(up_to=1))
        with loop.timed():
            return last.student.sliced(*loop.world.on_main(lambda: cut(last, self.goal)))

    def arrives(self, start: StudentState, resumed: Checkpoint | None, within: int) -> bool:
        """The beginning of the run alone: until the gates reach the target, or that many tokens are spent."""
        learner, trainer = self._learn(start, resumed, within)
        trainer.close()
        return learner.has_arrived

    def _prune(self, start: StudentState, resumed: Checkpoint | None) -> Checkpoint:
        loop, (learner, trainer) = self.loop, self._learn(start, resumed)
        self._note_cut(learner)
        loop.progress.enter("cut")
        with loop.timed():
            learner.prepare_cut(loop.settings.sparsity, partial(loop.recent_kl, trainer))
            checkpoint = loop.save(trainer, learner, keep_as="prune-end")
            trainer.close()
        return checkpoint

    def _learn(
        self, start: StudentState, resumed: Checkpoint | None, within: int | None = None
    ) -> tuple[GateLearner, Trainer]:
        loop, settings, progress = self.loop, self.loop.settings, self.loop.progress
        deadline = settings.digs.prune_share * settings.distill_tokens
        trainer = Trainer(loop.world, settings, start, self.teacher, deadline)
        if progress.stage == "dense":
            while progress.step < settings.train.dense_steps and loop.step(trainer):
                pass
            progress.enter("prune")
            if progress.step:
                loop.save(trainer, keep_as="dense-end")
        tokens_per_step = loop.stream.tokens_in(settings.batch_rows)
        stage_tokens = max(deadline - progress.stage_start_tokens, tokens_per_step)
        steps, saved = round(stage_tokens / tokens_per_step), resumed if resumed and resumed.state["method"] else None
        learner = GateLearner(trainer, settings, self.goal, stage_tokens, steps, saved)
        fixed, warns = settings.digs.c_g is not None, not within
        while progress.tokens < (within or deadline) and not (fixed and learner.has_arrived):
            if passed := self._missing_milestones(up_to=learner.standing.reached):
                learner.prepare_cut(max(passed), partial(loop.recent_kl, trainer))
                self._export_milestones(loop.save(trainer, learner, keep_as="milestone"), passed)
            due = settings.digs.shrink and progress.step % max(steps // _LOOKS_FOR_CLOSED, 1) == 0
            keep = self._to_keep(learner, trainer, (deadline - progress.tokens) / tokens_per_step) if due else None
            if keep is not None:
                with loop.timed():
                    smaller = loop.save(trainer, learner).student.sliced(keep)
                    learner.release()
                    trainer.close()
                    del trainer
                    trainer = Trainer(loop.world, settings, smaller, self.teacher, deadline)
                    learner.follow(trainer)
            if not loop.step(trainer, learner):
                break
            half_gone = progress.tokens > deadline - stage_tokens / 2
            if fixed and half_gone and warns and learner.running.infeasible_share > STALLING:
                say(f"Pruning is stalling. {self._stall_cause(learner)}")
                warns = False
        return learner, trainer

    def _to_keep(self, learner: GateLearner, trainer: Trainer, steps_left: float) -> Tensor | None:
        """Never less than the next milestone needs."""
        if (keep := learner.worth_keeping(steps_left)) is None:
            return None
        sparsity = self.goal.units(trainer.share.architecture).sparsity(keep).item()
        return None if any(learner.standing.reached < each < sparsity for each in self.milestones) else keep

    def _missing_milestones(self, up_to: float) -> list[float]:
        passed = [sparsity for sparsity in self.milestones if sparsity <= up_to]
        return passed and self.loop.world.on_main(lambda: [s for s in passed if not self.milestones[s].exists()])

    def _export_milestones(self, checkpoint: Checkpoint, sparsities: list[float]) -> None:
        def export() -> None:
            for sparsity in sparsities:
                model = slice_model(checkpoint.student.model, *cut(checkpoint, self.goal, sparsity))
                export_hf(model, self.milestones[sparsity])
                say(f"Saved the model at {sparsity:.1%} to {self.milestones[sparsity]}")

        self.loop.world.on_main(export, slow=True)

    def _note_cut(self, learner: GateLearner) -> None:
        settings, progress, fixed = self.loop.settings, self.loop.progress, self.loop.settings.digs.c_g is not None
        learner.standing = learner.present()
        # A paced run nears its target from below, and leaves the last few units to the cut.
        stalled = learner.standing.sparsity < settings.sparsity - TOLERANCE if fixed else learner.share_done < 0.7
        warning = None
        if stalled:
            warning = f"Pruning stalled. {self._stall_cause(learner)} The cut took the rest by the order of the gates."
        elif fixed and learner.standing.undecided > MANY_UNDECIDED:
            warning = (
                f"The target was reached with {learner.standing.undecided:.0%} of the gates undecided, so the cut "
                "costs quality. Lower digs.c_g, or leave it unset."
            )
        if warning:
            say(warning)
        progress.findings |= {
            "cut_step": progress.step,
            "cut_tokens": progress.tokens,
            "gate_sparsity_at_cut": learner.standing.reached,
            "undecided_gates_at_cut": learner.standing.undecided,
            "stalled": stalled,
            "warning": warning,
        }

    def _stall_cause(self, learner: GateLearner) -> str:
        settings, running = self.loop.settings, learner.running
        where = f"The gates are at {learner.standing.sparsity:.1%} of the {settings.sparsity:.1%} asked for"
        if settings.method == "l0-dual":
            return f"{where}: λ stayed too small. Raise {'l0.cap' if settings.l0.cap else 'l0.lr'} or digs.gate_lr."
        if settings.digs.c_g is None:
            return f"{where}: they had too few steps to close. Raise --tokens or digs.gate_lr."
        if running.infeasible_share > 0.5:
            return (
                f"{where}: c_g = {settings.digs.c_g:.3g} is below the noise in their gradient, about "
                f"{running.across:.3g}, which paused {running.infeasible_share:.0%} of recent steps. "
                "Raise digs.c_g or --batch-tokens, or leave digs.c_g unset."
            )
        return (
            f"{where}: c_g = {settings.digs.c_g:.3g} moves them too slowly for this budget. "
            "Raise digs.c_g or --tokens, or leave digs.c_g unset."
        )
