"""`plan`: what a run will need, from the model's config alone."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dsprune import disk, recipe, serving
from dsprune.cocurve import protocols
from dsprune.config import Settings, parse_settings
from dsprune.console import gibibytes, short, table
from dsprune.errors import DoesNotFit, UserError
from dsprune.forking import settings_from
from dsprune.goals import check_alignment, settle_goal
from dsprune.gpus import GPUS
from dsprune.in_memory import InMemory
from dsprune.layout import Placement
from dsprune.manifest import Outset
from dsprune.models.architecture import Architecture
from dsprune.models.folder import open_architecture
from dsprune.parallel.ds_config import accumulation_steps
from dsprune.parallel.hardware import Machine, fast_dtype, matrix_flops, memory_bytes
from dsprune.parallel.memory import Footprint
from dsprune.report.summary import describe_layout, idle_ranks

_RANKS = [2**power for power in range(15)]
_TEAMS = (1, 2, 4, 8)
_CALIBRATION_PASSES = 6  # a forward pass of each model, and the student's with a backward pass and once more


def plan(
    model: Any = None,
    *,
    device: str = "h100",
    ranks: int | None = None,
    utilization: float = 0.4,
    **settings: Any,
) -> dict[str, Any]:
    """Takes the settings of `prune`. Without `ranks`, finds the fewest that fit, and without `tp`, chooses one."""
    given = {"out": "unused", "model": model, **settings}
    given.pop("tokenizer", None)
    with tempfile.TemporaryDirectory() as folder:
        in_memory = InMemory(Path(folder))  # nothing is written but the configs, which are all that a plan reads
        for role in "model", "teacher":
            if config := getattr(given.get(role), "config", None):
                config.save_pretrained(path := Path(folder, role))
                given[role] = path
        return plan_with(settings_from(in_memory.settings(given)), device, ranks, utilization)


def plan_with(asked: Settings, device: str, ranks: int | None, utilization: float) -> dict[str, Any]:
    if device not in (*GPUS, "here"):
        raise UserError(f"--device cannot be {device}: choose from {', '.join(GPUS)}, or `here` for this machine.")
    if not 0 < utilization <= 1:
        raise UserError(f"--utilization cannot be {utilization}: it is a share, such as 0.4.")
    if ranks and ranks % asked.tp:
        raise UserError(f"--tp {asked.tp} needs a multiple of {asked.tp} ranks, not {ranks}.")
    student = open_architecture(asked.model)
    teacher = open_architecture(asked.teacher) if asked.teacher else student
    check_alignment(asked, student)
    asked, goal = settle_goal(asked, student)
    outset = Outset.at(Path(asked.fork)) if asked.fork else None
    footprint = _first_fit(asked, lambda count: Placement(student, teacher, _machine(device, count), outset), ranks)
    resolved, machine = footprint.settings, footprint.machine
    if resolved.uses_cocurve:
        protocols.check(resolved, goal)
    flops = matrix_flops(_here(), resolved.dtype) if device == "here" else GPUS[device].flops
    hours = _flops(footprint) / (utilization * flops * 3600)
    devices = 1 if machine.kind == "cpu" else machine.ranks
    return {
        "device": device,
        "ranks": machine.ranks,
        "settings": {key: value for key, value in resolved.flat().items() if key != "out"},
        "layout": describe_layout(resolved, machine.ranks, device),
        "dense_parameters": student.parameters,
        "parameters": round(goal.parameters),
        "served": serving.foresee(goal, resolved),
        "memory_bytes": {use: round(size) for use, size in footprint.peak().items() if size},
        "available_bytes": machine.memory,
        "offloaded_bytes": round(footprint.offloaded_bytes) if resolved.tokens else 0,
        "checkpoint_bytes": round(disk.checkpoint_bytes(resolved, student)) if resolved.tokens else 0,
        "disk_bytes": round(disk.run_bytes(resolved, student, periodic=True)),
        "utilization": utilization,
        "device_hours": hours,
        "hours": hours / devices,
    }


def describe(result: dict[str, Any]) -> str:
    settings, uses = result["settings"], result["memory_bytes"]
    rows = {
        "size": f"{short(result['dense_parameters'])} → about {short(result['parameters'])} parameters",
        **result["served"],
        "layout": result["layout"],
        "memory a rank": f"{gibibytes(sum(uses.values()))} of {gibibytes(result['available_bytes'])}",
        **{f"  {use}": gibibytes(size) for use, size in uses.items()},
    }
    if result["offloaded_bytes"]:
        rows["offloaded a rank"] = gibibytes(result["offloaded_bytes"])
    if settings["tokens"]:
        rows["a step"] = f"{settings['batch_tokens']:,} tokens, in sequences of {settings['seq_len']:,}"
        rows["a checkpoint"] = gibibytes(result["checkpoint_bytes"])
    rows["disk"] = f"up to {gibibytes(result['disk_bytes'])}, besides the data"
    rows["time"] = (
        f"{result['device_hours']:,.1f} device-hours, or {result['hours']:,.1f} hours, "
        f"if {result['utilization']:.0%} of the peak is reached"
    )
    return f"Calculated for {settings['model']} with {settings['method']}; nothing was run.\n{table(rows)}"


def _first_fit(asked: Settings, placement_on: Callable[[int], Placement], ranks: int | None) -> Footprint:
    teams = [asked.tp] if "tp" in asked.given() else _TEAMS
    for count in [ranks] if ranks else [count * teams[0] for count in _RANKS]:
        fits, need = [], "It would leave no memory to spare."
        for tp in (tp for tp in teams if count % tp == 0):
            try:
                fits.append(_settled(asked.with_defaults({"tp": tp}), placement_on(count)))
            except DoesNotFit as refusal:
                need = refusal.need
        if fits and (not (best := min(fits, key=_drawbacks)).is_tight or ranks):
            return best
    raise UserError(f"No layout of {count} ranks fits. {need}")


def _settled(settings: Settings, placement: Placement) -> Footprint:
    if not settings.data and settings.tokens > recipe.MOST_OWN_TOKENS:  # such a run will have some
        settings = parse_settings(settings.given() | {"data": "DATA"})
    settings = placement.with_layout(placement.with_sizes(settings))
    if settings.tokens:
        settings = recipe.with_schedule(settings, placement.student, settings.batch_tokens, bool(settings.teacher))
    return placement.footprint(settings)


def _drawbacks(layout: Footprint) -> tuple[bool, bool, bool, int]:
    """The worst first."""
    settings = layout.settings
    return (
        layout.is_tight,
        bool(idle_ranks(settings, layout.machine.ranks)),
        bool(settings.runtime.recompute),
        settings.tp,
    )


def _machine(device: str, ranks: int) -> Machine:
    if device == "here":
        return Machine(_here().type, ranks, memory_bytes(_here(), ranks), fast_dtype(_here()))
    return Machine("cuda", ranks, GPUS[device].memory, "bfloat16")


def _here() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _flops(layout: Footprint) -> float:
    settings, student, teacher, outset = layout.settings, layout.student, layout.teacher, layout.outset

    def blocks(model: Architecture) -> float:
        """A token's forward pass, with causal attention."""
        attention = sum(layer.heads for layer in model.layers) * model.head_dim * settings.seq_len
        return 2 * (model.block_parameters + attention)

    def head(model: Architecture) -> float:
        return 2 * model.vocabulary * model.hidden_size

    total = 0.0
    if settings.uses_cocurve and not outset:
        total += (
            protocols.rows_used(settings, settings.seq_len) * settings.seq_len * _CALIBRATION_PASSES * blocks(student)
        )
    if settings.tokens:
        gated = recipe.share_with_gates(settings, outset)
        kept = gated * (1 - settings.sparsity_before_training) + (1 - gated) * (1 - settings.sparsity)
        data_ranks = layout.machine.ranks // settings.tp
        padded = settings.micro_batch * accumulation_steps(settings, data_ranks) * data_ranks / settings.batch_rows
        own = (
            (3 + layout.recomputed(settings.micro_batch, settings.runtime.recompute, settings.runtime.frugal))
            * kept
            * blocks(student)
        )
        own += (3 - settings.train.freeze_embeddings) * head(student)
        total += padded * (settings.tokens - (outset.tokens if outset else 0)) * (own + blocks(teacher) + head(teacher))
    return total
