"""`export`: any model that dsprune can read, in the format of a runtime. It needs no GPU and no launcher."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch

from dsprune import files
from dsprune.config import ExportFormat, Padding, StoredType
from dsprune.console import gibibytes, short, table
from dsprune.disk import check_disk
from dsprune.errors import UserError
from dsprune.export import gguf, hf, hf_check, megatron, vllm
from dsprune.models.source import ModelSource
from dsprune.origins import Origin, open_origin
from dsprune.report.card import card, write_card
from dsprune.report.history import History
from dsprune.report.outcome import sizes
from dsprune.units.mask_file import read_mask
from dsprune.units.padding import pad_model, stock_layer
from dsprune.units.slicing import slice_model


class _Format(NamedTuple):
    parameters: Callable[[ModelSource], int]  # as stored. It refuses a model that the format cannot hold
    write: Callable[[ModelSource, Path], list[str] | None]
    check: Callable[[ModelSource, Path], str]


_FORMATS = {
    "hf": _Format(lambda model: model.architecture.parameters, hf.write, hf_check.check),
    "gguf": _Format(lambda model: gguf.served(model.architecture).parameters, gguf.write, gguf.check),
    "megatron": _Format(
        lambda model: model.architecture.with_layers(megatron.served(model.architecture)).parameters,
        megatron.write,
        megatron.check,
    ),
}


def export_model(
    source: str | Path,
    out: str | Path,
    *,
    format: ExportFormat | None = None,
    pad: Padding | None = None,
    mask: str | Path | None = None,
    sparsity: float | None = None,
    like: str | Path | None = None,
    dtype: StoredType | None = None,
    check: bool = True,
) -> dict[str, Any]:
    """Write `out`, which appears whole or not at all. docs/export.md describes the options."""
    out = Path(out).resolve()
    format = format or ("gguf" if out.suffix.lower() == ".gguf" else "hf")
    _check_options(out, format, pad, sparsity, dtype)
    origin = open_origin(str(source), str(like) if like else None, sparsity, verify=check)
    if mask:
        origin = _masked(origin, Path(mask), source)
    model, history, notes = _as_stored(origin.model, dtype), origin.history, origin.notes
    stored = _padded(model, pad) if format == "hf" else model
    if format == "hf":
        notes += _about_padding(model, stored)
        card(stored.architecture, history)  # refuses a damaged history before the weights are written
    chosen = _FORMATS[format]
    parameters = chosen.parameters(stored)
    check_disk(next(filter(Path.exists, out.parents)), parameters * model.dtype.itemsize)
    with files.atomic(out) as partial:
        notes += chosen.write(stored, partial) or []
        if format == "hf":
            write_card(partial, stored, history)
        elif history and partial.is_dir():
            history.write(partial, model)
        checked = chosen.check(model, partial) if check else None
    return {
        "out": str(out),
        "format": format,
        "parameters": model.architecture.parameters,
        "stored_parameters": parameters,
        "bytes": files.size(out),
        "checked": checked,
        "notes": notes,
    }


def describe(result: dict[str, Any]) -> str:
    rows = {
        "size": f"{short(result['stored_parameters'])} parameters, {gibibytes(result['bytes'])}",
        "checked": result["checked"] or "nothing",
    }
    return "\n".join([f"Wrote {result['out']}", table(rows), *(f"  note: {note}" for note in result["notes"])])


def _check_options(out: Path, format: str, pad: str | None, sparsity: float | None, dtype: str | None) -> None:
    for flag, value, choices in ("format", format, ExportFormat), ("pad", pad, Padding), ("dtype", dtype, StoredType):
        if value and value not in get_args(choices):
            raise UserError(f"--{flag} cannot be {value}: choose from {', '.join(get_args(choices))}.")
    if pad and format != "hf":
        raise UserError(f"--pad is for --format hf. A {format} export pads by itself where it must.")
    if sparsity is not None and not 0 < sparsity < 1:
        raise UserError(f"--sparsity cannot be {sparsity:g}: it is a share, such as 0.3.")
    if out.exists() and (format == "gguf" or not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out {out} exists. Name a new {'file' if format == 'gguf' else 'or empty folder'}.")


def _masked(origin: Origin, path: Path, source: str | Path) -> Origin:
    dense = origin.model.architecture
    cut = read_mask(path, dense)
    model = slice_model(origin.model, cut.mask, cut.gates)
    notes = [f"A layer's KV groups must be equally large, so {cut.silenced_heads} of the removed heads stay, silenced."]
    name = str(Path(source).resolve() if Path(source).exists() else source)
    figures = sizes(dense, model.architecture, dense.vision_ffn != model.architecture.vision_ffn)
    return Origin(model, History.of(name, "mask", figures), origin.notes + notes * bool(cut.silenced_heads))


def _as_stored(model: ModelSource, dtype: StoredType | None) -> ModelSource:
    """Rounded as it will be, and with a config that names no code but dsprune's."""
    architecture = model.architecture.with_layers(model.architecture.layers)
    stored = getattr(torch, dtype) if dtype else model.dtype
    for config in (
        architecture.config,
        *(getattr(architecture.config, name) for name in architecture.config.sub_configs),
    ):
        config.dtype = stored

    def rounded(part: torch.Tensor) -> torch.Tensor:
        result = part.to(stored)
        if stored == torch.float16 != part.dtype and result.isinf().any():
            raise UserError("The model has weights beyond the range of float16. Use --dtype bfloat16.")
        return result

    return replace(
        model, architecture=architecture, weights=model.weights.changed(dict.fromkeys(model.weights, rounded))
    )


def _padded(model: ModelSource, pad: Padding | None) -> ModelSource:
    own = model.architecture
    if not pad or not own.is_per_layer:
        return model
    if pad == "vllm" and vllm.takes_per_layer(own):
        return pad_model(model, vllm.least_shapes(own))
    if not (layer := stock_layer(own)):
        raise UserError(
            f"No stock {own.config.model_type} config has a hidden size of {own.hidden_size} and room for every "
            "layer's heads, so this model cannot be padded to one. Prune with --shape uniform."
        )
    return pad_model(model, [layer] * len(own.layers), [max(own.vision_ffn, default=0)] * len(own.vision_ffn))


def _about_padding(model: ModelSource, stored: ModelSource) -> list[str]:
    own, padded = model.architecture, stored.architecture
    if padded.parameters != own.parameters:
        return [f"It is padded with zeros from {short(own.parameters)} to {short(padded.parameters)} parameters."]
    if own.is_per_layer and not (vllm.takes_per_layer(own) and vllm.least_shapes(own) == own.layers):
        return ["To serve this model in vLLM, export it with --pad vllm."]
    return []
