"""Checkpoints: whole tensors in safetensors files, and JSON. Nothing in them depends on the number of ranks."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsprune import files
from dsprune.console import say
from dsprune.errors import UserError
from dsprune.models.folder import read_architecture
from dsprune.models.source import ModelSource
from dsprune.models.weights import MOMENTS, StoredTensors, write_tensors
from dsprune.parallel.world import World
from dsprune.units.layout import Units
from dsprune.units.slicing import slice_model, slice_tensors

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class StudentState:
    """All that an engine starts from."""

    model: ModelSource
    unit_ids: Tensor  # each unit's number in the model that the run began with
    moments: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict)
    optimizer_steps: int = 0
    values: Tensor | None = None  # what CoCurve found each unit to be worth

    @classmethod
    def fresh(cls, model: ModelSource) -> "StudentState":
        return cls(model, torch.arange(Units(model.architecture).count))

    def sliced(self, mask: Tensor, gates: Tensor) -> "StudentState":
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
        manifest = json.loads((folder / MANIFEST).read_bytes())

        def stored(kind: str) -> StoredTensors:
            return StoredTensors(folder / name for name in manifest["sha256"] if name.startswith(f"{kind}-"))

        model = ModelSource(read_architecture(folder, str(folder)), stored("weights"), folder)
        unit_tensors = {name: tensor.clone() for name, tensor in stored("units").items()}
        moments = {moment: stored(moment) for moment in MOMENTS}
        student = StudentState(model, unit_tensors.pop("ids"), moments, manifest["optimizer_steps"])
        return cls(student, manifest["state"], unit_tensors)


class CheckpointStore:
    """A run's checkpoints, on a file system that all ranks share. Every method is called by all of them."""

    def __init__(self, folder: Path, world: World, keep: int) -> None:
        self.folder, self.world, self.keep = folder, world, keep

    def save(
        self,
        name: str,
        like: StudentState,
        tensors: Callable[[str | None], Iterable[tuple[str, Tensor]]],
        state: dict[str, Any],
        unit_tensors: Mapping[str, Tensor],
    ) -> Checkpoint:
        """`tensors` yields this rank's share of the weights or of a moment. `like` supplies the rest of the student."""
        world, path = self.world, self.folder / name
        if world.on_main((path / MANIFEST).exists):
            return Checkpoint.open(path)
        partial = files.partial_path(path)

        def begin() -> None:
            for leftover in self.folder.glob(files.partial_path(self.folder / "*").name):
                files.remove(leftover)
            partial.mkdir(parents=True)
            like.model.write_description(partial)
            write_tensors(partial, "units", {"ids": like.unit_ids, **unit_tensors}.items())

        world.on_main(begin)
        written: set[str] = set()
        for moment in None, *MOMENTS:
            share = iter(tensors(moment))
            with world.finishing(share):
                written.update(write_tensors(partial, f"{moment or 'weights'}-{world.rank:05}", share).values())
        with world.agreeing():
            checksums = {name: _checksum(partial / name) for name in written}
            for name in written:
                files.sync(partial / name)
        checksums = {name: value for part in world.gather(checksums) for name, value in part.items()}

        def finish() -> None:
            rest = {path.name for path in partial.iterdir() if path.is_file()} - checksums.keys()
            every = dict(sorted((checksums | {name: _checksum(partial / name) for name in rest}).items()))
            manifest = {"format_version": FORMAT_VERSION, "optimizer_steps": like.optimizer_steps, "state": state}
            (partial / MANIFEST).write_text(json.dumps(manifest | {"sha256": every}, indent=1))
            files.publish(path)
            for old in sorted(self.folder.glob("step-" + "[0-9]" * 9))[: -self.keep]:
                files.remove(old.rename(files.partial_path(old)))

        world.on_main(finish)
        return Checkpoint.open(path)

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is intact. Damaged ones after it are set aside."""
        damaged: dict[Path, str] = {}
        for path in self.world.on_main(lambda: sorted(self.folder.glob("step-*"), reverse=True)):
            if damage := next(filter(None, self.world.gather(self._damage(path))), None):
                damaged[path] = damage
                continue
            for skipped, damage in damaged.items():
                say(f"{skipped} is damaged ({damage}). Going back to {path.name}.")
            self.world.on_main(lambda: _set_aside(damaged))
            return Checkpoint.open(path)
        for path, damage in damaged.items():
            raise UserError(f"{path} is damaged ({damage}), and no earlier one is intact. Remove it to start again.")
        return None

    def _damage(self, folder: Path) -> str | None:
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format_version"] > FORMAT_VERSION:
                raise UserError(f"{folder} was written by a newer dsprune. Upgrade to resume it.")
            for name, checksum in list(manifest["sha256"].items())[self.world.rank :: self.world.size]:
                if _checksum(folder / name) != checksum:
                    return f"{name} does not match its checksum"
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except (ValueError, KeyError):
            return f"{MANIFEST} cannot be read"
        return None


def checkpoint_name(step: int, keep_as: str | None) -> str:
    """Those with a label are never deleted. The names of one step must sort in the order of their writing."""
    return f"step-{step:09}" + (f"-{keep_as}" if keep_as else "")


def _set_aside(folders: Iterable[Path]) -> None:
    for folder in folders:
        files.remove(aside := folder.with_name(f"damaged-{folder.name}"))
        folder.rename(aside)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
