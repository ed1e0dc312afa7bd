"""Settling the settings that depend on the machine, for a run and for `plan` alike."""

from dsprune import recipe
from dsprune.config import Settings
from dsprune.errors import UserError
from dsprune.models.architecture import Architecture
from dsprune.parallel.ds_config import adopt_ds_config
from dsprune.parallel.hardware import Machine
from dsprune.parallel.memory import Footprint


def with_layout(
    settings: Settings, student: Architecture, teacher: Architecture, machine: Machine, conversations: bool
) -> Settings:
    seq_len, data_ranks = recipe.default_seq_len(settings, student, conversations), machine.ranks // settings.tp
    settings = adopt_ds_config(settings, seq_len, data_ranks)
    settings = settings.with_defaults({"seq_len": seq_len, "dtype": machine.dtype})
    if settings.uses_cocurve:
        settings = recipe.with_calibration_batch(settings, data_ranks)
        Footprint(settings, student, teacher, machine).check_calibration()
    if settings.tokens:
        if settings.runtime.sequence_parallel and seq_len % settings.tp:
            raise UserError(f"runtime.sequence_parallel needs --seq-len {seq_len} to be a multiple of --tp.")
        settings = recipe.with_batch(settings)
        settings = settings.with_defaults(Footprint(settings, student, teacher, machine).fitted())
    return settings
