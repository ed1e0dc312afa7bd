"""What a checkpoint holds. It is read the same way whatever the layout that wrote it."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsprune import files, tensor_files
from dsprune.distill.pieces import Pieces
from dsprune.manifest import FORMAT_VERSION, MANIFEST, read_manifest
from dsprune.models.folder import read_architecture
from dsprune.models.source import ModelSource
from dsprune.models.stored_types import StoredTypes
from dsprune.models.weights import MOMENTS, Tensors
from dsprune.parallel.world import World
from dsprune.units.layout import Units
from dsprune.units.slicing import slice_model, slice_tensors

UNITS = "units.safetensors"


@dataclass(frozen=True)
class StudentState:
    """All that an engine starts from."""

    model: ModelSource
    unit_ids: Tensor  # each unit's number in the model that the run began with
    moments: Mapping[str, Tensors] = field(default_factory=dict)
    optimizer_steps: int = 0
    values: Tensor | None = None  # what CoCurve found each unit to be worth

    @classmethod
    def fresh(cls, model: ModelSource) -> "StudentState":
        return cls(model, torch.arange(Units(model.architecture).count))

    def sliced(self, mask: Tensor, gates: Tensor | None = None) -> "StudentState":
        units = Units(self.model.architecture)
        moments = {moment: slice_tensors(tensors, units, mask) for moment, tensors in self.moments.items()}
        return StudentState(slice_model(self.model, mask, gates), self.unit_ids[mask], moments, self.optimizer_steps)


@dataclass(frozen=True)
class Checkpoint:
    student: StudentState
    state: dict[str, Any]  # the loop's and the method's plain values
    unit_tensors: Mapping[str, Tensor]  # the method's vectors over units

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        manifest = read_manifest(folder)
        architecture = read_architecture(folder, str(folder)).with_types(StoredTypes.read(folder))
        pieces, trained = Pieces.from_json(manifest["pieces"]), manifest["trained"]
        model = ModelSource(architecture, pieces.read(folder / "weights", architecture.shapes), folder)
        shapes = {name: architecture.shapes[name] for name in trained}
        moments = {moment: pieces.read(folder / moment, shapes) for moment in MOMENTS}
        unit_tensors = tensor_files.read(folder / UNITS, FORMAT_VERSION)
        ids, values = unit_tensors.pop("ids"), unit_tensors.pop("values", None)
        student = StudentState(model, ids, moments, manifest["optimizer_steps"], values)
        return cls(student, manifest["state"], unit_tensors)


def find_damage(folder: Path, world: World) -> str | None:
    """The ranks share the reading."""
    with world.agreeing(slow=True):
        found = first_fault(folder, lambda names: names[world.rank :: world.size])
    return next(filter(None, world.gather(found)), None)


def link_checkpoint(source: Path, target: Path, world: World) -> None:
    """Its files never change, so two runs on one file system can share them. Elsewhere the ranks copy them."""
    found = world.on_main(lambda: sorted(filter(Path.is_file, source.rglob("*"))))
    with world.agreeing(slow=True):
        for file in found[world.rank :: world.size]:
            (copy := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            try:
                copy.hardlink_to(file)
            except OSError:
                files.sync(shutil.copyfile(file, copy))


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def first_fault(folder: Path, among: Callable[[list[str]], Iterable[str]]) -> str | None:
    """`among` chooses the files to read."""
    try:
        expected = read_manifest(folder)["sha256"]
        for name in among(list(expected)):
            if checksum(folder / name) != expected[name]:
                return f"{name} does not match its checksum"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, KeyError, TypeError):
        return f"{MANIFEST} cannot be read, or does not match its checksum"
    return None
