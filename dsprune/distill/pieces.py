"""Tensors stored as the ranks hold them, a file for each rank, and read back as if they were whole."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsprune.models.weights import Tensors, mapped, write_files
from dsprune.parallel.split import Division, piece


@dataclass(frozen=True)
class Pieces:
    """Rank `d × tensor_ranks + t` has piece d of share t. Tensors that are not divided are stored with share 0."""

    data_ranks: int
    tensor_ranks: int
    divisions: Mapping[str, Division]

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Pieces":
        divisions = {name: Division(*division) for name, division in values["divisions"].items()}
        return cls(values["data_ranks"], values["tensor_ranks"], divisions)

    def write(
        self,
        stem: Path,
        rank: int,
        shapes: Mapping[str, torch.Size],
        dtypes: Mapping[str, torch.dtype],
        parts: Iterable[tuple[str, Tensor]],
    ) -> Path:
        """`parts` are the rank's pieces of the tensors in `dtypes`, and `shapes` those of its share."""
        data_rank, tensor_rank = divmod(rank, self.tensor_ranks)
        stored = {}
        for name, dtype in dtypes.items():
            if tensor_rank == 0 or name in self.divisions:
                start, stop = piece(shapes[name].numel(), data_rank, self.data_ranks)
                stored[name] = torch.empty(stop - start, dtype=dtype, device="meta")
        write_files({_path(stem, rank): stored}, (part for part in parts if part[0] in stored))
        return _path(stem, rank)

    def read(self, stem: Path, shapes: Mapping[str, torch.Size]) -> Tensors:
        """Opens only the files that hold what is asked for."""

        def share_rows(name: str, share: int, shape: torch.Size, start: int, stop: int) -> Tensor:
            width, size = shape[1:].numel(), piece(shape.numel(), 0, self.data_ranks)[1]
            first, last = start * width, stop * width
            parts = []
            for owner in range(first // size, -(-last // size)):
                stored = mapped(_path(stem, owner * self.tensor_ranks + share), name)
                parts.append(stored[max(first - owner * size, 0) : last - owner * size])
            return _joined(parts, 0).view(stop - start, *shape[1:])

        def rows(name: str, start: int, stop: int) -> Tensor:
            if start == stop:
                return mapped(_path(stem, 0), name).new_empty(0, *shapes[name][1:])
            if not (division := self.divisions.get(name)):
                return share_rows(name, 0, shapes[name], start, stop)
            parts = []
            for share in range(self.tensor_ranks):
                shape, skipped = division.share_of(shapes[name], share), (division.axis == 0) * division.bounds[share]
                first, last = max(start - skipped, 0), min(stop - skipped, shape[0])
                if first < last and shape.numel():
                    parts.append(share_rows(name, share, shape, first, last))
            return _joined(parts, division.axis)

        return Tensors(shapes, rows)


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _path(stem: Path, rank: int) -> Path:
    return stem.with_name(f"{stem.name}-{rank:05}.safetensors")
