"""Measure training and CoCurve on one GPU, beside plain distillation under ZeRO-3.

    python tools/bench_gpu.py [baseline gates recovery cocurve] [--config FOLDER] [--set KEY=VALUE ...]

The model has random weights, by default in Qwen2.5-3B's shape, and the text is random too. Each measurement has a
process of its own and prints one line of JSON. Training saves no checkpoint, and its first step is timed apart.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import string
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import dsprune
from dsprune.config import parse_settings
from dsprune.digs.learner import GateLearner
from dsprune.distill.checkpoint import StudentState
from dsprune.distill.loop import Loop, Progress
from dsprune.distill.monitor import Monitor
from dsprune.distill.store import CheckpointStore
from dsprune.distill.trainer import Trainer
from dsprune.gpus import GPUS
from dsprune.models.architecture import Architecture
from dsprune.parallel import zero
from dsprune.parallel.hardware import peak_memory_bytes, synchronize
from dsprune.parallel.world import join_world
from dsprune.preparation import prepare
from dsprune.run_folder import RunFolder
from dsprune.units.layout import Units
from dsprune.units.selector import select

Values = dict[str, Any]
QWEN_3B = {
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
COMMON = {"sparsity": 0.4, "seq_len": 2048, "dtype": "bfloat16", "own_text": 0}
TRAINING = {"tokens": "1B", "batch_tokens": 2**16, "train.freeze_embeddings": True}
BASELINE_LAYOUTS = "4r", "2", "8r", "4", "8"  # micro-batches, with r for recomputation, by the memory that they need
TIMED_STEPS = 2
TEXT_TOKENS = 2**20


def write_inputs(folder: Path, config: str | None) -> None:
    shape = AutoConfig.from_pretrained(config) if config else AutoConfig.for_model("qwen2", **QWEN_3B)
    torch.manual_seed(0)
    with join_world().device:
        AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder / "model")
    symbols = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token=symbols[0]).save_pretrained(folder / "model")
    rng = random.Random(0)
    texts = ("".join(rng.choices(string.printable, k=1024)) for _ in range(TEXT_TOKENS // 1024))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def baseline(values: Values, layouts: Sequence[str] = BASELINE_LAYOUTS) -> Values:
    """Stock transformers as teacher and student, with KL over full logits, in the best layout that fits."""
    import deepspeed

    settings, device = parse_settings(TRAINING | values), join_world().device
    zero.start_deepspeed()
    dtype, rows = getattr(torch, settings.dtype), settings.batch_rows
    student, teacher = (AutoModelForCausalLM.from_pretrained(settings.model, dtype=dtype).to(device) for _ in range(2))
    dense = Architecture(student.config)
    for table in student.get_input_embeddings(), student.get_output_embeddings():
        table.requires_grad_(not settings.train.freeze_embeddings)
    adam = torch.optim.AdamW([weight for weight in student.parameters() if weight.requires_grad], 1e-4, fused=True)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": rows,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": {"stage": 3},
    }
    student = deepspeed.initialize(model=student.train(), optimizer=adam, config=dict(config))[0]
    teacher = deepspeed.initialize(model=teacher, config=dict(config))[0]

    def step(size: int) -> None:
        for ids in torch.randint(dense.vocabulary, (rows, settings.seq_len), device=device).split(size):
            with torch.no_grad():
                log_p = teacher(ids, use_cache=False).logits.float().log_softmax(-1).flatten(0, 1)
            log_q = student(ids, use_cache=False).logits.float().log_softmax(-1).flatten(0, 1)
            student.backward(torch.nn.functional.kl_div(log_q, log_p, log_target=True, reduction="batchmean"))
            student.step()

    flops = step_flops(dense, dense, settings.seq_len, settings.train.freeze_embeddings)
    found: list[Values] = []
    for layout in layouts:
        size, recompute = int(layout.removesuffix("r")), layout.endswith("r")
        (student.module.gradient_checkpointing_enable if recompute else student.module.gradient_checkpointing_disable)()
        student.set_train_micro_batch_size(size)
        student.set_train_batch_size(rows)
        try:
            figures = timed(partial(step, size), settings.batch_tokens, flops)
        except torch.OutOfMemoryError:
            if not found:
                raise
            break
        found.append({"micro_batch": size, "recompute": recompute} | figures)
    return max(found, key=lambda figures: figures["tokens_per_second"])


def training(values: Values, gated: bool) -> Values:
    """With gates on the dense model, or in recovery after a random cut that leaves each layer a shape of its own."""
    world, run = join_world(), RunFolder(Path(values["out"]))
    asked = parse_settings(TRAINING | {"method": "digs" if gated else "cocurve"} | values)
    with run.claimed(), mock.patch("dsprune.disk.check_disk"):  # for checkpoints, of which none is written
        job = prepare(asked, run, world, dry_run=False)
    settings, student, units = job.settings, StudentState.fresh(job.student), Units(job.student.architecture)
    if not gated:
        torch.manual_seed(0)
        worth = units.cost * torch.rand(units.count)
        for part in (part for layer in units.split(worth) for part in layer):
            part *= 1 + torch.rand(())
        student = student.sliced(select(units, worth, job.goal), torch.ones(units.count))
    started = time.perf_counter()
    trainer = Trainer(world, settings, student, job.teacher, settings.tokens)
    store = CheckpointStore(run.checkpoints, world, 1, {})
    monitor = Monitor(run.tensorboard, 0, 0, settings.tokens, active=False)
    figures = {
        "micro_batch": settings.micro_batch,
        "recompute": settings.runtime.recompute,
        "block_shapes": len(set(student.model.architecture.layers)),
        "loading_seconds": time.perf_counter() - started,
    }
    shapes = student.model.architecture, job.teacher.architecture
    flops = step_flops(*shapes, settings.seq_len, settings.train.freeze_embeddings)
    with closing(Loop(world, settings, job.text, job.text.held_out(1), store, monitor, Progress())) as loop:
        figures |= timed(partial(loop.step, trainer), settings.batch_tokens, flops)
        if gated:
            learner = GateLearner(trainer, settings, job.goal, settings.tokens, 1000)
            figures["tokens_per_second_without_gates"] = figures["tokens_per_second"]
            figures |= timed(partial(loop.step, trainer, learner), settings.batch_tokens, flops)
    if loop.progress.findings.get("skipped_steps"):
        raise SystemExit("A gradient was not finite.")
    planned = job.placement.footprint(settings).training(
        settings.micro_batch, settings.runtime.recompute, settings.runtime.frugal
    )
    return figures | {"planned_gib": sum(planned.values()) / 2**30}


def cocurve(values: Values) -> Values:
    """A whole run with no training, its export and its report included."""
    planned = dsprune.plan(device="here", ranks=1, **values)["memory_bytes"]
    summary = dsprune.prune(**values)
    return {
        "seconds": summary["total_seconds"],
        "calibration_tokens": summary["calibration_tokens"],
        "peak_gib": summary["peak_memory_bytes"] / 2**30,
        "planned_gib": sum(planned.values()) / 2**30,
    }


def step_flops(student: Architecture, teacher: Architecture, seq_len: int, frozen_head: bool) -> float:
    """For a token: the teacher's forward pass and the student's two, with causal attention and no recomputation."""

    def forward(model: Architecture) -> tuple[int, int]:
        attention = sum(layer.heads for layer in model.layers) * model.head_dim * seq_len
        return 2 * (model.block_parameters + attention), 2 * model.vocabulary * model.hidden_size

    blocks, head = forward(student)
    return sum(forward(teacher)) + 3 * blocks + (3 - frozen_head) * head


def timed(step: Callable[[], object], tokens: int, flops: float) -> Values:
    device, seconds = join_world().device, []
    for _ in range(1 + TIMED_STEPS):
        started = time.perf_counter()
        step()
        synchronize(device)
        seconds.append(time.perf_counter() - started)
    speed = tokens / statistics.median(seconds[1:])
    return {
        "first_step_seconds": seconds[0],
        "tokens_per_second": speed,
        "tflops": speed * flops / 1e12,
        "peak_gib": peak_memory_bytes(device) / 2**30,
    }


MEASUREMENTS: dict[str, Callable[[Values], Values]] = {
    "baseline": baseline,
    "gates": partial(training, gated=True),
    "recovery": partial(training, gated=False),
    "cocurve": cocurve,
}


def new_process() -> ProcessPoolExecutor:
    """It starts its imports at once, and waits for its work."""
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    process.submit(int)
    return process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurements", nargs="*", help=f"Of {', '.join(MEASUREMENTS)}. By default all.")
    parser.add_argument("--config", help="A folder with a config.json, for a model of another shape.")
    parser.add_argument("--folder", type=Path, help="Where the model and the text are kept for the next time.")
    parser.add_argument("--card", choices=GPUS, default="h100", help="Whose peak FLOP/s utilization is a share of.")
    parser.add_argument("--layouts", nargs="+", default=BASELINE_LAYOUTS, help="The baseline's, such as 4r 2.")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="Any setting of `prune`.")
    options = parser.parse_args()
    if unknown := set(options.measurements) - MEASUREMENTS.keys():
        parser.error(f"there is no measurement named {min(unknown)}")
    processes = {name: new_process() for name in dict.fromkeys(options.measurements or MEASUREMENTS)}
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        if not (folder / "text.jsonl").exists():
            with new_process() as process:
                process.submit(write_inputs, folder, options.config).result()
        values = COMMON | {"model": folder / "model", "data": folder / "text.jsonl"}
        values |= dict(assignment.split("=", 1) for assignment in options.set)
        work = MEASUREMENTS | {"baseline": partial(baseline, layouts=options.layouts)}
        for name, process in processes.items():
            with tempfile.TemporaryDirectory(dir=folder) as out, process:
                figures = process.submit(work[name], values | {"out": out}).result()
            if "tflops" in figures:
                figures["utilization"] = 1e12 * figures["tflops"] / GPUS[options.card].flops
            shown = {key: round(value, 3) if isinstance(value, float) else value for key, value in figures.items()}
            print(json.dumps({"measurement": name} | shown), flush=True)


if __name__ == "__main__":
    main()
