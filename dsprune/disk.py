"""How much a run writes."""

import shutil
from pathlib import Path

from dsprune.config import Settings
from dsprune.console import gibibytes
from dsprune.errors import UserError
from dsprune.models.architecture import Architecture


def checkpoint_bytes(settings: Settings, student: Architecture, sparsity: float | None = None) -> float:
    """By default of the largest, which are those before the cut."""
    if sparsity is None:
        sparsity = settings.sparsity_before_training
    frozen = student.frozen_parameters(settings.train.freeze_embeddings)
    return 12 * (student.parameters_at(sparsity) - frozen) + _width(student) * frozen


def run_bytes(settings: Settings, student: Architecture, periodic: bool) -> float:
    """At its fullest, without the data. A short run ends before its first `periodic` checkpoint."""
    stops = [*settings.milestones, settings.sparsity]
    if settings.uses_cocurve:
        stops += [settings.cocurve_stops[-1]] * 2  # a round's model, and the next one's
    total = _width(student) * sum(student.parameters_at(sparsity) for sparsity in stops)
    spilled = 0
    if settings.cocurve.protocol == "rounds":  # a measurement keeps every sublayer's input until it is over
        spilled = 2 * len(student.layers) * student.hidden_size * settings.cocurve.curvature_tokens
        spilled *= 4 if settings.dtype == "float32" else 2
    checkpoints = 0.0
    if settings.tokens:
        gated = [each for each in settings.milestones if each > settings.sparsity_before_training]
        large = settings.uses_gates * (1 + bool(settings.train.dense_steps) + len(gated))
        shrinks = settings.uses_gates and settings.digs.shrink is not False  # each time from such a checkpoint
        large += (periodic or shrinks) * (settings.runtime.keep_checkpoints + 1)
        checkpoints = large * checkpoint_bytes(settings, student)
        checkpoints += (1 + bool(settings.sft.tokens)) * checkpoint_bytes(settings, student, settings.sparsity)
    return total + max(spilled, checkpoints)


def check_disk(folder: Path, needed: float) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"This writes about {gibibytes(needed)}, and the disk of --out {folder} has {gibibytes(free)} free."
        )


def _width(student: Architecture) -> float:
    return student.stored_bytes / student.parameters
