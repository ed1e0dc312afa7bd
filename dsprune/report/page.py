"""The report as one HTML file that loads nothing and runs nothing."""

import base64
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from dsprune.console import short
from dsprune.report import charts, plots
from dsprune.report.outcome import METHODS
from dsprune.report.speed import PHASES, speed_ratio
from dsprune.report.verdict import judge
from dsprune.report.view import RunView

_SECTIONS = (
    (plots.kept_by_layer, "What each layer kept", "Until a run has finished: what is open at its last checkpoint."),
    (plots.curves, "Training", "Dotted lines mark the cut. Long curves are averaged over neighbouring steps."),
    (plots.gates, "Gates", "Those in the yellow band are undecided. A healthy run leaves few there."),
    (plots.curvature, "Curvature", "As CoCurve measured it on the dense model. Bright units cost most to remove."),
)


def render(runs: Sequence[RunView]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["as_source"] = lambda figure: base64.b64encode(charts.svg(figure)).decode()
    sections = [(title, note, list(draw(runs))) for draw, title, note in _SECTIONS]
    figures = [_figures(run) for run in runs]
    names = dict.fromkeys(name for own in sorted(figures, key=len, reverse=True) for name in own)
    return environment.get_template("report.html.jinja").render(
        runs=runs,
        colours=[colour for colour, _ in zip(charts.colours(), runs, strict=False)],
        verdicts=[judge(run) for run in runs],
        rows={name: [own.get(name, "") for own in figures] for name in names},
        sections=[section for section in sections if section[2]],
    )


def _figures(run: RunView) -> dict[str, str]:
    settings, summary, showcase = run.settings, run.summary, run.showcase
    model = Path(settings.model)
    rows = {"Model": model.name if model.is_absolute() else settings.model, "Method": METHODS[settings.method]}
    if not summary:
        rows["Sparsity"] = f"{settings.sparsity:.1%} asked for"
        return rows | ({"KL": f"{kl:.3f} so far"} if (kl := run.last("held_out/kl")) is not None else {})
    rows |= {
        "Sparsity": f"{summary['sparsity']:.1%}",
        "Parameters": _change(summary["dense_parameters"], summary["parameters"], short),
        "KL": f"{summary['kl']:.3f}",
        "Perplexity": _change(summary["teacher_perplexity"], summary["perplexity"], "{:,.1f}".format),
        "Top-1 agreement": f"{summary['top1_agreement']:.1%}",
        "Scored on": f"{summary['scored_tokens']:,} held-out tokens" + ", against --teacher" * bool(settings.teacher),
        **{f"KL on its own {kind}": f"{kl:.3f}" for kind, kl in summary["kl_on_own_text"].items()},
    }
    if "missing" in showcase:
        rows["Speed"] = f"Not measured. {showcase['missing']}"
    elif showcase:
        for phase in PHASES:
            dense, pruned = (showcase[role][f"{phase}_tokens_per_second"] for role in ("dense", "pruned"))
            ratio = speed_ratio(showcase["dense"], showcase["pruned"], phase)
            rows[f"{phase.title()} tokens/s"] = f"{dense:,.0f} → {pruned:,.0f}, {ratio}"
        rows["Timed on"] = "{device}, {dtype}, one sequence".format(**showcase)
    return rows | {"Tokens": f"{short(summary['tokens'])} trained, {short(summary['calibration_tokens'])} calibrated"}


def _change(dense: float, pruned: float, show: Callable[[Any], str]) -> str:
    return f"{show(dense)} → {show(pruned)} ({pruned / dense:.2f}×)"
