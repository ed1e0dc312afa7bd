"""From trials to an answer: as figures, in words and as a plot."""

from pathlib import Path
from typing import Any

import numpy as np

from dsprune import files
from dsprune.budget.law import MOST_ERROR, Law, Trial, estimate
from dsprune.budget.table import Trials
from dsprune.console import short, table


def advise(trials: Trials, tokens: int) -> dict[str, Any]:
    """One fit for each sparsity. The highest gives the answer."""
    fits = []
    for sparsity in sorted(trials, key=lambda each: each or 0):
        found = estimate(trials[sparsity], tokens)
        fits.append(
            {"sparsity": sparsity, "supported": not found.doubts, **found._asdict()}
            | {"law": found.law and found.law._asdict(), "trials": [each._asdict() for each in trials[sparsity]]}
        )
    return {"tokens": tokens, **fits[-1], "milestones": fits[:-1]}


def describe(advice: dict[str, Any]) -> str:
    rows = {"trials": ", ".join(_describe_trial(Trial(**each)) for each in advice["trials"])}
    if law := advice["law"]:
        rows["law"] = (
            f"tokens = {law['a']:.3g} · c_g^−{law['m']:.3f} {'−' if law['b'] < 0 else '+'} {short(abs(law['b']))}, "
            f"within {advice['worst_error']:.0%} of every trial"
        )
    if c_g := advice["c_g"]:
        rows["c_g"] = "{:.3g}, with a 90% interval from {:.3g} to {:.3g}".format(c_g, *advice["interval"])
        for each in advice["milestones"]:
            if each["c_g"] and each["worst_error"] <= MOST_ERROR:
                rows[f"passes {each['sparsity']:.1%}"] = f"after about {short(Law(**each['law']).tokens(c_g))} tokens"
    rows |= {name: advice[key] for name, key in (("plot", "plot"), ("run it", "command")) if key in advice}
    goal = f"{advice['sparsity']:.1%}" if advice["sparsity"] else "the sparsity"
    doubts = ["The trials cannot support this extrapolation:"] * bool(advice["doubts"])
    doubts += [f"  {doubt}" for doubt in advice["doubts"]]
    return "\n".join([f"To reach {goal} after {short(advice['tokens'])} tokens:", table(rows), *doubts])


def plot(advice: dict[str, Any], path: Path) -> None:
    from dsprune.report import charts

    figure, axes = charts.figure("c_g", "tokens until the sparsity is reached", size=(6.4, 4.2))
    axes.set(xscale="log", yscale="log")
    for colour, fit in zip(charts.colours(), [advice, *advice["milestones"]], strict=False):
        c_g, tokens, reached = np.array([[*trial.values()] for trial in fit["trials"]]).T
        label = f"{fit['sparsity']:.1%}" if fit["sparsity"] else "trials"
        axes.plot(c_g[reached == 1], tokens[reached == 1], "o", color=colour, label=label)
        if not reached.all():
            axes.plot(c_g[reached == 0], tokens[reached == 0], "^", color=colour, mfc="none", label=f"{label}, stopped")
        if fit["c_g"]:
            ends = [*c_g, advice["c_g"] or fit["c_g"]]
            values = np.geomspace(min(ends), max(ends))
            axes.plot(values, list(map(Law(**fit["law"]).tokens, values)), color=colour, linewidth=1)
    axes.axhline(advice["tokens"], color="grey", linestyle=":", label="budget")
    if advice["c_g"]:
        axes.plot(advice["interval"], [advice["tokens"]] * 2, "|-", color="black", label="90% interval")
        axes.plot(advice["c_g"], advice["tokens"], "*", color="black", markersize=11)
    axes.set_title("" if advice["supported"] else "The trials cannot support this extrapolation")
    axes.yaxis.set_major_formatter(lambda value, _: short(value))
    axes.legend()
    with files.atomic(path) as partial:
        partial.write_bytes(charts.svg(figure))


def _describe_trial(trial: Trial) -> str:
    return f"{trial.c_g:g}: {'over ' * (not trial.reached)}{short(trial.tokens)}"
