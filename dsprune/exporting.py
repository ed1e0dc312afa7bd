"""`export`: any model that dsprune can read, in the format of a runtime. It needs no GPU and no launcher."""

from pathlib import Path
from typing import Any, get_args

import torch

from dsprune import files
from dsprune.config import MOST_RANKS_A_LAYER, ExportFormat, Padding, StoredType
from dsprune.console import gibibytes, short, table
from dsprune.errors import UserError
from dsprune.origins import Origin, open_origin
from dsprune.report.history import History
from dsprune.report.outcome import sizes
from dsprune.units.mask_file import read_mask
from dsprune.units.slicing import slice_model
from dsprune.writers import WRITERS, Order


def export_model(
    source: str | Path,
    out: str | Path,
    *,
    format: ExportFormat | None = None,
    pad: Padding | None = None,
    tp: int | None = None,
    mask: str | Path | None = None,
    sparsity: float | None = None,
    like: str | Path | None = None,
    dtype: StoredType | None = None,
    check: bool = True,
    inexact: bool = False,
) -> dict[str, Any]:
    """Write `out`, which appears whole or not at all. docs/export.md describes the options."""
    out = Path(out).resolve()
    format = format or ("gguf" if out.suffix.lower() == ".gguf" else "hf")
    _check_options(format, pad, tp, sparsity, dtype)
    _check_out(out, format)
    origin = open_origin(str(source), str(like) if like else None, sparsity, verify=check)
    if mask:
        origin = _masked(origin, Path(mask), source)
    with files.exclusive(out), origin.as_scored() as model:
        model = model.stored_as(getattr(torch, dtype)) if dtype else model
        _check_out(out, format)  # another may have finished meanwhile
        written = WRITERS[format](Order(model, origin.history, out, check, pad, tp, inexact))
    return {
        "out": str(out),
        "format": format,
        "parameters": model.architecture.parameters,
        "stored_parameters": written.parameters,
        "bytes": files.size(out),
        "checked": written.checked,
        "notes": origin.notes + written.notes,
    }


def describe(result: dict[str, Any]) -> str:
    rows = {
        "size": f"{short(result['stored_parameters'])} parameters, {gibibytes(result['bytes'])}",
        "checked": result["checked"] or "nothing",
    }
    return "\n".join([f"Wrote {result['out']}", table(rows), *(f"  note: {note}" for note in result["notes"])])


def _check_options(format: str, pad: str | None, tp: int | None, sparsity: float | None, dtype: str | None) -> None:
    for flag, value, choices in ("format", format, ExportFormat), ("pad", pad, Padding), ("dtype", dtype, StoredType):
        if value and value not in get_args(choices):
            raise UserError(f"--{flag} cannot be {value}: choose from {', '.join(get_args(choices))}.")
    if pad and format != "hf":
        raise UserError(f"--pad is for --format hf. A {format} export pads by itself where it must.")
    if tp is not None and not (format == "megatron" or pad == "vllm"):
        raise UserError("--tp is a number of GPUs, for --format megatron or --pad vllm.")
    if tp is not None and not 1 <= tp <= MOST_RANKS_A_LAYER:
        raise UserError(f"--tp cannot be {tp:,}: it is a number of GPUs, from 1 to {MOST_RANKS_A_LAYER}.")
    if sparsity is not None and not 0 < sparsity < 1:
        raise UserError(f"--sparsity cannot be {sparsity:g}: it is a share, such as 0.3.")


def _check_out(out: Path, format: str) -> None:
    if out.is_mount():
        raise UserError(f"--out {out} is a mount point, which cannot be replaced whole. Name a folder inside it.")
    if out.exists() and (format == "gguf" or not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out {out} exists. Name a new {'file' if format == 'gguf' else 'or empty folder'}.")


def _masked(origin: Origin, path: Path, source: str | Path) -> Origin:
    dense = origin.model.architecture
    cut = read_mask(path, dense)
    model = slice_model(origin.model, cut.mask, cut.gates)
    notes = [f"A layer's KV groups must be equally large, so {cut.silenced_heads} of the removed heads stay, silenced."]
    name = str(Path(source).resolve() if Path(source).exists() else source)
    figures = sizes(dense, model.architecture, dense.vision_ffn != model.architecture.vision_ffn)
    return Origin(
        model, History.of(name, "mask", figures), origin.notes + notes * bool(cut.silenced_heads), origin.imaging
    )
