"""Writing the `torch_dist` format with no process group.

A data file is a series of `torch.save` archives, each a box of some tensor, and `.metadata` lists them. A loading rank
reads the boxes that overlap its share, so their sizes need not match any parallel layout.
"""

import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from torch.utils.serialization import config as serialization

from dsprune.errors import blaming
from dsprune.export.megatron.chunk_reading import BACKEND, INDEX, MARKER, NUMBERED
from dsprune.export.megatron.parameters import FC1, FC2, FINAL_NORM, HEAD_NORMS, LAYERS, PROJECTION, QKV
from dsprune.models.weights import Tensors

_DATA = "__0_0.distcp"
# Loading fails without an `_extra_state` for each of these. The norms have one only under Transformer Engine.
_STATEFUL = QKV, PROJECTION, FC1, FC2, *HEAD_NORMS, FINAL_NORM


def write_checkpoint(tensors: Tensors, folder: Path, stacked_layers: int | None) -> None:
    """A model whose layers are alike has one tensor for all `stacked_layers` of them, with the layer as first axis."""
    from torch.distributed.checkpoint import filesystem, metadata  # slow, and of no use to other formats

    entries: dict[str, Any] = {}
    places = {}
    # Nothing verifies the checksums, and they would take as long as the writing.
    with (
        blaming(f"Cannot write to {folder}"),
        (folder / _DATA).open("wb") as file,
        serialization.patch({"save.compute_crc32": False}),  # type: ignore[attr-defined]
    ):
        for key, size, corner, box in _boxes(tensors, stacked_layers):
            entry = entries.setdefault(
                key, metadata.TensorStorageMetadata(metadata.TensorProperties(box.dtype), size, [])
            )
            index = metadata.MetadataIndex(key, corner, len(entry.chunks))
            entry.chunks.append(metadata.ChunkStorageMetadata(corner, box.shape))
            places[index] = filesystem._StorageInfo(_DATA, *_append(file, _alone(box.to(entry.properties.dtype))))
        no_state = filesystem._StorageInfo(_DATA, *_append(file, [None]))
        for key in _extra_states(tensors, stacked_layers):
            entries[key], places[metadata.MetadataIndex(key)] = metadata.BytesStorageMetadata(), no_state
        file.flush()
        (folder / INDEX).write_bytes(pickle.dumps(metadata.Metadata(entries, storage_data=places)))
        torch.save({}, folder / "common.pt")
        (folder / MARKER).write_text(json.dumps(BACKEND | {"common_backend": "torch", "common_backend_version": 1}))


def _boxes(tensors: Tensors, stacked_layers: int | None) -> Iterator[tuple[str, torch.Size, torch.Size, Tensor]]:
    """Each with the key and size of the stored tensor, and its corner in that."""
    for name, shape in tensors.shapes.items():
        (key, layer), row = _stored_as(name, stacked_layers), 0
        for _, part in tensors.in_runs([name]):
            corner, row = [row, *(0 for _ in shape[1:])], row + len(part)
            if stacked_layers and layer is not None:
                yield key, torch.Size([stacked_layers, *shape]), torch.Size([layer, *corner]), part[None]
            else:
                yield key, shape, torch.Size(corner), part


def _extra_states(tensors: Tensors, stacked_layers: int | None) -> Iterator[str]:
    for name in tensors:
        if name.endswith(tuple(f"{module}.weight" for module in _STATEFUL)):
            key, layer = _stored_as(name, stacked_layers)
            shard = "0_1" if layer is None else f"{layer}_{stacked_layers}"
            yield f"{key.removesuffix('weight')}_extra_state/shard_{shard}"


def _stored_as(name: str, stacked_layers: int | None) -> tuple[str, int | None]:
    if stacked_layers and (match := NUMBERED.fullmatch(name)):
        return f"{LAYERS}.{match[2]}", int(match[1])
    return name, None


def _alone(part: Tensor) -> Tensor:
    """The same memory as a storage of its own. `torch.save` writes all of a view's base."""
    data = part.detach().contiguous().view(-1).view(torch.uint8).numpy()
    return torch.frombuffer(data, dtype=part.dtype).view(part.shape)


def _append(file: BinaryIO, value: Any) -> tuple[int, int]:
    start = file.tell()
    torch.save(value, file)
    return start, file.tell() - start
