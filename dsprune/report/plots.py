"""A report's plots. Runs are told apart by colour alone, so no text of the user's is drawn."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from dsprune.console import short
from dsprune.digs.gates import UNDECIDED_WITHIN
from dsprune.report import charts
from dsprune.report.view import RunView

_POINTS, _COLUMNS, _WIDEST_LOGIT = 300, 256, 12
_CURVES = {
    "gates/sparsity": ("Sparsity of the gates", "linear"),
    "gates/lambda": ("λ", "symlog"),
    "gates/undecided": ("Undecided gates", "linear"),
    "train/loss": ("Training loss", "linear"),
    "held_out/kl": ("Held-out KL", "linear"),
}
_SHARES = "gates/sparsity", "gates/undecided"


class Plot(NamedTuple):
    caption: str
    figure: Figure
    run: int | None = None  # if it shows one alone


def kept_by_layer(runs: Sequence[RunView]) -> Iterator[Plot]:
    for kind, label in ("channels", "FFN channels"), ("heads", "Query heads"), ("groups", "KV groups"):
        figure, axes = charts.figure("layer of the dense model", "kept")
        for colour, run in zip(charts.colours(), runs, strict=False):
            if run.kept is not None:
                parts = [getattr(layer, kind) for layer in run.units.split(run.units.nested(run.kept.float()))]
                shares = [part.mean().item() for part in parts]
                edges = np.arange(len(shares) + 1) - 0.5
                axes.stairs(shares, edges, color=colour, fill=len(runs) == 1, baseline=0, linewidth=1.5, alpha=0.8)
        axes.set_ylim(0, 1.03)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        if axes.patches:
            yield Plot(label, figure)


def curves(runs: Sequence[RunView]) -> Iterator[Plot]:
    for name, (caption, scale) in _CURVES.items():
        shown = [
            (colour, run)
            for colour, run in zip(charts.colours(), runs, strict=False)
            if {name, "train/tokens"} <= run.curves.keys()
        ]
        if not shown:
            continue
        figure, axes = charts.figure("tokens", "")
        for colour, run in shown:
            steps, values = run.curves[name]
            spent = run.curves["train/tokens"]
            tokens = np.interp(steps, [0, *spent.steps], [0, *spent.values])
            axes.plot(_means(tokens, _POINTS), _means(values, _POINTS), "o-", color=colour, ms=3 * (len(steps) < 30))
            if cut := run.summary.get("cut_tokens"):
                axes.axvline(cut, color=colour, linestyle=":", linewidth=1)
        axes.set(yscale=scale, xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.xaxis.set_major_formatter(lambda value, _: short(value))
        if name in _SHARES:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        yield Plot(caption, figure)


def gates(runs: Sequence[RunView]) -> Iterator[Plot]:
    for number, (colour, run) in enumerate(zip(charts.colours(), runs, strict=False)):
        if run.logits is not None:
            figure, axes = charts.figure("logit: closed to the left, open to the right", "gates")
            axes.axvspan(-UNDECIDED_WITHIN, UNDECIDED_WITHIN, color="#ffe9b0")
            logits = run.logits.clamp(-_WIDEST_LOGIT, _WIDEST_LOGIT).numpy()
            axes.stairs(*np.histogram(logits, 60, (-_WIDEST_LOGIT, _WIDEST_LOGIT)), color=colour, fill=True)
            yield Plot(
                "Gates at the cut" if "cut_step" in run.summary else "Gates at the last checkpoint", figure, number
            )


def curvature(runs: Sequence[RunView]) -> Iterator[Plot]:
    for number, run in enumerate(runs):
        if "alone" in run.curvature:
            layers = run.units.split(run.curvature["alone"])
            channels = _rows([layer.channels.sort(descending=True).values for layer in layers], _COLUMNS)
            heads = _rows([layer.heads.flatten() for layer in layers], _COLUMNS)
            label = "FFN channels, most valuable first"
            yield Plot("KL of removing one FFN channel", _map(channels, label, "layer", PercentFormatter), number)
            yield Plot("KL of removing one query head", _map(heads, "head", "layer"), number)
        elif "sum" in run.curvature:
            fisher = (run.curvature["sum"] / run.curvature["counts"][1]).abs().numpy()
            yield Plot("Size of the Fisher matrix's entries", _map(fisher, "unit", "unit"), number)


def _means(values: np.ndarray, most: int) -> np.ndarray:
    return np.array([part.mean() for part in np.array_split(values, min(len(values), most))])


def _rows(vectors: list[Tensor], most: int) -> np.ndarray:
    """Layers that are narrower than the widest end in blanks."""
    padded = torch.nn.utils.rnn.pad_sequence(vectors, batch_first=True, padding_value=torch.nan).numpy()
    return np.stack([_means(row, most) for row in padded]) if padded.size else np.full((1, 1), np.nan)


def _map(values: np.ndarray, across: str, up: str, ticks: Callable[[float], PercentFormatter] | None = None) -> Figure:
    figure, axes = charts.figure(across, up)
    positive = values[values > 0]
    low, high = np.quantile(positive, [0.01, 1]) if len(positive) else (1e-9, 1)
    picture = axes.imshow(
        np.maximum(values, low), norm=LogNorm(low, high), aspect="auto", origin="lower", interpolation="nearest"
    )
    figure.colorbar(picture)
    axes.grid(False)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True))
    if ticks:
        axes.set_xticks(np.linspace(0, values.shape[1] - 1, 5))
        axes.xaxis.set_major_formatter(ticks(values.shape[1] - 1))
    return figure
