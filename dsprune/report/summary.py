"""What a run says before it starts and when it ends."""

from pathlib import Path
from typing import Any

from dsprune.config import Settings
from dsprune.console import gibibytes, short, table
from dsprune.data import Mixture
from dsprune.models.architecture import Architecture
from dsprune.parallel.ds_config import accumulation_steps
from dsprune.parallel.world import World
from dsprune.report.outcome import METHODS, quality_rows, size_rows
from dsprune.units.goal import Goal

_RECOMPUTED = {False: "", True: "activations recomputed", "as-needed": "activations recomputed as needed"}


def trainable_parameters(architecture: Architecture, settings: Settings) -> int:
    return architecture.parameters - architecture.frozen_parameters(settings.train.freeze_embeddings)


def describe_plan(settings: Settings, goal: Goal, stream: Mixture, world: World, served: dict[str, str]) -> str:
    rows = {
        "size": f"{short(goal.origin.parameters)} → about {short(goal.parameters)} parameters "
        f"({settings.sparsity:.1%} of the attention and FFN weights go; FFN widths in multiples of {settings.align})",
        "shape": f"{settings.shape}, {goal.layers} layers, hidden size {goal.hidden_size:,}",
        **served,
        "layout": describe_layout(settings, world.size, world.device.type),
    }
    if goal.origin.family.vision:
        rows["image encoder"] = "its FFN channels share the budget" if goal.vision else "frozen, and kept whole"
    if settings.own_text:
        rows["own text"] = f"{100 * settings.own_text:g}% of the rows are written by the model"
    if settings.uses_cocurve:
        rows["calibration"] = f"{_calibration_plan(settings)}, in sequences of {settings.seq_len:,}"
    if settings.tokens:
        rows |= _training_plan(settings, stream)
    title = f"Pruning {settings.model} with {METHODS[settings.method]}"
    title += f", distilling {settings.teacher}" if settings.teacher else ""
    return "\n".join([title, table(rows), *(f"  note: {note}" for note in stream.notes)])


def describe_layout(settings: Settings, ranks: int, device: str) -> str:
    data_ranks = ranks // settings.tp
    parts = [f"{ranks} × {device}", settings.dtype, f"TP {settings.tp} × DP {data_ranks}" * (settings.tp > 1)]
    if settings.tokens:
        parts += [f"micro-batch {settings.micro_batch}", f"accumulation {accumulation_steps(settings, data_ranks)}"]
        parts.append(_RECOMPUTED[settings.runtime.recompute])
    if idle := idle_ranks(settings, ranks):
        parts.append(f"{idle} ranks without rows (raise --tp or --batch-tokens)")
    return ", ".join(filter(None, parts))


def idle_ranks(settings: Settings, ranks: int) -> int:
    return max(ranks - settings.batch_rows * settings.tp, 0) if settings.tokens else 0


def describe_rehearsal(result: dict[str, Any]) -> str:
    rows = {work: f"{seconds:,.1f} s" for work, seconds in result["seconds"].items()}
    rows["memory a rank"] = (
        f"{gibibytes(result['peak_memory_bytes'])} at most, of {gibibytes(result['available_bytes'])}; "
        f"the plan says {gibibytes(result['planned_memory_bytes'])}"
    )
    rows["disk"] = f"up to {gibibytes(result['disk_bytes'])}, of {gibibytes(result['free_disk_bytes'])} free"
    if speeds := result.get("tokens_per_second"):
        rows["tokens/s"] = ", ".join(f"{speed:,.0f} {stage}" for stage, speed in speeds.items())
        rows["an hour"] = f"{short(result['tokens_per_hour'])} tokens, so the budget takes {result['hours']:,.2f} hours"
    return f"The rehearsal went through, and none of it is kept.\n{table(rows)}"


def _calibration_plan(settings: Settings) -> str:
    cocurve, published = settings.cocurve, settings.published
    measured = f"to {settings.cocurve_stops[-1]:.1%}, with curvature from {short(cocurve.curvature_tokens)} tokens"
    if cocurve.protocol == "published":
        return f"{measured} by {published.route} on the published units, repair: {published.repair}"
    return f"{measured} every {cocurve.step:.0%} and a last refit on {short(cocurve.refit_tokens)}"


def _training_plan(settings: Settings, stream: Mixture) -> dict[str, str]:
    train, digs, sequences = settings.train, settings.digs, settings.batch_rows
    steps = settings.tokens / stream.tokens_in(sequences)
    rows = {
        "budget": f"{short(settings.tokens)} tokens, {steps * sequences / stream.rows_per_epoch:.2f} epochs: "
        f"{int(steps):,} steps of {sequences:,} × {settings.seq_len:,} tokens",
        "weights": f"lr {train.lr:g}, {train.warmup_steps:,} warm-up steps, decay in recovery: {train.lr_decay}; "
        f"embeddings {'frozen' if train.freeze_embeddings else 'trained'}",
    }
    if settings.uses_gates:
        cut_step = int(digs.prune_share * steps * settings.distill_tokens / settings.tokens) + 1
        l0 = [f"l0.{key} {value:g}" for key, value in settings.l0.model_dump(exclude_none=True).items()]
        rule = ", ".join(l0) or f"c_g {digs.c_g or 'paced'}"
        rows["gates"] = f"lr {digs.gate_lr:g}, logits from {digs.initial_logit:g}, noise {digs.noise:g}, {rule}"
        rows["stages"] = (
            f"{train.dense_steps:,} dense steps, pruning until step {cut_step:,}"
            f"{' at the latest' if digs.c_g else ''}, then the cut and recovery"
        )
    if settings.sft.tokens:
        supervised = stream.supervised()
        epochs = settings.sft.tokens / supervised.tokens_in(supervised.rows_per_epoch)
        rows["fine-tuning"] = (
            f"the last {short(settings.sft.tokens)} tokens, {epochs:.2f} epochs, lr {settings.sft.lr:g}"
        )
    return rows


def describe_result(summary: dict[str, Any], folder: Path) -> str:
    rows = size_rows(summary) | quality_rows(summary)
    if summary.get("tokens"):
        rows["training"] = "{tokens:,} tokens, {epochs:.2f} epochs, {tokens_per_second:,.0f} tokens/s".format(**summary)
    rows |= summary.get("served", {})
    if summary.get("warning"):
        rows["warning"] = summary["warning"]
    trust = ", trust_remote_code=True" * summary["needs_remote_code"]
    rows["load it"] = f"{summary['auto_class']}.from_pretrained({str(folder)!r}{trust})"
    return f"Done.\n{table(rows)}"
