"""A distributed checkpoint as a model: one of our exports, or one that megatron-core saved."""

from pathlib import Path

from dsprune.console import say
from dsprune.errors import UserError, blaming
from dsprune.export.megatron.chunk_reading import INDEX, MARKER, read_checkpoint
from dsprune.export.megatron.description import DESCRIPTION, own_description
from dsprune.export.megatron.features import features
from dsprune.export.megatron.folding import unfolded
from dsprune.export.megatron.parameters import EMBEDDINGS, FC2, PROJECTION, from_megatron, stored_layers
from dsprune.export.megatron.training_arguments import check_arguments
from dsprune.models.folder import fetch_description, read_architecture
from dsprune.models.source import ModelSource
from dsprune.models.stored_types import StoredTypes
from dsprune.units.padding import unpad_model

_TRACKER = "latest_checkpointed_iteration.txt"  # Megatron-LM's, beside the folders of its iterations


def holds(folder: Path) -> bool:
    markers = folder / DESCRIPTION, folder / _TRACKER
    return any(map(Path.is_file, markers)) or ((folder / MARKER).is_file() and any(_parts(folder)))


def read(folder: Path, like: str | None = None) -> ModelSource:
    """Without its padding, unless training has put that to use. `like` describes a checkpoint that is not ours."""
    folder = _latest(folder)
    stored = read_checkpoint(folder)
    exported = own_description(folder)
    described = exported or _description_of(like, folder)
    own = read_architecture(described, str(described))
    check_arguments(folder, features(own))
    matrices = (key for key in stored if key.endswith((f"{PROJECTION}.weight", f"{FC2}.weight")))
    dtype = stored.rows(next(matrices, EMBEDDINGS), 0, 0).dtype
    own = own.with_types(StoredTypes.read(exported)) if exported else own.stored_as(dtype)  # a trainer has one type
    layers = stored_layers(stored.shapes, own, str(folder))
    padded = own if layers == own.layers else own.with_layers(layers)
    weights = from_megatron(stored, padded, str(folder))
    model = ModelSource(padded, unfolded(weights, padded), described)
    if padded is own:
        return model
    try:
        return unpad_model(model, own)
    except UserError as error:
        if error.__cause__:  # a file could not be read
            raise
        say(f"{error} The model keeps the checkpoint's shapes.")
        return model


def _parts(folder: Path) -> list[Path]:
    return [*folder.glob(INDEX), *folder.glob("common.pt"), *folder.glob("*.distcp")]


def _latest(folder: Path) -> Path:
    if not (tracker := folder / _TRACKER).is_file():
        return folder
    with blaming(f"{tracker} should hold an iteration's number, or 'release'"):
        stated = tracker.read_text("utf-8-sig").strip()
        latest = folder / (stated if stated == "release" else f"iter_{int(stated):07}")
    if not (latest / MARKER).is_file():
        raise UserError(f"{tracker} names {latest}, which is missing or not in the torch_dist format.")
    return latest


def _description_of(like: str | None, folder: Path) -> Path:
    if like is None:
        raise UserError(
            f"{folder} has no Hugging Face config or tokenizer. Name the model or the export that it was trained from "
            "with --like."
        )
    return own_description(Path(like)) or fetch_description(like)
