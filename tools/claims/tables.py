"""The results in Markdown, and the picture of quality against compute."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from claims.runs import Values
from claims.scaling import ARMS, Cell
from dsprune.console import short
from dsprune.report import charts

Cells = Mapping[str, Sequence[Cell]]
_FIGURES = {
    "Steps until the cut": ("cut_step", "{:,.0f}"),
    "Validation KL just after the cut": ("kl_after_cut", "{:.3f}"),
    "Mean size of λ, late in pruning": ("late_lambda", "{:.3g}"),
    "Largest λ₁ or λ₂": ("peak_multiplier", "{:.3g}"),
    "Variance of the loss, late in pruning": ("late_loss_variance", "{:.1e}"),
    "Variance of the gate gradient's norm, late in pruning": ("late_norm_variance", "{:.1e}"),
    "Share of the runs that stalled": ("stalled", "{:.0%}"),
}


def scaling(cells: Cells, budgets: Sequence[int]) -> str:
    def by_budget(title: str, show: Callable[[str, Cell], str]) -> str:
        rows = {name: [show(name, cell) for cell in own] for name, own in cells.items()}
        return _table(title, [f"{steps:,} steps" for steps in budgets], {n: r for n, r in rows.items() if any(r)})

    def mean(key: str, form: str) -> Callable[[str, Cell], str]:
        return lambda _, cell: "" if cell.runs[0].get(key) is None else form.format(statistics.mean(_all(cell, key)))

    def search(name: str, cell: Cell) -> str:
        if not (searched := next(arm.search for arm in ARMS if arm.name == name)):
            return ""
        tried = ", ".join(f"{value:g}: {cell.tried[value]:.3f}" for value in sorted(cell.tried))
        return f"{searched.key}={cell.job[searched.key]:g}" + f" ({tried})" * bool(tried)

    return "\n".join(
        [
            by_budget("Test KL, mean ± standard deviation", lambda _, cell: _spread(_all(cell, "test_kl"))),
            *(by_budget(title, mean(*how)) for title, how in _FIGURES.items()),
            by_budget("Settings chosen, with the validation KL of those tried", search),
        ]
    )


def extrapolation(runs: Sequence[Values]) -> str:
    def row(run: Values) -> list[str]:
        trials = ", ".join(
            f"{each['c_g']:g}: {'>' * (not each['reached'])}{short(each['tokens'])}" for each in run["trials"]
        )
        if "taken" not in run:
            return [trials, "", "", "", "", " ".join(run["doubts"])]
        answer = "{:.3g} ({:.3g} to {:.3g})".format(run["c_g"], *run["interval"])
        taken = ">" * run["stalled"] + short(run["taken"])
        return [
            trials,
            answer,
            short(run["tokens"]),
            taken,
            f"{run['tokens'] / run['taken'] - 1:+.0%}",
            " ".join(run["doubts"]),
        ]

    columns = ["Trials", "c_g", "Tokens foretold", "Taken", "Error", "Doubts"]
    return _table("The budget law", columns, {f"Seed {seed}": row(run) for seed, run in enumerate(runs)})


def edges(ways: Mapping[str, Sequence[Mapping[int, float]]]) -> str:
    sparsities = list(next(iter(ways.values()))[0])
    rows = {name: [_spread([run[each] for run in runs]) for each in sparsities] for name, runs in ways.items()}
    return _table("Test KL of CoCurve", [f"{each}%" for each in sparsities], rows)


def draw_quality(cells: Cells, path: Path) -> None:
    figure, axes = charts.figure("training tokens", "KL from the dense model, on test text", size=(6.4, 3.4))
    for colour, (name, own) in zip(charts.colours(), cells.items(), strict=False):
        tokens, scores = [cell.job["tokens"] for cell in own], [_all(cell, "test_kl") for cell in own]
        is_default = name == ARMS[0].name
        look = {"color": colour, "linewidth": 2.5 if is_default else 1.1, "zorder": 2 + is_default}
        axes.plot(tokens, list(map(statistics.mean, scores)), "o-", ms=3, label=name, **look)
        axes.fill_between(tokens, list(map(min, scores)), list(map(max, scores)), color=colour, alpha=0.12, linewidth=0)
    axes.set_xscale("log")
    axes.set_xticks(tokens, list(map(short, tokens)))
    axes.minorticks_off()
    axes.legend(frameon=False)
    path.write_bytes(charts.svg(figure))


def _all(cell: Cell, key: str) -> list[float]:
    return [run[key] for run in cell.runs]


def _spread(values: Sequence[float]) -> str:
    return f"{statistics.mean(values):.3f}" + (f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else "")


def _table(title: str, columns: Sequence[str], rows: Mapping[str, Iterable[str]]) -> str:
    lines = [["", *columns], ["---"] * (1 + len(columns)), *([name, *cells] for name, cells in rows.items())]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
