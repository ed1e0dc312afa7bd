"""Choosing a uniform model's head count by trial.

Taking a head from every layer also takes some that their curvature badly underrates, so values alone choose poorly.
"""

from dataclasses import replace

import torch
from torch import Tensor

from dsprune.cocurve.refit import Refit
from dsprune.cocurve.scoring import Judge
from dsprune.cocurve.stage import Stage
from dsprune.console import UNWATCHED, Task
from dsprune.distill.checkpoint import StudentState
from dsprune.units.goal import Goal
from dsprune.units.selector import TOLERANCE, select
from dsprune.units.slicing import slice_model

MOST_TRIALS = 4
TOKEN_SHARE = 1 / 4  # of the curvature's


def has_trials(goal: Goal) -> bool:
    return goal.uniform and not goal.exact


@torch.no_grad()
def with_heads_chosen(stage: Stage, student: StudentState, values: Tensor, rows: range, task: Task) -> Goal:
    """The goal, held to the head count that leaves the least KL after a quick refit. `task` is the most trials."""
    goal = stage.goal
    if not has_trials(goal):
        return goal
    masks = stage.world.on_main(lambda: _candidates(goal, student, values))
    if len(masks) < 2:
        task.skip()
        return goal
    task.part(1 - len(masks) / MOST_TRIALS).skip()
    calibration = stage.calibration(rows[: max(1, round(TOKEN_SHARE * len(rows)))])
    judge = Judge(stage.streamed(stage.dense), [calibration], UNWATCHED)

    def kl(heads: tuple[int, int]) -> float:
        sliced = stage.streamed(slice_model(student.model, masks[heads]))
        ids = student.unit_ids[masks[heads]]
        refit = Refit(sliced, stage.streamed(stage.dense), ids, calibration, lr=0, task=task.part(1 / MOST_TRIALS))
        for _ in refit:
            pass
        return judge.score(list(map(sliced.head, refit.hidden, calibration.parts)))[0].kl

    return replace(goal, heads=min(masks, key=kl))


def _candidates(goal: Goal, student: StudentState, values: Tensor) -> dict[tuple[int, int], Tensor]:
    """Of the head counts that meet the budget, the largest and those that keep the most value, with their masks."""
    units = goal.units(student.model.architecture)
    masks = {
        heads: select(units, values, replace(goal, heads=heads)) for heads in goal.attention_shapes(units.architecture)
    }
    fitting = [heads for heads in masks if abs(units.sparsity(masks[heads]) - goal.sparsity) <= TOLERANCE]
    ranked = sorted(fitting, key=lambda heads: (heads != max(fitting), -values[masks[heads]].sum().item()))
    return {heads: masks[heads] for heads in ranked[:MOST_TRIALS]}
