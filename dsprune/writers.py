"""For each format: refuse what it cannot hold, write it, check it, and only then give it its name."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dsprune.config import Padding
from dsprune.console import short
from dsprune.disk import check_disk
from dsprune.errors import UserError
from dsprune.export import gguf, hf, hf_check, megatron, vllm
from dsprune.export.exactness import refuse_differences
from dsprune.export.megatron.shapes import DEFAULT_TP
from dsprune.files import atomic, draining
from dsprune.models.source import ModelSource
from dsprune.models.tokenizer import open_tokenizer
from dsprune.report.card import card, write_card
from dsprune.report.history import History
from dsprune.units.padding import pad_model, stock_layer


@dataclass(frozen=True)
class Order:
    model: ModelSource
    history: History | None
    out: Path
    check: bool
    pad: Padding | None
    tp: int | None
    inexact: bool

    def check_exact(self, differences: list[str], runtime: str) -> None:
        if not self.inexact:
            refuse_differences(differences, runtime, "--inexact")

    def check_disk(self, parameters: int) -> None:
        own = self.model.architecture
        check_disk(next(filter(Path.exists, self.out.parents)), parameters * own.stored_bytes // own.parameters)


class Written(NamedTuple):
    parameters: int  # as stored
    checked: str | None
    notes: list[str]


def to_hf(order: Order) -> Written:
    stored = _padded(order)
    own, padded, notes = order.model.architecture, stored.architecture, []
    if padded.parameters != own.parameters:
        notes.append(f"It is padded with zeros from {short(own.parameters)} to {short(padded.parameters)} parameters.")
    if vllm.least_shapes(padded) != padded.layers:
        notes.append("vLLM refuses a layer that has no attention. To serve this model there, add --pad vllm.")
    if order.pad == "vllm":
        order.check_exact(differences := vllm.differences(stored, padded.is_per_layer), "vLLM")
        notes += differences
    card(padded, order.history)  # refuses a damaged history before the weights are written
    if order.check:
        open_tokenizer(str(stored.folder))  # the check needs it
    order.check_disk(padded.parameters)
    with atomic(order.out) as folder:
        with draining(folder):
            hf.write(stored, folder)
        write_card(folder, stored, order.history)
        return Written(padded.parameters, hf_check.check(order.model, folder) if order.check else None, notes)


def to_gguf(order: Order) -> Written:
    model, beside = order.model.rounded(), order.out.with_name(f"mmproj-{order.out.name}")
    parameters, sees = gguf.served(model.architecture).parameters, gguf.has_projector(model.architecture)
    order.check_exact(gguf.differences(model), "llama.cpp")
    if sees and beside.exists():
        raise UserError(f"The image encoder goes to {beside}, which exists. Name another --out.")
    order.check_disk(parameters + sees * model.architecture.tower_parameters)
    with atomic(order.out) as path, atomic(beside) if sees else nullcontext() as projector:
        with draining(path):
            notes = [f"The image encoder is in {beside}, for --mmproj."] * sees + gguf.write(model, path, projector)
        return Written(parameters, gguf.check(model, path, projector) if order.check else None, notes)


def to_megatron(order: Order) -> Written:
    model, tp = order.model, order.tp or DEFAULT_TP
    parameters = model.architecture.with_layers(megatron.served(model.architecture, tp)).parameters
    order.check_disk(parameters)
    with atomic(order.out) as folder:
        with draining(folder):
            notes = megatron.write(model, folder, tp)
        if order.history:
            order.history.write(folder, model)
        return Written(parameters, megatron.check(model, folder) if order.check else None, notes)


WRITERS: dict[str, Callable[[Order], Written]] = {"hf": to_hf, "gguf": to_gguf, "megatron": to_megatron}


def _padded(order: Order) -> ModelSource:
    model, own = order.model, order.model.architecture
    if order.pad == "vllm":
        padded = pad_model(model, vllm.least_shapes(own, order.tp or 1))
        if order.tp and order.tp not in (sizes := vllm.tensor_parallel_sizes(padded.architecture)):
            raise UserError(f"Padding cannot make this model split over --tp {order.tp} in vLLM, only over {sizes}.")
        return padded
    if not order.pad or not own.is_per_layer:
        return model
    if not (layer := stock_layer(own)):
        raise UserError(
            f"No stock {own.config.model_type} config has a hidden size of {own.hidden_size} and room for every "
            "layer's heads, so this model cannot be padded to one. Prune with --shape uniform."
        )
    return pad_model(model, [layer] * len(own.layers), [max(own.vision_ffn, default=0)] * len(own.vision_ffn))
