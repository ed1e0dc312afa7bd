"""The command line's arguments and their help."""

import argparse
from pathlib import Path
from typing import Any, get_args

import dsprune
from dsprune.config import MOST_COUNTED, ExportFormat, Padding, StoredType, flag, parse_count, schema
from dsprune.errors import UserError
from dsprune.gpus import GPUS

# The settings that have a flag, by need, each with what its value is called.
_GROUPS = {
    "where the result goes": {"out": "FOLDER"},
    "how small (give one)": {"sparsity": "SHARE", "params": "COUNT", "target_config": "MODEL"},
    "where it has to run": {"shape": "SHAPE", "runtimes": "RUNTIME", "serving_tp": "GPUS"},
    "what it should stay good at": {"data": "SOURCE", "data_weights": "WEIGHT", "field": "NAME", "own_text": "SHARE"},
    "how much effort to spend": {"tokens": "COUNT", "method": "METHOD", "teacher": "MODEL"},
    "a shallower or narrower model, and other sizes": {"layers": "N", "hidden_size": "N", "milestones": "SHARE"},
    "building on an earlier run": {"fork": "CHECKPOINT", "curvature": "RUN"},
    "speed and memory (chosen for you unless given)": {
        "seq_len": "N",
        "batch_tokens": "COUNT",
        "micro_batch": "N",
        "tp": "GPUS",
        "dtype": "TYPE",
        "ds_config": "FILE",
    },
    "everything else": {"checkpoint_every": "WHEN", "seed": "N"},
}
FLAGS = [key for group in _GROUPS.values() for key in group]
_LISTS = ("data", "data_weights", "milestones", "runtimes")
_ARRIVAL = "Tokens after which the sparsity is reached. The planned run gets a third more, for recovery."
_PRUNE = """\
Make a model smaller by removing the attention heads and feed-forward channels that
it needs least. If a run is stopped, the same command goes on where it was.

examples:
  Remove 30%, in minutes, with no data and no training:
    dsprune prune HuggingFaceTB/SmolLM2-135M-Instruct --sparsity 0.3 --out run

  Keep it good at your own task, and let it train a little to recover:
    dsprune prune ./my-model --sparsity 0.2 --data chats.jsonl --tokens 5M --out run

  Get a model that loads without custom code and serves well in vLLM:
    dsprune prune ./my-model --params 6B --shape uniform --for vllm --out run

  Use eight GPUs:
    deepspeed --num_gpus 8 --module dsprune prune ./my-model --sparsity 0.3 \\
        --data corpus/ --tokens 1B --out run"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> Any:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parser() -> argparse.ArgumentParser:
    """What it parses has the command's name as `command`."""
    main = _Parser(prog="dsprune", description="Make a language or vision-language model smaller.")
    main.add_argument("--version", action="version", version=f"dsprune {dsprune.__version__}")
    commands = main.add_subparsers(required=True, metavar="COMMAND", dest="command", prog="dsprune")
    for add in _add_prune, _add_plan, _add_budget, _add_eval, _add_report, _add_export, _add_data:
        add(commands)
    return main


def _add_prune(commands: Any) -> None:
    prune = commands.add_parser(
        "prune",
        help="prune a model; the same command again resumes",
        usage="%(prog)s MODEL --sparsity SHARE --out FOLDER [options]",
        description=_PRUNE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    last = _add_settings(prune)
    last.add_argument("--dry-run", action="store_true", help="Try each stage briefly, and say how long the run takes.")


def _add_plan(commands: Any) -> None:
    plan = commands.add_parser(
        "plan",
        help="calculate memory, disk and hours for a prune command, and a layout",
        usage="%(prog)s MODEL --sparsity SHARE [--device GPU] [options of prune]",
    )
    plan.add_argument("--device", choices=[*GPUS, "here"], default="h100", help="By default h100.")
    plan.add_argument("--ranks", type=_count, help="By default, the fewest that fit.")
    plan.add_argument("--utilization", type=float, default=0.4, help="Share of the peak FLOP/s that is assumed.")
    plan.add_argument("--json", action="store_true", help="Print JSON instead of a table.")
    _add_settings(plan)


def _add_budget(commands: Any) -> None:
    budget = commands.add_parser(
        "budget",
        help="find the c_g with which DIGS reaches the sparsity after --tokens",
        usage="%(prog)s (MODEL --sparsity SHARE --out FOLDER | --table CSV) --tokens COUNT [options]",
    )
    budget.add_argument("--table", type=Path, metavar="CSV", help="Earlier trials, instead of running any.")
    budget.add_argument("--trials", type=_count, help="How many to run. By default 5.")
    budget.add_argument("--trial-tokens", type=_count, help="Most tokens of one. By default a third of --tokens.")
    budget.add_argument(
        "--c-g", type=float, nargs="+", help="The values to try. By default each follows from the last."
    )
    budget.add_argument("--json", action="store_true", help="End with a line of JSON instead of a table.")
    _add_settings(budget, tokens=_ARRIVAL)


def _add_settings(command: argparse.ArgumentParser, **other_help: str) -> Any:
    """Returns the last group."""
    command.add_argument("model", nargs="?", metavar="MODEL", help=_help("model"))
    for title, keys in _GROUPS.items():
        group = command.add_argument_group(title)
        for key, value in keys.items():
            many: dict[str, Any] = {"nargs": "+", "action": "extend"} if key in _LISTS else {}
            group.add_argument(flag(key), dest=key, metavar=value, help=other_help.get(key) or _help(key), **many)
    group.add_argument("--config", type=Path, metavar="FILE", help="Settings in YAML, such as a run's config.yaml.")
    group.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="Any setting of docs/settings.md."
    )
    return group


def _add_eval(commands: Any) -> None:
    evaluate = commands.add_parser("eval", help="compare a pruned model with the dense one: quality, size and speed")
    evaluate.add_argument("pruned", metavar="RUN_OR_MODEL")
    evaluate.add_argument("--dense", metavar="MODEL", help="By default, the model that the run began with.")
    evaluate.add_argument("--data", nargs="+", action="extend", help="By default, the run's held-out part.")
    evaluate.add_argument("--field", help=_help("field"))
    evaluate.add_argument("--seq-len", type=_count, help="By default the run's, or 256.")
    evaluate.add_argument("--tokens", type=_count, default=65536, help="Most tokens scored.")
    evaluate.add_argument("--dtype", choices=["float32", "bfloat16"])
    evaluate.add_argument("--tasks", nargs="+", action="extend", default=[], help="Also these tasks of lm-eval.")
    evaluate.add_argument("--include-path", metavar="FOLDER", help="Your own lm-eval tasks. Their code is run.")
    evaluate.add_argument("--limit", type=_count, help="Most examples of each task.")
    evaluate.add_argument("--batch-size", type=_count, default=8, help="Examples of a task that are run at once.")
    evaluate.add_argument("--shots", type=int, help="Examples in each prompt. By default the task's own number.")
    evaluate.add_argument("--json", action="store_true", help="Print JSON instead of a table.")


def _add_report(commands: Any) -> None:
    report = commands.add_parser("report", help="write a page about one run, finished or not, or several side by side")
    report.add_argument("runs", nargs="+", metavar="RUN")
    report.add_argument("--out", type=Path, help="By default RUN/report.html, or for several runs report.html.")
    report.add_argument(
        "--no-measure", dest="measure", action="store_false", help="Load no model for speeds and samples."
    )


def _add_export(commands: Any) -> None:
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
    export.add_argument("--inexact", action="store_true", help="Accept an export whose answers may differ.")
    export.add_argument("--no-check", dest="check", action="store_false", help="Do not compare it with its source.")


def _add_data(commands: Any) -> None:
    data = commands.add_parser("data", help="pack, index or inspect data").add_subparsers(
        required=True, metavar="COMMAND", dest="action"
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
        command.add_argument("--max-pixels", type=_count, help=_help("images.max_pixels"))
        bad = schema()["images.most_bad"]
        command.add_argument("--most-bad", type=float, default=bad.default, help=bad.description)
    for command in pack, index, inspect:
        command.add_argument("sources", nargs="+", metavar="FILE")
        command.add_argument("--tokenizer", metavar="MODEL", required=command is not inspect)
        command.add_argument("--field", help=_help("field"))


def _help(key: str) -> str:
    return schema()[key].description.replace("`", "").replace("%", "%%")


def _count(text: str) -> int:
    try:
        count = parse_count(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if not 1 <= count <= MOST_COUNTED or count % 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 to {MOST_COUNTED:,}")
    return int(count)
