"""Finding, checking and opening Hugging Face model folders."""

import json
import re
from functools import partial
from pathlib import Path

import torch

from dsprune.errors import UserError, blaming
from dsprune.models.architecture import Architecture
from dsprune.models.families import FAMILIES, Family
from dsprune.models.hub import Location
from dsprune.models.projections import from_stock
from dsprune.models.source import COMPANION_FILES, ModelSource
from dsprune.models.weights import Tensors, stored_tensors

WEIGHT_INDEX = "model.safetensors.index.json"
_REDUNDANT_TENSORS = ("lm_head.weight", "rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")


def open_architecture(name: str) -> Architecture:
    """Of a folder, a model on the Hugging Face Hub, or a config file."""
    return read_architecture(Path(name) if Path(name).is_file() else _fetch(name, "config.json"), name)


def open_model(name: str) -> ModelSource:
    """Open a folder, or a model on the Hugging Face Hub."""
    architecture = read_architecture(_fetch(name, "config.json"), name)
    folder = _fetch(name, "model*.safetensors", WEIGHT_INDEX, *COMPANION_FILES)
    weights = stored_tensors(_weight_files(folder, name)).renamed(partial(stock_name, architecture.family))
    return stock_model(architecture, weights, folder, name)


def stock_model(architecture: Architecture, weights: Tensors, folder: Path, name: str) -> ModelSource:
    """From weights with the stock model's names. Errors call them `name`."""
    family = architecture.family
    _check_weights(architecture, weights, name)
    architecture.config.dtype = weights.rows(family.vocabulary_tables[0], 0, 1).dtype
    return ModelSource(architecture, from_stock(weights, family, architecture.shapes), folder)


def open_own_model(folder: Path) -> ModelSource:
    """One that was written with its projections apart, as dsprune holds them."""
    return ModelSource(
        read_architecture(folder, str(folder)), stored_tensors(_weight_files(folder, str(folder))), folder
    )


def fetch_description(name: str) -> Path:
    """A folder with all of a model but its weights."""
    return _fetch(name, "config.json", *COMPANION_FILES)


def read_architecture(path: Path, name: str) -> Architecture:
    """Of a folder or a config file."""
    with blaming(f"Cannot read the config.json of {name}"):
        fields = json.loads((path if path.is_file() else path / "config.json").read_bytes())
        if (family := fields.get("model_type")) not in FAMILIES:
            raise UserError(f"{name} is a {family!r} model. Supported: {', '.join(FAMILIES)}.")
        if fields.get("quantization_config"):
            raise UserError(f"{name} is quantized. Prune the original model, and quantize the result.")
        architecture = Architecture.from_fields(fields)
        if (inner := architecture.text.model_type) not in (family, f"{family}_text", "llama"):
            raise UserError(f"{name} has a {inner!r} language model, and {family!r} is supported only around Llama.")
        for option in "add_cross_attention", "use_bidirectional_attention":
            if getattr(architecture.text, option, False):
                raise UserError(f"{name} sets {option}. Only causal decoders are supported.")
        _ = architecture.shapes  # building the model is the only full check of its config
        return architecture


def fingerprint(model: ModelSource) -> str:
    return model.weights.fingerprint(model.architecture.shapes)


def stock_name(family: Family, name: str) -> str:
    for pattern, replacement in family.renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def _fetch(name: str, *patterns: str) -> Path:
    return Location.of(name, *patterns).folder


def _weight_files(folder: Path, name: str) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (folder / WEIGHT_INDEX).exists():
        raise UserError(
            f"{name} has no safetensors weights. Pickled weights (.bin) can run code and are not read: "
            "if you trust them, load the model with transformers and save it again."
        )
    with blaming(f"Cannot read {folder / WEIGHT_INDEX}"):
        files = json.loads((folder / WEIGHT_INDEX).read_bytes())["weight_map"].values()
        return [folder / Path(file).name for file in sorted(set(files))]


def _check_weights(architecture: Architecture, weights: Tensors, name: str) -> None:
    for tensor, shape in architecture.stock_shapes.items():
        if tensor not in weights.shapes:
            raise UserError(f"{name} lacks the tensor {tensor}, which its config.json calls for.")
        if weights.shapes[tensor] != shape:
            found = list(weights.shapes[tensor])
            raise UserError(f"{name}: {tensor} has the shape {found}, but config.json implies {list(shape)}.")
    for tensor in weights:
        if tensor not in architecture.stock_shapes and not tensor.endswith(_REDUNDANT_TENSORS):
            raise UserError(f"{name} holds {tensor}, which a stock {architecture.config.model_type} model does not.")
    if "lm_head.weight" in weights.shapes.keys() - architecture.shapes.keys():
        embeddings = weights[architecture.family.vocabulary_tables[0]]
        if not torch.equal(weights["lm_head.weight"], embeddings):
            raise UserError(f"{name}: config.json ties the output head to the embeddings, but their weights differ.")
