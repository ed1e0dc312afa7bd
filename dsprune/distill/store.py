"""A run's checkpoints: writing them, keeping a few, and finding the newest that is intact."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsprune import files, tensor_files
from dsprune.console import say
from dsprune.distill.checkpoint import UNITS, Checkpoint, checksum, find_damage, link_checkpoint
from dsprune.distill.trainer import Trainer
from dsprune.errors import UserError, blaming
from dsprune.manifest import FORMAT_VERSION, MANIFEST, read_manifest, write_manifest
from dsprune.models.weights import MOMENTS
from dsprune.parallel.hardware import memory_bytes
from dsprune.parallel.world import World


@dataclass(frozen=True)
class Saving:
    """A checkpoint whose files this rank is still writing."""

    work: list[Future[tuple[str, str]]]
    finish: Callable[[], Checkpoint]  # waits for all ranks, and publishes it

    @property
    def is_busy(self) -> bool:
        return not all(each.done() for each in self.work)


@dataclass(frozen=True)
class CheckpointStore:
    """On a file system that all ranks share. Every method is called by all of them."""

    folder: Path
    world: World
    keep: int
    run: Mapping[str, Any]  # the run's record, from which a fork takes its settings

    def save(self, name: str, trainer: Trainer, state: dict[str, Any], unit_tensors: Mapping[str, Tensor]) -> Saving:
        """Training may go on as soon as this returns. No tensor passes between ranks."""
        world, path, student = self.world, self.folder / name, trainer.start
        if world.on_main((path / MANIFEST).exists):
            return Saving([], lambda: Checkpoint.open(path))
        manifest = {"optimizer_steps": trainer.optimizer_steps, "state": state, "run": self.run}
        manifest |= {"pieces": vars(trainer.pieces), "trained": trainer.trained}
        partial, held = self._begin(path), _has_room_for(trainer, world)
        with self._removed_on_failure(partial), world.agreeing():
            writers = [
                trainer.piece_writer(partial / (moment or "weights"), moment, held) for moment in (None, *MOMENTS)
            ]
        threads = ThreadPoolExecutor(len(writers))
        work = [threads.submit(_secured, write) for write in writers]
        threads.shutdown(wait=False)

        @blaming(f"Cannot write {path}")
        def describe(checksums: dict[str, str]) -> None:
            student.model.write_description(partial)
            seeds = {} if student.values is None else {"values": student.values}
            tensor_files.write(partial / UNITS, {"ids": student.unit_ids, **seeds, **unit_tensors}, FORMAT_VERSION)
            rest = (file for file in partial.iterdir() if file.is_file() and file.name not in checksums)
            write_manifest(partial, manifest | {"sha256": checksums | {file.name: checksum(file) for file in rest}})
            files.publish(path)

        def finish() -> Checkpoint:
            with self._removed_on_failure(partial):
                with world.agreeing():
                    wait(work)
                    own = dict(each.result() for each in work)
                checksums = {name: value for part in world.gather(own) for name, value in part.items()}
                world.on_main(lambda: describe(checksums))
            world.on_main(self._remove_old)
            return Checkpoint.open(path)

        return Saving(work, finish)

    def take_over(self, source: Path, restate: Callable[[dict[str, Any]], dict[str, Any]]) -> Checkpoint:
        """Make another run's checkpoint this one's first. `restate` turns its manifest into the state to go on from."""
        world = self.world
        manifest = read_manifest(source)
        path = self.folder / checkpoint_name(manifest["state"]["progress"]["step"], "base")
        with self._removed_on_failure(partial := self._begin(path)):
            link_checkpoint(source, partial, world)
            world.on_main(lambda: write_manifest(partial, manifest | {"state": restate(manifest), "run": self.run}))
            world.on_main(lambda: files.publish(path))
        return Checkpoint.open(path)

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is intact. Damaged ones after it are set aside."""
        damaged: dict[Path, str] = {}
        for path in self.world.on_main(lambda: sorted(self.folder.glob("step-*"), reverse=True)):
            if damage := find_damage(path, self.world):
                damaged[path] = damage
                continue
            for skipped, damage in damaged.items():
                say(f"{skipped} is damaged ({damage}). Going back to {path.name}.")
            self.world.on_main(lambda: _set_aside(damaged))
            return Checkpoint.open(path)
        for path, damage in damaged.items():
            raise UserError(f"{path} is damaged ({damage}), and no earlier one is intact. Remove it to start again.")
        return None

    def _begin(self, path: Path) -> Path:
        """A folder that all ranks fill, and that then becomes `path`."""
        partial = files.partial_path(path)

        def begin() -> None:
            for leftover in self.folder.glob(files.partial_path(self.folder / "*").name):
                files.remove(leftover)
            partial.mkdir(parents=True)

        self.world.on_main(begin)
        return partial

    @contextmanager
    def _removed_on_failure(self, partial: Path) -> Iterator[None]:
        try:
            yield
        except UserError:  # such as a full disk, which should not stay full
            self.world.on_main(lambda: files.remove(partial))
            raise

    def _remove_old(self) -> None:
        for old in sorted(self.folder.glob("step-" + "[0-9]" * 9))[: -self.keep]:
            files.remove(old.rename(files.partial_path(old)))


def checkpoint_name(step: int, keep_as: str | None) -> str:
    """Those with a label are never deleted. The names of one step must sort in the order of their writing."""
    return f"step-{step:09}" + (f"-{keep_as}" if keep_as else "")


def _set_aside(folders: Iterable[Path]) -> None:
    for folder in folders:
        files.remove(aside := folder.with_name(f"damaged-{folder.name}"))
        folder.rename(aside)


def _has_room_for(trainer: Trainer, world: World) -> bool:
    """Whether to copy a GPU's state to the host at once, and write it from there. On a CPU, writing is that copy."""
    size = 12 * trainer.start.model.architecture.parameters / world.size
    return world.device.type == "cuda" and size <= memory_bytes(torch.device("cpu"), world.local_size) / 3


def _secured(write: Callable[[], Path]) -> tuple[str, str]:
    path = write()
    with blaming(f"Cannot write {path}"):
        digest = checksum(path)
        files.sync(path)
    return path.name, digest
