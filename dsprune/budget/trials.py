"""A trial is the beginning of the planned run, with another c_g. It ends as soon as the gates reach the target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from dsprune import files
from dsprune.budget.ladder import LONGEST_STRIDE, next_c_g
from dsprune.budget.law import Trial
from dsprune.config import parse_settings
from dsprune.console import say, short
from dsprune.digs.shaping import Shaping
from dsprune.errors import UserError
from dsprune.jobs import first_student
from dsprune.parallel.world import World
from dsprune.preparation import Job
from dsprune.recipe import rounded
from dsprune.report.curves import read_curves
from dsprune.run_folder import RunFolder
from dsprune.training import Training

FORMAT_VERSION = 1
UNBOUNDED = 1e4  # a c_g so large that the gates close at their top speed
_SLOWED, _MOST_SKIPPED = 1.3, 8


def check_trials(job: Job, limit: int, milestones: Sequence[float]) -> None:
    settings, units = job.settings, job.goal.units(job.student.architecture)
    if limit < (least := (settings.train.dense_steps + 2) * settings.batch_tokens):
        raise UserError(f"A trial of {limit:,} tokens ends before it has begun. Give --trial-tokens {least} or more.")
    if not Shaping(units, job.goal, torch.full([units.count], settings.digs.initial_logit)).has_free_units:
        raise UserError("This goal is met on a schedule, by layers, width or heads alone, so c_g makes no difference.")
    if min(milestones, default=1) <= settings.sparsity_before_training:
        raise UserError(f"--milestones must be above the {settings.sparsity_before_training:g} that CoCurve cuts.")


@dataclass(frozen=True)
class Trials:
    job: Job
    run: RunFolder
    world: World
    limit: int  # tokens of one trial

    def climb_down(self, count: int) -> list[float]:
        """Choose the values of c_g as the trials go. The noise in the gates' gradient at top speed sets the scale."""
        probe = self._outcome(UNBOUNDED)
        if not probe["reached"]:
            raise UserError(
                f"Even at their top speed the gates need more than a trial's {short(self.limit)} tokens. "
                "Raise --trial-tokens or digs.gate_lr."
            )
        # While c_g makes no difference, a trial says nothing about the law.
        values = [rounded(probe["noise"] / LONGEST_STRIDE**power) for power in range(_MOST_SKIPPED)]
        slowed = min(_SLOWED * probe["tokens"], (probe["tokens"] + self.limit) / 2)
        first = next((c_g for c_g in values if self._outcome(c_g)["tokens"] > slowed), values[-1])
        tried: list[Trial] = []
        while c_g := next_c_g(tried, first, count, self.limit):
            tried.append(self.to(self.job.settings.sparsity, c_g))
        return sorted((trial.c_g for trial in tried), reverse=True)

    def by_sparsity(self, values: Sequence[float], milestones: Sequence[float]) -> dict[float | None, list[Trial]]:
        return {
            each: [self.to(each, c_g) for c_g in values] for each in sorted({*milestones, self.job.settings.sparsity})
        }

    def to(self, sparsity: float, c_g: float) -> Trial:
        outcome = self._outcome(c_g)
        if sparsity == self.job.settings.sparsity:
            return Trial(c_g, outcome["tokens"], outcome["reached"])
        passed = [tokens for reached, tokens in outcome["records"] if reached >= sparsity]
        return Trial(c_g, min(passed, default=outcome["tokens"]), bool(passed) or outcome["reached"])

    def _outcome(self, c_g: float) -> dict[str, Any]:
        folder = self.run.inner(f"{c_g:g}")
        if not self.world.on_main(partial(_has_ended, folder, self.limit)):
            self._prune(c_g, folder)
        return self.world.on_main(partial(_read, folder))

    def _prune(self, c_g: float, folder: RunFolder) -> None:
        job, world, settings = self.job, self.world, self.job.settings
        say("A trial at top speed, for the scale of c_g" if c_g == UNBOUNDED else f"A trial with c_g = {c_g:g}")
        training = Training(replace(job, settings=parse_settings(settings.given() | {"digs.c_g": c_g})), folder, world)
        with world.agreeing():
            held_out = job.text.held_out(settings.train.validation_tokens)
        ending = training.trial(partial(first_student, job, self.run, world), held_out, self.limit)
        world.on_main(partial(_finish, folder, *ending))


def _has_ended(folder: RunFolder, limit: int) -> bool:
    """One that was stopped at a lower limit has not."""
    return folder.summary.exists() and ((outcome := _read(folder))["reached"] or outcome["tokens"] >= limit)


def _finish(folder: RunFolder, total: int, reached: bool) -> None:
    curves = read_curves(folder.tensorboard)
    sparsity, spent = curves["gates/sparsity"], curves["train/tokens"]
    is_record = np.diff(np.maximum.accumulate(sparsity.values), prepend=-1) > 0
    tokens = np.interp(sparsity.steps[is_record], *spent)
    outcome = {
        "format_version": FORMAT_VERSION,
        "tokens": total,
        "reached": reached,
        "noise": np.median(curves["gates/distill_grad_noise"].values),
        "records": list(zip(sparsity.values[is_record], map(round, tokens), strict=True)),
    }
    files.write_json(folder.summary, outcome)
    files.remove(folder.checkpoints)


def _read(folder: RunFolder) -> dict[str, Any]:
    return files.read_json(folder.summary, FORMAT_VERSION, "Remove its folder, and the trial is run again")
