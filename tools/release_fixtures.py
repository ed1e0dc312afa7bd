"""Write what users store with a release, as small as it can be, for the tests of later releases to open.

    git archive RELEASE | tar -x -C OLD
    PYTHONPATH=OLD python tools/release_fixtures.py tests/releases/VERSION.tar.xz

The paths that the files record are those of the folder that they were written in, so to a test they have moved.
"""

import io
import json
import os
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import torch

import dsprune
from dsprune.cli import main as command
from dsprune.cocurve.stage import Stage
from dsprune.distill.loop import Loop
from tests import tiny

COMMON = {"model": "dense", "sparsity": 0.3, "seq_len": 64, "dtype": "float32", "own_text": 0, "data": "text.jsonl"}
CALIBRATION = {"cocurve.curvature_tokens": 512, "cocurve.refit_tokens": 2048}
TRAINING = {"tokens": 40 * 256, "batch_tokens": 256, "checkpoint_every": 4, "runtime.keep_checkpoints": 1}
EVERY_STAGE = COMMON | CALIBRATION | TRAINING
EVERY_STAGE |= {"method": "cocurve+digs", "train.dense_steps": 6, "sft.tokens": 2048, "milestones": [0.25]}
EVERY_STAGE |= {"data": ["text.jsonl", "chats.jsonl"], "own_text": 0.1}


def write_inputs() -> None:
    tokenizer = tiny.tokenizer(tiny.CHAT_TEMPLATE, adds_bos=True)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = tiny.model(initializer_range=0.02, attention_bias=False, mlp_bias=False, **sizes)
    ids = torch.tensor(tokenizer("</s><s>".join(tiny.sentences(1000, seed=1))).input_ids)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(300):
        batch = ids[torch.randint(len(ids) - 64, (8, 1)) + torch.arange(64)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    tiny.save(model, Path("dense"), tokenizer)
    texts = tiny.sentences(600)
    chats = [
        [{"role": "user", "content": f"Q{number}"}, {"role": "assistant", "content": answer[:30]}]
        for number, answer in enumerate(tiny.sentences(200, seed=2))
    ]
    Path("text.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
    pq.write_table(pa.table({"input_ids": tokenizer(texts).input_ids}), "ids.parquet")


def prune(out: str, **settings: object) -> None:
    dsprune.prune(out=out, **{"runtime.report": False} | settings)


def stop(out: str, owner: type, method: str, is_due, /, **settings: object) -> None:
    """End a run at once, as a kill would, at a call of `method`."""
    original = getattr(owner, method)

    def stopping(self, *arguments, **options):
        if is_due(self, *arguments):
            raise KeyboardInterrupt
        return original(self, *arguments, **options)

    with patch.object(owner, method, stopping), suppress(KeyboardInterrupt):
        prune(out, **settings)
    assert not Path(out, "summary.json").exists(), f"{out} ran to its end"


def write_runs() -> None:
    for stage in "dense", "prune", "recover", "sft":

        def is_due(loop, *_, stage=stage):
            return loop.progress.stage == stage and loop.progress.step % 4 == 1 and loop.progress.step > 1

        stop(f"stopped-{stage}", Loop, "step", is_due, **EVERY_STAGE)
    stop("stopped-cut", Loop, "validate", lambda loop, *_: loop.progress.stage == "recover", **EVERY_STAGE)
    stop("stopped-cocurve", Stage, "write_round", lambda _, number, *__: number == 2, **COMMON | CALIBRATION)
    prune("finished", **EVERY_STAGE | {"runtime.report": True})
    prune("untrained", **COMMON | CALIBRATION | {"data": [], "own_text": 1})
    prune("calibrated", **COMMON | CALIBRATION | {"data": "packed"})
    cached = {"method": "digs", "data": "indexed", "train.teacher_cache": "teacher-cache", "train.top_k": 4}
    prune("cached", **COMMON | TRAINING | cached)
    trials = {"sparsity": 0.9, "batch_tokens": 256, "tokens": 120 * 256, "trial_tokens": 120 * 256}
    dsprune.fit_budget(out="budget", **COMMON | trials)


def archive(folder: Path, out: Path) -> None:
    """Without owners, and without the host's name, which TensorBoard puts in a file's."""
    with tarfile.open(out, "w:xz", preset=9) as tar:
        for path in sorted(filter(Path.is_file, folder.rglob("*")), key=lambda path: (path.name, path)):
            entry = tarfile.TarInfo(str(path.relative_to(folder)).replace(f".{os.uname().nodename}.", ".host."))
            entry.size = path.stat().st_size
            tar.addfile(entry, io.BytesIO(path.read_bytes()))


def main() -> None:
    out = Path(sys.argv[1]).absolute()
    folder = Path(tempfile.gettempdir(), f"dsprune-{out.name.removesuffix('.tar.xz')}")
    folder.mkdir()
    os.chdir(folder)
    write_inputs()
    command(["data", "pack", "text.jsonl", "chats.jsonl", "--tokenizer", "dense", "--out", "packed"])
    command(["data", "index", "ids.parquet", "--tokenizer", "dense", "--out", "indexed"])
    write_runs()
    command(["export", "calibrated", "--format", "megatron", "--out", "megatron"])
    archive(folder, out)


if __name__ == "__main__":
    main()
