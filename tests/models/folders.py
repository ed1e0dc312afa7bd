"""Editing model folders by hand, and reading them without dsprune."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from dsprune.export.hf import export_hf
from dsprune.models.folder import open_model
from dsprune.units.layout import Units
from dsprune.units.slicing import slice_model

CPU = torch.device("cpu")
IDS = torch.randint(4, 260, (1, 24), generator=torch.Generator().manual_seed(0))


def read_json(path):
    return json.loads(path.read_bytes())


def edit_json(path, without=(), **changes):
    kept = {key: value for key, value in read_json(path).items() if key not in without}
    path.write_text(json.dumps(kept | changes))


def tensors(folder, name="model.safetensors"):
    return {key: tensor.clone() for key, tensor in load_file(folder / name).items()}


def edit_tensors(folder, change, name="model.safetensors"):
    save_file(change(tensors(folder, name)), folder / name, {"format": "pt"})


@torch.no_grad()
def stock_logits(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)(IDS).logits


@torch.no_grad()
def our_logits(name):
    return open_model(str(name)).load(torch.float32, CPU)(IDS).logits


def pruned(folder, out, *, uniform=True, without_layer=None):
    """With fewer FFN channels in every layer, or with fewer channels and heads in the first."""
    source = open_model(str(folder))
    units = Units(source.architecture)
    mask = torch.ones(units.count, dtype=torch.bool)
    for layer in units.split(mask)[: None if uniform else 1]:
        layer.channels[80:] = False
        layer.heads[:, 2:] = uniform
    if without_layer is not None:
        layer = units.split(mask)[without_layer]
        units.layers(mask)[without_layer] = layer.groups[:] = layer.heads[:] = layer.channels[:] = False
    export_hf(slice_model(source, mask), out)
    return out
