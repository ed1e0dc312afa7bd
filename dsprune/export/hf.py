"""A Hugging Face folder that loads without dsprune."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from dsprune.files import atomic
from dsprune.models import modeling_sliced, stored_types
from dsprune.models.projections import stock_parts
from dsprune.models.source import ModelSource
from dsprune.models.tensor_names import published_name
from dsprune.models.weight_files import WEIGHT_INDEX, WEIGHTS
from dsprune.models.weights import write_files

FILE_BYTES = 5 * 10**9


def export_hf(model: ModelSource, out: Path) -> None:
    with atomic(out) as folder:
        write(model, folder)


def write(model: ModelSource, folder: Path) -> None:
    architecture, weights = model.architecture, model.rounded().stock_weights
    family, parts = architecture.family, stock_parts(architecture.family, architecture.shapes)
    # Every reader knows the published names, but transformers translates them only for its own classes.
    names = {name: name if architecture.is_per_layer else published_name(family, name) for name in weights}
    contents = {
        names[name]: _placeholder(shape, architecture.dtype_of(parts[name][0]))
        for name, shape in weights.shapes.items()
    }
    _write_folder(model, folder, contents, ((names[name], part) for name, part in weights.in_runs(weights)))


def write_model(
    model: ModelSource, folder: Path, shapes: Mapping[str, torch.Size], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    """Make the folder, with `tensors` as the model's weights, named as dsprune holds them."""
    contents = {name: _placeholder(shape, model.architecture.dtype_of(name)) for name, shape in shapes.items()}
    _write_folder(model, folder, contents, tensors)


def _write_folder(
    model: ModelSource, folder: Path, contents: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]
) -> None:
    folder.mkdir()
    model.write_description(folder)
    (folder / stored_types.FILE).unlink(missing_ok=True)  # these weights tell
    if model.architecture.is_per_layer:
        shutil.copyfile(modeling_sliced.__file__, folder / "modeling_sliced.py")
    groups = _file_sized_groups(contents)
    files = {WEIGHTS: groups[0]}
    if len(groups) > 1:
        files = {f"model-{at:05}-of-{len(groups):05}.safetensors": group for at, group in enumerate(groups, 1)}
        index = {
            "metadata": {"total_size": model.architecture.stored_bytes},
            "weight_map": {name: file for file, group in files.items() for name in group},
        }
        (folder / WEIGHT_INDEX).write_text(json.dumps(index, indent=2))
    write_files({folder / file: group for file, group in files.items()}, tensors)


def _placeholder(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _file_sized_groups(contents: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    groups: list[dict[str, Tensor]] = []
    room = -1
    for name, placeholder in contents.items():
        if placeholder.nbytes > room:
            groups.append({})
            room = FILE_BYTES
        groups[-1][name] = placeholder
        room -= placeholder.nbytes
    return groups
