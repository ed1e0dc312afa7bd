"""The two ways to an answer: running trials, or reading a table of earlier ones."""

import math
import shlex
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from dsprune import files
from dsprune.budget.advice import advise, plot
from dsprune.budget.law import LEAST_TRIALS
from dsprune.budget.table import MOST_TRIALS, Trials, read_table, write_table
from dsprune.config import Settings, flag, flatten, parse_settings
from dsprune.console import say, short
from dsprune.errors import UserError
from dsprune.settings_file import write_settings_file

FORMAT_VERSION = 1
TRIALS, TRIAL_SHARE = 5, 1 / 3
# The planned run has room to arrive a quarter late, and recovers with what is left.
RUN_TOKENS, LATEST_CUT = Fraction(4, 3), 0.95
_REFUSED = "fork", "curvature", "digs.c_g", "digs.prune_share", "sft.tokens"


def fit_budget(
    model: str | Path | None = None,
    *,
    table: str | Path | None = None,
    trials: int | None = None,
    trial_tokens: int | str | None = None,
    c_g: Sequence[float] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """The c_g with which the gates reach the sparsity after `tokens`. Under a launcher, every rank calls it.

    Takes the settings of `prune`, and runs trials in `out`. With a `table` it needs only `tokens`.
    """
    given = {key: value for key, value in flatten({"model": model, **settings}) if value is not None}
    tokens = _count(given.get("tokens", 0))
    if not tokens:
        raise UserError("--tokens is required: how many the gates may take to reach the sparsity, such as 100B.")
    if table:
        for_trials = {"trials": trials, "trial_tokens": trial_tokens, "c_g": c_g}
        return _from_table(Path(table), tokens, given | {key: value for key, value in for_trials.items() if value})
    if "model" not in given:
        raise UserError("Give a MODEL to run trials on, or a --table of earlier ones.")
    limit = _count(trial_tokens) if trial_tokens else round(TRIAL_SHARE * tokens)
    if limit > tokens:
        raise UserError(f"--trial-tokens {limit:,} is more than the --tokens that are being planned.")
    if c_g and (trials or not all(0 < each < math.inf for each in c_g)):
        raise UserError("--c-g takes positive numbers, one for each trial, and so goes without --trials.")
    if not LEAST_TRIALS <= (count := len(set(c_g)) if c_g else trials or TRIALS) <= MOST_TRIALS:
        raise UserError(f"The law needs from {LEAST_TRIALS} to {MOST_TRIALS} trials, not {count}.")
    return _from_trials(_planned_run(given, tokens), tokens, limit, sorted(set(c_g or []), reverse=True), count)


def _from_table(path: Path, tokens: int, given: Mapping[str, Any]) -> dict[str, Any]:
    if unused := sorted(given.keys() - {"tokens", "out", "sparsity"}):
        raise UserError(f"With --table no trials are run, so {_name(unused[0])} does not apply.")
    trials = read_table(path)
    if "sparsity" in given:
        sparsity = parse_settings({"model": "-", "out": "-", "sparsity": given["sparsity"]}).sparsity
        trials = {round(each or sparsity, 9): own for each, own in trials.items() if (each or 0) < sparsity + 1e-9}
        if round(sparsity, 9) not in trials:
            raise UserError(f"{path} has no trials for --sparsity {sparsity:g}.")
    return _write(trials, tokens, Path(given["out"])) if "out" in given else advise(trials, tokens)


def _planned_run(given: Mapping[str, Any], tokens: int) -> Settings:
    """Its c_g is only a mark of the mode until the trials have found one."""
    for key in filter(given.get, _REFUSED):
        raise UserError(f"{_name(key)} does not apply to `budget`.")
    if (method := given.get("method", "digs")) not in ("digs", "cocurve+digs"):
        raise UserError(f"--method {method} has no c_g. Use digs or cocurve+digs.")
    planned = {"method": method, "tokens": math.ceil(RUN_TOKENS * tokens), "digs.prune_share": LATEST_CUT}
    return parse_settings({**given, **planned, "digs.c_g": 1})


def _from_trials(planned: Settings, tokens: int, limit: int, values: list[float], count: int) -> dict[str, Any]:
    from dsprune.budget.trials import Trials, check_trials
    from dsprune.jobs import write_own_text
    from dsprune.opening import begin, opened
    from dsprune.recipe import rounded
    from dsprune.run_folder import RunFolder

    out, config = Path(planned.out), Path(planned.out) / "config.yaml"
    if out.exists() and not (out / "trials").is_dir() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"--out {out} exists and holds no trials. Name a new or empty folder.")
    if (before := (RunFolder(out / "trials").begun_with() or {}).get("tokens", planned.tokens)) != planned.tokens:
        raise UserError(
            f"{out} holds trials for --tokens {int(before / RUN_TOKENS)}. For another budget name another --out, "
            f"or give --table {out / 'trials.csv'}."
        )
    # Milestones are read off the trials' curves, so they may change from one start to the next.
    with opened(parse_settings(planned.given() | {"milestones": [], "out": out / "trials"})) as (job, run, world):
        check_trials(job, limit, planned.milestones)
        say(f"Planning a run of {short(planned.tokens)} tokens, from {count} trials of up to {short(limit)} each.")
        begin(job, run, world)
        write_own_text(job, world)
        trials = Trials(job, run, world, limit)
        found = trials.by_sparsity(values or trials.climb_down(count), planned.milestones)

        def conclude() -> dict[str, Any]:
            write_table(out / "trials.csv", found)
            advice = _write(found, tokens, out)
            if advice["supported"]:
                chosen = job.settings.given() | {"digs.c_g": rounded(advice["c_g"]), "milestones": planned.milestones}
                write_settings_file(config, parse_settings(chosen).model_dump(mode="json", exclude={"out"}))
                advice["command"] = f"dsprune prune --config {shlex.quote(str(config))} --out RUN"
            return advice

        return world.on_main(conclude)


def _write(trials: Trials, tokens: int, folder: Path) -> dict[str, Any]:
    if folder.is_file():
        raise UserError(f"--out {folder} is a file. Name a folder.")
    advice = advise(trials, tokens)
    files.write_json(folder / "budget.json", {"format_version": FORMAT_VERSION} | advice)
    plot(advice, folder / "budget.svg")
    return advice | {"plot": str(folder / "budget.svg")}


def _count(value: Any) -> int:
    return parse_settings({"model": "-", "out": "-", "sparsity": 0.5, "tokens": value}).tokens


def _name(key: str) -> str:
    return "MODEL" if key == "model" else key if "." in key else flag(key)
