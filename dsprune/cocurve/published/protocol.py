"""The published protocol from end to end: one Fisher matrix, then a mask for each sparsity that is kept."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from dsprune.cocurve.costs import Costs, Pass
from dsprune.cocurve.published.features import TOP_TOKENS, by_ablation, by_backward
from dsprune.cocurve.published.groups import Groups
from dsprune.cocurve.published.repair import repair
from dsprune.cocurve.published.solver import solve
from dsprune.cocurve.scoring import Judge
from dsprune.cocurve.stage import Stage
from dsprune.config import Settings
from dsprune.console import UNWATCHED, Meter, Task, say
from dsprune.distill.checkpoint import StudentState
from dsprune.errors import UserError
from dsprune.models.architecture import Architecture
from dsprune.units.layout import Units
from dsprune.units.slicing import slice_model

INTERACTIONS = (0.0, 0.1, 0.25, 0.5, 0.75, 1.0)
# A rank works on this many tokens between saves. Ablation keeps a copy of their hidden states for every group.
_WAVE_TOKENS = {"ablation": 1024, "backward": 8192}


def planned_rows(settings: Settings, tokens_per_row: float) -> tuple[range, range, range]:
    """For the Fisher matrix, for choosing the interaction strength, and for the repair."""
    cocurve, published = settings.cocurve, settings.published
    ranges = [range(0)]
    for tokens in (
        cocurve.curvature_tokens,
        published.selection_tokens * (published.interaction is None),
        cocurve.refit_tokens * (published.repair != "none"),
    ):
        ranges.append(range(ranges[-1].stop, ranges[-1].stop + (tokens and max(1, round(tokens / tokens_per_row)))))
    return ranges[1], ranges[2], ranges[3]


def check_guards(settings: Settings, architecture: Architecture) -> None:
    groups = _groups(settings, architecture)
    for sparsity in settings.cocurve_stops:
        _remove(settings, groups, torch.eye(len(groups.all)), 0, sparsity)


def prune_as_published(stage: Stage) -> StudentState:
    settings, stops = stage.settings, stage.settings.cocurve_stops
    groups = _groups(settings, stage.dense.architecture)
    measured, chosen_on, repaired_on = planned_rows(settings, stage.text.tokens_in(1))
    done = stage.finished_rounds()
    student = stage.adopt_round(done, stops[done - 1]) if done else StudentState.fresh(stage.dense)
    if not (left := dict(list(enumerate(stops, 1))[done:])):
        return student
    with Meter("CoCurve") as meter:
        costs = Costs(meter, stage.dense.architecture)
        choosing, repairing = (len(rows) * settings.seq_len * len(left) for rows in (chosen_on, repaired_on))
        choices = costs.scoring(choosing * (1 + len(INTERACTIONS)), "choosing").part(1 / len(left))
        repairs = costs.refit(repairing, descending=False, label="repair") if repairing else UNWATCHED
        fisher = fisher_matrix(stage, groups, measured, costs)
        for number, sparsity in left.items():
            mask = _choose(stage, groups, fisher, sparsity, chosen_on, choices)
            _write(stage, number, mask, repaired_on, repairs.part(1 / len(left)))
            student = stage.adopt_round(number, sparsity)
    return student


def fisher_matrix(stage: Stage, groups: Groups, rows: range, costs: Costs) -> Tensor:
    """Summed a wave of rows at a time, and saved after each. No features outlast their wave."""
    world, route, saved = stage.world, stage.settings.published.route, stage.curvature("published")
    empty = {"sum": torch.zeros(len(groups.all), len(groups.all), dtype=torch.float64), "counts": torch.tensor([0, 0])}
    state, model = saved.read() or empty, stage.streamed(stage.dense)
    size = world.size * max(1, _WAVE_TOKENS[route] // stage.settings.seq_len)
    waves = [rows[first : first + size] for first in range(int(state["counts"][0]), len(rows), size)]
    planned = [
        _plan_wave(replace(costs, title=f"wave {number}/{len(waves)}, "), stage.settings, groups, len(wave))
        for number, wave in enumerate(waves, 1)
    ]
    for wave, tasks in zip(waves, planned, strict=True):
        if route == "ablation":
            calibration = stage.calibration(wave, batch_rows=size)
            features = by_ablation(model, groups, calibration, tasks)
        else:
            calibration = stage.calibration(wave)
            features = by_backward(model, groups, calibration, stage.spill, tasks)
        total = torch.zeros_like(state["sum"], device=world.device)
        for columns in features:
            total += columns @ columns.T
        world.everyone.add_up(total)
        if not total.isfinite().all():
            raise model.not_finite()
        state["sum"] += total.cpu()
        state["counts"] += torch.tensor([len(wave), calibration.scored_tokens])
        saved.write(state)
    return state["sum"] / state["counts"][1]


def _plan_wave(costs: Costs, settings: Settings, groups: Groups, rows: int) -> Pass:
    tokens = rows * settings.seq_len
    if settings.published.route == "ablation":
        return costs.replays(tokens, len(groups.all), "ablation", logits=min(TOP_TOKENS / costs.dense.vocabulary, 1))
    return costs.walk(tokens, eliminating=False)


def _groups(settings: Settings, architecture: Architecture) -> Groups:
    return Groups(Units(architecture), settings.published.ffn_groups, settings.published.protected_layers)


def _remove(settings: Settings, groups: Groups, fisher: Tensor, interaction: float, sparsity: float) -> Tensor:
    published, total = settings.published, groups.units.total_cost
    caps = published.layer_cap * sparsity * groups.layer_costs
    removed = solve(fisher, interaction, groups.costs, sparsity * total, groups.layers, caps)
    if (reached := groups.costs[removed].sum().item() / total) < sparsity:
        raise UserError(
            f"The published protocol's guards stop at a sparsity of {reached:.3g}, short of {sparsity:g}. Lower "
            f"published.protected_layers ({published.protected_layers}) or raise published.layer_cap "
            f"({published.layer_cap:g})."
        )
    return groups.mask(removed)


def _choose(stage: Stage, groups: Groups, fisher: Tensor, sparsity: float, rows: range, tasks: Pass) -> Tensor:
    """The mask whose interaction strength gives the least KL on calibration rows that the matrix has not seen."""
    settings = stage.settings
    if settings.published.interaction is not None:
        return _remove(settings, groups, fisher, settings.published.interaction, sparsity)
    masks = {strength: _remove(settings, groups, fisher, strength, sparsity) for strength in INTERACTIONS}
    one = tasks.part(1 / (1 + len(masks)))
    one.head.skip()  # the teacher is compared with nothing
    judge = Judge(stage.streamed(stage.dense), [stage.calibration(rows)], one.forward)
    kl = {
        strength: judge(stage.streamed(slice_model(stage.dense, mask)), one)[0].kl for strength, mask in masks.items()
    }
    best = min(kl, key=kl.__getitem__)
    say(f"KL by interaction strength: {', '.join(f'{each:g}: {kl[each]:.3f}' for each in kl)}. Taking {best:g}.")
    return masks[best]


def _write(stage: Stage, number: int, mask: Tensor, rows: range, task: Task) -> None:
    sliced, how = slice_model(stage.dense, mask), stage.settings.published.repair
    blocks = (
        (name, sliced.weights[name]) for name in sliced.weights if name.startswith(sliced.architecture.family.layers)
    )

    def ids() -> Iterator[tuple[str, Tensor]]:  # read after the repair, which may change the mask
        yield "ids", mask.nonzero().flatten()

    repaired = how != "none" and repair(
        stage.streamed(stage.dense), mask, stage.calibration(rows), how == "refine", task
    )
    stage.write_round(number, sliced, repaired or blocks, ids())
