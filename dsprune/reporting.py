"""`report`: reading runs' folders, at any time, and writing their page."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsprune import files, tensor_files
from dsprune.cocurve import saved
from dsprune.config import parse_settings
from dsprune.console import say
from dsprune.digs.shaping import OPEN
from dsprune.distill.checkpoint import UNITS
from dsprune.errors import UserError, blaming
from dsprune.manifest import FORMAT_VERSION as CHECKPOINT_VERSION
from dsprune.models.architecture import Architecture
from dsprune.models.folder import open_model
from dsprune.models.hub import pinned
from dsprune.report.charts import MOST_COLOURS
from dsprune.report.curves import read_curves
from dsprune.report.page import render
from dsprune.report.showcase import showcase
from dsprune.report.view import RunView
from dsprune.run_folder import RunFolder
from dsprune.units.layout import Units
from dsprune.units.mask_file import read_mask

SHOWCASE_VERSION = 1


def write_report(*runs: str | Path, out: str | Path | None = None, measure: bool = True) -> Path:
    """One page for one run or several side by side. By default it is RUN/report.html, or for several report.html.

    Without `measure`, no model is loaded for the speeds and samples that a finished run lacks.
    """
    folders = [RunFolder(Path(run)) for run in runs]
    if not 0 < len(folders) <= MOST_COLOURS:
        raise UserError(f"A report shows from 1 to {MOST_COLOURS} runs, not {len(folders)}.")
    for folder in folders:
        if not folder.begun_with():
            raise UserError(f"{folder.path} is not the folder of a run that has begun.")
    path = Path(out) if out else folders[0].report if len(folders) == 1 else Path("report.html")
    if path.suffix not in (".html", ".htm") or path.is_dir():
        raise UserError(f"--out {path} should name an .html file.")
    page = render([_view(folder, name, measure) for folder, name in zip(folders, _names(folders), strict=True)])
    with files.atomic(path) as partial:
        partial.write_text(page, "utf-8", errors="replace")
    return path


def _names(runs: list[RunFolder]) -> list[str]:
    """No more of their paths than tells them apart, since the page is passed around."""
    paths = [run.path.resolve() for run in runs]
    if len({path.name for path in paths}) == len(set(paths)):
        return [path.name for path in paths]
    return [str(path.relative_to(os.path.commonpath([each.parent for each in paths]))) for path in paths]


def _view(run: RunFolder, name: str, measure: bool) -> RunView:
    with blaming(f"Cannot read the run in {run.path}"):
        record, summary = run.record(), run.read_summary()
        settings = parse_settings(record["settings"] | {"out": run.path})
        units = Units(Architecture.from_fields(record["dense_config"]))
        kept, logits = _from_checkpoints(run, units)
        if summary and run.mask.exists():
            kept = read_mask(run.mask, units.architecture).mask
        curves, curvature = read_curves(run.tensorboard), _curvature(run, units)
    shown = _showcase(run) if summary and (measure or run.showcase.exists()) else {}
    return RunView(name, settings, units, summary, curves, kept, logits, curvature, shown)


def _from_checkpoints(run: RunFolder, units: Units) -> tuple[Tensor | None, Tensor | None]:
    """What is open in the newest, and the logits of the newest that has gates."""
    kept = None
    for folder in sorted(run.checkpoints.glob("step-*"), reverse=True):
        with suppress(UserError):  # a running job deletes its older ones
            tensors = tensor_files.read(folder / UNITS, CHECKPOINT_VERSION)
            ids, logits = tensors["ids"], tensors.get("logits")
            if kept is None:
                kept = torch.isin(torch.arange(units.count), ids if logits is None else ids[logits > 0])
            if logits is not None:
                sliced_out = tensors["raw_logits"][~torch.isin(tensors["gated_ids"], ids)]
                return kept, torch.cat([logits[logits != OPEN], -sliced_out.abs()])
    return kept, None


def _curvature(run: RunFolder, units: Units) -> dict[str, Tensor]:
    for path in sorted(run.curvature.glob("[!.]*.safetensors")):
        found = tensor_files.read(path, saved.FORMAT_VERSION)
        if "alone" not in found or len(found["alone"]) == units.count:
            return found
    return {}


def _showcase(run: RunFolder) -> dict[str, Any]:
    """Measured once. Where it cannot be, the next report tries again."""
    if run.showcase.exists():
        return files.read_json(run.showcase, SHOWCASE_VERSION, "Remove it, and it is made again")
    try:
        with pinned(run.revisions()):
            dense = open_model(run.dense_model())
    except UserError as error:  # which may name paths, and the page is passed around
        say(str(error))
        return {"missing": "The dense model is not at hand, or has changed."}
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        with blaming(f"No speeds or samples for {run.path}"):
            measured = showcase(dense, open_model(str(run.model)), device)
    except UserError as error:
        say(str(error))
        return {"missing": "The models could not be run."}
    if "missing" not in measured:
        with suppress(OSError):  # the run may be someone else's
            files.write_json(run.showcase, {"format_version": SHOWCASE_VERSION} | measured)
    return measured
