"""Settling the settings that depend on the machine, for a run and for `plan` alike."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from dsprune import recipe
from dsprune.config import Settings
from dsprune.errors import DoesNotFit, UserError
from dsprune.manifest import Outset
from dsprune.models.architecture import Architecture
from dsprune.parallel.ds_config import adopt_ds_config
from dsprune.parallel.hardware import Machine
from dsprune.parallel.memory import Footprint

# Conversations side by side have a dense attention mask, of five bytes an entry. It may take a quarter of the memory
# in the final scoring, where sequences are four times as long.
_BYTES_PER_SQUARED_LENGTH = 4 * 5 * 4**2


@dataclass(frozen=True)
class Placement:
    student: Architecture
    teacher: Architecture
    machine: Machine
    outset: Outset | None

    def with_sizes(self, settings: Settings) -> Settings:
        """What is settled before the data is read."""
        half = self.machine.memory // 2 // getattr(torch, settings.dtype or self.machine.dtype).itemsize
        room = math.inf if self.outset else self.machine.ranks // settings.tp * half
        return recipe.with_sizes(settings, self.student, room, writes_quickly=self.student.block_parameters <= half)

    def with_layout(self, settings: Settings, conversations: Sequence[int] = ()) -> Settings:
        """`conversations` are the lengths of those in the data."""
        most = math.isqrt(self.machine.memory // _BYTES_PER_SQUARED_LENGTH)
        *longer, shortest = recipe.seq_len_choices(settings, self.student, conversations, most)
        for seq_len in longer:
            with suppress(DoesNotFit):
                return self._at_length(settings, seq_len)
        return self._at_length(settings, shortest)

    def _at_length(self, settings: Settings, seq_len: int) -> Settings:
        data_ranks = self.machine.ranks // settings.tp
        settings = adopt_ds_config(settings, seq_len, data_ranks)
        settings = settings.with_defaults({"seq_len": seq_len, "dtype": self.machine.dtype})
        if settings.uses_cocurve and not self.outset:
            settings = recipe.with_calibration_batch(settings, data_ranks)
            self.footprint(settings).check_calibration()
        if settings.tokens:
            if settings.runtime.sequence_parallel and seq_len % settings.tp:
                raise UserError(f"runtime.sequence_parallel needs --seq-len {seq_len} to be a multiple of --tp.")
            settings = recipe.with_batch(settings)
            settings = settings.with_defaults(self.footprint(settings).fitted())
        return settings

    def footprint(self, settings: Settings) -> Footprint:
        return Footprint(settings, self.student, self.teacher, self.machine, self.outset)
