"""A Hugging Face folder that loads without dsprune."""

import json
import shutil
from pathlib import Path

from dsprune.files import atomic
from dsprune.models import modeling_sliced
from dsprune.models.folder import WEIGHT_INDEX
from dsprune.models.source import ModelSource
from dsprune.models.weights import write_tensors


def export_hf(model: ModelSource, out: Path) -> None:
    architecture = model.architecture
    with atomic(out) as folder:
        folder.mkdir()
        model.write_description(folder)
        if architecture.is_per_layer:
            shutil.copyfile(modeling_sliced.__file__, folder / "modeling_sliced.py")
        tensors = ((name, model.weights[name].to(model.dtype)) for name in architecture.shapes)
        files = write_tensors(folder, "model", tensors)
        if len(written := set(files.values())) == 1:
            (folder / written.pop()).rename(folder / "model.safetensors")
        else:
            index = {"metadata": {"total_size": architecture.parameters * model.dtype.itemsize}, "weight_map": files}
            (folder / WEIGHT_INDEX).write_text(json.dumps(index, indent=2))
