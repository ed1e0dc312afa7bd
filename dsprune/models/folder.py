"""Finding, checking and opening Hugging Face model folders."""

import json
from pathlib import Path

import torch

from dsprune.console import say
from dsprune.errors import UserError, blaming
from dsprune.models import limits, modeling_sliced
from dsprune.models.adapted_folder import adapted_folder
from dsprune.models.adapter import ADAPTER_CONFIG, Adapter
from dsprune.models.architecture import Architecture
from dsprune.models.companions import COMPANION_FILES, edited_settings
from dsprune.models.families import FAMILIES
from dsprune.models.hub import Location
from dsprune.models.merging import import_peft, merged
from dsprune.models.projections import from_stock, stock_parts
from dsprune.models.source import ModelSource
from dsprune.models.weight_files import as_stock_tensors, read_weights, types_of
from dsprune.models.weights import Tensors


def locate(name: str) -> tuple[Location, Adapter | None]:
    """Where a model's config and weights are, and any adapter that goes on top."""
    location = Location.of(name, "config.json", ADAPTER_CONFIG)
    adapter = Adapter.at(location)
    return adapter.base() if adapter else location, adapter


def open_architecture(name: str) -> Architecture:
    """Of a folder, a model on the Hugging Face Hub, or a config file."""
    if Path(name).is_file():
        return read_architecture(Path(name), name)
    base, adapter = locate(name)
    architecture = _base_architecture(base, name)
    return adapter.adapted(architecture) if adapter else architecture


def open_model(name: str) -> ModelSource:
    """Open a folder, or a model on the Hugging Face Hub, with any adapter merged in."""
    base, adapter = locate(name)
    architecture = _base_architecture(base, name)
    if adapter:
        import_peft(name)  # before the weights are fetched
    folder = _description(base, adapter, architecture) if adapter else base.fetch(*COMPANION_FILES)
    edited_settings(folder)  # refuses now what could not be written at the end
    weights = as_stock_tensors(read_weights(base), architecture, base.name)
    types = types_of(weights, base.name)
    architecture = _untied_if_unequal(architecture, weights, base.name)
    if adapter:
        weights, adapted = merged(weights, architecture, adapter), adapter.adapted(architecture)
        if architecture.is_tied and not adapted.is_tied:
            say(f"The adapter {name} changes the embeddings and the output head differently, so they are untied.")
        architecture = _untied_if_unequal(adapted, weights, name)
    return _model(architecture, weights, types, folder)


def stock_model(architecture: Architecture, weights: Tensors, folder: Path, name: str) -> ModelSource:
    """From a trainer's weights, whose type the config does not know. Errors call them `name`."""
    weights = as_stock_tensors(weights, architecture, name)
    types = types_of(weights, name)
    architecture = architecture.stored_as(types[architecture.family.vocabulary_tables[0]])
    return _model(_untied_if_unequal(architecture, weights, name), weights, types, folder)


def open_own_model(folder: Path) -> ModelSource:
    """One that was written with its projections apart, as dsprune holds them."""
    weights, architecture = read_weights(Location(str(folder), folder)), read_architecture(folder, str(folder))
    return ModelSource(architecture.with_types(types_of(weights, str(folder))), weights, folder)


def fetch_description(name: str) -> Path:
    """A folder with all of a model but its weights."""
    base, adapter = locate(name)
    return _description(base, adapter, _base_architecture(base, name)) if adapter else base.fetch(*COMPANION_FILES)


def read_architecture(path: Path, name: str) -> Architecture:
    """Of a folder or a config file."""
    with blaming(f"Cannot read the config.json of {name}"):
        file = path if path.is_file() else path / "config.json"
        if file.stat().st_size > limits.MOST_CONFIG_BYTES:
            raise UserError(f"{file} is larger than {limits.MOST_CONFIG_BYTES >> 20} MiB, the limit for a config.")
        fields = json.loads(file.read_bytes())
        if (family := fields.get("model_type")) not in FAMILIES:
            raise UserError(f"{name} is a {family!r} model. Supported: {', '.join(FAMILIES)}.")
        if fields.get("quantization_config") or (fields.get("text_config") or {}).get("quantization_config"):
            raise UserError(f"{name} is quantized. Prune the original model, and quantize the result.")
        if fields.get("sliced_format_version", 1) > modeling_sliced.FORMAT_VERSION:
            raise UserError(f"{name} was written by a newer dsprune. Upgrade to use it.")
        limits.check_sizes(fields, name)
        architecture = Architecture.from_fields(fields)
        limits.check_channels(sum(layer.ffn for layer in architecture.layers) + sum(architecture.vision_ffn), name)
        inner = architecture.text.model_type
        if inner not in (architecture.config.model_type, f"{family}_text", "llama"):
            raise UserError(f"{name} has a {inner!r} language model, and {family!r} is supported only around Llama.")
        for option in "add_cross_attention", "use_bidirectional_attention":
            if getattr(architecture.text, option, False):
                raise UserError(f"{name} sets {option}. Only causal decoders are supported.")
        try:
            _ = architecture.shapes  # building the model is the only full check of its config
        except KeyError as error:  # such as an activation or a type of rotary embedding
            raise ValueError(f"transformers does not know the value {error}") from error
        return architecture


def _base_architecture(base: Location, name: str) -> Architecture:
    role = f" (the base_model_name_or_path of the adapter {name})" * (base.name != name)
    return read_architecture(base.folder, base.name + role)


def _description(base: Location, adapter: Adapter, architecture: Architecture) -> Path:
    inherited, own = (location.fetch(*COMPANION_FILES) for location in (base, adapter.location))
    return adapted_folder(inherited, own, adapter.adapted(architecture))


def _untied_if_unequal(architecture: Architecture, weights: Tensors, name: str) -> Architecture:
    """As transformers loads it: a head that was trained apart is not thrown away."""
    if not architecture.is_tied or weights.are_equal(*architecture.family.vocabulary_tables):
        return architecture
    say(f"{name}: config.json ties the output head to the embeddings, but their weights differ, so they are untied.")
    return architecture.with_vocabulary(architecture.vocabulary, tied=False)


def _model(architecture: Architecture, weights: Tensors, types: dict[str, torch.dtype], folder: Path) -> ModelSource:
    """`weights` and `types` have the stock model's names."""
    family, shapes = architecture.family, architecture.shapes
    own_types = {part: types[whole] for whole, parts in stock_parts(family, shapes).items() for part in parts}
    return ModelSource(architecture.with_types(own_types), from_stock(weights, family, shapes), folder)
