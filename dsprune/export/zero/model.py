"""A ZeRO checkpoint as a model."""

from pathlib import Path

from dsprune.errors import UserError
from dsprune.export.zero.files import tag_folder
from dsprune.export.zero.partitions import read_parameters
from dsprune.models.architecture import Architecture
from dsprune.models.folder import fetch_description, read_architecture, stock_model
from dsprune.models.source import ModelSource
from dsprune.models.tensor_names import HEAD
from dsprune.models.weights import Tensors

_ADAPTERS = "lora_", "lora.", ".base_layer.", ".modules_to_save."


def read(folder: Path, like: str | None = None) -> ModelSource:
    """In float32, from the master weights. `like` supplies the config and tokenizer."""
    tag = tag_folder(folder)
    described = fetch_description(like) if like else _description_near(tag)
    architecture = read_architecture(described, like or str(described))
    weights, ties = read_parameters(tag)
    if adapter := next((name for name in weights if any(mark in name for mark in _ADAPTERS)), None):
        raise UserError(f"{tag} holds LoRA adapters, such as {adapter}. Merge them into the model with peft first.")
    name = f"{tag} (read as {like or described})"
    return stock_model(architecture, _with_ties(weights, ties, architecture), described, name)


def _description_near(tag: Path) -> Path:
    """The transformers Trainer leaves it beside the tag's folder, and with the final model a level higher."""
    for folder in [tag, *tag.resolve().parents[:2]]:
        if (folder / "config.json").is_file():
            return folder
    raise UserError(f"There is no config.json in or above {tag}. Name the model that was trained with --like.")


def _with_ties(weights: Tensors, ties: dict[str, str], architecture: Architecture) -> Tensors:
    """A shared tensor under each of its names. A head that the config ties needs no second one."""
    sources = {name: name for name in weights}
    for alias, name in ties.items():
        if name in weights.shapes and not (architecture.is_tied and (alias.endswith(HEAD) or name.endswith(HEAD))):
            sources[alias] = name
    shapes = {alias: weights.shapes[name] for alias, name in sources.items()}
    return Tensors(shapes, lambda alias, start, stop: weights.rows(sources[alias], start, stop))
