"""The default protocol: measure, cut a part, refit, and again. Each round leaves a model."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dsprune.cocurve import depth, trials
from dsprune.cocurve.costs import Costs, Pass
from dsprune.cocurve.curvature import measure
from dsprune.cocurve.refit import Refit
from dsprune.cocurve.stage import Stage
from dsprune.cocurve.vision import ready_to_thin
from dsprune.cocurve.width import ready_to_narrow
from dsprune.config import Settings
from dsprune.console import UNWATCHED, Meter, Task
from dsprune.distill.checkpoint import StudentState
from dsprune.models.source import ModelSource
from dsprune.units.layout import Units
from dsprune.units.selector import select
from dsprune.units.slicing import slice_model


@dataclass(frozen=True)
class Round:
    sparsity: float
    measured_rows: range
    refitted_rows: range


@dataclass(frozen=True)
class _Tasks:
    """All that a round may have to do."""

    measuring: Pass
    layer_trials: Pass
    head_trials: Task
    narrowing: Task
    refit: Task


def plan_rounds(settings: Settings, tokens_per_row: float) -> list[Round]:
    """Fixed steps, so that runs to different sparsities begin alike. Models that are kept get the full refit."""
    cocurve, kept = settings.cocurve, settings.cocurve_stops
    steps = (round(cocurve.step * count, 9) for count in range(1, int(kept[-1] / cocurve.step) + 1))
    on_the_way = [step for step in steps if min(abs(step - stop) for stop in kept) > 0.3 * cocurve.step]
    rounds, row = [], 0
    for sparsity in sorted(kept + on_the_way):
        refit_tokens = cocurve.refit_tokens if sparsity in kept else cocurve.curvature_tokens
        measured = range(row, row + max(1, round(cocurve.curvature_tokens / tokens_per_row)))
        refitted = range(measured.stop, measured.stop + max(1, round(refit_tokens / tokens_per_row)))
        rounds.append(Round(sparsity, measured, refitted))
        row = refitted.stop
    return rounds


def prune_in_rounds(stage: Stage) -> StudentState:
    rounds, done = plan_rounds(stage.settings, stage.text.tokens_in(1)), stage.finished_rounds()
    student = stage.adopt_round(done, rounds[done - 1].sparsity) if done else StudentState.fresh(stage.dense)
    with Meter("CoCurve") as meter:
        planned = {number: _plan_tasks(stage, rounds, number, meter) for number in range(done + 1, len(rounds) + 1)}
        for number, tasks in planned.items():
            _cut_and_refit(stage, student, rounds[:number], tasks)
            student = stage.adopt_round(number, rounds[number - 1].sparsity)
    return student


def _plan_tasks(stage: Stage, rounds: list[Round], number: int, meter: Meter) -> _Tasks:
    plan, goal, dense = rounds[number - 1], stage.goal, stage.dense.architecture
    after = Costs(meter, dense, plan.sparsity, f"round {number}/{len(rounds)}, ")
    before = replace(after, sparsity=rounds[number - 2].sparsity if number > 1 else 0)
    measured, refitted = (len(rows) * stage.settings.seq_len for rows in (plan.measured_rows, plan.refitted_rows))
    layers, tried = len(dense.layers), trials.MOST_TRIALS * trials.TOKEN_SHARE * trials.has_trials(goal)
    return _Tasks(
        before.walk(measured, eliminating=True),
        before.replays(measured * depth.TOKEN_SHARE * (goal.layers < layers), layers, "trying layers"),
        after.refit(measured * tried, descending=False, label="trying heads") if tried else UNWATCHED,
        before.forward(measured * (goal.hidden_size < dense.hidden_size), "narrowing"),
        after.refit(refitted, descending=bool(stage.settings.cocurve.refit_lr)),
    )


def _cut_and_refit(stage: Stage, student: StudentState, rounds: list[Round], tasks: _Tasks) -> None:
    model, plan, units = student.model, rounds[-1], stage.goal.units(student.model.architecture)
    values = _values(stage, model, rounds, tasks)
    goal = trials.with_heads_chosen(stage, student, values, plan.measured_rows, tasks.head_trials)
    mask = stage.world.on_main(lambda: select(units, values, goal, plan.sparsity))
    narrows, thins = not units.width(mask).all(), not all(map(torch.all, units.vision(mask)))
    if not narrows:
        tasks.narrowing.skip()
    if narrows or thins:
        streamed, measured = stage.streamed(model), stage.calibration(plan.measured_rows)
        if narrows:
            model = ready_to_narrow(model, streamed, units.width(mask), measured, tasks.narrowing)
        if thins and streamed.tower:
            model = ready_to_thin(model, streamed.tower, units.vision(mask), measured)
        del streamed, measured
    sliced, ids = slice_model(model, mask), student.unit_ids[mask]
    dense, fitted = (stage.streamed(each, stage.world.tensor) for each in (stage.dense, sliced))
    calibration = stage.calibration(plan.refitted_rows, stage.refit_batch_rows, stage.world.data)
    blocks = iter(Refit(fitted, dense, ids, calibration, stage.settings.cocurve.refit_lr, tasks.refit))
    stage.write_round(len(rounds), sliced, blocks, iter([("ids", ids), ("values", values[mask])]))


def _values(stage: Stage, model: ModelSource, rounds: list[Round], tasks: _Tasks) -> Tensor:
    """Of the units of the model that all but the last of `rounds` have left."""
    goal, cocurve, architecture = stage.goal, stage.settings.cocurve, model.architecture
    shallower, narrower = goal.layers < len(architecture.layers), goal.hidden_size < architecture.hidden_size
    refits = [goal.align, cocurve.refit_lr, cocurve.batch_tokens] + ["diagonal"] * (not cocurve.edges)
    # Any but the plain goal steers the earlier cuts too.
    shape = not goal.is_plain and repr(replace(goal, origin=None))  # type: ignore[arg-type]
    history = [(plan.sparsity, plan.refitted_rows.stop, refits, shape) for plan in rounds[:-1]]
    saved, rows = stage.curvature([history, shallower, narrower, goal.vision]), rounds[-1].measured_rows
    found = saved.read()
    if found or not shallower:
        tasks.layer_trials.skip()
    if found:
        tasks.measuring.skip()
    else:
        alone, refitted = measure(
            stage.streamed(model), stage.calibration(rows), stage.spill, narrower, goal.vision, tasks.measuring
        )
        if shallower:
            units, few = Units(architecture), rows[: math.ceil(depth.TOKEN_SHARE * len(rows))]
            units.layers(alone)[:] = depth.removal_kl(stage.streamed(model), stage.calibration(few), tasks.layer_trials)
            units.layers(refitted)[:] = torch.stack(
                [each.heads.sum() + each.channels.sum() for each in units.split(refitted)]
            )
        saved.write(found := {"alone": alone, "refitted": refitted})
    if not cocurve.edges:
        return found["alone"].double()
    # The second figure is the right one but the noisier, and their geometric mean chooses better than either.
    return (found["alone"].double() * found["refitted"]).sqrt()
