"""What both protocols work with: streamed models, calibration rows, and a folder for the models on the way."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from dsprune import files, tensor_files
from dsprune.cocurve.calibration import Calibration
from dsprune.cocurve.saved import SavedCurvature
from dsprune.cocurve.streaming import StreamedModel
from dsprune.config import Settings
from dsprune.data import Mixture
from dsprune.distill.checkpoint import StudentState
from dsprune.export.hf import export_hf, write_model
from dsprune.models.folder import open_own_model
from dsprune.models.source import ModelSource
from dsprune.parallel.team import ALONE, Team
from dsprune.parallel.world import World
from dsprune.units.goal import Goal

FORMAT_VERSION = 2
_UNITS = "units.safetensors"


@dataclass(frozen=True)
class Stage:
    world: World
    settings: Settings
    goal: Goal
    dense: ModelSource
    text: Mixture
    folder: Path
    curvature_folder: Path
    milestones: Mapping[float, Path]

    @property
    def spill(self) -> Path:
        return self.folder / f".activations-{self.world.rank}"

    @property
    def refit_batch_rows(self) -> int:
        return max(1, self.settings.cocurve.batch_tokens // self.settings.seq_len)

    def streamed(self, source: ModelSource, team: Team = ALONE) -> StreamedModel:
        settings = self.settings
        return StreamedModel(source, getattr(torch, settings.dtype), self.world.device, settings.seq_len, team)

    def calibration(self, rows: range, batch_rows: int | None = None, team: Team | None = None) -> Calibration:
        """By default every rank gets parts of the size that it has in the refit."""
        with self.world.agreeing():
            batch = self.text.read(rows)
        batch_rows = batch_rows or -(-self.refit_batch_rows // self.world.data.size) * self.world.size
        return Calibration.share(batch, self.world, batch_rows, [self.settings.seed << 32 | row for row in rows], team)

    def curvature(self, history: object) -> SavedCurvature:
        return SavedCurvature(self.curvature_folder, self.world, history)

    def finished_rounds(self) -> int:
        numbers = (int(path.name.partition("-")[2]) for path in self.folder.glob("round-*"))
        return self.world.on_main(lambda: max(numbers, default=0))

    def write_round(
        self, number: int, model: ModelSource, blocks: Iterator[tuple[str, Tensor]], units: Iterator[tuple[str, Tensor]]
    ) -> None:
        """The first rank writes `model` with `blocks`, in the making of which all take part, and then `units`."""
        architecture = model.architecture
        rest = (name for name in architecture.shapes if not name.startswith(architecture.family.layers))
        with self.world.finishing(blocks):
            if self.world.is_main:
                with files.atomic(self._path(number)) as partial:
                    write_model(
                        model, partial, architecture.shapes, itertools.chain(blocks, model.weights.in_runs(rest))
                    )
                    tensor_files.write(partial / _UNITS, dict(units), FORMAT_VERSION)

    def adopt_round(self, number: int, sparsity: float) -> StudentState:
        """Open a finished round, export it if it is a milestone, and remove those before it."""
        with self.world.agreeing(slow=True):
            model = open_own_model(self._path(number))
            if self.world.is_main:
                if (milestone := self.milestones.get(sparsity)) and not milestone.exists():
                    export_hf(model, milestone)
                for earlier in range(1, number):
                    files.remove(self._path(earlier))
            stored = tensor_files.read(self._path(number) / _UNITS, FORMAT_VERSION)
            return StudentState(model, stored["ids"], values=stored.get("values"))

    def _path(self, number: int) -> Path:
        return self.folder / f"round-{number}"
