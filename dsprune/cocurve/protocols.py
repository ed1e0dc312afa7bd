"""CoCurve as the rest of a run sees it, whichever protocol is set."""

from dsprune.cocurve.published.protocol import check_guards, planned_rows, prune_as_published
from dsprune.cocurve.rounds import plan_rounds, prune_in_rounds
from dsprune.cocurve.stage import Stage
from dsprune.config import Settings
from dsprune.distill.checkpoint import StudentState
from dsprune.errors import UserError
from dsprune.units.goal import Goal


def check(settings: Settings, goal: Goal) -> None:
    if settings.cocurve.protocol == "published":
        if not goal.is_plain:
            raise UserError(
                "The published protocol has its own units, and takes only --sparsity or --params with a per-layer "
                "shape and no --for. For this goal use cocurve.protocol=rounds."
            )
        check_guards(settings, goal.origin)


def rows_used(settings: Settings, tokens_per_row: float) -> int:
    if settings.cocurve.protocol == "published":
        return planned_rows(settings, tokens_per_row)[-1].stop
    return plan_rounds(settings, tokens_per_row)[-1].refitted_rows.stop


def prune(stage: Stage) -> StudentState:
    return prune_as_published(stage) if stage.settings.cocurve.protocol == "published" else prune_in_rounds(stage)
