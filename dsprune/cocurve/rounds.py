"""The rounds of a CoCurve run: measure, cut a part, refit. Each leaves a model, so a stopped run loses one at most."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from dsprune import files
from dsprune.cocurve.calibration import Calibration
from dsprune.cocurve.curvature import measure
from dsprune.cocurve.refit import refit
from dsprune.cocurve.streaming import StreamedModel
from dsprune.config import Settings
from dsprune.data import Batch, Stream
from dsprune.distill.checkpoint import StudentState
from dsprune.distill.loss import compare
from dsprune.distill.pair import Quality
from dsprune.export.hf import export_hf, write_model
from dsprune.models.folder import open_model
from dsprune.models.source import ModelSource
from dsprune.models.weights import StoredTensors, write_tensors
from dsprune.parallel.world import World
from dsprune.units.layout import Units
from dsprune.units.selector import select
from dsprune.units.slicing import slice_model


@dataclass(frozen=True)
class Round:
    sparsity: float
    measured_rows: range
    refitted_rows: range


def plan_rounds(settings: Settings, stream: Stream) -> list[Round]:
    """Even steps to the target, and a stop at each milestone. Models that are kept get the full refit."""
    cocurve, kept = settings.cocurve, {*settings.milestones, settings.sparsity}
    even = (settings.sparsity * step / cocurve.rounds for step in range(1, cocurve.rounds))
    tokens_per_row = stream.tokens_in(1)
    rounds, row = [], stream.rows_per_epoch  # the second epoch, whose order is not that of any training after it
    for sparsity in sorted(kept.union(step for step in even if min(abs(step - stop) for stop in kept) > 0.01)):
        refit_tokens = cocurve.refit_tokens if sparsity in kept else cocurve.curvature_tokens
        measured = range(row, row + max(1, round(cocurve.curvature_tokens / tokens_per_row)))
        refitted = range(measured.stop, measured.stop + max(1, round(refit_tokens / tokens_per_row)))
        rounds.append(Round(sparsity, measured, refitted))
        row = refitted.stop
    return rounds


def calibration_tokens(settings: Settings, stream: Stream) -> int:
    rows = sum(len(plan.measured_rows) + len(plan.refitted_rows) for plan in plan_rounds(settings, stream))
    return round(stream.tokens_in(rows))


@dataclass(frozen=True)
class CoCurve:
    world: World
    settings: Settings
    dense: ModelSource
    stream: Stream

    def run(self, folder: Path, milestones: dict[float, Path]) -> StudentState:
        world, rounds = self.world, plan_rounds(self.settings, self.stream)
        paths = [folder / f"round-{number}" for number in range(1, len(rounds) + 1)]
        done = world.on_main(lambda: max((index + 1 for index, path in enumerate(paths) if path.exists()), default=0))
        state = _open_round(paths[done - 1]) if done else StudentState.fresh(self.dense)
        for index in tqdm(range(len(rounds)), desc="measure, cut, refit", unit="round", disable=not world.is_main):
            if index >= done:
                self._round(state, rounds[index], paths[index])
                state = _open_round(paths[index])
            with world.agreeing():
                if world.is_main and index >= done - 1:
                    if (milestone := milestones.get(rounds[index].sparsity)) and not milestone.exists():
                        export_hf(state.model, milestone)
                    for earlier in paths[:index]:
                        files.remove(earlier)
        return state

    def validate(self, model: ModelSource, teacher: ModelSource, rows: Batch) -> Quality:
        parts = Calibration.share(rows, self.world).parts
        heads = (self._streamed(source).heads(parts) for source in (model, teacher))
        sums = torch.stack(list(map(compare, *heads, (part.labels for part in parts)))).sum(0)
        return Quality.of(self.world.total(*sums.tolist()))

    def _round(self, state: StudentState, plan: Round, path: Path) -> None:
        world, units = self.world, Units(state.model.architecture)
        alone, refitted = measure(self._streamed(state.model), self._calibration(plan.measured_rows), world)
        share_kept = (1 - plan.sparsity) * Units(self.dense.architecture).total_cost / units.total_cost
        # The second figure is the right one but the noisier, and their geometric mean chooses better than either.
        values = (alone.double() * refitted).sqrt()
        mask = world.on_main(lambda: select(units, values, 1 - share_kept, self.settings.align))
        sliced = slice_model(state.model, mask)
        blocks = refit(self._streamed(sliced), self._streamed(self.dense), self._calibration(plan.refitted_rows))
        with world.agreeing():
            try:
                if world.is_main:
                    with files.atomic(path) as partial:
                        write_model(sliced, partial, itertools.chain(blocks, _outside_blocks(sliced)))
                        write_tensors(partial, "units", [("ids", state.unit_ids[mask])])
            finally:
                for _ in blocks:  # every rank takes part in the whole refit, even after a failed write
                    pass

    def _calibration(self, rows: range) -> Calibration:
        with self.world.agreeing():
            batch = self.stream.read(rows)
        return Calibration.share(batch, self.world, seed=self.settings.seed + rows.start)

    def _streamed(self, source: ModelSource) -> StreamedModel:
        return StreamedModel(source, getattr(torch, self.settings.dtype), self.world.device, self.settings.seq_len)


def _outside_blocks(model: ModelSource) -> Iterator[tuple[str, Tensor]]:
    architecture = model.architecture
    return (
        (name, model.weights[name]) for name in architecture.shapes if not name.startswith(architecture.family.layers)
    )


def _open_round(path: Path) -> StudentState:
    return StudentState(open_model(str(path)), StoredTensors(path.glob("units-*"))["ids"].clone())
