"""Structured pruning of language models. Names are imported on first use, so that the command line starts at once."""

import importlib
from typing import TYPE_CHECKING, Any

from dsprune.errors import UserError

if TYPE_CHECKING:
    from dsprune.budget.command import fit_budget
    from dsprune.digs.hook import GNCLOpt
    from dsprune.evaluation import evaluate
    from dsprune.exporting import export_model
    from dsprune.pipeline import prune
    from dsprune.planning import plan
    from dsprune.reporting import write_report

__version__ = "0.2.0"
__all__ = ["GNCLOpt", "UserError", "evaluate", "export_model", "fit_budget", "plan", "prune", "write_report"]
_HOMES = {
    "GNCLOpt": "dsprune.digs.hook",
    "evaluate": "dsprune.evaluation",
    "export_model": "dsprune.exporting",
    "fit_budget": "dsprune.budget.command",
    "plan": "dsprune.planning",
    "prune": "dsprune.pipeline",
    "write_report": "dsprune.reporting",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dsprune' has no attribute {name!r}")
    found = getattr(importlib.import_module(_HOMES[name]), name)
    if isinstance(found, type):
        return found
    from dsprune.isolation import process_left_as_found

    return process_left_as_found()(found)
