"""Whether the law, fitted on short trials, foretells a run three times as long as the longest."""

from pathlib import Path

import dsprune
from claims.runs import Bench, Values
from dsprune.run_folder import RunFolder

LONGER = 3


def measure(bench: Bench, steps: int, batch_tokens: int, seeds: int) -> list[Values]:
    """`steps` is the budget for which the trials are run."""
    jobs = [{"tokens": steps * batch_tokens, "batch_tokens": batch_tokens, "seed": seed} for seed in range(seeds)]
    return bench.each(_foretell_and_run, [job | {"digs.shrink": False} for job in jobs], kind="law,")


def _foretell_and_run(settings: Values, out: Path) -> Values:
    trials = dsprune.fit_budget(out=out / "budget", **settings)["trials"]
    longest = max(trial["tokens"] for trial in trials if trial["reached"])
    advice = dsprune.fit_budget(table=out / "budget" / "trials.csv", tokens=LONGER * longest)
    if not advice["c_g"]:
        return advice
    planned = RunFolder(out / "budget" / "trials").begun_with() | {"digs.c_g": advice["c_g"]}
    summary = dsprune.prune(out=out / "run", **settings | planned)
    return advice | {"taken": summary["cut_tokens"], "stalled": summary["stalled"]}
