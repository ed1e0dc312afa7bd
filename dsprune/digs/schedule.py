"""The stages of a DIGS run: dense warm-up, pruning and the cut."""

from dataclasses import dataclass
from pathlib import Path

from dsprune.console import say
from dsprune.digs.cutting import cut
from dsprune.digs.learner import GateLearner
from dsprune.distill.checkpoint import Checkpoint, StudentState
from dsprune.distill.loop import Loop
from dsprune.distill.trainer import Trainer
from dsprune.export.hf import export_hf
from dsprune.models.source import ModelSource
from dsprune.units.goal import Goal
from dsprune.units.selector import TOLERANCE
from dsprune.units.slicing import slice_model

_MANY_UNDECIDED = 0.5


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

    def _prune(self, start: StudentState, resumed: Checkpoint | None) -> Checkpoint:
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
        learner = GateLearner(trainer, settings, self.goal, stage_tokens, round(stage_tokens / tokens_per_step))
        if resumed and resumed.state["method"]:
            learner.restore(resumed)
        fixed, warned = settings.digs.c_g is not None, False
        while progress.tokens < deadline and not (fixed and learner.has_arrived):
            if passed := self._missing_milestones(up_to=learner.reached):
                learner.prepare_cut(max(passed), lambda: loop.recent_kl(trainer))
                self._export_milestones(loop.save(trainer, learner, keep_as="milestone"), passed)
            if not loop.step(trainer, learner):
                break
            half_gone = progress.tokens > deadline - stage_tokens / 2
            if fixed and half_gone and not warned and learner.running.infeasible_share > 0.9:
                say(f"Pruning is stalling. {self._stall_cause(learner)}")
                warned = True
        self._note_cut(learner, fixed)
        progress.enter("cut")
        with loop.timed():
            learner.prepare_cut(settings.sparsity, lambda: loop.recent_kl(trainer))
            checkpoint = loop.save(trainer, learner, keep_as="prune-end")
            trainer.close()
        return checkpoint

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

    def _note_cut(self, learner: GateLearner, fixed: bool) -> None:
        settings, progress = self.loop.settings, self.loop.progress
        # A paced run nears its target from below, and leaves the last few units to the cut.
        stalled = learner.sparsity < settings.sparsity - TOLERANCE if fixed else learner.share_done < 0.7
        warning = None
        if stalled:
            warning = f"Pruning stalled. {self._stall_cause(learner)} The cut took the rest by the order of the gates."
        elif fixed and learner.undecided > _MANY_UNDECIDED:
            warning = (
                f"The target was reached with {learner.undecided:.0%} of the gates undecided, so the cut costs "
                "quality. Lower digs.c_g, or leave it unset."
            )
        if warning:
            say(warning)
        progress.findings |= {
            "cut_step": progress.step,
            "cut_tokens": progress.tokens,
            "gate_sparsity_at_cut": learner.reached,
            "undecided_gates_at_cut": learner.undecided,
            "stalled": stalled,
            "warning": warning,
        }

    def _stall_cause(self, learner: GateLearner) -> str:
        settings, running = self.loop.settings, learner.running
        where = f"The gates are at {learner.sparsity:.1%} of the {settings.sparsity:.1%} asked for"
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
