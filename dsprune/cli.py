"""The command line. Each command imports what it needs only once its arguments are sound."""

import argparse
import json
import os
import sys
import time
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_args

import yaml

from dsprune.config import ExportFormat, Padding, StoredType, flag, parse_count, read_settings_file, schema
from dsprune.errors import LostRank, UserError, blaming
from dsprune.forking import settings_from
from dsprune.gpus import GPUS

_LISTS = ("data", "data_weights", "milestones", "runtimes")
_ARRIVAL = "Tokens after which the sparsity is reached. The planned run gets a third more, for recovery."
FLAGS = [key for key in schema() if "." not in key and key not in ("model", "align")]


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    _quieten_libraries()
    try:
        options = _parser().parse_args([word for word in arguments if not word.startswith("--local_rank=")])
        options.command(options)
    except (UserError, OSError) as error:
        # Most errors are raised on all ranks. The others wait, lest the launcher kill the first before it speaks.
        if os.environ.get("LOCAL_RANK", "0") == "0" or isinstance(error, OSError | LostRank):
            print(f"dsprune: {error}", file=sys.stderr, flush=True)
        else:
            time.sleep(3)
        sys.exit(error.exit_status if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> Any:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dsprune", description="Make a language or vision-language model smaller.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    prune = commands.add_parser("prune", help="prune a model; the same command again resumes")
    prune.add_argument("--dry-run", action="store_true", help="Rehearse each kind of work, and time it.")
    prune.set_defaults(command=_prune)
    plan = commands.add_parser("plan", help="calculate memory, disk and hours for a prune command, and a layout")
    plan.add_argument("--device", choices=[*GPUS, "here"], default="h100", help="By default h100.")
    plan.add_argument("--ranks", type=_count, help="By default, the fewest that fit.")
    plan.add_argument("--utilization", type=float, default=0.4, help="Share of the peak FLOP/s that is assumed.")
    plan.add_argument("--json", action="store_true", help="Print JSON instead of a table.")
    plan.set_defaults(command=_plan)
    budget = commands.add_parser("budget", help="find the c_g with which DIGS reaches the sparsity after --tokens")
    budget.add_argument("--table", type=Path, metavar="CSV", help="Earlier trials, instead of running any.")
    budget.add_argument("--trials", type=_count, help="How many to run. By default 5.")
    budget.add_argument("--trial-tokens", type=_count, help="Most tokens of one. By default a third of --tokens.")
    budget.add_argument(
        "--c-g", type=float, nargs="+", help="The values to try. By default each follows from the last."
    )
    budget.add_argument("--json", action="store_true", help="End with a line of JSON instead of a table.")
    budget.set_defaults(command=_budget)
    fields = schema()
    for command in prune, plan, budget:
        command.add_argument("model", nargs="?", metavar="MODEL", help=fields["model"].description)
        for key in FLAGS:
            many: dict[str, Any] = {"nargs": "+", "action": "extend"} if key in _LISTS else {}
            command.add_argument(
                flag(key),
                dest=key,
                help=_ARRIVAL if (command, key) == (budget, "tokens") else fields[key].description,
                **many,
            )
        command.add_argument("--config", type=Path, metavar="FILE", help="Settings in YAML, such as a config.yaml.")
        command.add_argument("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="Any setting.")

    evaluate = commands.add_parser("eval", help="compare a pruned model with the dense one: quality, size and speed")
    evaluate.add_argument("pruned", metavar="RUN_OR_MODEL")
    evaluate.add_argument("--dense", metavar="MODEL", help="By default, the model that the run began with.")
    evaluate.add_argument("--data", nargs="+", action="extend", help="By default, the run's held-out part.")
    evaluate.add_argument("--field", help=fields["field"].description)
    evaluate.add_argument("--seq-len", type=_count, help="By default the run's, or 256.")
    evaluate.add_argument("--tokens", type=_count, default=65536, help="Most tokens scored.")
    evaluate.add_argument("--dtype", choices=["float32", "bfloat16"])
    evaluate.add_argument("--tasks", nargs="+", action="extend", default=[], help="Also these tasks of lm-eval.")
    evaluate.add_argument("--include-path", metavar="FOLDER", help="Your own lm-eval tasks. Their code is run.")
    evaluate.add_argument("--limit", type=_count, help="Most examples of each task.")
    evaluate.add_argument("--batch-size", type=_count, default=8, help="Examples of a task that are run at once.")
    evaluate.add_argument("--shots", type=int, help="Examples in each prompt. By default the task's own number.")
    evaluate.add_argument("--json", action="store_true", help="Print JSON instead of a table.")
    evaluate.set_defaults(command=_evaluate)

    report = commands.add_parser("report", help="write a page about one run, finished or not, or several side by side")
    report.add_argument("runs", nargs="+", metavar="RUN")
    report.add_argument("--out", type=Path, help="By default RUN/report.html, or for several runs report.html.")
    report.add_argument(
        "--no-measure", dest="measure", action="store_false", help="Load no model for speeds and samples."
    )
    report.set_defaults(command=_report)

    export = commands.add_parser(
        "export", help="write a run, model or checkpoint for transformers, llama.cpp or Megatron"
    )
    export.add_argument("source", metavar="SOURCE", help="A run, a model, or a checkpoint: ours, Megatron's or ZeRO's.")
    export.add_argument("--out", type=Path, required=True, help="A new folder, or for gguf a new file.")
    export.add_argument("--format", choices=get_args(ExportFormat), help="By default hf, or gguf if --out ends so.")
    export.add_argument(
        "--pad", choices=get_args(Padding), help="With hf, add zeros: up to a stock config, or for vLLM."
    )
    export.add_argument("--tp", type=_count, help="GPUs that it must split over, for megatron (2) or --pad vllm (1).")
    export.add_argument("--mask", type=Path, metavar="FILE", help="Remove the units that this JSON file lists.")
    export.add_argument("--sparsity", type=float, help="Where to cut a checkpoint. By default, where its gates stand.")
    export.add_argument("--like", metavar="MODEL", help="The config and tokenizer of a Megatron or ZeRO checkpoint.")
    export.add_argument("--dtype", choices=get_args(StoredType), help="By default, the original model's.")
    export.add_argument("--no-check", dest="check", action="store_false", help="Do not compare it with its source.")
    export.set_defaults(command=_export)

    data = commands.add_parser("data", help="pack, index or inspect data").add_subparsers(
        required=True, metavar="COMMAND"
    )
    pack = data.add_parser("pack", help="tokenize files into indexed shards")
    index = data.add_parser("index", help="index Megatron, Parquet or WebDataset files, to use them in place")
    for command in pack, index:
        command.add_argument("--out", type=Path, required=True)
        command.add_argument("--workers", type=_count, help="By default, one a core.")
        command.add_argument("--trust-ids", action="store_true", help="Do not test for another tokenizer's ids.")
    inspect = data.add_parser("inspect", help="show what is in files or shards, with the loss mask")
    inspect.add_argument("--samples", type=_count, default=3)
    for command in pack, inspect:
        command.add_argument("--max-pixels", type=_count, help=fields["images.max_pixels"].description)
        bad = fields["images.most_bad"]
        command.add_argument("--most-bad", type=float, default=bad.default, help=bad.description)
    for command, action in (pack, partial(_build, "pack")), (index, partial(_build, "index")), (inspect, _inspect):
        command.add_argument("sources", nargs="+", metavar="FILE")
        command.add_argument("--tokenizer", metavar="MODEL", required=command is not inspect)
        command.add_argument("--field", help=fields["field"].description)
        command.set_defaults(command=action)
    return parser


def _given(options: argparse.Namespace) -> dict[str, Any]:
    values = read_settings_file(options.config) if options.config else {}
    values |= {key: value for key in ["model", *FLAGS] if (value := getattr(options, key)) is not None}
    for assignment in options.set:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes KEY=VALUE, not {assignment}.")
        with blaming(f"--set {assignment}"):
            values[key] = yaml.safe_load(text)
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


def _build(how: str, options: argparse.Namespace) -> None:
    from dsprune import data
    from dsprune.models.tokenizer import open_tokenizer

    data.check_sources(options.sources)
    tokenizer = open_tokenizer(options.tokenizer)
    choices = {name: getattr(options, name) for name in ("field", "workers", "trust_ids")}
    choices |= {"imaging": _imaging(options)} if how == "pack" else {}
    print(getattr(data, how)(options.sources, tokenizer, options.out, **choices))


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


def _count(text: str) -> int:
    try:
        count = parse_count(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if count < 1 or count % 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number")
    return int(count)


def _quieten_libraries() -> None:
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch|deepspeed")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if os.environ.get("LOCAL_RANK", "0") != "0" or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
