"""The export: a distributed checkpoint, and what it takes to build its model and to come back."""

import json
import shutil
from pathlib import Path

from dsprune.console import short
from dsprune.export.megatron.chunk_writing import write_checkpoint
from dsprune.export.megatron.description import DESCRIPTION, HUGGING_FACE, describe, is_heterogeneous
from dsprune.export.megatron.features import features
from dsprune.export.megatron.folding import folded
from dsprune.export.megatron.parameters import to_megatron
from dsprune.export.megatron.shapes import DEFAULT_TP, served, served_vocabulary
from dsprune.models.architecture import Architecture
from dsprune.models.source import ModelSource
from dsprune.units.padding import pad_model

_BUILDER = Path(__file__).with_name("gpt_model.py")


def write(model: ModelSource, folder: Path, tp: int = DEFAULT_TP) -> list[str]:
    """Make the folder, padded so that `tp` ranks can share the model. Returns notes for the user."""
    padded = pad_model(model.rounded(), served(model.architecture, tp))
    own, shapes, vocabulary = model.architecture, padded.architecture, served_vocabulary(model.architecture, tp)
    tensors = to_megatron(folded(padded.weights, shapes), shapes, vocabulary, model.dtype)
    description = describe(shapes, vocabulary, model.dtype)
    (folder / HUGGING_FACE).mkdir(parents=True)
    model.write_description(folder / HUGGING_FACE)
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=2))
    shutil.copyfile(_BUILDER, folder / _BUILDER.name)
    write_checkpoint(tensors, folder, None if is_heterogeneous(shapes) else len(shapes.layers))
    sizes = ", ".join(map(str, description["tensor_parallel_sizes"]))
    loading = f"It loads at these tensor-parallel sizes: {sizes}. {_BUILDER.name} in the folder builds and loads it."
    return [*_changes(own, shapes, vocabulary), loading]


def _changes(own: Architecture, padded: Architecture, vocabulary: int) -> list[str]:
    notes, found = [], features(own)
    if padded.layers != own.layers:
        notes.append(
            f"Zeros pad the layers from {short(own.block_parameters)} to {short(padded.block_parameters)} weights: "
            "GPTModel's layers all have the same number of heads, and the ranks must divide every size."
        )
    if vocabulary > own.vocabulary:
        notes.append(
            f"The vocabulary is padded from {own.vocabulary:,} to {vocabulary:,}. {_BUILDER.name} masks the padding."
        )
    if found.attention_bias != found.ffn_bias:
        notes.append(
            f"The {'FFNs have' if found.attention_bias else 'attention has'} biases of zero, since GPTModel has them "
            "everywhere or nowhere. Freeze them if you train it and want a Hugging Face model back."
        )
    if own.family.scaled_embeddings:
        notes.append("The embeddings' scale and the 1 that the norms add are folded into the weights.")
    return notes
