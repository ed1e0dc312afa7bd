"""All work but the training step, at one size and at ten times that. Only `--help` and the error count imports."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import dsprune
from benchmarks import inputs, training
from benchmarks.timing import Values, seconds_of
from dsprune import data
from dsprune.distill.checkpoint import StudentState
from dsprune.models.tokenizer import open_tokenizer

SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 2048}
LAYERS, CHARACTERS, CALIBRATION_TOKENS, SCORED_TOKENS = 2, 2**21, 2048, 4096
JOB = {"sparsity": 0.3, "seq_len": 256, "own_text": 0}


def measure(values: Values) -> list[Values]:
    folder = Path(values["out"])
    next_to_nothing = {
        "--help": ["--help"],
        "a wrong setting": ["prune", "MODEL", "--sparsity", "3", "--out", str(folder / "unused")],
    }
    found = []
    for work, words in next_to_nothing.items():
        run = partial(subprocess.run, [sys.executable, "-m", "dsprune", *words], capture_output=True)
        found.append({"work": work, "seconds": min(seconds_of(run) for _ in range(3))})
    _, usual, large = (
        dict(_timings(folder / name, scale)) for name, scale in (("warm", 1), ("usual", 1), ("large", 10))
    )
    return found + [
        {"work": work, "seconds": usual[work], "at_ten_times": large[work], "growth": large[work] / usual[work]}
        for work in usual
    ]


def _timings(folder: Path, scale: int) -> Iterator[tuple[str, float]]:
    def timing(work: str, call: Callable[..., object], *arguments: object, **options: object) -> tuple[str, float]:
        return work, seconds_of(partial(call, *arguments, **options))

    small, deep = (inputs.model(folder / f"model-{n}", num_hidden_layers=n, **SMALL) for n in (LAYERS, scale * LAYERS))
    text, packed = inputs.text(folder / "text.jsonl", scale * CHARACTERS), folder / "packed"
    yield timing("packing, by text", data.pack, [str(text)], open_tokenizer(str(small)), packed)
    data.prepare([str(packed)], open_tokenizer(str(small)), folder / "corpus", field=None, tokens=scale * CHARACTERS)
    yield timing(
        "loading rows, by rows", lambda: data.Corpus(folder / "corpus").stream(256, 0).read(range(scale * 4096))
    )
    for by, model, tokens in ("tokens", small, scale * CALIBRATION_TOKENS), ("layers", deep, CALIBRATION_TOKENS):
        job = JOB | {"data": packed, "cocurve.refit_tokens": tokens, "train.validation_tokens": 512}
        yield timing(f"CoCurve, by {by}", dsprune.prune, model, out=folder / by, **job)
    yield timing("eval, by tokens", dsprune.evaluate, folder / "tokens", data=packed, tokens=scale * SCORED_TOKENS)
    for format in "hf", "gguf", "megatron":
        export = partial(dsprune.export_model, format=format, check=False)
        yield timing(f"export to {format}, by layers", export, folder / "layers", folder / format)
    job = JOB | {"model": deep, "data": packed, "method": "digs", "tokens": "100k", "out": folder / "training"}
    prepared = training.prepared(job)
    with training.stepping(prepared, StudentState.fresh(prepared.student)) as (loop, trainer, figures):
        yield "loading the models, by layers", figures["loading_seconds"]
        yield timing("a checkpoint, by layers", loop.save, trainer)
        yield timing("checking it, by layers", loop.store.latest)
