"""The teacher's likeliest tokens, kept in shards and found again by what a row holds."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dsprune import files, tensor_files
from dsprune.config import Settings
from dsprune.console import gibibytes
from dsprune.data import Batch
from dsprune.distill.loss import Likeliest
from dsprune.distill.pair import MicroBatch
from dsprune.errors import UserError, blaming
from dsprune.models.identity import changed_parts, fingerprint
from dsprune.models.source import ModelSource
from dsprune.models.weights import mapped
from dsprune.parallel.world import World

FORMAT_VERSION = 1
MOST_ROWS = 10_000_000  # every rank holds an index of them
SHARD_BYTES = 2**28
_MARKER = "teacher-cache.json"


def claim(folder: Path, settings: Settings, teacher: ModelSource) -> None:
    """Make the folder, or refuse it if it holds anything but this teacher's predictions."""
    train, vocabulary = settings.train, teacher.architecture.vocabulary
    if train.top_k >= vocabulary // settings.tp:
        raise UserError(f"train.top_k cannot be {train.top_k}: a rank has only {vocabulary // settings.tp} tokens.")
    if (rows := settings.distill_tokens // settings.seq_len) > MOST_ROWS:
        raise UserError(f"train.teacher_cache holds up to {MOST_ROWS:,} rows, and this run has {rows:,}.")
    ours: dict[str, object] = {"format_version": FORMAT_VERSION, "top_k": train.top_k, "dtype": settings.dtype}
    ours |= {"fp8_teacher": train.fp8_teacher, "max_pixels": settings.images.max_pixels}
    with blaming(f"Cannot use {folder} as train.teacher_cache"):
        if not (folder / _MARKER).exists():
            if folder.exists() and any(path for path in folder.iterdir() if not path.name.startswith(".")):
                raise UserError(f"train.teacher_cache {folder} holds other files. Name a new or empty folder.")
            with files.atomic(folder / _MARKER) as path:
                path.write_text(json.dumps(ours | {"teacher": fingerprint(teacher)}))
        theirs = json.loads((folder / _MARKER).read_bytes())
        changed = [key for key in ours if ours[key] != theirs[key]]
        changed += ["teacher"] * bool({"weights", "config"} & set(changed_parts(teacher, theirs["teacher"])))
        for key in changed:
            raise UserError(f"train.teacher_cache {folder} was made with another {key}. Name another folder.")
    needed = 6 * (train.top_k + 1) * settings.distill_tokens - files.size(folder)
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(f"train.teacher_cache {folder} needs {gibibytes(needed)} more, and has {gibibytes(free)} free.")


class TeacherCache:
    """It knows the shards that were there when it was opened. Several jobs may add to one folder at once."""

    def __init__(self, settings: Settings, world: World) -> None:
        assert settings.train.teacher_cache
        self._folder, self._count, self._world = Path(settings.train.teacher_cache), settings.train.top_k, world
        self._shards = sorted(self._folder.glob("shard-*.safetensors"))
        with world.agreeing(slow=True):
            indexes = [mapped(shard, "index").numpy().copy() for shard in self._shards]  # rows of key, start and stop
        numbered = [np.insert(index, 3, number, axis=1) for number, index in enumerate(indexes)]
        index = np.concatenate([np.zeros((0, 4), np.int64), *numbered])
        index = index[index[:, 0].argsort()]
        self._keys, self._places = index[:, 0].copy(), index[:, 1:]
        self._new: dict[int, Likeliest] = {}
        self._new_bytes = 0

    def serving(self, rows: Batch, parts: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        """The parts, each with its `recall`. Under ZeRO-3 the teacher runs on all ranks or on none."""
        keys, sizes = [_key(rows[row : row + 1]) for row in range(len(rows))], rows.loss_mask.sum(1).tolist()
        with self._world.agreeing():
            found = [self._read(key) for key in keys]
        (missing,) = self._world.total(sum(each is None for each in found))
        known = self._joined([] if missing else [each for each in found if each]), 0
        made: list[Likeliest] = []

        def remember(run_teacher: Callable[[int], Likeliest]) -> Likeliest:
            made.append(run_teacher(self._count))
            return made[-1]

        for part in parts:
            own = known[0].rows(slice(known[1], stop := known[1] + len(part.scored)))
            known, own = (known[0], stop), Likeliest(*(each.to(part.scored.device, non_blocking=True) for each in own))
            yield part._replace(recall=remember if missing else lambda _, own=own: own)  # type: ignore[misc]
        if missing and self._world.tensor.rank == 0:
            by_row = zip(*(each.cpu().split(sizes) for each in self._joined(made)), strict=True)
            for key, before, tensors in zip(keys, found, by_row, strict=True):
                if before is None and len(self._keys) < MOST_ROWS and tensors[1].isfinite().all():
                    self._new[key] = Likeliest(*tensors)
                    self._new_bytes += sum(each.nbytes for each in tensors)
        if missing and self._world.total(self._new_bytes >= SHARD_BYTES)[0]:
            self.flush()

    def flush(self) -> None:
        """On all ranks."""
        with self._world.agreeing():
            if new := self._new:
                sizes = torch.tensor([len(each.tokens) for each in new.values()])
                index = torch.stack([torch.tensor(list(new)), sizes.cumsum(0) - sizes, sizes.cumsum(0)], 1)
                tensors = self._joined(list(new.values()))._asdict() | {"index": index}
                tensor_files.write(self._folder / f"shard-{uuid.uuid4().hex}.safetensors", tensors, FORMAT_VERSION)
            self._new, self._new_bytes = {}, 0

    def _read(self, key: int) -> Likeliest | None:
        at = self._keys.searchsorted(key)
        if at == len(self._keys) or self._keys[at] != key:
            return None
        start, stop, shard = self._places[at]
        return Likeliest(*(mapped(self._shards[shard], name)[start:stop] for name in Likeliest._fields))

    def _joined(self, parts: list[Likeliest]) -> Likeliest:
        nothing = torch.zeros(0, self._count, dtype=torch.int32), torch.zeros(0, self._count + 1, dtype=torch.float16)
        return Likeliest(*(map(torch.cat, zip(*parts, strict=True)) if parts else nothing))


def _key(row: Batch) -> int:
    tensors: list[Tensor] = [row.input_ids, row.position_ids, row.loss_mask]
    tensors += [each for picture in row.pictures[0] for each in picture.inputs().values()]
    digest = hashlib.blake2b(b"".join(each.numpy().tobytes() for each in tensors), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
