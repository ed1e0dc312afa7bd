"""Measure dsprune beside plain distillation under ZeRO-3, on this machine's CPU or GPUs.

    python tools/bench.py [MEASUREMENT ...] [--model NAME | --config FOLDER] [--data FILE] [--set KEY=VALUE ...]

By default a CPU works on SmolLM2-135M, and a GPU on random weights in Qwen2.5-3B's shape. Each measurement has
processes of its own, and prints a line of JSON.
"""

import argparse
import json
import multiprocessing
import os
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from benchmarks import baseline, commands, inputs, loss, training
from benchmarks.timing import Values

ON_GPU = torch.cuda.is_available()
SETTINGS = {"sparsity": 0.3, "seq_len": 256, "tokens": "250k", "batch_tokens": 2048}
if ON_GPU:
    SETTINGS = {"sparsity": 0.4, "seq_len": 2048, "tokens": "1B", "batch_tokens": 2**16}
SETTINGS |= {"dtype": "bfloat16", "own_text": 0, "train.freeze_embeddings": True}
USUAL = ["baseline", "gates", "recovery", "loss"] if ON_GPU else ["baseline", "baseline+heap", "digs", "recovery"]


def measurements(options: argparse.Namespace) -> dict[str, Callable[[Values], Values | list[Values]]]:
    plain = partial(baseline.measure, steps=options.steps, layouts=options.layouts)
    return {
        "baseline": plain,
        "baseline+heap": partial(plain, reuse_heap=True),
        "digs": training.whole_run,
        "gates": partial(training.gates, steps=options.steps),
        "recovery": partial(training.recovery, steps=options.steps, student=options.student),
        "loss": partial(loss.measure, steps=options.steps),
        "commands": commands.measure,
    }


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurements", nargs="*", default=USUAL, help=f"By default {', '.join(USUAL)}. Or `commands`.")
    parser.add_argument("--model", default=None if ON_GPU else "HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--config", help="Instead, a folder with a config.json, for a model with random weights.")
    parser.add_argument("--student", help="For `recovery`, a pruned model. By default the dense one, cut at random.")
    parser.add_argument("--data", help="By default, random text.")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--steps", type=int, default=2 if ON_GPU else 5, help="That are timed, after the first.")
    parser.add_argument("--layouts", nargs="+", help="The baseline's micro-batches, with r for recomputation: 4r 2.")
    parser.add_argument("--folder", type=Path, help="Where the made-up inputs and the runs are kept.")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="Any setting of `prune`.")
    options = parser.parse_args()
    if unknown := set(options.measurements) - measurements(options).keys():
        parser.error(f"choose from {', '.join(measurements(options))}, not {min(unknown)}")
    return options


def start_ranks(count: int, stack: ExitStack) -> list[ProcessPoolExecutor]:
    """They start their imports at once, and wait for their work."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    ranks = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in range(count)]
    for number, rank in enumerate(ranks):
        rank.submit(set_environment, shared | {"RANK": str(number), "LOCAL_RANK": str(number)})
    return ranks


def set_environment(values: dict[str, str]) -> None:
    os.environ.update(values)


def on_all(ranks: list[ProcessPoolExecutor], work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return [each.result() for each in as_completed([rank.submit(work, *arguments) for rank in ranks])][0]  # noqa: RUF015
    finally:
        for rank in ranks:
            rank.shutdown(wait=len(ranks) == 1 or not sys.exception())


def main() -> None:
    options, best, failed = parse(), 0.0, []
    with ExitStack() as stack:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        values = SETTINGS | {"model": options.model, "data": options.data or inputs.text(folder / "text.jsonl", 2**20)}
        counts = {name: 1 if name in ("loss", "commands") else options.ranks for name in options.measurements}
        # Beside a GPU there are cores to spare, and importing in advance saves its time.
        waiting = {name: start_ranks(count, stack) for name, count in counts.items() if ON_GPU}
        if options.config or not options.model:
            values["model"] = on_all(start_ranks(1, stack), inputs.model, folder / "model", options.config)
        values |= dict(assignment.split("=", 1) for assignment in options.set)
        for name, count in counts.items():
            out = tempfile.mkdtemp(prefix=f"{name}-", dir=folder)
            ranks = waiting.get(name) or start_ranks(count, stack)
            try:
                found = on_all(ranks, measurements(options)[name], values | {"out": out})
            except Exception:  # such as too little memory, which need not cost the other measurements
                traceback.print_exc()
                failed.append(name)
                continue
            for figures in found if isinstance(found, list) else [found]:
                if name == "baseline":
                    best = figures["tokens_per_second"]
                elif best and name != "loss" and "tokens_per_second" in figures:
                    figures["against_baseline"] = figures["tokens_per_second"] / best
                shown = {key: round(value, 3) if isinstance(value, float) else value for key, value in figures.items()}
                print(json.dumps({"measurement": name} | shown), flush=True)
    if failed:
        raise SystemExit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
