"""Many prunings side by side, each scored on test text by stock transformers. Finished ones are not repeated."""

import gc
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dsprune
from claims.teacher import documents, token_stream
from dsprune import files
from dsprune.report.curves import read_curves

LATE = 0.25  # the last part of the pruning stage
Values = dict[str, Any]


@dataclass(frozen=True)
class Bench:
    folder: Path
    common: Values  # settings of every run
    test: Path
    test_tokens: int
    pool: ProcessPoolExecutor

    def run(self, jobs: Sequence[Values]) -> list[Values]:
        return self.each(partial(_prune, test=self.test, test_tokens=self.test_tokens), jobs)

    def each(self, work: Callable[[Values, Path], Values], jobs: Sequence[Values], kind: str = "") -> list[Values]:
        """`work` gets a job's settings and a folder. The longest start first, so that the workers end together."""
        paths = [self.folder / "results" / f"{kind}{_name_of(job)}.json" for job in jobs]
        missing = {path: job for path, job in zip(paths, jobs, strict=True) if not path.exists()}
        order = sorted(missing, key=lambda path: -missing[path].get("tokens", 0))
        for each in [self.pool.submit(_record, work, self.common | missing[path], path) for path in order]:
            each.result()
        return [json.loads(path.read_bytes()) for path in paths]


def workers(count: int) -> ProcessPoolExecutor:
    """Each has one core, and one GPU if there are any."""
    os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    numbers = context.Queue()
    for number in range(count):
        numbers.put(number)
    return ProcessPoolExecutor(count, context, _start, (numbers,))


def _name_of(job: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={str(value).replace(' ', '')}" for key, value in sorted(job.items()))


def _start(numbers: Any) -> None:
    if count := torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[numbers.get() % count]
    import dsprune.training  # noqa: F401

    gc.freeze()  # a run collects garbage several times, and the libraries' objects would be most of that work


def _record(work: Callable[[Values, Path], Values], settings: Values, result: Path) -> None:
    out = result.parents[1] / "runs" / result.stem
    out.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{out}.log").open("a") as log, redirect_stdout(log), redirect_stderr(log):
        files.write_json(result, work(settings, out))
    print(f"Done: {out.name}", file=sys.stderr)


def _prune(settings: Values, out: Path, test: Path, test_tokens: int) -> Values:
    summary = dsprune.prune(out=out, **settings)
    dense, rows = _teacher_and_rows(settings["model"], test, int(settings["seq_len"]), test_tokens)
    folders = {"test_kl": out / "model"} | {f"test_kl_{each.name}": each for each in out.glob("milestones/*")}
    return summary | {name: _kl(folder, dense, rows) for name, folder in folders.items()} | _dynamics(out)


def _dynamics(run: Path) -> Values:
    curves = read_curves(run / "tensorboard")
    if "gates/lambda" not in curves:
        return {}
    pruning = curves["gates/lambda"].steps
    late = pruning[-max(round(LATE * len(pruning)), 2) :]
    loss, norm = (curves[name].values[np.isin(curves[name].steps, late)] for name in ("train/loss", "gates/grad_norm"))
    multiplier = np.abs(curves["gates/lambda"].values)
    return {
        "late_lambda": multiplier[-len(late) :].mean(),
        "peak_multiplier": max((np.abs(curves[n].values).max() for n in curves if "lambda_" in n), default=None),
        "late_loss_variance": loss.var(),
        "late_norm_variance": norm.var(),
    }


@torch.no_grad()
def _kl(folder: Path, dense: Any, rows: torch.Tensor) -> float:
    pruned = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=dense.dtype).to(dense.device)
    total = 0.0
    for part in rows.split(max(2048 // rows.shape[1], 1)):
        expected, found = (model(part, use_cache=False).logits.float().log_softmax(-1) for model in (dense, pruned))
        total += (expected.exp() * (expected - found)).sum().item()
    return total / rows.numel()


@cache
def _teacher_and_rows(teacher: str, test: Path, seq_len: int, tokens: int) -> tuple[Any, torch.Tensor]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dense = AutoModelForCausalLM.from_pretrained(teacher).to(device)
    stream = token_stream(AutoTokenizer.from_pretrained(teacher), documents(test))
    rows = stream[: len(stream) // seq_len * seq_len].view(-1, seq_len)
    return dense, rows[:: -(-rows.numel() // tokens)].to(device)
