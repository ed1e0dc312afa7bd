"""A JSON file that lists the units to remove."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from torch import Tensor

from dsprune.errors import UserError, blaming
from dsprune.files import atomic
from dsprune.models.architecture import Architecture
from dsprune.units.layout import LayerUnits, Units

FORMAT_VERSION = 1
_SPARE_BYTES, _BYTES_PER_UNIT = 2**20, 64  # room for every unit on an indented line of its own, in UTF-16
_MOST_KEYS = 10_000  # of one object, which has one for each layer. Validation keeps an error for every wrong one


def _not_boolean(value: Any) -> Any:
    """3.0 and "3" are 3, but a list of flags is no list of numbers."""
    if isinstance(value, bool):
        raise ValueError("list the numbers of the units to remove, and not true or false for each")
    return value


_Number = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
_Numbers = Annotated[list[_Number], Field(fail_fast=True)]
_ByLayer = dict[Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,8})$")], _Numbers]


class _Removed(BaseModel):
    model_config = ConfigDict(extra="forbid")

    layers: _Numbers = []
    heads: _ByLayer = {}
    ffn_channels: _ByLayer = {}
    hidden_channels: _Numbers = []
    tower_channels: _ByLayer = {}


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format_version: Annotated[int, Field(ge=1, le=FORMAT_VERSION)]
    remove: _Removed


class Cut(NamedTuple):
    mask: Tensor
    gates: Tensor  # zero for the heads that stay only to keep a layer's KV groups equal

    @property
    def silenced_heads(self) -> int:
        return int((self.mask & (self.gates == 0)).sum())


def read_mask(path: Path, model: Architecture) -> Cut:
    units = Units(model)
    removed = _parsed(path, _SPARE_BYTES + _BYTES_PER_UNIT * units.count)
    keep = torch.ones(units.count, dtype=torch.bool)
    layers = units.split(keep)

    def remove(vector: Tensor, numbers: list[int], where: str) -> None:
        if max(numbers, default=-1) >= len(vector):
            raise UserError(f"{path}: {where} has {max(numbers)}, but the model has {len(vector)}, numbered from 0.")
        vector[numbers] = False

    remove(units.layers(keep), removed.layers, "layers")
    remove(units.width(keep), removed.hidden_channels, "hidden_channels")
    for key, vectors in (
        ("heads", [layer.heads.view(-1) for layer in layers]),
        ("ffn_channels", [layer.channels for layer in layers]),
        ("tower_channels", units.vision(keep)),
    ):
        for layer, numbers in getattr(removed, key).items():
            if int(layer) >= len(vectors):
                raise UserError(f"{path}: {key} names layer {layer}, but there are {len(vectors)}, numbered from 0.")
            remove(vectors[int(layer)], numbers, f"{key}.{layer}")
    for layer, stays in zip(layers, units.layers(keep), strict=True):
        layer.heads.logical_and_(stays)
        layer.channels.logical_and_(stays)
        layer.groups[:] = layer.heads.any(1)
    _check(units, keep, path)
    mask = keep.clone()
    for layer in units.split(mask):
        _even_out(layer)
    return Cut(mask, keep.float())


def write_mask(path: Path, units: Units, kept_ids: Tensor) -> None:
    gone = torch.ones(units.count, dtype=torch.bool).index_fill(0, kept_ids, False)
    layers = {at: layer for at, layer in enumerate(units.split(gone)) if not units.layers(gone)[at]}

    def numbers(vector: Tensor) -> list[int]:
        return vector.flatten().nonzero().flatten().tolist()

    removed = _Removed(
        layers=numbers(units.layers(gone)),
        heads={str(at): own for at, layer in layers.items() if (own := numbers(layer.heads))},
        ffn_channels={str(at): own for at, layer in layers.items() if (own := numbers(layer.channels))},
        hidden_channels=numbers(units.width(gone)),
        tower_channels={str(at): own for at, each in enumerate(units.vision(gone)) if (own := numbers(each))},
    )
    with atomic(path) as partial:
        partial.write_text(_File(format_version=FORMAT_VERSION, remove=removed).model_dump_json(exclude_defaults=True))


def _parsed(path: Path, most_bytes: int) -> _Removed:
    with blaming(f"Cannot read the mask in {path} as JSON"), path.open("rb") as file:
        if len(data := file.read(most_bytes + 1)) > most_bytes:
            raise UserError(f"{path} is over {most_bytes:,} bytes, which is more than any mask of this model needs.")
        fields = json.loads(data, object_pairs_hook=_without_repeats)
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, and this dsprune reads version {FORMAT_VERSION}.")
    try:
        return _File.model_validate(fields).remove
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "the file"
        cause = "it should be a JSON object" if problem["type"] == "model_type" else problem["msg"].lower()
        cause = cause.removeprefix("value error, ")
        raise UserError(f"{path} is not a mask file. In {where}: {cause}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(pairs) > _MOST_KEYS:
        raise ValueError(f"an object has {len(pairs):,} keys, and may have {_MOST_KEYS:,}")
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
    return fields


def _check(units: Units, keep: Tensor, path: Path) -> None:
    model, width = units.architecture, int(units.width(keep).sum())
    if not (width and units.layers(keep).any() and all(map(torch.any, units.vision(keep)))):
        raise UserError(f"{path} removes every layer, every hidden channel or a whole FFN of the image encoder.")
    if width % model.width_step and width < model.hidden_size:
        raise UserError(
            f"{path} leaves {width} hidden channels, and a {model.config.model_type} model needs a multiple of "
            f"{model.width_step}."
        )
    if not units.layers(keep).all() and getattr(model.text, "scale_attn_by_inverse_layer_idx", False):
        raise UserError(f"{path} removes layers, but the model scales its attention by each layer's number.")


def _even_out(layer: LayerUnits) -> None:
    """Attention kernels need as many query heads in each KV group."""
    counts = layer.heads.sum(1)
    for heads, count in zip(layer.heads, counts, strict=True):
        if count:
            heads[(~heads).nonzero().flatten()[: counts.max() - count]] = True
