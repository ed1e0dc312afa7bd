"""Telling whether a checkpoint's files were saved at one step. An interrupted save or copy leaves a mixture."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dsprune.errors import UserError
from dsprune.export.pickles import StoredTensor

# In a model's state or an optimizer's, these are equal on all ranks and move on with the training.
_COUNTERS = "global_steps", "global_samples", "step", "lr"
# Where the states keep them. The rest may hold anything, such as a trainer's own state for each rank.
_HOLDERS = "base_optimizer_state", "optimizer_state_dict", "state", "param_groups"


def check_one_step(states: Mapping[Path, Mapping[str, Any]]) -> None:
    """`states` are the ranks' files of one kind."""
    first: dict[str, tuple[Path, float]] = {}
    for path, state in states.items():
        found = list(_counters(state))
        for name in _COUNTERS:
            if values := [value for key, value in found if key == name]:
                other, expected = first.setdefault(name, (path, max(values)))
                if max(values) != expected:
                    raise mixed_steps(path, other, f"its {name} is {max(values):.10g}, and not {expected:.10g}")


def mixed_steps(path: Path, other: Path, evidence: str) -> UserError:
    return UserError(
        f"{path} and {other.name} are from different steps or different runs: {evidence}. Copy all of one step's "
        "files again, or name another step's folder."
    )


def _counters(state: Any, depth: int = 5) -> Iterator[tuple[str, float]]:
    """No deeper than `depth`, since a pickle can contain itself."""
    items = state.items() if isinstance(state, dict) else enumerate(state) if isinstance(state, list) else ()
    for key, value in items if depth else ():
        if key in _COUNTERS and isinstance(value, int | float):
            yield key, value
        elif key in _COUNTERS and isinstance(value, StoredTensor) and value.numel == 1:
            yield key, value.read().item()
        elif key in _HOLDERS or isinstance(key, int):
            yield from _counters(value, depth - 1)
