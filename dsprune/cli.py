"""The commands. Each command imports what it needs only once its arguments are sound."""

import argparse
import json
import os
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any

from dsprune.arguments import FLAGS, parser
from dsprune.errors import LostRank, UserError, blaming
from dsprune.forking import settings_from
from dsprune.settings_file import parse_yaml, read_settings_file


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    _quieten_libraries()
    try:
        options = parser().parse_args([word for word in arguments if not word.startswith("--local_rank=")])
        _COMMANDS[options.command](options)
    except (UserError, OSError) as error:
        # Most errors are raised on all ranks. The others wait, lest the launcher kill the first before it speaks.
        if os.environ.get("LOCAL_RANK", "0") == "0" or isinstance(error, OSError | LostRank):
            print(f"dsprune: {error}", file=sys.stderr, flush=True)
        else:
            time.sleep(3)
        sys.exit(error.exit_status if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def _given(options: argparse.Namespace) -> dict[str, Any]:
    values = read_settings_file(options.config) if options.config else {}
    values |= {key: value for key in ["model", *FLAGS] if (value := getattr(options, key)) is not None}
    for assignment in options.set:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes KEY=VALUE, not {assignment}.")
        with blaming(f"--set {assignment}"):
            values[key] = parse_yaml(text)
    return values


def _prune(options: argparse.Namespace) -> None:
    settings = settings_from(_given(options))
    from dsprune.pipeline import prune_with

    prune_with(settings, options.dry_run)


def _plan(options: argparse.Namespace) -> None:
    settings = settings_from({"out": "unused"} | _given(options))
    from dsprune.planning import describe, plan_with

    result = plan_with(settings, options.device, options.ranks, options.utilization)
    print(json.dumps(result) if options.json else describe(result))


def _budget(options: argparse.Namespace) -> None:
    from dsprune.budget.advice import describe
    from dsprune.budget.command import fit_budget
    from dsprune.console import say

    own = {name: getattr(options, name) for name in ("table", "trials", "trial_tokens", "c_g")}
    result = fit_budget(**_given(options) | own)
    say(json.dumps(result) if options.json else describe(result))


def _report(options: argparse.Namespace) -> None:
    from dsprune.reporting import write_report

    print(f"The report is {write_report(*options.runs, out=options.out, measure=options.measure)}")


def _evaluate(options: argparse.Namespace) -> None:
    from dsprune.evaluation import describe, evaluate

    result = evaluate(**{name: value for name, value in vars(options).items() if name not in ("command", "json")})
    print(json.dumps(result) if options.json else describe(result))


def _export(options: argparse.Namespace) -> None:
    from dsprune.exporting import describe, export_model

    print(describe(export_model(**{name: value for name, value in vars(options).items() if name != "command"})))


def _build(options: argparse.Namespace) -> None:
    from dsprune import data
    from dsprune.models.tokenizer import open_tokenizer

    data.check_sources(options.sources)
    tokenizer = open_tokenizer(options.tokenizer)
    choices = {name: getattr(options, name) for name in ("field", "workers", "trust_ids")}
    choices |= {"imaging": _imaging(options)} if options.action == "pack" else {}
    print(getattr(data, options.action)(options.sources, tokenizer, options.out, **choices))


def _inspect(options: argparse.Namespace) -> None:
    from dsprune.data import inspect
    from dsprune.models.tokenizer import open_tokenizer

    tokenizer = open_tokenizer(options.tokenizer) if options.tokenizer else None
    imaging = _imaging(options) if options.tokenizer else None
    print(inspect(options.sources, tokenizer, field=options.field, samples=options.samples, imaging=imaging))


def _imaging(options: argparse.Namespace) -> Any:
    from dsprune.data import Imaging
    from dsprune.models.folder import fetch_description

    return Imaging.of(fetch_description(options.tokenizer), options.max_pixels, options.most_bad)


_COMMANDS = {
    "prune": _prune,
    "plan": _plan,
    "budget": _budget,
    "eval": _evaluate,
    "report": _report,
    "export": _export,
    "data": lambda options: _inspect(options) if options.action == "inspect" else _build(options),
}


def _quieten_libraries() -> None:
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch|deepspeed")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if os.environ.get("LOCAL_RANK", "0") != "0" or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
