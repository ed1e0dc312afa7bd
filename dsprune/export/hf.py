"""A Hugging Face folder that loads without dsprune."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from dsprune.files import atomic
from dsprune.models import modeling_sliced
from dsprune.models.folder import WEIGHT_INDEX
from dsprune.models.source import ModelSource
from dsprune.models.weights import write_tensors


def export_hf(model: ModelSource, out: Path) -> None:
    with atomic(out) as folder:
        write_model(model, folder, ((name, model.weights[name]) for name in model.architecture.shapes))


def write_model(model: ModelSource, folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Make the folder, with `tensors` as the model's weights."""
    folder.mkdir()
    model.write_description(folder)
    if model.architecture.is_per_layer:
        shutil.copyfile(modeling_sliced.__file__, folder / "modeling_sliced.py")
    files = write_tensors(folder, "model", ((name, tensor.to(model.dtype)) for name, tensor in tensors))
    if len(written := set(files.values())) == 1:
        (folder / written.pop()).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": model.architecture.parameters * model.dtype.itemsize}, "weight_map": files}
        (folder / WEIGHT_INDEX).write_text(json.dumps(index, indent=2))
