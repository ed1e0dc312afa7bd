"""A ZeRO checkpoint as a model."""

from pathlib import Path

from dsprune.errors import UserError
from dsprune.export.zero.files import tag_folder
from dsprune.export.zero.partitions import read_parameters
from dsprune.models.architecture import Architecture
from dsprune.models.folder import fetch_description, read_architecture, stock_model, stock_name
from dsprune.models.source import ModelSource
from dsprune.models.weights import Tensors

# What torch.compile and activation checkpointing put into the names of the modules that they wrap.
_WRAPPERS = "_orig_mod", "_checkpoint_wrapped_module"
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
    return stock_model(architecture, _with_stock_names(weights, ties, architecture), described, name)


def _description_near(tag: Path) -> Path:
    """The transformers Trainer leaves it beside the tag's folder, and with the final model a level higher."""
    for folder in [tag, *tag.resolve().parents[:2]]:
        if (folder / "config.json").is_file():
            return folder
    raise UserError(f"There is no config.json in or above {tag}. Name the model that was trained with --like.")


def _with_stock_names(weights: Tensors, ties: dict[str, str], architecture: Architecture) -> Tensors:
    """Without the names of the modules that the training wrapped around the model."""
    family = architecture.family
    parts = {name: [part for part in name.split(".") if part not in _WRAPPERS] for name in [*weights, *ties]}

    def without(depth: int) -> dict[str, str]:
        return {name: stock_name(family, ".".join(path[depth:] or path)) for name, path in parts.items()}

    options = map(without, range(max(map(len, parts.values()), default=1)))
    names = max(options, key=lambda option: len(architecture.stock_shapes.keys() & option.values()))
    sources = {names[alias]: name for alias, name in ties.items() if names[alias] in architecture.stock_shapes}
    sources = {new: name for new, name in sources.items() if name in weights.shapes}
    for name in weights:
        if sources.setdefault(names[name], name) != name:
            raise UserError(f"The checkpoint holds more than one model: it has {sources[names[name]]} and {name}.")
    shapes = {new: weights.shapes[name] for new, name in sources.items()}
    return Tensors(shapes, lambda new, start, stop: weights.rows(sources[new], start, stop))
