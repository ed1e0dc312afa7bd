"""The default protocol: measure, cut a part, refit, and again. Each round leaves a model."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tqdm import tqdm

from dsprune.cocurve.curvature import measure
from dsprune.cocurve.depth import TOKEN_SHARE, removal_kl
from dsprune.cocurve.refit import Refit
from dsprune.cocurve.stage import Stage
from dsprune.cocurve.trials import with_heads_chosen
from dsprune.cocurve.vision import ready_to_thin
from dsprune.cocurve.width import ready_to_narrow
from dsprune.config import Settings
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
    shown = stage.world.is_main and done < len(rounds)
    for number in tqdm(range(done + 1, len(rounds) + 1), desc="measure, cut, refit", unit="round", disable=not shown):
        _cut_and_refit(stage, student, rounds[:number])
        student = stage.adopt_round(number, rounds[number - 1].sparsity)
    return student


def _cut_and_refit(stage: Stage, student: StudentState, rounds: list[Round]) -> None:
    model, plan, units = student.model, rounds[-1], stage.goal.units(student.model.architecture)
    values = _values(stage, model, rounds)
    goal = with_heads_chosen(stage, student, values, plan.measured_rows)
    mask = stage.world.on_main(lambda: select(units, values, goal, plan.sparsity))
    narrows, thins = not units.width(mask).all(), not all(map(torch.all, units.vision(mask)))
    if narrows or thins:
        streamed, measured = stage.streamed(model), stage.calibration(plan.measured_rows)
        if narrows:
            model = ready_to_narrow(model, streamed, units.width(mask), measured)
        if thins and streamed.tower:
            model = ready_to_thin(model, streamed.tower, units.vision(mask), measured)
        del streamed, measured
    sliced, ids = slice_model(model, mask), student.unit_ids[mask]
    dense, fitted = (stage.streamed(each, stage.world.tensor) for each in (stage.dense, sliced))
    calibration = stage.calibration(plan.refitted_rows, stage.refit_batch_rows, stage.world.data)
    blocks = iter(Refit(fitted, dense, ids, calibration, stage.settings.cocurve.refit_lr))
    stage.write_round(len(rounds), sliced, blocks, iter([("ids", ids), ("values", values[mask])]))


def _values(stage: Stage, model: ModelSource, rounds: list[Round]) -> Tensor:
    """Of the units of the model that all but the last of `rounds` have left."""
    goal, cocurve, architecture = stage.goal, stage.settings.cocurve, model.architecture
    depth, width = goal.layers < len(architecture.layers), goal.hidden_size < architecture.hidden_size
    refits = [goal.align, cocurve.refit_lr, cocurve.batch_tokens] + ["diagonal"] * (not cocurve.edges)
    # Any but the plain goal steers the earlier cuts too.
    shape = not goal.is_plain and repr(replace(goal, origin=None))  # type: ignore[arg-type]
    history = [(plan.sparsity, plan.refitted_rows.stop, refits, shape) for plan in rounds[:-1]]
    saved, rows = stage.curvature([history, depth, width, goal.vision]), rounds[-1].measured_rows
    if not (found := saved.read()):
        alone, refitted = measure(stage.streamed(model), stage.calibration(rows), stage.spill, width, goal.vision)
        if depth:
            units, few = Units(architecture), rows[: math.ceil(TOKEN_SHARE * len(rows))]
            units.layers(alone)[:] = removal_kl(stage.streamed(model), stage.calibration(few))
            units.layers(refitted)[:] = torch.stack(
                [each.heads.sum() + each.channels.sum() for each in units.split(refitted)]
            )
        saved.write(found := {"alone": alone, "refitted": refitted})
    if not cocurve.edges:
        return found["alone"].double()
    # The second figure is the right one but the noisier, and their geometric mean chooses better than either.
    return (found["alone"].double() * found["refitted"]).sqrt()
