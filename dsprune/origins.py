"""Whatever `export` is given, as a model: a run, a checkpoint, a model, or another trainer's checkpoint."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dsprune.config import parse_settings
from dsprune.data import Imaging
from dsprune.digs.cutting import cut
from dsprune.distill.checkpoint import Checkpoint, first_fault
from dsprune.errors import UserError
from dsprune.export import megatron, zero
from dsprune.goals import settle_goal
from dsprune.manifest import MANIFEST, SLICED_STAGES, read_manifest
from dsprune.models.architecture import Architecture
from dsprune.models.folder import open_model
from dsprune.models.source import ModelSource
from dsprune.models.weights import MOMENTS
from dsprune.report.history import History
from dsprune.report.outcome import sizes
from dsprune.run_folder import RunFolder
from dsprune.units.selector import TOLERANCE
from dsprune.units.slicing import slice_model


class Origin(NamedTuple):
    model: ModelSource
    history: History | None
    notes: list[str]
    imaging: Imaging | None = None  # how a checkpoint's run showed it images

    @contextmanager
    def as_scored(self) -> Iterator[ModelSource]:
        """The model, with a processor that keeps to its run's cap on pixels."""
        if not self.imaging:
            yield self.model
            return
        with tempfile.TemporaryDirectory() as folder:
            self.model.write_description(Path(folder))
            self.imaging.limit_processor(Path(folder))
            yield replace(self.model, folder=Path(folder))


def open_origin(name: str, like: str | None, sparsity: float | None, verify: bool) -> Origin:
    """With `verify`, the weights of a checkpoint are compared with their checksums."""
    path, run = Path(name), RunFolder(Path(name))
    if path.is_file():
        raise UserError(f"{name} is a file. Name the folder of a run, a model or a checkpoint.")
    foreign = next((kind for kind in (megatron, zero) if path.is_dir() and kind.holds(path)), None)
    if like and not foreign:
        raise UserError(f"--like is for Megatron and DeepSpeed checkpoints, and {name} is neither.")
    if run.record() and not run.model.is_dir():
        return _from_newest(run, sparsity, verify)
    if (path / MANIFEST).exists() or (path / "units.safetensors").exists():
        if damage := _damage(path, verify):
            raise UserError(f"{path} is damaged ({damage}).")
        return _from_checkpoint(path, sparsity)
    if sparsity:
        raise UserError(f"--sparsity is for a checkpoint that has gates, and {name} is not one. Use `dsprune prune`.")
    if run.record():
        name, path = str(run.model), run.model
    model = foreign.read(path, like) if foreign else open_model(name)
    return Origin(model, History.read(path if foreign else model.folder, model), [])


def _from_newest(run: RunFolder, sparsity: float | None, verify: bool) -> Origin:
    notes: list[str] = []
    for folder in sorted(run.checkpoints.glob("step-*"), reverse=True):
        if not (damage := _damage(folder, verify)):
            origin = _from_checkpoint(folder, sparsity)
            return origin._replace(
                notes=[*notes, f"The run has not finished, so this is {folder.name}.", *origin.notes]
            )
        notes.append(f"{folder.name} is damaged ({damage}).")
    raise UserError(f"The run in {run.path} has no model and no intact checkpoint yet. {' '.join(notes)}".strip())


def _from_checkpoint(folder: Path, sparsity: float | None) -> Origin:
    record, checkpoint = read_manifest(folder)["run"], Checkpoint.open(folder)
    dense = Architecture.from_fields(record["dense_config"])
    settings, goal = settle_goal(parse_settings(record["settings"] | {"out": folder}), dense)
    model, progress = checkpoint.student.model, checkpoint.state["progress"]
    notes: list[str] = []
    if checkpoint.state["method"] and progress["stage"] not in SLICED_STAGES:
        least = goal.sparsity_of(model.architecture)
        if sparsity and not least < sparsity <= goal.sparsity:
            raise UserError(f"--sparsity must be above {least:.4g} and at most the run's own, {goal.sparsity:g}.")
        present = goal.sparsity if progress["stage"] == "cut" else checkpoint.state["method"]["sparsity"]
        model = slice_model(model, *cut(checkpoint, goal, sparsity or max(present, least + TOLERANCE / 100)))
        notes.append(
            f"It was cut by its gates to {goal.sparsity_of(model.architecture):.1%} of the run's {goal.sparsity:.1%}, "
            "and has had no recovery since."
        )
    elif sparsity:
        raise UserError(f"--sparsity is for a checkpoint that has gates, and {folder} has none.")
    figures = sizes(dense, model.architecture, goal.vision) | {"tokens": progress["tokens"]}
    images = settings.images
    imaging = None if images.text_only else Imaging.of(folder, images.max_pixels, images.most_bad)
    return Origin(model, History.of(settings.model, settings.method, figures), notes, imaging)


def _damage(folder: Path, verify: bool) -> str | None:
    def needed(names: list[str]) -> Iterable[str]:
        return (name for name in names if not name.startswith(MOMENTS) and (verify or not name.startswith("weights")))

    return first_fault(folder, needed)
