"""Reading a model's tensors from the `torch_dist` format, whatever layout saved it."""

import json
import math
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsprune.errors import UserError, blaming
from dsprune.export.megatron.parameters import LAYERS
from dsprune.export.pickles import StoredTensor, load_plain, load_saved
from dsprune.models.weights import Tensors

MARKER, INDEX = "metadata.json", ".metadata"
BACKEND = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
NUMBERED = re.compile(rf"{re.escape(LAYERS)}\.(\d+)\.(.+)")
# The model's own keys, after any wrappers' names. The others are the optimizer's and the generators'.
_MODEL_KEY = re.compile(r"(?:model\.|module\.)*((?:embedding|decoder|output_layer)\..+(?<!_extra_state))")


class Chunk(NamedTuple):
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    locate: Callable[[], StoredTensor]


def read_checkpoint(folder: Path) -> Tensors:
    """Every layer has tensors of its own, and `linear_fc1` is whole, however they were stored."""
    with blaming(f"Cannot read {folder / MARKER}"):
        stated = json.loads((folder / MARKER).read_bytes())
        if (backend := stated["sharded_backend"]) != BACKEND["sharded_backend"]:
            raise UserError(f"{folder} is in megatron-core's {backend} format, and only torch_dist is read.")
    with blaming(f"{folder / INDEX} is not the index of a distributed checkpoint"):
        found = {name: (shape, chunks) for entry in _entries(folder) for name, shape, chunks in _by_layer(*entry)}
        for gate in [name for name in found if name.endswith("_w")]:  # saved with `singleton_local_shards`
            (shape, first), (_, second) = found.pop(gate), found.pop(f"{gate[:-2]}_v")
            below = [chunk._replace(corner=(chunk.corner[0] + shape[0], *chunk.corner[1:])) for chunk in second]
            found[gate[:-2]] = torch.Size([2 * shape[0], *shape[1:]]), first + below
    return Tensors({name: shape for name, (shape, _) in found.items()}, lambda name, *span: _rows(*found[name], *span))


def _entries(folder: Path) -> Iterator[tuple[str, torch.Size, list[Chunk]]]:
    index = load_plain(folder / INDEX).state
    places = {(key.state["fqn"], key.state.get("offset")): place.state for key, place in index["storage_data"].items()}
    file_size = cache(_file_size)
    for key, entry in index["state_dict_metadata"].items():
        if not (match := _MODEL_KEY.fullmatch(key)) or not entry.origin.endswith("TensorStorageMetadata"):
            continue
        size, chunks = entry.state["size"], []
        for chunk in entry.state["chunks"]:
            corner, shape = chunk.state["offsets"], tuple(chunk.state["sizes"])
            place = places[key, corner]
            path = folder / Path(place["relative_path"]).name
            if place["offset"] + place["length"] > file_size(path):
                raise UserError(f"{path} is cut off.")
            chunks.append(Chunk(tuple(corner), shape, cache(partial(_locate, path, place, key, shape))))
        if sum(math.prod(chunk.shape) for chunk in chunks) != size.numel():
            raise UserError(f"{folder / INDEX} lists only a part of {key}.")
        yield match[1], size, chunks


def _by_layer(name: str, size: torch.Size, chunks: list[Chunk]) -> Iterator[tuple[str, torch.Size, list[Chunk]]]:
    if not name.startswith(f"{LAYERS}.") or NUMBERED.fullmatch(name):
        yield name, size, chunks
        return
    layers: list[list[Chunk]] = [[] for _ in range(size[0])]
    for corner, shape, locate in chunks:
        for at in range(shape[0]):
            layers[corner[0] + at].append(Chunk(corner[1:], shape[1:], partial(_one_layer, locate, at)))
    for layer, own in enumerate(layers):
        yield name.replace(LAYERS, f"{LAYERS}.{layer}"), size[1:], own


def _one_layer(locate: Callable[[], StoredTensor], at: int) -> StoredTensor:
    stored = locate().narrow(0, at, at + 1)
    return stored._replace(shape=stored.shape[1:], strides=stored.strides[1:])


def _locate(path: Path, place: dict[str, Any], key: str, shape: tuple[int, ...]) -> StoredTensor:
    stored = load_saved(path, place["offset"], place["length"])
    if not isinstance(stored, StoredTensor) or stored.shape != shape:
        raise UserError(f"{path} does not hold the plain floating-point part of {key} that {INDEX} lists.")
    return stored


def _rows(shape: torch.Size, chunks: list[Chunk], start: int, stop: int) -> Tensor:
    rows = torch.empty(stop - start, *shape[1:], dtype=chunks[0].locate().dtype)
    for (top, *corner), (height, *sizes), locate in chunks:
        first, last = max(start, top), min(stop, top + height)
        if first < last:
            part = locate().narrow(0, first - top, last - top).read()
            if part.shape == rows.shape:
                return part.contiguous()
            columns = (slice(left, left + size) for left, size in zip(corner, sizes, strict=True))
            rows[first - start : last - start, *columns] = part
    return rows


def _file_size(path: Path) -> int:
    if not path.is_file():
        raise UserError(f"{path} is missing. Was every rank's file copied?")
    return path.stat().st_size
