"""The safetensors files of a model folder, as the tensors of its stock model."""

import json
from pathlib import Path

import torch

from dsprune.console import say
from dsprune.errors import UserError, blaming
from dsprune.models.architecture import Architecture
from dsprune.models.hub import Location
from dsprune.models.tensor_names import HEAD, stock_name, unwrapped
from dsprune.models.weights import TYPE_NAMES, Tensors, stored_tensors

WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
# That old versions saved.
_BUFFERS = (
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    ".attn.bias",
    ".attn.masked_bias",
    ".position_ids",
)


def has_weights(folder: Path) -> bool:
    """In any format."""
    patterns = WEIGHTS, WEIGHT_INDEX, "model-*.safetensors", "pytorch_model*.bin"
    return any(any(folder.glob(pattern)) for pattern in patterns)


def weight_files(location: Location) -> tuple[list[Path], dict[str, Path]]:
    """And the file that an index names for each tensor, which decides between copies."""
    with blaming(f"Cannot read the config.json of {location.name}"):
        named = json.loads((location.folder / "config.json").read_bytes()).get("transformers_weights")
    for name in [named] if named else [WEIGHTS, WEIGHT_INDEX]:
        if not (path := location.fetch(name) / _inside(name, location)).exists():
            continue
        if path.suffix != ".json":
            return [path], {}
        with blaming(f"Cannot read {path}"):
            places = json.loads(path.read_bytes())["weight_map"]
            folder = location.fetch(*set(places.values()))
            chosen = {tensor: folder / _inside(file, location) for tensor, file in places.items()}
        return sorted(set(chosen.values())), chosen
    cache = " on the Hub or, if that cannot be reached, in the cache" if location.commit else ""
    raise UserError(
        f"{location.name} has no safetensors weights{cache}. Pickled weights (.bin) can run code and are not read: "
        "if you trust them, load the model with transformers and save it again."
    )


def read_weights(location: Location) -> Tensors:
    """Under the names that they were saved with."""
    return stored_tensors(*weight_files(location))


def as_stock_tensors(stored: Tensors, architecture: Architecture, owner: str) -> Tensors:
    """Checked against the config, and with both a table and a head, which may be one tensor."""
    family, table = architecture.family, architecture.family.vocabulary_tables[0]
    shapes = {HEAD: architecture.stock_shapes[table]} | architecture.stock_shapes
    sources: dict[str, str] = {}
    for name, plain in unwrapped(stored, family, shapes, owner).items():
        if sources.setdefault(stock := stock_name(family, plain, shapes), name) != name and name == stock:
            sources[stock] = name
    if HEAD not in architecture.stock_shapes and (shared := sources.get(table) or sources.get(HEAD)):
        sources = {table: shared, HEAD: shared} | sources
    for tensor, shape in (architecture.stock_shapes | shapes).items():
        if tensor not in sources:
            raise UserError(f"{owner} lacks the tensor {tensor}, which its config.json calls for.")
        if (found := stored.shapes[sources[tensor]]) != shape:
            raise UserError(f"{owner}: {tensor} has the shape {list(found)}, but config.json implies {list(shape)}.")
    _report_extras([name for name in sources if name not in shapes], architecture, owner)
    return stored.aliased({tensor: sources[tensor] for tensor in shapes})


def types_of(tensors: Tensors, owner: str) -> dict[str, torch.dtype]:
    types = {name: tensors.rows(name, 0, 1).dtype for name in tensors}
    for name, dtype in types.items():
        if dtype not in TYPE_NAMES:
            raise UserError(f"{owner} is quantized: {name} is {dtype}. Prune the original, and quantize the result.")
    return types


def _inside(file: str, location: Location) -> Path:
    if Path(file).is_absolute() or ".." in Path(file).parts:
        raise UserError(f"{location.name} has its weights in {file}, which is outside its folder.")
    return Path(file)


def _report_extras(names: list[str], architecture: Architecture, owner: str) -> None:
    """One inside the model, such as a bias, means that the config is wrong. One beside it is another task's head."""
    modules = {"lm_head", architecture.family.decoder.partition(".")[0], architecture.family.blocks}
    extras = [name for name in names if not name.endswith(_BUFFERS)]
    for name in extras:
        if name.partition(".")[0] in modules:
            raise UserError(f"{owner} holds {name}, which a stock {architecture.config.model_type} model does not.")
    if extras:
        more = f" and {len(extras) - 1} more" * (len(extras) > 1)
        say(f"{owner} holds {extras[0]}{more}, outside the language model. That is left out, as in transformers.")
