"""A Hugging Face folder that loads without dsprune."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from dsprune.files import atomic
from dsprune.models import modeling_sliced
from dsprune.models.folder import WEIGHT_INDEX
from dsprune.models.source import ModelSource
from dsprune.models.weights import write_files

FILE_BYTES = 5 * 10**9


def export_hf(model: ModelSource, out: Path) -> None:
    with atomic(out) as folder:
        write(model, folder)


def write(model: ModelSource, folder: Path) -> None:
    weights = model.stock_weights
    write_model(model, folder, weights.shapes, weights.in_runs(weights))


def write_model(
    model: ModelSource, folder: Path, shapes: Mapping[str, torch.Size], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """Make the folder, with `tensors` as the model's weights."""
    folder.mkdir()
    model.write_description(folder)
    if model.architecture.is_per_layer:
        shutil.copyfile(modeling_sliced.__file__, folder / "modeling_sliced.py")
    groups = _file_sized_groups(shapes, model.dtype)
    files = {"model.safetensors": groups[0]}
    if len(groups) > 1:
        files = {f"model-{at:05}-of-{len(groups):05}.safetensors": group for at, group in enumerate(groups, 1)}
        index = {
            "metadata": {"total_size": model.architecture.parameters * model.dtype.itemsize},
            "weight_map": {name: file for file, group in files.items() for name in group},
        }
        (folder / WEIGHT_INDEX).write_text(json.dumps(index, indent=2))
    write_files({folder / file: group for file, group in files.items()}, tensors)


def _file_sized_groups(shapes: Mapping[str, torch.Size], dtype: torch.dtype) -> list[dict[str, Tensor]]:
    groups: list[dict[str, Tensor]] = []
    room = -1
    for name, shape in shapes.items():
        placeholder = torch.empty(shape, dtype=dtype, device="meta")
        if placeholder.nbytes > room:
            groups.append({})
            room = FILE_BYTES
        groups[-1][name] = placeholder
        room -= placeholder.nbytes
    return groups
